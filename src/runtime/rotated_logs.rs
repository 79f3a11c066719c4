//! The rotated files of a container's log, which are named `0.log.YYYYMMDD-hhmmss`, with `.gz` once compressed.

use std::io;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::read::GzDecoder;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use keelet_host::{files, if_present};

const TIME_FORMAT: &str = "%Y%m%d-%H%M%S";

/// One rotated file, whether or not it has been compressed.
#[derive(PartialEq)]
pub struct RotatedLog {
    /// Its path while it is not compressed.
    pub plain: PathBuf,
}

/// Returns the rotated files of `log`, oldest first.
pub fn list(log: &Path) -> io::Result<Vec<RotatedLog>> {
    let prefix = format!("{}.", log.file_name().unwrap_or_default().display());
    let names = files::names_in(&log.with_file_name(""))?;
    let times = names.iter().filter_map(|name| name.strip_prefix(&prefix)?.split('.').next());
    let times = times.filter(|time| DateTime::strptime(TIME_FORMAT, time).is_ok());
    let mut all: Vec<_> = times.map(|time| RotatedLog { plain: log.with_added_extension(time) }).collect();
    all.dedup();
    Ok(all)
}

/// Returns the name for the next rotation. It sorts after all `older` ones, even with several rotations in a second.
pub fn next_name(log: &Path, older: &[RotatedLog], now: Timestamp) -> PathBuf {
    let newest = older.last().and_then(|file| DateTime::strptime(TIME_FORMAT, file.plain.extension()?.to_str()?).ok());
    let earliest = newest.map(|time| time.saturating_add(Duration::from_secs(1)));
    log.with_added_extension(
        TimeZone::UTC.to_datetime(now).max(earliest.unwrap_or_default()).strftime(TIME_FORMAT).to_string(),
    )
}

impl RotatedLog {
    /// Returns the uncompressed text, or `None` if the file has been removed.
    pub fn open(&self) -> io::Result<Option<Box<dyn BufRead + Send>>> {
        let open = |path: &Path| if_present(files::open_regular(path));
        Ok(match open(&self.plain)? {
            Some(text) => Some(Box::new(BufReader::new(text))),
            None => open(&self.plain.with_added_extension("gz"))?
                .map(|compressed| Box::new(BufReader::new(GzDecoder::new(compressed))) as _),
        })
    }

    /// Removes the file in each of its forms, including an unfinished compression.
    pub fn remove(&self) -> io::Result<()> {
        ["", "gz", "tmp"]
            .iter()
            .try_for_each(|extension| files::remove_file(&self.plain.with_added_extension(extension)))
    }
}
