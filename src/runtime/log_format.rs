//! The two formats of a container's log. CRI's records are `TIME STREAM TAG TEXT`, where the tag `P` marks a line that
//! continues in the next record. Docker's, which cri-dockerd links to, are JSON objects.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Deserialize;

pub struct Record<'a> {
    pub time: Timestamp,
    /// Whether the line continues in the next record.
    pub is_partial: bool,
    /// It ends with a newline unless the line continues.
    pub text: Cow<'a, [u8]>,
}

#[derive(Deserialize)]
struct DockerRecord {
    log: String,
    time: Timestamp,
}

impl<'a> Record<'a> {
    pub fn parse(record: &'a [u8]) -> Option<Self> {
        if record.starts_with(b"{") {
            let DockerRecord { log, time } = serde_json::from_slice(record).ok()?;
            return Some(Self { time, is_partial: !log.ends_with('\n'), text: log.into_bytes().into() });
        }
        let mut fields = record.splitn(4, |&byte| byte == b' ');
        let time = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
        let is_partial = fields.nth(1)?.starts_with(b"P");
        let text = fields.next()?;
        let text = if is_partial { text.strip_suffix(b"\n").unwrap_or(text) } else { text };
        Some(Self { time, is_partial, text: text.into() })
    }
}

/// Returns the time of the first record, given the start of a log.
pub fn first_time(text: &[u8]) -> Option<Timestamp> {
    Some(Record::parse(text.split(|&byte| byte == b'\n').next()?)?.time)
}

/// Returns the target of a link to one of Docker's logs, and any other path as it is. No other link is followed,
/// because a pod that mounts the node's logs could plant one.
pub fn resolve_docker_link(path: &Path) -> PathBuf {
    let is_dockers = |target: &PathBuf| {
        let id = target.parent().and_then(Path::file_name).and_then(|name| name.to_str()).unwrap_or_default();
        id.len() == 64 && target.ends_with(format!("{id}-json.log"))
    };
    let target = path.is_symlink().then(|| path.canonicalize().ok()).flatten();
    target.filter(is_dockers).unwrap_or_else(|| path.into())
}
