//! The two records under `--dynamic-config-dir`. Each step of a change replaces or removes one whole file.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{fs, io};

use keelet_host::{IoContext, files, if_present};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::checkpoint::Checkpoint;

const FORMAT: u32 = 1;
const ASSIGNED: &str = "assigned.json";
const LAST_KNOWN_GOOD: &str = "last-known-good.json";

/// The record in `assigned.json`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Assignment {
    pub checkpoint: Checkpoint,
    #[serde(rename = "standing")]
    pub trial_state: TrialState,
}

/// Where the assigned checkpoint is in its trial.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "state", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum TrialState {
    /// No trial is running and none has failed: it has yet to begin one, or has passed it.
    #[serde(rename = "clear")]
    Idle,
    /// A process has begun a trial in this boot of the machine, and has not ended in order.
    OnTrial { boot_id: String },
    /// It failed, but so did its fallback. It gets a new trial once the fallback runs again.
    Postponed,
    /// It failed, and gets no new trial until the assignment changes. `is_announced` says that the event was recorded.
    RolledBack { cause: String, is_announced: bool },
}

/// Where the records are written. Tests put a failing one here.
pub trait Disk {
    /// Replaces the record durably. A `content` of `None` removes it.
    fn put(&mut self, name: &str, content: Option<&[u8]>) -> io::Result<()>;
}

/// The directory that `--dynamic-config-dir` names.
pub struct Directory {
    path: PathBuf,
    handle: File,
}

impl Directory {
    /// Creates the directory if it is missing.
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        files::make_dirs(&path, 0o700)?;
        Ok(Self { handle: File::open(&path).on("open", &path)?, path })
    }

    /// Keeps out a second process, which would take the first one's trial for a crash.
    pub fn lock(self) -> io::Result<Self> {
        self.handle.try_lock().map_err(|_| io::Error::other("another keelet is using it")).on("lock", &self.path)?;
        Ok(self)
    }
}

impl Disk for Directory {
    fn put(&mut self, name: &str, content: Option<&[u8]>) -> io::Result<()> {
        let file = self.path.join(name);
        match content {
            Some(content) => {
                files::make_dirs(&self.path, 0o700).and_then(|()| files::write_durably(&file, content, 0o600))
            }
            None => files::remove_file(&file).and_then(|()| self.handle.sync_all()),
        }
    }
}

/// The content of the directory, in memory.
#[derive(Default)]
pub struct Records {
    pub assigned: Option<Assignment>,
    pub last_known_good: Option<Checkpoint>,
    /// The files that could not be read, and why. They count as absent.
    pub damaged: Vec<(PathBuf, io::Error)>,
    /// This is not stored, so the next process checks again.
    pub failed_preflight: Option<FailedPreflight>,
}

/// A checkpoint that this process has found it cannot start on.
pub struct FailedPreflight {
    pub checkpoint: Checkpoint,
    pub cause: String,
}

impl Records {
    /// Reads both records, and changes nothing on disk.
    pub fn read(dir: &Path) -> Self {
        let mut records = Self::default();
        records.assigned = records.read_one(dir.join(ASSIGNED));
        records.last_known_good = records.read_one(dir.join(LAST_KNOWN_GOOD));
        records
    }

    fn read_one<T: DeserializeOwned>(&mut self, path: PathBuf) -> Option<T> {
        let decode = |bytes: Vec<u8>| {
            let mut file: Value = serde_json::from_slice(&bytes)?;
            if file["format"] != FORMAT {
                return Err(io::Error::other(format!("it is not in format {FORMAT}")));
            }
            Ok(serde_json::from_value(file["record"].take())?)
        };
        if_present(fs::read(&path).and_then(decode)).unwrap_or_else(|error| {
            self.damaged.push((path, error));
            None
        })
    }
}

/// Changes the records, first on disk and then in memory.
pub struct Store {
    pub records: Records,
    disk: Box<dyn Disk>,
}

impl Store {
    /// Renames each damaged file to `NAME.damaged`, where an operator can inspect it.
    pub fn new(records: Records, disk: impl Disk + 'static) -> Self {
        for (path, _) in &records.damaged {
            // If this fails, the next write replaces the file.
            fs::rename(path, path.with_added_extension("damaged")).ok();
        }
        Self { records, disk: Box::new(disk) }
    }

    pub fn set_assigned(&mut self, next: Option<Assignment>) -> io::Result<()> {
        replace(&mut *self.disk, ASSIGNED, &mut self.records.assigned, next)
    }

    pub fn set_last_known_good(&mut self, next: Option<Checkpoint>) -> io::Result<()> {
        replace(&mut *self.disk, LAST_KNOWN_GOOD, &mut self.records.last_known_good, next)
    }

    pub fn set_trial_state(&mut self, trial_state: TrialState) -> io::Result<()> {
        self.set_assigned(self.records.assigned.clone().map(|assigned| Assignment { trial_state, ..assigned }))
    }

    /// Takes effect in this process even if the disk is full. The next one then finds an unfinished trial, and rolls
    /// back.
    pub fn roll_back(&mut self, cause: String) {
        let trial_state = TrialState::RolledBack { cause, is_announced: false };
        let written = self.set_trial_state(trial_state.clone());
        if written.is_err()
            && let Some(assigned) = &mut self.records.assigned
        {
            assigned.trial_state = trial_state;
        }
    }
}

/// Writes `next` unless it equals `current`, which changes only after the write has succeeded.
fn replace<T: PartialEq + Serialize>(
    disk: &mut dyn Disk,
    name: &str,
    current: &mut Option<T>,
    next: Option<T>,
) -> io::Result<()> {
    if *current != next {
        let content = next.as_ref().map(|record| format!("{:#}\n", json!({"format": FORMAT, "record": record})));
        disk.put(name, content.as_ref().map(String::as_bytes))?;
        *current = next;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assignment_keeps_its_stored_names() {
        let source = json!({"name": "c", "uid": "u", "resourceVersion": "1"});
        for (stored, state) in [
            (json!({"state": "clear"}), TrialState::Idle),
            (json!({"state": "onTrial", "bootId": "b"}), TrialState::OnTrial { boot_id: "b".into() }),
            (json!({"state": "postponed"}), TrialState::Postponed),
            (
                json!({"state": "rolledBack", "cause": "x", "isAnnounced": true}),
                TrialState::RolledBack { cause: "x".into(), is_announced: true },
            ),
        ] {
            let record = json!({"checkpoint": {"source": source, "kubelet": "k", "proxy": "p"}, "standing": stored});
            let assignment = Assignment::deserialize(&record).unwrap();
            assert_eq!(assignment.trial_state, state);
            assert_eq!(json!(assignment), record);
        }
    }
}
