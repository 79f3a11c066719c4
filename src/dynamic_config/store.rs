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

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Assigned {
    pub checkpoint: Checkpoint,
    pub standing: Standing,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "state", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Standing {
    /// Nothing speaks against it.
    Clear,
    /// A process has begun a trial in this boot of the machine, and has not ended in order.
    OnTrial { boot_id: String },
    /// It failed, but so did its fallback. It gets a new trial once that runs again.
    Postponed,
    /// For good, until the assignment changes.
    RolledBack { cause: String, is_announced: bool },
}

/// Where the records lie. Tests put a failing one here.
pub trait Disk {
    /// `None` removes the record.
    fn put(&mut self, name: &str, content: Option<&[u8]>) -> io::Result<()>;
}

pub struct Directory {
    path: PathBuf,
    handle: File,
}

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        let path = std::path::absolute(path)?;
        files::make_dirs(&path, 0o700)?;
        Ok(Self { handle: File::open(&path).on("open", &path)?, path })
    }

    /// A second process would take the first one's trial for a crash.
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

#[derive(Default)]
pub struct Records {
    pub assigned: Option<Assigned>,
    pub last_known_good: Option<Checkpoint>,
    /// The files that could not be read, and why. They count as absent.
    pub damaged: Vec<(PathBuf, io::Error)>,
    /// A checkpoint that this process found it cannot start on, and why. It is not stored, so the next one tries again.
    pub unfit: Option<(Checkpoint, String)>,
}

impl Records {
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

/// The records, changed on disk first and then here.
pub struct Store {
    pub records: Records,
    disk: Box<dyn Disk>,
}

impl Store {
    pub fn new(records: Records, disk: impl Disk + 'static) -> Self {
        for (path, _) in &records.damaged {
            // If this fails, the next write replaces the file.
            fs::rename(path, path.with_added_extension("damaged")).ok();
        }
        Self { records, disk: Box::new(disk) }
    }

    pub fn set_assigned(&mut self, next: Option<Assigned>) -> io::Result<()> {
        replace(&mut *self.disk, ASSIGNED, &mut self.records.assigned, next)
    }

    pub fn set_last_known_good(&mut self, next: Option<Checkpoint>) -> io::Result<()> {
        replace(&mut *self.disk, LAST_KNOWN_GOOD, &mut self.records.last_known_good, next)
    }

    pub fn set_standing(&mut self, standing: Standing) -> io::Result<()> {
        self.set_assigned(self.records.assigned.clone().map(|assigned| Assigned { standing, ..assigned }))
    }

    /// Holds for this process even on a full disk. The record of the unfinished trial then tells the next one.
    pub fn roll_back(&mut self, cause: String) {
        let standing = Standing::RolledBack { cause, is_announced: false };
        if self.set_standing(standing.clone()).is_err()
            && let Some(assigned) = &mut self.records.assigned
        {
            assigned.standing = standing;
        }
    }
}

fn replace<T: PartialEq + Serialize>(
    disk: &mut dyn Disk,
    name: &str,
    held: &mut Option<T>,
    next: Option<T>,
) -> io::Result<()> {
    if *held != next {
        let content = next.as_ref().map(|record| format!("{:#}\n", json!({"format": FORMAT, "record": record})));
        disk.put(name, content.as_ref().map(String::as_bytes))?;
        *held = next;
    }
    Ok(())
}
