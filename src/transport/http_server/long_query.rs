//! Supports queries beyond the 64 KiB limit of the `http` crate, because `kubectl exec` puts its command in the query.
//!
//! An upgrade is the first request on its connection, so only that one is looked at.

use std::io;
use std::io::Cursor;

use bytes::Bytes;
use http::Request;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};

/// A longer query is cut out of the request line before hyper reads it.
const MAX_URI_QUERY_BYTES: usize = 60 << 10;
/// Go's limit on a request's line and headers.
const MAX_LINE_BYTES: u64 = 1 << 20;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The request extension that carries a query which was cut out.
#[derive(Clone)]
pub struct LongQuery(Bytes);

/// A request's query, whether it is in the URI or was cut out of it.
pub fn of<B>(request: &Request<B>) -> &[u8] {
    match request.extensions().get() {
        Some(LongQuery(query)) => query,
        None => request.uri().query().unwrap_or_default().as_bytes(),
    }
}

/// Returns the stream without a long query in its first line, and that query. A line past the limit is left for hyper
/// to refuse.
pub async fn extract<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
) -> io::Result<(impl AsyncRead + AsyncWrite + Unpin, Option<LongQuery>)> {
    let (reader, writer) = tokio::io::split(stream);
    let mut reader = BufReader::with_capacity(1 << 10, reader);
    let mut line = Vec::new();
    (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
    // hyper recognises HTTP/2 only if it gets the whole preface in one read.
    if let Some(rest) = HTTP2_PREFACE.strip_prefix(line.as_slice()) {
        (&mut reader).take(rest.len() as u64).read_to_end(&mut line).await?;
    }
    let query = cut_query(&mut line);
    line.shrink_to_fit();
    Ok((tokio::io::join(Cursor::new(line).chain(reader), writer), query))
}

fn cut_query(line: &mut Vec<u8>) -> Option<LongQuery> {
    let start = line.iter().position(|byte| *byte == b'?')?;
    let length = line[start..].iter().position(|byte| *byte == b' ').filter(|length| *length > MAX_URI_QUERY_BYTES)?;
    Some(LongQuery(line.drain(start..start + length).skip(1).collect()))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn the_preface_of_http2_is_passed_on_in_one_piece() {
        let (mut client, server) = tokio::io::duplex(1);
        let (sent, taken) = tokio::join!(client.write_all(HTTP2_PREFACE), extract(server));
        sent.unwrap();
        let mut first_read = Vec::with_capacity(100);
        taken.unwrap().0.read_buf(&mut first_read).await.unwrap();
        assert_eq!(first_read, HTTP2_PREFACE);
    }

    /// What hyper gets to read of `input`, and the query that was cut out.
    fn run(input: &[u8]) -> (Vec<u8>, Option<Bytes>) {
        let stream = tokio::io::join(input, tokio::io::sink());
        let (mut stream, query) = extract(stream).now_or_never().unwrap().unwrap();
        let mut output = Vec::new();
        stream.read_to_end(&mut output).now_or_never().unwrap().unwrap();
        (output, query.map(|query| query.0))
    }

    /// Asserts that putting the query back at the first line's first `?` gives `input` again.
    fn assert_nothing_is_lost(input: &[u8]) {
        let (mut output, query) = run(input);
        if let Some(query) = query {
            assert!(query.len() >= MAX_URI_QUERY_BYTES && !query.contains(&b' ') && !query.contains(&b'\n'));
            let start = input.iter().position(|byte| b"?\n".contains(byte)).unwrap();
            output = [&output[..start], b"?", &query, &output[start..]].concat();
        }
        assert!(output == input);
    }

    #[test]
    fn a_line_past_the_limit_is_left_alone() {
        let request = format!("GET /?{} HTTP/1.1\r\n", "a".repeat(MAX_LINE_BYTES as usize));
        assert!(run(request.as_bytes()) == (request.into_bytes(), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_exactly_the_long_queries_are_cut_out(
            path in "/[a-z/]{0,20}",
            query_start in "[a-z=&?%]{0,20}",
            length in prop_oneof![20..100_usize, MAX_URI_QUERY_BYTES - 2..MAX_URI_QUERY_BYTES + 2, Just(100 << 10)],
            rest in "[a-z? \r\n]{0,40}",
        ) {
            let query = query_start.clone() + &"a".repeat(length - query_start.len());
            let request = format!("GET {path}?{query} HTTP/1.1\r\n{rest}");
            let wanted = match length >= MAX_URI_QUERY_BYTES {
                true => (format!("GET {path} HTTP/1.1\r\n{rest}").into_bytes(), Some(Bytes::from(query))),
                false => (request.clone().into_bytes(), None),
            };
            assert!(run(request.as_bytes()) == wanted);
        }

        #[test]
        fn fuzz_a_damaged_request_loses_no_byte(edits in vec((any::<Index>(), "[? \n\0]"), 0..3)) {
            let mut request = format!("GET /exec?{} HTTP/1.1\r\n\r\n", "a".repeat(80 << 10)).into_bytes();
            for (index, byte) in edits {
                *index.get_mut(&mut request) = byte.as_bytes()[0];
            }
            assert_nothing_is_lost(&request);
        }

        #[test]
        fn fuzz_arbitrary_bytes_are_passed_on(preface_bytes in 0..=HTTP2_PREFACE.len(), rest: Vec<u8>) {
            assert_nothing_is_lost(&[&HTTP2_PREFACE[..preface_bytes], &rest].concat());
        }
    }
}
