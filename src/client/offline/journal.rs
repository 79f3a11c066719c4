//! Keeps one reflector's objects on disk, as a list followed by the changes since.
//!
//! Each line is `NAMESPACE/NAME JSON`, and a line without JSON is a deletion. Every function of a [`Journal`] may
//! block.

use crate::problems::Problem;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;
use std::{fs, io};

use keelet_host::{IoContext, files, lock};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tracing::warn;

/// One journal file. It is compacted as it grows, and removed if a write fails.
pub struct Journal {
    path: PathBuf,
    /// How many changes may be appended before the file is compacted. This is `None` while the file is out of date.
    appends_left: Mutex<Option<usize>>,
}

/// Encoded lines that have yet to be written.
#[derive(Default)]
pub struct Lines(String);

impl Lines {
    /// Adds the line for an object, or for its deletion unless it `exists`.
    pub fn push(&mut self, object: &RawValue, exists: bool) {
        #[derive(Default, Deserialize)]
        struct Named {
            metadata: Name,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Name {
            namespace: String,
            name: String,
        }

        let Name { namespace, name } = serde_json::from_str::<Named>(object.get()).unwrap_or_default().metadata;
        // In JSON, a raw newline can only be white space, so a space can replace it.
        let json = if exists { object.get().replace('\n', " ") } else { String::new() };
        self.0 += &format!("{}/{} {json}\n", namespace.escape_debug(), name.escape_debug());
    }
}

impl Journal {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, appends_left: Mutex::default() }
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Whether the file has every change. After a failed write, only a new list makes it so again.
    pub fn is_current(&self) -> bool {
        lock(&self.appends_left).is_some()
    }

    /// Returns `None` if the file is missing or damaged. The next list replaces it.
    pub fn read<T: DeserializeOwned>(&self) -> Option<Vec<T>> {
        let read = |text: String| replay(&text)?.values().map(|json| Ok(serde_json::from_str(json)?)).collect();
        let objects: io::Result<_> = fs::read_to_string(&self.path).and_then(read);
        objects.on("read", &self.path).inspect_err(|error| warn!(%error, "cannot use an offline copy")).ok()
    }

    pub fn replace(&self, list: &Lines) {
        let mut appends_left = lock(&self.appends_left);
        *appends_left = self.or_discard(self.write(&list.0));
    }

    pub fn append(&self, change: &Lines) {
        let mut appends_left = lock(&self.appends_left);
        let outcome = match *appends_left {
            None => return,
            // The last change compacts, so that the journal of a single object never keeps an earlier version of it.
            Some(..=1) => self.compact_with(change),
            Some(left) => File::options().append(true).open(&self.path).and_then(|mut file| {
                file.write_all(change.0.as_bytes())?;
                file.sync_data().map(|()| left - 1)
            }),
        };
        *appends_left = self.or_discard(outcome);
    }

    fn compact_with(&self, change: &Lines) -> io::Result<usize> {
        let text = fs::read_to_string(&self.path)? + &change.0;
        self.write(&replay(&text)?.iter().flat_map(|(name, json)| [name, " ", json, "\n"]).collect::<String>())
    }

    fn write(&self, text: &str) -> io::Result<usize> {
        files::write_durably(&self.path, text.as_bytes(), 0o600).map(|()| text.lines().count())
    }

    /// Removes the file if the write has failed, because a copy that has missed a change could bring a deleted pod
    /// back.
    fn or_discard(&self, outcome: io::Result<usize>) -> Option<usize> {
        Problem::StateNotSaved.set("a copy for an offline start", outcome.as_ref().err());
        if outcome.is_err() {
            files::remove_file(&self.path).ok();
        }
        outcome.ok()
    }
}

