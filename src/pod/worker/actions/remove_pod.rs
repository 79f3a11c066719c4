//! Removes what a terminated pod leaves on the node.

use std::io;
use std::path::Path;

use keelet_config::Paths;
use keelet_host::files::tree;
use keelet_host::{blocking, files};

use super::ActionRunner;
use crate::client::events::WaitReason;
use crate::runtime;

impl ActionRunner {
    pub async fn unprepare_claims(&self) {
        let managers = &self.runtime.generator.resource_managers;
        self.retry_until_done(WaitReason::Teardown, "the release of its ResourceClaims", || {
            managers.unprepare(&self.pod.meta.uid)
        })
        .await;
    }

    /// Tears down the pod's volumes and its cgroup.
    pub async fn release_resources(&self) {
        let runtime = &self.runtime;
        let uid = &self.pod.meta.uid;
        self.retry_until_done(WaitReason::Teardown, "the release of its volumes", || runtime.volumes.tear_down(uid))
            .await;
        self.retry_until_done(WaitReason::Teardown, "the removal of its cgroup", || {
            runtime.generator.cgroups.remove_pod(uid)
        })
        .await;
    }

    /// Removes the pod's containers, sandboxes and directory.
    pub async fn remove_pod(&self) {
        let runtime = &self.runtime.cri;
        let uid = &self.pod.meta.uid;
        let empty_runtime = || async {
            for container in runtime.list_containers(Some(uid)).await? {
                runtime.remove_container(&container.id).await?;
            }
            for sandbox in runtime.list_sandboxes(Some(uid)).await? {
                runtime.remove_sandbox(&sandbox.id).await?;
            }
            Ok::<_, runtime::Error>(())
        };
        self.retry_until_done(WaitReason::Teardown, "RemoveContainer and RemovePodSandbox", empty_runtime).await;
        let remove_files = || {
            let dir = self.runtime.generator.config.paths.pod(uid);
            blocking(move || tree::remove(&dir))
        };
        self.retry_until_done(WaitReason::Teardown, "the removal of its files", remove_files).await;
    }

    /// Logs that a crash leaves behind make their pod an orphan, which the next keelet removes.
    pub async fn remove_logs(&self) {
        let remove = || {
            let paths = self.runtime.generator.config.paths.clone();
            let uid = self.pod.meta.uid.clone();
            blocking(move || remove_logs(&paths, &uid))
        };
        self.retry_until_done(WaitReason::Teardown, "the removal of its logs", remove).await;
    }
}

/// Finds the logs by the UID alone, which is all that is known of some orphans.
fn remove_logs(paths: &Paths, uid: &str) -> io::Result<()> {
    let is_own = |name: &str| name.splitn(3, '_').nth(2) == Some(uid);
    let leads_here = |target: &Path| {
        target.strip_prefix(&paths.pod_logs).ok().and_then(|rest| rest.iter().next()?.to_str()).is_some_and(is_own)
    };
    for link in files::names_in(&paths.container_logs)?.iter().map(|name| paths.container_logs.join(name)) {
        if link.read_link().is_ok_and(|target| leads_here(&target)) {
            files::remove_file(&link)?;
        }
    }
    files::names_in(&paths.pod_logs)?
        .iter()
        .filter(|name| is_own(name))
        .try_for_each(|name| tree::remove(&paths.pod_logs.join(name)))
}
