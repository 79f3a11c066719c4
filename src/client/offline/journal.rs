//! One watch's objects on disk: a list, followed by the changes since. A line is `NAMESPACE/NAME JSON`, and one
//! without JSON is a deletion. All of it blocks.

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

pub struct Journal {
    path: PathBuf,
    /// How many changes may follow before the file is written anew. `None` while it does not follow the watch.
    room: Mutex<Option<usize>>,
}

#[derive(Default)]
pub struct Lines(String);

impl Lines {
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
        // In JSON, a line's end can only be white space.
        let json = if exists { object.get().replace('\n', " ") } else { String::new() };
        self.0 += &format!("{}/{} {json}\n", namespace.escape_debug(), name.escape_debug());
    }
}

impl Journal {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, room: Mutex::default() }
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// False after a failed write. Only a new list mends that.
    pub fn is_current(&self) -> bool {
        lock(&self.room).is_some()
    }

    /// `None` if the file is missing or damaged. The next list replaces it.
    pub fn read<T: DeserializeOwned>(&self) -> Option<Vec<T>> {
        let read = |text: String| standing(&text)?.values().map(|json| Ok(serde_json::from_str(json)?)).collect();
        let objects: io::Result<_> = fs::read_to_string(&self.path).and_then(read);
        objects.on("read", &self.path).inspect_err(|error| warn!(%error, "cannot use an offline copy")).ok()
    }

    pub fn replace(&self, list: &Lines) {
        let mut room = lock(&self.room);
        *room = self.or_discard(self.write(&list.0));
    }

    pub fn append(&self, change: &Lines) {
        let mut room = lock(&self.room);
        let outcome = match *room {
            None => return,
            // So a watch of one object never holds an earlier version of it.
            Some(..=1) => self.compact_with(change),
            Some(left) => File::options().append(true).open(&self.path).and_then(|mut file| {
                file.write_all(change.0.as_bytes())?;
                file.sync_data().map(|()| left - 1)
            }),
        };
        *room = self.or_discard(outcome);
    }

    fn compact_with(&self, change: &Lines) -> io::Result<usize> {
        let text = fs::read_to_string(&self.path)? + &change.0;
        self.write(&standing(&text)?.iter().flat_map(|(name, json)| [name, " ", json, "\n"]).collect::<String>())
    }

    fn write(&self, text: &str) -> io::Result<usize> {
        files::write_durably(&self.path, text.as_bytes(), 0o600).map(|()| text.lines().count())
    }

    /// A copy that has missed a change could bring a deleted pod back.
    fn or_discard(&self, outcome: io::Result<usize>) -> Option<usize> {
        if let Err(error) = &outcome {
            warn!(file = %self.path.display(), %error, "cannot keep a copy for an offline start");
            files::remove_file(&self.path).ok();
        }
        outcome.ok()
    }
}

/// Each object's last version, by name. A last line without its end was cut short, and never acted on.
fn standing(text: &str) -> io::Result<BTreeMap<&str, &str>> {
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
}
