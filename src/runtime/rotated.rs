//! The earlier files of a container's log: `0.log.YYYYMMDD-hhmmss`, and the same with `.gz`.

use std::io;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flate2::read::GzDecoder;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use keelet_host::{files, if_present};

const STAMP: &str = "%Y%m%d-%H%M%S";

#[derive(PartialEq)]
pub struct Rotated {
    /// Its path while it is not compressed.
    pub plain: PathBuf,
}

/// Oldest first.
pub fn of(log: &Path) -> io::Result<Vec<Rotated>> {
    let prefix = format!("{}.", log.file_name().unwrap_or_default().display());
    let names = files::names_in(&log.with_file_name(""))?;
    let stamps = names.iter().filter_map(|name| name.strip_prefix(&prefix)?.split('.').next());
    let stamps = stamps.filter(|stamp| DateTime::strptime(STAMP, stamp).is_ok());
    let mut all: Vec<_> = stamps.map(|stamp| Rotated { plain: log.with_added_extension(stamp) }).collect();
    all.dedup();
    Ok(all)
}

/// Later than all `older` ones, also if there are several rotations in a second.
pub fn next_name(log: &Path, older: &[Rotated], now: Timestamp) -> PathBuf {
    let newest = older.last().and_then(|one| DateTime::strptime(STAMP, one.plain.extension()?.to_str()?).ok());
    let earliest = newest.map(|time| time.saturating_add(Duration::from_secs(1)));
    log.with_added_extension(
        TimeZone::UTC.to_datetime(now).max(earliest.unwrap_or_default()).strftime(STAMP).to_string(),
    )
}

impl Rotated {
    /// `None` if it has been removed.
    pub fn open(&self) -> io::Result<Option<Box<dyn BufRead + Send>>> {
        let open = |path: &Path| if_present(files::open_regular(path));
        Ok(match open(&self.plain)? {
            Some(text) => Some(Box::new(BufReader::new(text))),
            None => open(&self.plain.with_added_extension("gz"))?
                .map(|packed| Box::new(BufReader::new(GzDecoder::new(packed))) as _),
        })
    }

    pub fn remove(&self) -> io::Result<()> {
        ["", "gz", "tmp"].iter().try_for_each(|ending| files::remove_file(&self.plain.with_added_extension(ending)))
    }
}
