//! As much of a SPDY/3.1 client as exec and attach need. Kubernetes' SPDY has no flow control, and its replies' headers
//! say nothing, so neither is here.

use std::io::{self, Write};

use bytes::{Buf, BufMut, Bytes};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use futures::{Stream, TryStreamExt};
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncRead;
use tokio_util::codec::LengthDelimitedCodec;

use super::relay::{bad_gateway, send};
use crate::server::error::HttpError;
use crate::transport::http_client::read_prefix;

/// A control frame begins with its top bit set, the protocol's version, and its type.
const CONTROL: u32 = 0x8003_0000;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const RST_STREAM: u32 = CONTROL | 3;
const PING: u32 = CONTROL | 6;
const FLAG_FIN: u8 = 1;
const HEADER_BYTES: usize = 8;

pub type Connection = TokioIo<Upgraded>;

/// A frame from the server.
#[derive(Debug, PartialEq)]
pub enum Frame {
    Data {
        stream_id: u32,
        bytes: Bytes,
    },
    /// The server has accepted a stream, and takes its data from now on.
    SynReply,
    RstStream,
    Other,
}

/// Opens the runtime's stream at `url`.
pub async fn connect(url: &str, protocol: &'static str) -> Result<Connection, HttpError> {
    let version = HeaderName::from_static("x-stream-protocol-version");
    let headers = [(CONNECTION, "Upgrade"), (UPGRADE, "SPDY/3.1"), (version, protocol)];
    let headers = HeaderMap::from_iter(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    let response = send(Method::POST, url, headers).await?;
    let status = response.status();
    if status != StatusCode::SWITCHING_PROTOCOLS {
        let text = read_prefix(response.into_body(), 1 << 10).await.unwrap_or_default();
        return Err(bad_gateway(format!("{status}: {}", String::from_utf8_lossy(&text))));
    }
    Ok(TokioIo::new(hyper::upgrade::on(response).await.map_err(bad_gateway)?))
}

pub fn read_frames(connection: impl AsyncRead) -> impl Stream<Item = io::Result<Frame>> {
    let mut framing = LengthDelimitedCodec::builder();
    framing.length_field_offset(5).length_field_length(3).length_adjustment(HEADER_BYTES as isize).num_skip(0);
    framing.max_frame_length(1 << 24).new_read(connection).map_ok(|mut frame| {
        let bytes = frame.split_off(HEADER_BYTES).freeze();
        match frame.get_u32() {
            SYN_REPLY => Frame::SynReply,
            RST_STREAM => Frame::RstStream,
            stream_id @ ..0x8000_0000 => Frame::Data { stream_id, bytes },
            _ => Frame::Other,
        }
    })
}

/// Returns the frames that open all streams of a connection, given by their ids and their `streamtype` headers.
pub fn syn_streams(streams: &[(u32, &str)]) -> io::Result<Vec<u8>> {
    // The headers of all frames are one zlib stream.
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::none());
    let mut frames = Vec::new();
    for (stream_id, stream_type) in streams {
        zlib.write_all(&1u32.to_be_bytes())?;
        for text in ["streamtype", stream_type] {
            zlib.write_all(&(text.len() as u32).to_be_bytes())?;
            zlib.write_all(text.as_bytes())?;
        }
        zlib.flush()?;
        let mut payload = stream_id.to_be_bytes().to_vec();
        // The stream has no associated stream, no priority and no credential slot.
        payload.put_bytes(0, 6);
        payload.append(zlib.get_mut());
        frames.extend(frame(SYN_STREAM, 0, &payload));
    }
    Ok(frames)
}

/// `bytes` must be less than 16 MiB.
pub fn data(stream_id: u32, bytes: &[u8]) -> Vec<u8> {
    frame(stream_id, 0, bytes)
}

pub fn end_of_stream(stream_id: u32) -> Vec<u8> {
    frame(stream_id, FLAG_FIN, &[])
}

pub fn ping() -> Vec<u8> {
    frame(PING, 0, &1u32.to_be_bytes())
}

fn frame(first_word: u32, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(HEADER_BYTES + payload.len());
    frame.put_u32(first_word);
    frame.put_u8(flags);
    frame.put_uint(payload.len() as u64, 3);
    frame.put_slice(payload);
    frame
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, StreamExt};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn frames_in(bytes: &[u8]) -> Vec<Frame> {
        let all = read_frames(bytes).collect::<Vec<_>>().now_or_never().unwrap();
        all.into_iter().map_while(Result::ok).collect()
    }

    #[test]
    fn frames_are_told_apart() {
        let bytes =
            [frame(SYN_REPLY, 0, b"xxxx"), data(3, b"text"), ping(), end_of_stream(3), frame(RST_STREAM, 0, &[])];
        let data = |bytes: &'static [u8]| Frame::Data { stream_id: 3, bytes: bytes.into() };
        assert_eq!(
            frames_in(&bytes.concat()),
            [Frame::SynReply, data(b"text"), Frame::Other, data(b""), Frame::RstStream]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), failure_persistence: None, ..Default::default() })]

        #[test]
        fn fuzz_frames_hold_no_more_than_was_read(bytes in vec(prop_oneof![3 => Just(0u8), 1 => any::<u8>()], 0..200)) {
            let sizes = frames_in(&bytes).into_iter().map(|frame| match frame {
                Frame::Data { bytes, .. } => HEADER_BYTES + bytes.len(),
                _ => HEADER_BYTES,
            });
            prop_assert!(sizes.sum::<usize>() <= bytes.len());
        }
    }
}
