//! Makes a pod's directories and its cgroup, and runs its sandbox.

use keelet_host::{blocking, files};

use super::ActionRunner;
use crate::pod::WaitingReason;
use crate::pod::spec::{self, sandbox};
use crate::resources::ResourceManager;

impl ActionRunner {
    /// A pod that has had a sandbox keeps its `handler`, so that a new one needs no API server.
    pub async fn run_sandbox(&self, attempt: u32, handler: Option<String>) -> Result<(), WaitingReason> {
        if attempt > 0 {
            self.events.normal("SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
        }
        self.try_run_sandbox(attempt, handler).await.map_err(|error| {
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
        runtime.resource_managers.checkpoint().await?;
        events
            .during(
                "its cgroup",
                runtime.generator.cgroups.ensure_pod(pod, runtime.generator.resource_calculator.pod(pod)),
            )
            .await?;
        let call = runtime.sandbox_queue.clone().run(runtime.cri.run_sandbox(sandbox.config, handler));
        events.during("RunPodSandbox", call).await.map_err(|error| spec::Error::RunPodSandbox(error.message))
    }
}
