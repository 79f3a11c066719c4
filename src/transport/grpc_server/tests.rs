//! The gRPC server and its rewriting of `:authority`.
//!
//! The end-to-end tests include `authority.rs` by its path, so its unit tests are here instead.

use std::os::unix::fs::PermissionsExt;

use futures::FutureExt;
use loona_hpack::{Decoder, Encoder};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tonic::Status;

use super::*;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

type Headers = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Debug, PartialEq)]
struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [&length[1..], &[self.kind, self.flags], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    /// Panics unless `bytes` holds only whole frames.
    fn decode_all(mut bytes: &[u8]) -> Vec<Self> {
        let mut frames = Vec::new();
        while !bytes.is_empty() {
            let (head, rest) = bytes.split_at(9);
            let (payload, rest) = rest.split_at(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize);
            let stream = u32::from_be_bytes(head[5..].try_into().unwrap());
            frames.push(Self { kind: head[3], flags: head[4], stream, payload: payload.into() });
            bytes = rest;
        }
        frames
    }
}

/// A request, and the way in which a client splits it into frames.
#[derive(Clone, Debug)]
struct Call {
    headers: Headers,
    padding: Option<u8>,
    has_priority: bool,
    /// Where the header block goes on in a CONTINUATION frame.
    split: Option<Index>,
    body: Option<Vec<u8>>,
}

impl Call {
    fn end_stream_flag(&self) -> u8 {
        if self.body.is_none() { END_STREAM } else { 0 }
    }

    fn frames(&self, stream: u32, encoder: &mut Encoder) -> Vec<Frame> {
        let mut block = encoder.encode(self.headers.iter().map(|(name, value)| (&name[..], &value[..])));
        let rest = self.split.map(|index| block.split_off(index.index(block.len() + 1)));
        let mut flags = self.end_stream_flag() | if rest.is_none() { END_HEADERS } else { 0 };
        if self.has_priority {
            flags |= PRIORITY;
            block = [vec![0; 5], block].concat();
        }
        if let Some(padding) = self.padding {
            flags |= PADDED;
            block = [vec![padding], block, vec![0; padding.into()]].concat();
        }
        let mut frames = vec![Frame { kind: HEADERS, flags, stream, payload: block }];
        frames.extend(rest.map(|payload| Frame { kind: CONTINUATION, flags: END_HEADERS, stream, payload }));
        frames.extend(self.body.clone().map(|payload| Frame { kind: DATA, flags: END_STREAM, stream, payload }));
        frames
    }
}

fn calls() -> impl Strategy<Value = Vec<Call>> {
    let name = prop_oneof![Just(":authority".to_owned()), Just(":path".to_owned()), "[a-c]{1,2}"];
    let value = prop_oneof![Just(b"/run/a.sock".to_vec()), vec(any::<u8>(), 0..300)];
    let headers = vec((name.prop_map(String::into_bytes), value), 0..8);
    let call = (headers, any::<(Option<u8>, bool, Option<Index>, Option<Vec<u8>>)>()).prop_map(
        |(headers, (padding, has_priority, split, body))| Call { headers, padding, has_priority, split, body },
    );
    vec(call, 1..10)
}

/// All that a client sends on a connection that carries these calls.
fn connection_bytes(calls: &[Call]) -> Vec<u8> {
    let mut encoder = Encoder::new();
    let frames = calls.iter().zip((1..).step_by(2)).flat_map(|(call, stream)| call.frames(stream, &mut encoder));
    PREFACE.iter().copied().chain(frames.flat_map(|frame| frame.encode())).collect()
}

/// The frames that the rewriter passes on, and how it ends.
fn rewrite(input: Vec<u8>) -> (Vec<Frame>, io::Result<usize>) {
    let mut output = Vec::new();
    let outcome = authority::rewrite(io::Cursor::new(input)).read_to_end(&mut output).now_or_never().unwrap();
    (Frame::decode_all(output.strip_prefix(PREFACE).unwrap()), outcome)
}

