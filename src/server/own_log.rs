//! `/keelet/log`, which serves keelet's recent log from where it has gone: the journal, or a file. No copy is kept in
//! memory, and so the lines of a process that has crashed are there too.

use std::io;
use std::path::Path;

use axum::extract::Query;
use http::StatusCode;
use keelet_host::systemd::{journal, notify};
use keelet_host::{blocking, files};
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::error::HttpError;

const DEFAULT_LINES: usize = 200;
const MAX_LINES: usize = 10_000;
const MAX_BYTES: u64 = 4 << 20;
const STANDARD_ERROR: &str = "/proc/self/fd/2";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Options {
    tail_lines: Option<usize>,
    /// Leaves out all that is less than a warning.
    #[serde(default)]
    warnings: bool,
}

pub async fn get(Query(Options { tail_lines, warnings }): Query<Options>) -> Result<Vec<u8>, HttpError> {
    let lines = tail_lines.unwrap_or(DEFAULT_LINES);
    if lines > MAX_LINES {
        return Err(HttpError::new(StatusCode::BAD_REQUEST, format!("at most {MAX_LINES} lines can be asked for")));
    }
    let log = if let Some(service) = journal::own_service().filter(|_| notify::logs_to_journal()) {
        from_journal(service, lines, warnings).await
    } else if Path::new(STANDARD_ERROR).is_file() {
        blocking(move || from_file(lines, warnings)).await
    } else {
        let message = "keelet's log goes neither to the journal nor to a file; ask the program that has started keelet";
        return Err(HttpError::new(StatusCode::NOT_FOUND, message));
    };
    log.map_err(|error| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, error))
}

async fn from_journal(service: String, lines: usize, only_warnings: bool) -> io::Result<Vec<u8>> {
    let mut filters = vec!["--quiet".into(), format!("--lines={lines}")];
    filters.extend(only_warnings.then(|| "--priority=warning".into()));
    let (_child, output) = journal::read(&[service], &filters)?;
    let mut log = Vec::new();
    output.take(MAX_BYTES).read_to_end(&mut log).await?;
    Ok(log)
}

fn from_file(count: usize, only_warnings: bool) -> io::Result<Vec<u8>> {
    let tail = files::read_tail(&Path::new(STANDARD_ERROR).canonicalize()?, MAX_BYTES)?;
    let text = String::from_utf8_lossy(&tail);
    // In a tail that was cut, the first line lacks its beginning.
    let whole = if tail.len() as u64 == MAX_BYTES { text.split_once('\n').unwrap_or_default().1 } else { &text };
    let mut lines: Vec<_> =
        whole.split_inclusive('\n').rev().filter(|line| !only_warnings || is_warning(line)).take(count).collect();
    lines.reverse();
    Ok(lines.concat().into())
}

/// The level is the second word of a line of text, and the second value of a line of JSON. The error that ends a process
/// has none.
fn is_warning(line: &str) -> bool {
    let level = if line.starts_with('{') { line.split('"').nth(7) } else { line.split_whitespace().nth(1) };
    matches!(level, Some("WARN" | "ERROR")) || line.starts_with("keelet: ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lines_own_level_counts() {
        for (line, wanted) in [
            ("2026-01-01T00:00:00Z  WARN cannot", true),
            ("2026-01-01T00:00:00Z  INFO event detail=\" WARN \"", false),
            (r#"{"timestamp":"2026-01-01T00:00:00Z","level":"ERROR","message":"a"}"#, true),
            (r#"{"timestamp":"2026-01-01T00:00:00Z","level":"INFO","message":"WARN"}"#, false),
            ("keelet: cannot listen", true),
        ] {
            assert_eq!(is_warning(line), wanted, "{line}");
        }
    }
}
