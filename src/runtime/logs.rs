//! Reads container logs, whole or from their end, and follows them across rotations.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelet_host::{IoContext, files, if_present};

use super::log_format::{Record, first_time, resolve_docker_link};

const CHUNK: usize = 32 << 10;
/// Runtimes split lines at 16 KiB unless told otherwise. A record beyond this is passed on in pieces.
const MAX_RECORD: u64 = 1 << 20;

/// The options of `kubectl logs` that select and format the text.
#[derive(Default)]
pub struct Options {
    pub tail_lines: Option<u64>,
    pub since: Option<Timestamp>,
    pub limit_bytes: Option<u64>,
    pub timestamps: bool,
}

/// Reads a log in chunks, across rotations. Its calls block.
pub struct Reader {
    path: PathBuf,
    file: LogFile,
    options: Options,
    record: Vec<u8>,
    /// Set while the rest of a record that exceeds `MAX_RECORD` is still to come.
    in_long_record: bool,
    /// Set while a line continues in the next record, which then gets no timestamp.
    in_line: bool,
}

/// One of a log's files.
struct LogFile {
    text: Box<dyn BufRead + Send>,
    /// It is `None` for a file that was opened after its rotation.
    inode: Option<u64>,
    /// The files of a log are put in order by this time.
    first_record_time: Option<Timestamp>,
}

impl LogFile {
    fn new(mut text: Box<dyn BufRead + Send>, inode: Option<u64>) -> io::Result<Self> {
        Ok(Self { first_record_time: first_time(text.fill_buf()?), text, inode })
    }
}

impl Reader {
    pub fn open(path: &Path, options: Options) -> io::Result<Self> {
        let path = &resolve_docker_link(path);
        let mut file = files::open_regular(path)?;
        let mut head = [0; 64];
        let inode = Some(file.metadata()?.ino());
        let length = file.read_at(&mut head, 0).on("read", path)?;
        if let Some(lines) = options.tail_lines {
            file.seek(SeekFrom::Start(start_of_last(&file, lines).on("read", path)?))?;
        }
        let file =
            LogFile { text: Box::new(BufReader::new(file)), inode, first_record_time: first_time(&head[..length]) };
        Ok(Self { path: path.into(), file, options, record: Vec::new(), in_long_record: false, in_line: false })
    }

    pub fn reached_limit(&self) -> bool {
        self.options.limit_bytes == Some(0)
    }

    /// Returns the next piece of text, which is empty at the log's present end.
    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < CHUNK && !self.reached_limit() {
            if self.next_record()? {
                self.render(&mut text);
                continue;
            }
            let Some(next_file) = self.next_file()? else { break };
            // The runtime may have written to the old file between our last read and the rotation.
            if self.file.text.fill_buf()?.is_empty() {
                self.file = next_file;
            }
        }
        if let Some(left) = &mut self.options.limit_bytes {
            text.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= text.len() as u64;
        }
        Ok(text)
    }

    /// Reads on, and returns whether `self.record` is complete. A part of a record stays there until the rest is
    /// written.
    fn next_record(&mut self) -> io::Result<bool> {
        let room = MAX_RECORD - self.record.len() as u64;
        self.file.text.by_ref().take(room).read_until(b'\n', &mut self.record).on("read", &self.path)?;
        self.file.first_record_time = self.file.first_record_time.or_else(|| first_time(&self.record));
        Ok(self.record.ends_with(b"\n") || self.record.len() as u64 == MAX_RECORD)
    }

    fn render(&mut self, text: &mut Vec<u8>) {
        let record = std::mem::take(&mut self.record);
        let is_cut = !record.ends_with(b"\n");
        if self.in_long_record {
            text.extend(&record);
            self.in_long_record = is_cut;
            self.in_line = is_cut;
        } else if let Some(Record { time, is_partial, text: content }) = Record::parse(&record)
            && self.options.since.is_none_or(|since| time >= since)
        {
            if self.options.timestamps && !self.in_line {
                text.extend(format!("{time:.9} ").bytes());
            }
            text.extend(&*content);
            self.in_long_record = is_cut;
            self.in_line = is_partial;
        }
    }

    /// Opens the file that follows the open one. A slow reader may be several rotations behind.
    fn next_file(&self) -> io::Result<Option<LogFile>> {
        let Some(live) = if_present(files::open_regular(&self.path))? else { return Ok(None) };
        let inode = Some(live.metadata()?.ino());
        if inode == self.file.inode {
            return Ok(None);
        }
        for older in super::rotated_logs::list(&self.path)?.iter().filter(|_| self.file.first_record_time.is_some()) {
            let opened = older.open()?.map(|text| LogFile::new(text, None)).transpose()?;
            if let Some(next) = opened.filter(|one| one.first_record_time > self.file.first_record_time) {
                return Ok(Some(next));
            }
        }
        // While the new file is empty, the runtime may still be writing to the old one.
        let mut live = LogFile::new(Box::new(BufReader::new(live)), inode)?;
        let is_new = match live.first_record_time {
            Some(time) => Some(time) != self.file.first_record_time,
            // Docker puts the time at the end of a record, which may lie beyond the buffer.
            None => live.text.fill_buf()?.starts_with(b"{"),
        };
        Ok(is_new.then_some(live))
    }
}

