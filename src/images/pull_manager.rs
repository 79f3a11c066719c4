//! Keeps the records of the node's pulls correct through failures, cancellations and crashes.
//!
//! An intent is written before a pull. It is removed only once the pull's image has a record, or is known not to have
//! arrived. So a private image never passes for a preloaded one.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};

use keelet_host::blocking;
use tokio::sync::Mutex;

use super::pull_records::{CredentialSource, PullRecords, PulledRecord};
use crate::runtime;
use crate::runtime::{Runtime, cri};

/// Why the pull records could not be read or brought up to date.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot keep the record of image pulls: {0}")]
    Records(#[from] io::Error),
    #[error(transparent)]
    Runtime(#[from] runtime::Error),
}

/// A pull counts as under way until its guard is dropped.
pub struct PullGuard {
    _token: Arc<()>,
}

#[derive(Clone, Default)]
struct Intent {
    /// It has one strong reference for each `PullGuard` of this image name.
    pulls: Weak<()>,
    /// The id that the name stood for before the pull. It is unknown for the intents of an earlier process.
    image_before: Option<String>,
}

type Intents = BTreeMap<String, Intent>;

/// Owns the pull intents and the pulled records of the node.
pub struct PullManager {
    runtime: Runtime,
    records: PullRecords,
    /// The intents are keyed by image name. Their lock also keeps two writers of a record apart.
    intents: Arc<Mutex<Intents>>,
}

impl PullManager {
    /// Reads the intents that an earlier process has left, and changes nothing.
    pub fn new(root_dir: &Path, runtime: Runtime) -> io::Result<Self> {
        let records = PullRecords::new(root_dir);
        let names = records.intents()?.into_iter().filter(|name| !name.is_empty());
        let intents = names.map(|name| (name, Intent::default())).collect();
        Ok(Self { runtime, records, intents: Arc::new(Mutex::new(intents)) })
    }

    /// Returns what is known of an image's pulls, or `None` if the image is preloaded.
    pub async fn record_of(&self, image_id: &str) -> Result<Option<PulledRecord>, Error> {
        // The intents are read first, because a pull that ends now writes its record before it removes its intent.
        let is_candidate = |(_, intent): &(&String, &Intent)| intent.image_before.as_deref() != Some(image_id);
        let names: Vec<String> =
            self.intents.lock().await.iter().filter(is_candidate).map(|(name, _)| name.clone()).collect();
        let id = image_id.to_owned();
        if let Some(record) = self.on_disk(move |records| records.pulled(&id)).await? {
            return Ok(Some(record));
        }
        for name in names {
            if self.id_of(&name).await?.as_deref() == Some(image_id) {
                return Ok(Some(PulledRecord::default()));
            }
        }
        Ok(None)
    }

    /// Writes the intent. It has to be called before the runtime is asked for the image.
    pub async fn begin_pull(&self, name: &str) -> Result<PullGuard, Error> {
        let image_before = self.id_of(name).await?;
        let name = name.to_owned();
        self.write(move |records, intents| {
            match (intents.get(&name), &image_before) {
                (None, _) => records.write_intent(&name)?,
                // An earlier pull may have brought this image, and the new pull can move the name to another one.
                (Some(earlier), Some(id)) if earlier.image_before.as_ref() != Some(id) => {
                    records.add_pulled(id, None)?
                }
                (Some(_), _) => {}
            }
            let intent = intents.entry(name).or_insert(Intent { image_before, pulls: Weak::new() });
            let token = intent.pulls.upgrade().unwrap_or_default();
            intent.pulls = Arc::downgrade(&token);
            Ok(PullGuard { _token: token })
        })
        .await
    }

    /// Records that these credentials give access to an image.
    pub async fn record_credentials(
        &self,
        image_id: &str,
        repository: &str,
        source: CredentialSource,
    ) -> Result<(), Error> {
        let image_id = image_id.to_owned();
        let repository = repository.to_owned();
        self.write(move |records, _| records.add_pulled(&image_id, Some((repository, source)))).await
    }

    /// Removes the intents of pulls that are over. An image that one of them may have brought gets a record.
    pub async fn remove_finished_intents(&self) -> Result<(), Error> {
        let is_finished = |(_, intent): &(&String, &Intent)| intent.pulls.strong_count() == 0;
        let finished: Intents = {
            let intents = self.intents.lock().await;
            intents.iter().filter(is_finished).map(|(name, intent)| (name.clone(), intent.clone())).collect()
        };
        for (name, seen) in finished {
            let arrived = self.id_of(&name).await?.filter(|id| seen.image_before.as_ref() != Some(id));
            self.write(move |records, intents| {
                if let Some(image_id) = arrived {
                    records.add_pulled(&image_id, None)?;
                }
                // Another pull of that name may have begun since, and then the intent is that one's.
                if intents.get(&name).is_some_and(|intent| intent.pulls.ptr_eq(&seen.pulls)) {
                    records.remove_intent(&name)?;
                    intents.remove(&name);
                }
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    /// Removes the records of images that the runtime no longer has.
    pub async fn prune(&self) -> Result<(), Error> {
        self.remove_finished_intents().await?;
        let recorded = self.on_disk(PullRecords::pulled_images).await?;
        let present: BTreeSet<String> = self.runtime.images().await?.into_iter().map(|image| image.id).collect();
        for image_id in recorded.into_iter().filter(|id| !id.is_empty() && !present.contains(id)) {
            // With the lock held and no pull under way, the image cannot return between this check and the removal.
            let intents = self.intents.lock().await;
            if intents.is_empty() && self.id_of(&image_id).await?.is_none() {
                self.on_disk(move |records| records.remove_pulled(&image_id)).await?;
            }
        }
        Ok(())
    }

    async fn id_of(&self, name: &str) -> Result<Option<String>, runtime::Error> {
        let found = self.runtime.image_status(cri::ImageSpec { image: name.into(), ..Default::default() }).await?;
        Ok(found.map(|image| image.id))
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&PullRecords) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let records = self.records.clone();
        Ok(blocking(move || work(&records)).await?)
    }

    /// Runs `work` with the lock on the intents. Both continue even if the caller is cancelled.
    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&PullRecords, &mut Intents) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let mut intents = self.intents.clone().lock_owned().await;
        self.on_disk(move |records| work(records, &mut intents)).await
    }
}
