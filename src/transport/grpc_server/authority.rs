//! Many gRPC clients send a socket's path as `:authority`, for which the HTTP/2 library resets the stream.
//! So the header is replaced before the library sees it.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

const PREFACE_BYTES: usize = 24;
/// We never allow a client more than the protocol's default.
const MAX_FRAME: usize = 16 << 10;

const HEADERS: u8 = 1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

pub fn mended(client: impl AsyncRead + Unpin + Send + 'static) -> impl AsyncRead + Unpin + Send {
    let mender = Mender {
        client,
        has_greeted: false,
        decoder: loona_hpack::Decoder::new(),
        encoder: loona_hpack::Encoder::new(),
    };
    StreamReader::new(Box::pin(futures::stream::try_unfold(mender, async |mut mender| match mender.next().await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        other => other.map(|bytes| Some((bytes, mender))),
    })))
}

struct Mender<R> {
    client: R,
    has_greeted: bool,
    decoder: loona_hpack::Decoder<'static>,
    encoder: loona_hpack::Encoder<'static>,
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Mender<R> {
    async fn next(&mut self) -> io::Result<Bytes> {
        if !std::mem::replace(&mut self.has_greeted, true) {
            self.decoder.set_max_allowed_table_size(4096);
            return Ok(self.take(PREFACE_BYTES).await?.into());
        }
        let mut frame = self.frame().await?;
        if frame.kind == HEADERS {
            frame.payload = self.headers(&frame).await?;
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        let mut bytes = BytesMut::new();
        bytes.put_uint(frame.payload.len() as u64, 3);
        bytes.put_slice(&[frame.kind, frame.flags]);
        bytes.put_u32(frame.stream);
        bytes.put_slice(&frame.payload);
        Ok(bytes.freeze())
    }

    /// The whole block that begins in `first`, mended and encoded anew.
    async fn headers(&mut self, first: &Frame) -> io::Result<Vec<u8>> {
        let is_padded = first.flags & PADDED != 0;
        let size = first.payload.len();
        let start = usize::from(is_padded) + if first.flags & PRIORITY == 0 { 0 } else { 5 };
        let padding = first.payload.first().filter(|_| is_padded).map_or(0, |count| usize::from(*count));
        let block = first.payload.get(start..size.saturating_sub(padding)).ok_or(io::ErrorKind::InvalidData)?;
        let mut block = block.to_vec();
        let mut flags = first.flags;
        while flags & END_HEADERS == 0 && block.len() <= MAX_FRAME {
            let more = self.frame().await?;
            block.extend(more.payload);
            flags = more.flags;
        }
        let headers = self.decoder.decode(&block).map_err(|error| io::Error::other(format!("{error:?}")))?;
        let mended = headers
            .iter()
            .map(|(name, value)| (&name[..], if name == b":authority" { b"localhost" } else { &value[..] }));
        Ok(self.encoder.encode(mended))
    }

    async fn frame(&mut self) -> io::Result<Frame> {
        let head = self.client.read_u32().await?;
        let flags = self.client.read_u8().await?;
        let stream = self.client.read_u32().await?;
        Ok(Frame { kind: head as u8, flags, stream, payload: self.take(head as usize >> 8).await? })
    }

    async fn take(&mut self, count: usize) -> io::Result<Vec<u8>> {
        if count > MAX_FRAME {
            return Err(io::Error::other("a frame is larger than 16 KiB"));
        }
        let mut bytes = vec![0; count];
        self.client.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
}