/// Returns each object's last version, keyed by name. A last line without its newline is ignored: its write was cut
/// short, so nothing has acted on it.
fn replay(text: &str) -> io::Result<BTreeMap<&str, &str>> {
    let mut objects = BTreeMap::new();
    for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        match line.split_once(' ').ok_or_else(|| io::Error::other("a line is damaged"))? {
            (name, "") => objects.remove(name),
            (name, json) => objects.insert(name, json),
        };
    }
    Ok(objects)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn line(name: u8, version: u32, exists: bool) -> (Value, Lines) {
        let object = json!({"metadata": {"name": name.to_string()}, "v": version});
        let mut lines = Lines::default();
        lines.push(&RawValue::from_string(format!("{object:#}")).unwrap(), exists);
        (object, lines)
    }

    #[test]
    fn it_follows_any_changes_and_stays_small() {
        let dir = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(7);
        let journal = Journal::new(dir.path().join("j"));
        let mut truth = BTreeMap::new();
        journal.replace(&Lines::default());
        for version in 0..100 {
            let name = random.u8(..6);
            let exists = random.u8(..4) > 0;
            let (object, lines) = line(name, version, exists);
            journal.append(&lines);
            drop(if exists { truth.insert(name, object) } else { truth.remove(&name) });
            assert_eq!(journal.read::<Value>().unwrap(), truth.values().cloned().collect::<Vec<_>>());
            assert!(fs::read_to_string(&journal.path).unwrap().lines().count() <= 12);
        }
    }

    #[test]
    fn a_torn_end_is_ignored_and_damage_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::new(dir.path().join("j"));
        let (object, Lines(whole)) = line(1, 1, true);
        for (rest, wanted) in [("/2 {\"meta", Some(vec![object])), ("/2 {\"meta\n", None), ("\0\0\n", None)] {
            fs::write(&journal.path, format!("{whole}{rest}")).unwrap();
            assert_eq!(journal.read::<Value>(), wanted, "{rest}");
        }
    }

    /// A change to the object of this namespace and name: its new content, or `None` for its deletion.
    type Change = (String, String, Option<String>);

    /// The API server allows no space or slash in a name. Any other character has to survive.
    fn changes() -> impl Strategy<Value = Vec<Change>> {
        vec(("[ab]?", "[ab\n\r\"\\\\é]{1,2}", proptest::option::of("(?s).{0,12}")), 1..12)
    }

    /// The journal's text after `changes`, and the objects that should be left.
    fn apply(changes: &[Change]) -> (String, Vec<String>) {
        let mut lines = Lines::default();
        let mut objects = BTreeMap::new();
        for (namespace, name, content) in changes {
            let object = json!({"metadata": {"namespace": namespace, "name": name}, "content": content});
            lines.push(&RawValue::from_string(format!("{object:#}")).unwrap(), content.is_some());
            objects.insert((namespace, name), content.is_some().then(|| object.to_string()));
        }
        (lines.0, sorted(objects.into_values().flatten()))
    }

    fn objects_in(text: &str) -> Vec<String> {
        let objects = replay(text).unwrap().into_values();
        sorted(objects.map(|json| serde_json::from_str::<Value>(json).unwrap().to_string()))
    }

    fn sorted(objects: impl Iterator<Item = String>) -> Vec<String> {
        let mut objects: Vec<_> = objects.collect();
        objects.sort();
        objects
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn fuzz_a_journal_that_is_cut_anywhere_holds_its_whole_lines(changes in changes(), end: Index) {
            let (text, objects) = apply(&changes);
            assert_eq!(text.matches('\n').count(), changes.len());
            assert_eq!(objects_in(&text), objects);

            let cut = &text[..text.floor_char_boundary(end.index(text.len()))];
            assert_eq!(objects_in(cut), apply(&changes[..cut.matches('\n').count()]).1);
        }

        #[test]
        fn fuzz_a_damaged_journal_gives_only_its_own_lines(
            changes in changes(),
            at: Index,
            noise in "(?s)[ \n]?.{0,8}",
        ) {
            let (mut damaged, _) = apply(&changes);
            damaged.insert_str(damaged.floor_char_boundary(at.index(damaged.len())), &noise);
            for text in [damaged, noise + "\n"] {
                let lines: Vec<_> = text.split_terminator('\n').collect();
                let objects = replay(&text);
                assert_eq!(objects.is_ok(), lines.iter().all(|line| line.contains(' ')));
                for (name, json) in objects.unwrap_or_default() {
                    assert!(!json.is_empty() && lines.contains(&format!("{name} {json}").as_str()));
                }
            }
        }
    }
}
