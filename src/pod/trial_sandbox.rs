//! Starts a sandbox that belongs to no pod, to test whether pods can start under a new configuration.

use std::sync::Arc;
use std::time::Duration;

use keelet_config::KubeletConfig;
use keelet_host::files::tree;
use keelet_host::{blocking, files};
use keelet_model::{Pod, PodSource};
use serde_json::json;

use super::spec::ConfigGenerator;
use super::spec::sandbox::{self, log_dir};
use crate::resources::CgroupLimits;
use crate::runtime::Runtime;

const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(120);

/// What the start of a sandbox needs.
#[derive(Clone)]
pub struct TrialSandbox {
    pub generator: Arc<ConfigGenerator>,
    pub runtime: Runtime,
}

impl TrialSandbox {
    /// Starts and removes the sandbox, with those `settings` that bear on a start. What a crash leaves is removed like
    /// any orphan.
    pub async fn run(&self, settings: &KubeletConfig) -> anyhow::Result<()> {
        let uid = format!("{:032x}", fastrand::u128(..));
        let metadata = json!({"namespace": "keelet-system", "name": "config-trial", "uid": uid});
        // Network plugins look a pod up in the API server, and would refuse this one.
        let pod = Pod::from_json(json!({"metadata": metadata, "spec": {"hostNetwork": true}}), PodSource::File)?;
        let logs = log_dir(&self.generator.config.paths, &pod);
        let start = async {
            let logs = logs.clone();
            blocking(move || files::make_dirs(&logs, 0o755)).await?;
            let pids = Some(settings.pod_pids_limit).filter(|limit| *limit > 0);
            self.generator
                .cgroups
                .ensure_pod(&pod, CgroupLimits { pids, ..self.generator.resource_calculator.pod(&pod) })
                .await?;
            let config = sandbox::build(&self.generator, &pod, 0, "").await?.config;
            let runtime = self.runtime.with_timeout(settings.runtime_request_timeout.0);
            anyhow::Ok(runtime.run_sandbox(config, String::new()).await?)
        };
        let outcome = start.await;

        let runtime = self.runtime.with_timeout(CLEAN_UP_TIMEOUT);
        for sandbox in runtime.list_sandboxes(Some(&uid)).await.unwrap_or_default() {
            runtime.stop_sandbox(&sandbox.id).await.ok();
            runtime.remove_sandbox(&sandbox.id).await.ok();
        }
        self.generator.cgroups.remove_pod(&uid).await.ok();
        blocking(move || tree::remove_unmounted(&logs)).await.ok();
        outcome
    }
}
