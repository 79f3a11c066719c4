//! Whether a manifest still says what it said when the kubelet started its pod.
//!
//! The files' times answer that for most. A file that is newer than its pod may only have been touched, so it is
//! compared with what the kubelet has left: the spec in the mirror pod, and the labels and annotations on the sandbox.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core_v1;
use keelet_host::blocking;
use keelet_model::{CONFIG_MIRROR_ANNOTATION, Pod, PodSource};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::inputs::SourceInputs;
use crate::client::{ApiClient, resource_path};
use crate::flow_control::BackOff;
use crate::runtime::labels::MANIFEST_ANNOTATION;
use crate::{client, runtime};

/// A static pod that the kubelet has started.
pub struct KubeletPod {
    pub uid: String,
    pub started_at: Timestamp,
}

/// How the time of a manifest file compares with the start of its pod.
#[derive(Debug, PartialEq)]
enum FileState {
    Older,
    /// The file is older than the pod, but a directory or a link on its path may have been exchanged since.
    MaybeExchanged,
    Newer,
}

/// Without evidence by `deadline`, a newer file counts as changed: a needless restart does less harm than a lost edit.
pub async fn has_changed(inputs: &SourceInputs, pod: &Pod, kubelet_pod: &KubeletPod, deadline: Instant) -> bool {
    let file =
        pod.meta.annotations.get(MANIFEST_ANNOTATION).filter(|_| pod.source == PodSource::File).map(PathBuf::from);
    let since = kubelet_pod.started_at;
    let state = blocking(move || state_of(&file?, since)).await.unwrap_or(FileState::Newer);
    if state == FileState::Older {
        return false;
    }
    let sandboxes = runtime::with_retries(|| inputs.runtime.list_sandboxes(Some(&kubelet_pod.uid))).await;
    if let Some(sandbox) = sandboxes.iter().max_by_key(|sandbox| sandbox.created_at)
        && !(are_same(&sandbox.labels, &pod.meta.labels) && are_same(&sandbox.annotations, &pod.meta.annotations))
    {
        return true;
    }
    let compared = timeout_at(deadline, differs_from_mirror(&inputs.api, pod, &kubelet_pod.uid)).await;
    compared.ok().flatten().unwrap_or_else(|| {
        warn!(%pod, "there is no mirror pod to compare a manifest with, so the time of its file decides");
        state == FileState::Newer
    })
}

/// Compares labels or annotations, without those that the node agent or the runtime adds.
fn are_same(one: &BTreeMap<String, String>, other: &BTreeMap<String, String>) -> bool {
    let is_set_by_user = |(key, _): &(&String, &String)| {
        !["io.kubernetes.", "kubernetes.io/config.", "keelet.io/"].iter().any(|prefix| key.starts_with(prefix))
    };
    one.iter().filter(is_set_by_user).eq(other.iter().filter(is_set_by_user))
}

/// Returns `None` if there is no such mirror pod, or the API server refuses the comparison.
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
    if metadata["annotations"][CONFIG_MIRROR_ANNOTATION] != uid {
        return Ok(None);
    }
    let mut annotations = pod.meta.annotations.clone();
    annotations.insert(CONFIG_MIRROR_ANNOTATION.into(), uid.into());
    let candidate = json!({
        "metadata": {
            "generateName": format!("{}-", pod.meta.name),
            "labels": pod.meta.labels,
            "annotations": annotations,
            "ownerReferences": metadata["ownerReferences"],
        },
        "spec": pod.to_json()["spec"],
    });
    let path = resource_path::namespaced_collection::<core_v1::Pod>(&pod.meta.namespace) + "?dryRun=All";
    let admitted: Value = api.create(&path, &candidate).await?;
    Ok(Some(admitted["spec"] != mirror["spec"]))
}

/// Compares the inodes' change times, because `mv` keeps a file's modification time. It blocks.
fn state_of(file: &Path, since: Timestamp) -> Option<FileState> {
    let is_newer = |metadata: &Metadata| {
        i128::from(metadata.ctime()) * 1_000_000_000 + i128::from(metadata.ctime_nsec()) >= since.as_nanosecond()
    };
    if is_newer(&file.metadata().ok()?) || is_newer(&file.symlink_metadata().ok()?) {
        return Some(FileState::Newer);
    }
    // A new entry in a directory sets both of its times. A rename of the directory sets only the change time.
    let has_moved = |metadata: &Metadata| {
        is_newer(metadata)
            && (metadata.is_symlink()
                || (metadata.ctime(), metadata.ctime_nsec()) != (metadata.mtime(), metadata.mtime_nsec()))
    };
    let resolved = file.canonicalize().ok()?;
    let mut ancestors = file.ancestors().chain(resolved.ancestors());
    let may_be_exchanged = ancestors.any(|path| path.symlink_metadata().is_ok_and(|metadata| has_moved(&metadata)));
    Some(if may_be_exchanged { FileState::MaybeExchanged } else { FileState::Older })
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
