//! Reads the variable of a `fileKeyRef`. A container has written the file, so nothing about it is trusted.
//!
//! The format is the part of a shell's that needs no expansion: `KEY='value'`, blank lines, and comments.

use std::io::{self, Read};
use std::path::Path;

use keelet_host::files::tree;
use keelet_host::if_present;
use keelet_model::document;

/// This is more than the kernel lets a process have in one variable.
const MAX_BYTES: u64 = 1 << 20;

/// The texts name lines and never quote them, since the file may hold secrets.
#[derive(Debug, thiserror::Error)]
pub enum EnvFileError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is larger than 1 MiB")]
    TooLarge,
    #[error("line {line}: {problem}; write KEY='value'")]
    Syntax { line: usize, problem: &'static str },
}

/// Returns `None` if the volume has no such file, or the file no such key. This blocks.
pub fn read(volume: &Path, path: &Path, key: &str) -> Result<Option<String>, EnvFileError> {
    let Some(file) = if_present(tree::open_file_inside(volume, path))? else { return Ok(None) };
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(EnvFileError::TooLarge);
    }
    find(&document::text(&bytes)?.replace("\r\n", "\n"), key)
}

/// As in the kubelet, the first assignment of a key counts, and the lines after it are not read.
fn find(text: &str, key: &str) -> Result<Option<String>, EnvFileError> {
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let error =
            |problem| EnvFileError::Syntax { line: text[..text.len() - rest.len()].matches('\n').count() + 1, problem };
        let (line, after_line) = split_line(rest);
        if line.starts_with('#') {
            rest = after_line.trim_start();
            continue;
        }
        let (name, value) = line.split_once('=').ok_or_else(|| error("it has no '='"))?;
        if name.is_empty() || name.ends_with([' ', '\t']) {
            return Err(error("a name must stand right before '='"));
        }
        // A shell reads `KEY= word` as an empty value.
        let (value, after) = if value.is_empty() || value.starts_with([' ', '\t']) {
            ("", after_line)
        } else {
            let quoted =
                rest[name.len() + 1..].strip_prefix('\'').ok_or_else(|| error("the value is not in single quotes"))?;
            let (value, after) = quoted.split_once('\'').ok_or_else(|| error("the quote is not closed"))?;
            let (remark, after) = split_line(after);
            if !remark.trim().is_empty() && !remark.trim_start().starts_with('#') {
                return Err(error("only a comment may follow the closing quote"));
            }
            (value, after)
        };
        if name == key {
            return Ok(Some(value.into()));
        }
        rest = after.trim_start();
    }
    Ok(None)
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use proptest::prelude::*;

    use super::*;

    fn read_from(content: &[u8]) -> Result<Option<String>, String> {
        let volume = tempfile::tempdir().unwrap();
        std::fs::write(volume.path().join("env"), content).unwrap();
        read(volume.path(), "env".as_ref(), "KEY").map_err(|error| error.to_string())
    }

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let clean = "# a note\n\nOTHER='x\nKEY=y'\n  KEY='$a \"é\"\n#b' # why\nKEY='second'\n";
        let marked = format!("\u{feff}{clean}");
        let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for form in [clean.as_bytes(), marked.as_bytes(), clean.replace('\n', "\r\n").as_bytes(), &utf16] {
            assert_eq!(read_from(form), Ok(Some("$a \"é\"\n#b".into())));
        }
        assert_eq!([read_from(b"KEY=''"), read_from(b"KEY= 'x'")], [Ok(Some("".into())), Ok(Some("".into()))]);
        assert_eq!(read_from(b"KEYS='x'"), Ok(None));
    }

    #[test]
    fn a_mistake_is_named_by_its_line_and_not_quoted() {
        for (content, wanted) in [
            ("A='1\n2'\nKEY=secret", "line 3: the value is not in single quotes"),
            ("\nKEY='secret", "line 2: the quote is not closed"),
            ("KEY ='secret'", "line 1: a name must stand right before '='"),
            ("KEY='a'secret", "line 1: only a comment may follow"),
            ("secret", "line 1: it has no '='"),
        ] {
            let error = read_from(content.as_bytes()).unwrap_err();
            assert!(error.starts_with(wanted) && !error.contains("secret"), "{error}");
        }
        assert_eq!(read_from(&[b'#'; (1 << 20) + 1]), Err("it is larger than 1 MiB".into()));
    }

    #[test]
    fn only_a_regular_file_inside_the_volume_is_read() {
        let outside = tempfile::tempdir().unwrap();
        let volume = outside.path().join("volume");
        std::fs::create_dir(&volume).unwrap();
        std::fs::write(outside.path().join("host"), "KEY='host'").unwrap();
        std::fs::write(volume.join("real"), "KEY='pod'").unwrap();
        symlink("real", volume.join("near")).unwrap();
        symlink("../host", volume.join("far")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, volume.join("pipe"), rustix::fs::Mode::RWXU).unwrap();
        let read = |name: &str| read(&volume, name.as_ref(), "KEY").map_err(|error| error.to_string());
        assert_eq!([read("near"), read("no/such")], [Ok(Some("pod".into())), Ok(None)]);
        assert!(read("far").unwrap_err().contains("leads out of its volume"));
        assert!(read("pipe").unwrap_err().contains("not a regular file"));
        assert!(!volume.join("no").exists());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_a_value_reads_back_whatever_follows_it(value in "[^']{0,20}", noise in "[KEY='# \té\n]{0,20}") {
            prop_assert_eq!(find(&format!("KEY='{value}'\n{noise}"), "KEY").unwrap(), Some(value));
            if let Ok(Some(found)) = find(&noise, "KEY") {
                prop_assert!(noise.contains(&found));
            }
        }
    }
}
