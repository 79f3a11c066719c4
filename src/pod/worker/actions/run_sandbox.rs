//! Has a pod's claims prepared, makes its directories and its cgroup, and runs its sandbox.

use keelet_host::{blocking, files};

use super::ActionRunner;
use crate::client::events::WaitReason;
use crate::pod::spec::{self, sandbox};
use crate::pod::{WaitingReason, metrics};

impl ActionRunner {
    /// A pod that has had a sandbox keeps its `handler`, so that a new one needs no API server.
    pub async fn run_sandbox(&self, attempt: u32, handler: Option<String>) -> Result<(), WaitingReason> {
        if attempt > 0 {
            self.events.normal("SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
        }
        self.runtime.generator.resource_managers.prepare(&self.pod, &self.events).await.map_err(|error| {
            self.events
                .warning("FailedPrepareDynamicResources", format!("Failed to prepare dynamic resources: {error}"));
            WaitingReason::new("FailedPrepareDynamicResources", error)
        })?;
        let has_user_namespace = u64::from(self.pod.spec.host_users == Some(false));
        metrics::STARTED_PODS.with(&[]).inc();
        metrics::STARTED_USER_NAMESPACED_PODS.with(&[]).inc_by(has_user_namespace);
        self.try_run_sandbox(attempt, handler).await.map_err(|error| {
            metrics::STARTED_PODS_ERRORS.with(&[]).inc();
            metrics::STARTED_USER_NAMESPACED_PODS_ERRORS.with(&[]).inc_by(has_user_namespace);
            self.events.warning("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {error}"));
            WaitingReason::new("CreatePodSandboxError", error)
        })
    }

    async fn try_run_sandbox(&self, attempt: u32, handler: Option<String>) -> Result<(), spec::Error> {
        let Self { runtime, pod, events, .. } = self;
        // The pod's directory comes first and goes last, so that it leads to whatever a crash leaves behind.
        let pod_dir = runtime.generator.config.paths.pod(&pod.meta.uid);
        let log_dir = sandbox::log_dir(&runtime.generator.config.paths, pod);
        blocking(move || {
            ["volumes", "plugins"].iter().try_for_each(|name| files::make_dirs(&pod_dir.join(name), 0o750))?;
            files::make_dirs(&log_dir, 0o755)
        })
        .await?;
        let handler = match handler {
            Some(handler) => handler,
            None => sandbox::handler(&runtime.generator, pod).await?,
        };
        let sandbox = sandbox::build(&runtime.generator, pod, attempt, &handler).await?;
        sandbox.warnings.iter().for_each(|(reason, message)| self.events.warning(reason, message));
        runtime.generator.resource_managers.checkpoint().await?;
        events
            .during(
                WaitReason::ContainerRuntime,
                "its cgroup",
                runtime.generator.cgroups.ensure_pod(pod, runtime.generator.resource_calculator.pod(pod)),
            )
            .await?;
        let call = runtime.sandbox_queue.clone().run(async {
            let _timer = metrics::RUN_SANDBOX_DURATION.with(&[&handler]).start_timer();
            let outcome = runtime.cri.run_sandbox(sandbox.config, handler.clone()).await;
            outcome.inspect_err(|_| metrics::RUN_SANDBOX_ERRORS.with(&[&handler]).inc())
        });
        events
            .during(WaitReason::ContainerRuntime, "RunPodSandbox", call)
            .await
            .map_err(|error| spec::Error::RunPodSandbox(error.message))
    }
}