/// Returns the offset at which the last `records` whole records begin.
fn start_of_last(file: &File, records: u64) -> io::Result<u64> {
    let mut newlines_left = records.saturating_add(1);
    let mut end = file.metadata()?.len();
    while end > 0 {
        let start = end.saturating_sub(CHUNK as u64);
        let mut block = vec![0; (end - start) as usize];
        file.read_exact_at(&mut block, start)?;
        for (offset, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            newlines_left -= 1;
            if newlines_left == 0 {
                return Ok(start + offset as u64 + 1);
            }
        }
        end = start;
    }
    Ok(0)
}

/// Returns the end of a log, at most `lines` lines and `bytes` bytes of it.
pub fn read_tail(path: &Path, lines: u64, bytes: usize) -> io::Result<Vec<u8>> {
    let mut reader = Reader::open(path, Options { tail_lines: Some(lines), ..Options::default() })?;
    let mut tail = Vec::new();
    loop {
        let chunk = reader.read()?;
        if chunk.is_empty() {
            return Ok(tail);
        }
        tail.extend(chunk);
        tail.drain(..tail.len().saturating_sub(bytes));
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LOG: &str = "2026-01-01T00:00:01.5Z stdout F one\nrubbish\n2026-01-01T01:00:02+01:00 stderr P tw\n\
        2026-01-01T00:00:03Z stderr F o\n2026-01-01T00:00:04Z stdout F \n2026-01-01T00:00:05Z stdout F hal";

    fn text(reader: &mut Reader) -> String {
        String::from_utf8(reader.read().unwrap()).unwrap()
    }

    #[test]
    fn every_option_narrows_the_text() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, LOG).unwrap();
        let read = |options| text(&mut Reader::open(file.path(), options).unwrap());
        assert_eq!(read(Options::default()), "one\ntwo\n\n");
        assert_eq!(read(Options { tail_lines: Some(3), ..Options::default() }), "two\n\n");
        assert_eq!(read(Options { tail_lines: Some(0), ..Options::default() }), "");
        assert_eq!(read(Options { limit_bytes: Some(5), ..Options::default() }), "one\nt");
        assert_eq!(
            read(Options { since: "2026-01-01T00:00:02Z".parse().ok(), timestamps: true, ..Options::default() }),
            "2026-01-01T00:00:02.000000000Z two\n2026-01-01T00:00:04.000000000Z \n"
        );
        assert_eq!(read_tail(file.path(), 80, 4).unwrap(), b"wo\n\n");
    }

    #[test]
    fn a_follower_loses_nothing_to_a_half_record_or_a_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("0.log");
        let mut old = File::create(&path).unwrap();
        old.write_all(LOG.as_bytes()).unwrap();
        let mut reader = Reader::open(&path, Options::default()).unwrap();
        assert_eq!(text(&mut reader), "one\ntwo\n\n");
        fs::rename(&path, dir.path().join("0.log.1")).unwrap();
        old.write_all(b"f\n").unwrap();
        fs::write(&path, "2026-01-01T00:00:06Z stdout F new\n").unwrap();
        assert_eq!(text(&mut reader), "half\nnew\n");
    }

    #[test]
    fn dockers_log_is_read_through_its_link_and_across_its_rotation() {
        let dir = tempfile::tempdir().unwrap();
        let id = "ab".repeat(32);
        let target = dir.path().join(format!("{id}/{id}-json.log"));
        let link = dir.path().join("0.log");
        let record = |text: &str, second| {
            format!(r#"{{"log":"{text}","stream":"stdout","time":"2026-01-01T00:00:0{second}.5Z"}}"#) + "\n"
        };
        fs::create_dir(target.parent().unwrap()).unwrap();
        fs::write(&target, [record(r"\u003ca\u003e\n", 1), record("tw", 2), record(r"o\n", 3)].concat()).unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let options = Options { since: "2026-01-01T00:00:02Z".parse().ok(), timestamps: true, ..Options::default() };
        assert_eq!(text(&mut Reader::open(&link, options).unwrap()), "2026-01-01T00:00:02.500000000Z two\n");

        let mut reader = Reader::open(&link, Options::default()).unwrap();
        assert_eq!(text(&mut reader), "<a>\ntwo\n");
        let long = "x".repeat(16 << 10);
        fs::rename(&target, target.with_added_extension("1")).unwrap();
        fs::write(&target, record(&long, 4)).unwrap();
        assert_eq!(text(&mut reader), long);

        fs::remove_file(&link).unwrap();
        std::os::unix::fs::symlink(target.with_added_extension("1"), &link).unwrap();
        assert!(Reader::open(&link, Options::default()).is_err(), "any other link is refused");
    }

    #[test]
    fn an_oversized_record_arrives_whole() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let line = "x".repeat(3 << 20) + "\n";
        fs::write(&file, format!("2026-01-01T00:00:01Z stdout F {line}")).unwrap();
        assert_eq!(read_tail(file.path(), 1, usize::MAX).unwrap(), line.as_bytes());
    }

    /// Overwrites some bytes, each at a position that wraps around.
    fn mutated(mut bytes: Vec<u8>, edits: &[(usize, u8)]) -> Vec<u8> {
        let length = bytes.len();
        edits.iter().for_each(|(position, byte)| bytes[position % length] = *byte);
        bytes
    }

    fn read_to_end(reader: &mut Reader) -> Vec<u8> {
        std::iter::repeat_with(|| reader.read().unwrap()).take_while(|chunk| !chunk.is_empty()).flatten().collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(12),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_a_follower_gets_the_text_wherever_writes_are_cut(
            records in vec((any::<bool>(), "[^\n]{0,12}"), 0..8),
            write_size in 1..200usize,
        ) {
            let mut log = String::new();
            let mut wanted = String::new();
            for (is_partial, content) in records {
                let (tag, end) = if is_partial { ("P", "") } else { ("F", "\n") };
                log += &format!("2026-01-01T00:00:01Z stdout {tag} {content}\n");
                wanted += &format!("{content}{end}");
            }
            let mut file = tempfile::NamedTempFile::new().unwrap();
            let mut reader = Reader::open(file.path(), Options::default()).unwrap();
            let mut followed = Vec::new();
            for piece in log.as_bytes().chunks(write_size) {
                file.write_all(piece).unwrap();
                followed.extend(read_to_end(&mut reader));
            }
            prop_assert_eq!(followed, wanted.as_bytes());
        }

        #[test]
        fn fuzz_limits_and_tails_of_a_damaged_log_are_parts_of_its_text(
            edits in vec((any::<usize>(), any::<u8>()), 0..6),
            arbitrary in vec(any::<u8>(), 0..200),
            limit in 0..20usize,
            lines in 0..8u64,
        ) {
            let file = tempfile::NamedTempFile::new().unwrap();
            for log in [mutated(LOG.into(), &edits), arbitrary] {
                fs::write(&file, &log).unwrap();
                let read = |options| read_to_end(&mut Reader::open(file.path(), options).unwrap());
                let whole = read(Options::default());
                prop_assert!(whole.len() <= log.len());
                let limited = read(Options { limit_bytes: Some(limit as u64), ..Options::default() });
                prop_assert_eq!(&limited[..], &whole[..limit.min(whole.len())]);
                let end = read_tail(file.path(), lines, limit).unwrap();
                prop_assert!(whole.ends_with(&end) && end.len() <= limit);
                prop_assert!(end.iter().filter(|byte| **byte == b'\n').count() as u64 <= lines);
            }
        }
    }
}