/// Whatever came in, each header block that goes out is whole, valid, and has no other authority.
fn assert_output_is_well_formed(input: Vec<u8>) {
    let mut decoder = Decoder::new();
    for frame in rewrite(input).0.iter().filter(|frame| frame.kind == HEADERS) {
        assert_eq!(frame.flags & !END_STREAM, END_HEADERS);
        let headers = decoder.decode(&frame.payload).unwrap();
        assert!(headers.iter().all(|(name, value)| name != b":authority" || value == b"localhost"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn fuzz_only_the_authority_changes(calls in calls()) {
        let (frames, outcome) = rewrite(connection_bytes(&calls));
        outcome.unwrap();
        let mut frames = frames.into_iter();
        let mut decoder = Decoder::new();
        for (call, stream) in calls.into_iter().zip((1..).step_by(2)) {
            let frame = frames.next().unwrap();
            assert_eq!((frame.kind, frame.stream), (HEADERS, stream));
            assert_eq!(frame.flags, END_HEADERS | call.end_stream_flag());
            let mut wanted = call.headers;
            for (_, value) in wanted.iter_mut().filter(|(name, _)| name == b":authority") {
                *value = b"localhost".into();
            }
            assert_eq!(decoder.decode(&frame.payload).unwrap(), wanted);
            if let Some(payload) = call.body {
                assert_eq!(frames.next(), Some(Frame { kind: DATA, flags: END_STREAM, stream, payload }));
            }
        }
        assert_eq!(frames.next(), None);
    }

    #[test]
    fn fuzz_a_damaged_connection_gives_well_formed_headers(calls in calls(), edits in vec(any::<(Index, u8)>(), 1..4)) {
        let mut input = connection_bytes(&calls);
        for (index, byte) in edits {
            *index.get_mut(&mut input[PREFACE.len()..]) = byte;
        }
        assert_output_is_well_formed(input);
    }

    #[test]
    fn fuzz_an_arbitrary_header_block_gives_well_formed_headers(flags: u8, payload in vec(any::<u8>(), 0..24)) {
        let frame = Frame { kind: HEADERS, flags: flags | END_HEADERS, stream: 1, payload };
        assert_output_is_well_formed([PREFACE, &frame.encode()].concat());
    }
}

#[test]
fn headers_that_expand_past_the_limit_are_refused() {
    for (repeats, is_accepted) in [(4, true), (4000, false)] {
        let mut payload = Encoder::new().encode([(&b"long"[..], &[b'x'; 3000][..])]);
        // Each of these bytes refers to the newest entry of the dynamic table, which is that header.
        payload.extend(vec![0x80 | 62; repeats]);
        let frame = Frame { kind: HEADERS, flags: END_HEADERS, stream: 1, payload };
        assert_eq!(rewrite([PREFACE, &frame.encode()].concat()).1.is_ok(), is_accepted, "{repeats}");
    }
}

#[test]
fn an_oversized_frame_is_refused() {
    for (size, is_accepted) in [(16 << 10, true), ((16 << 10) + 1, false)] {
        let frame = Frame { kind: DATA, flags: 0, stream: 1, payload: vec![0; size] };
        let (frames, outcome) = rewrite([PREFACE, &frame.encode()].concat());
        assert_eq!((outcome.is_ok(), frames.len()), (is_accepted, is_accepted.into()));
    }
}

#[tokio::test]
async fn a_server_gets_a_call_whose_authority_is_a_path() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("new/a.sock");
    let (sender, mut uris) = tokio::sync::mpsc::unbounded_channel();
    // It has the same response and error types as a generated server.
    let server = tower::service_fn(move |request: Request| {
        sender.send(request.uri().to_string()).unwrap();
        std::future::ready(Ok(Status::ok("").into_http::<tonic::body::Body>()))
    });
    serve(&socket, server).unwrap();
    assert_eq!(dir.path().join("new").metadata().unwrap().permissions().mode() & 0o027, 0);

    let headers = [(":method", "POST"), (":scheme", "http"), (":path", "/v1.A/B"), (":authority", "/run/a.sock")];
    let block = Encoder::new().encode(headers.map(|(name, value)| (name.as_bytes(), value.as_bytes())));
    let settings = Frame { kind: SETTINGS, flags: 0, stream: 0, payload: Vec::new() };
    let call = Frame { kind: HEADERS, flags: END_HEADERS | END_STREAM, stream: 1, payload: block };
    let mut client = UnixStream::connect(&socket).await.unwrap();
    client.write_all(&[PREFACE, &settings.encode(), &call.encode()].concat()).await.unwrap();
    let uri = tokio::time::timeout(Duration::from_secs(30), uris.recv()).await.unwrap();
    assert_eq!(uri.unwrap(), "http://localhost/v1.A/B");
}
