//! Whether a manifest still says what it said when the kubelet started its pod.
//!
//! The files' times answer that for most. A file that is newer than its pod may only have been touched, so it is
//! compared with what the kubelet has left: the spec in the mirror pod, and the labels and annotations on the sandbox.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelet_host::blocking;
use keelet_model::{MIRROR_ANNOTATION, Pod, Source};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::{MANIFEST_ANNOTATION, SourceInputs};
use crate::client::ApiClient;
use crate::flow_control::BackOff;
use crate::{client, runtime};

/// A static pod as the kubelet has started it.
pub struct Started {
    pub uid: String,
    pub at: Timestamp,
}

#[derive(Debug, PartialEq)]
enum FileState {
    Older,
    /// The file is older than the pod, but a directory or a link on its path may have been exchanged since.
    MaybeExchanged,
    Newer,
}

/// Without evidence by `deadline`, a newer file counts as edited: a needless restart does less harm than a lost edit.
pub async fn is_edited(inputs: &SourceInputs, pod: &Pod, started: &Started, deadline: Instant) -> bool {
    let file = pod.meta.annotations.get(MANIFEST_ANNOTATION).filter(|_| pod.source == Source::File).map(PathBuf::from);
    let since = started.at;
    let state = blocking(move || state_of(&file?, since)).await.unwrap_or(FileState::Newer);
    if state == FileState::Older {
        return false;
    }
    let sandboxes = runtime::with_retries(|| inputs.runtime.list_sandboxes(Some(&started.uid))).await;
    if let Some(sandbox) = sandboxes.iter().max_by_key(|sandbox| sandbox.created_at)
        && !(are_same(&sandbox.labels, &pod.meta.labels) && are_same(&sandbox.annotations, &pod.meta.annotations))
    {
        return true;
    }
    let compared = timeout_at(deadline, differs_from_mirror(&inputs.api, pod, &started.uid)).await;
    compared.ok().flatten().unwrap_or_else(|| {
        warn!(%pod, "there is no mirror pod to compare a manifest with, so the time of its file decides");
        state == FileState::Newer
    })
}

/// Leaves out what the node agent or the runtime adds.
fn are_same(one: &BTreeMap<String, String>, other: &BTreeMap<String, String>) -> bool {
    let is_users = |(key, _): &(&String, &String)| {
        !["io.kubernetes.", "kubernetes.io/config.", "keelet.io/"].iter().any(|prefix| key.starts_with(prefix))
    };
    one.iter().filter(is_users).eq(other.iter().filter(is_users))
}

/// `None` if there is no such mirror pod, or the API server refuses the comparison.
async fn differs_from_mirror(api: &ApiClient, pod: &Pod, uid: &str) -> Option<bool> {
    let mut back_off = BackOff::for_api();
    while !api.is_standalone() {
        match compare_with_mirror(api, pod, uid).await {
            Err(error) if error.is_transient() => back_off.wait().await,
            outcome => return outcome.ok().flatten(),
        }
    }
    None
}

/// A dry run gives the manifest the defaults and the admission changes that the mirror pod has been given.
async fn compare_with_mirror(api: &ApiClient, pod: &Pod, uid: &str) -> Result<Option<bool>, client::Error> {
    let mirror: Value = api.get(&pod.api_path()).await?;
    let metadata = &mirror["metadata"];
    if metadata["annotations"][MIRROR_ANNOTATION] != uid {
        return Ok(None);
    }
    let mut annotations = pod.meta.annotations.clone();
    annotations.insert(MIRROR_ANNOTATION.into(), uid.into());
    let candidate = json!({
        "metadata": {
            "generateName": format!("{}-", pod.meta.name),
            "labels": pod.meta.labels,
            "annotations": annotations,
            "ownerReferences": metadata["ownerReferences"],
        },
        "spec": pod.to_json()["spec"],
    });
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", pod.meta.namespace);
    let admitted: Value = api.create(&path, &candidate).await?;
    Ok(Some(admitted["spec"] != mirror["spec"]))
}

/// Goes by the inodes' change times, because `mv` keeps a file's own time. It blocks.
fn state_of(file: &Path, since: Timestamp) -> Option<FileState> {
    let is_newer = |facts: &Metadata| {
        i128::from(facts.ctime()) * 1_000_000_000 + i128::from(facts.ctime_nsec()) >= since.as_nanosecond()
    };
    if is_newer(&file.metadata().ok()?) || is_newer(&file.symlink_metadata().ok()?) {
        return Some(FileState::Newer);
    }
    // A new entry in a directory sets both of its times. A rename of the directory sets only the change time.
    let has_moved = |facts: &Metadata| {
        is_newer(facts)
            && (facts.is_symlink() || (facts.ctime(), facts.ctime_nsec()) != (facts.mtime(), facts.mtime_nsec()))
    };
    let resolved = file.canonicalize().ok()?;
    let mut on_the_way = file.ancestors().chain(resolved.ancestors());
    let is_in_doubt = on_the_way.any(|path| path.symlink_metadata().is_ok_and(|facts| has_moved(&facts)));
    Some(if is_in_doubt { FileState::MaybeExchanged } else { FileState::Older })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::thread::sleep;
    use std::time::Duration;

    use super::*;

    /// The kernel stamps files from a clock that can be one tick behind.
    fn now_between_ticks() -> Timestamp {
        sleep(Duration::from_millis(20));
        let now = Timestamp::now();
        sleep(Duration::from_millis(20));
        now
    }

    #[test]
    fn an_old_file_is_in_doubt_after_its_directory_was_exchanged() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        for dir in ["live", "staged"] {
            fs::create_dir(path(dir)).unwrap();
            fs::write(path(dir).join("p.yaml"), dir).unwrap();
        }
        std::os::unix::fs::symlink("live", path("link")).unwrap();
        let started = now_between_ticks();
        fs::write(path("live/other.yaml"), "").unwrap();
        assert_eq!(state_of(&path("link/p.yaml"), started), Some(FileState::Older));
        assert_eq!(state_of(&path("link/other.yaml"), started), Some(FileState::Newer));

        fs::rename(path("live"), path("former")).unwrap();
        fs::rename(path("staged"), path("live")).unwrap();
        assert_eq!(state_of(&path("live/p.yaml"), started), Some(FileState::MaybeExchanged));
        assert_eq!(state_of(&path("link/p.yaml"), started), Some(FileState::MaybeExchanged));
    }
}
