//! Rewrites the `:authority` header of a client's HTTP/2 requests to `localhost`.
//!
//! Many gRPC clients send the socket's path there, for which the HTTP/2 library resets the stream. So the header is
//! replaced before the library sees it.

use std::io;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_util::io::StreamReader;

const PREFACE_BYTES: usize = 24;
/// The protocol's default limit, which the server never raises.
const MAX_FRAME_BYTES: usize = 16 << 10;
/// What HTTP/2 counts for each header beside its name and value.
const HEADER_OVERHEAD_BYTES: usize = 32;

const HEADERS: u8 = 1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// Wraps the bytes that a client sends. Only header blocks change, and a frame that is cut short ends the stream.
pub fn rewrite(client: impl AsyncRead + Unpin + Send + 'static) -> impl AsyncRead + Unpin + Send {
    let rewriter = AuthorityRewriter {
        client,
        has_read_preface: false,
        decoder: loona_hpack::Decoder::new(),
        encoder: loona_hpack::Encoder::new(),
    };
    StreamReader::new(Box::pin(futures::stream::try_unfold(rewriter, async |mut rewriter| {
        match rewriter.next().await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            other => other.map(|bytes| Some((bytes, rewriter))),
        }
    })))
}

struct AuthorityRewriter<R> {
    client: R,
    has_read_preface: bool,
    decoder: loona_hpack::Decoder<'static>,
    encoder: loona_hpack::Encoder<'static>,
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl<R: AsyncRead + Unpin> AuthorityRewriter<R> {
    /// Returns the connection's preface first, and then one frame for each call.
    async fn next(&mut self) -> io::Result<Bytes> {
        if !self.has_read_preface {
            self.has_read_preface = true;
            self.decoder.set_max_allowed_table_size(4096);
            return Ok(self.read_bytes(PREFACE_BYTES).await?.into());
        }
        let mut frame = self.read_frame().await?;
        if frame.kind == HEADERS {
            frame.payload = self.rewrite_headers(&frame).await?;
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        let mut bytes = BytesMut::new();
        bytes.put_uint(frame.payload.len() as u64, 3);
        bytes.put_slice(&[frame.kind, frame.flags]);
        bytes.put_u32(frame.stream);
        bytes.put_slice(&frame.payload);
        Ok(bytes.freeze())
    }

    /// Reads the whole header block that begins in `first`, and encodes it again with the new authority.
    async fn rewrite_headers(&mut self, first: &Frame) -> io::Result<Vec<u8>> {
        let is_padded = first.flags & PADDED != 0;
        let size = first.payload.len();
        let start = usize::from(is_padded) + if first.flags & PRIORITY == 0 { 0 } else { 5 };
        let padding = first.payload.first().filter(|_| is_padded).map_or(0, |count| usize::from(*count));
        let block = first.payload.get(start..size.saturating_sub(padding)).ok_or(io::ErrorKind::InvalidData)?;
        let mut block = block.to_vec();
        let mut flags = first.flags;
        while flags & END_HEADERS == 0 && block.len() <= MAX_FRAME_BYTES {
            let more = self.read_frame().await?;
            block.extend(more.payload);
            flags = more.flags;
        }
        // A few bytes can refer to a long header many times, so the decoded size has a limit of its own.
        let mut headers = Vec::new();
        let mut decoded_size = 0;
        let decoded = self.decoder.decode_with_cb(&block, |name, value| {
            decoded_size += name.len() + value.len() + HEADER_OVERHEAD_BYTES;
            if decoded_size <= MAX_FRAME_BYTES {
                let value = if *name == *b":authority" { b"localhost" } else { &value[..] };
                headers.push((name.to_vec(), value.to_vec()));
            }
        });
        decoded.map_err(|error| io::Error::other(format!("{error:?}")))?;
        if decoded_size > MAX_FRAME_BYTES {
            return Err(io::Error::other("a request's headers are larger than 16 KiB"));
        }
        Ok(self.encoder.encode(headers.iter().map(|(name, value)| (&name[..], &value[..]))))
    }

    async fn read_frame(&mut self) -> io::Result<Frame> {
        let head = self.client.read_u32().await?;
        let flags = self.client.read_u8().await?;
        let stream = self.client.read_u32().await?;
        Ok(Frame { kind: head as u8, flags, stream, payload: self.read_bytes(head as usize >> 8).await? })
    }

    async fn read_bytes(&mut self, count: usize) -> io::Result<Vec<u8>> {
        if count > MAX_FRAME_BYTES {
            return Err(io::Error::other("a frame is larger than 16 KiB"));
        }
        let mut bytes = vec![0; count];
        self.client.read_exact(&mut bytes).await?;
        Ok(bytes)
    }
}
