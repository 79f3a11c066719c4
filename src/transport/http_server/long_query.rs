//! Queries that are too long for the `http` crate, which ends at 64 KiB. `kubectl exec` puts its command there.
//!
//! An upgrade is the first request on its connection, so only that one is looked at.

use std::io;
use std::io::Cursor;

use bytes::Bytes;
use http::Request;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, BufReader};

const LONG: usize = 60 << 10;
/// Go's limit on a request's line and headers.
const MAX_LINE: u64 = 1 << 20;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

#[derive(Clone)]
pub struct LongQuery(Bytes);

pub fn of<B>(request: &Request<B>) -> &[u8] {
    match request.extensions().get() {
        Some(LongQuery(query)) => query,
        None => request.uri().query().unwrap_or_default().as_bytes(),
    }
}

/// The stream as it would be without a long query, and that query. A line past the limit is left for hyper to refuse.
pub async fn take_from<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
) -> io::Result<(impl AsyncRead + AsyncWrite + Unpin, Option<LongQuery>)> {
    let (reader, writer) = tokio::io::split(stream);
    let mut reader = BufReader::with_capacity(1 << 10, reader);
    let mut line = Vec::new();
    (&mut reader).take(MAX_LINE).read_until(b'\n', &mut line).await?;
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
    let length = line[start..].iter().position(|byte| *byte == b' ').filter(|length| *length > LONG)?;
    Some(LongQuery(line.drain(start..start + length).skip(1).collect()))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn the_preface_of_http2_is_passed_on_in_one_piece() {
        let (mut client, server) = tokio::io::duplex(1);
        let (sent, taken) = tokio::join!(client.write_all(HTTP2_PREFACE), take_from(server));
        sent.unwrap();
        let mut first_read = Vec::with_capacity(100);
        taken.unwrap().0.read_buf(&mut first_read).await.unwrap();
        assert_eq!(first_read, HTTP2_PREFACE);
    }
}
