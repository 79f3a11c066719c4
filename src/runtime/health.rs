//! Whether the runtime and the pod network work, and what the runtime can do.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{Error, Runtime, cri};
use crate::problems::Problem;
use crate::supervisor;
use crate::watch_channel::send_if_different;

/// A runtime that is unreachable for less than this, as in a restart, leaves the node Ready.
const OUTAGE_GRACE_PERIOD: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_secs(5);
const PERIOD_WHILE_UNHEALTHY: Duration = Duration::from_millis(500);

/// The runtime's conditions and features, as of its last response.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    /// The runtime's name, such as `containerd`.
    pub name: String,
    pub version: String,
    /// Why the runtime is not ready, in the words for the Node's `Ready` condition.
    pub runtime_problem: Option<String>,
    /// Why the pod network is not ready, in the words for the Node's `Ready` condition.
    pub network_problem: Option<String>,
    pub handlers: Vec<cri::RuntimeHandler>,
    /// Whether the runtime enforces `supplementalGroupsPolicy: Strict`.
    pub supports_groups_policy: bool,
    /// Set if the runtime says that it drops SELinux labels.
    pub ignores_selinux: bool,
    /// Set if the runtime is a containerd that has CDI turned off.
    pub ignores_cdi: bool,
    /// Older runtimes do not pin the sandbox image, so garbage collection has to spare it by this name.
    pub sandbox_image: Option<String>,
    /// Whether the default handler uses the systemd cgroup driver, for runtimes that show it only in their
    /// configuration.
    pub uses_systemd: Option<bool>,
}

pub use cri::RuntimeHandlerFeatures as Features;

impl Health {
    /// Whether the runtime can mount an image. CRI has no flag for that, and an old containerd ignores the request.
    pub fn mounts_images(&self) -> bool {
        !self.is_containerd_before(2, 1)
    }

    /// containerd 2.1 would mount the whole image instead.
    pub fn mounts_image_sub_paths(&self) -> bool {
        !self.is_containerd_before(2, 2)
    }

    fn is_containerd_before(&self, major: u32, minor: u32) -> bool {
        let mut numbers = self.version.trim_start_matches('v').split('.').map(|part| part.parse::<u32>().ok());
        self.name == "containerd" && [numbers.next().flatten(), numbers.next().flatten()] < [Some(major), Some(minor)]
    }

    /// Waits for the runtime's first response, and starts a task that polls it from then on.
    pub async fn monitor(runtime: Runtime) -> watch::Receiver<Health> {
        let (sender, receiver) = watch::channel(Self::wait_for_first(&runtime).await);
        supervisor::spawn("runtime health", async move {
            let mut last_response = Instant::now();
            let mut was_unreachable = false;
            loop {
                let mut health = sender.borrow().clone();
                Problem::RuntimeNotReady.set("", health.runtime_problem.as_ref());
                Problem::NetworkNotReady.set("", health.network_problem.as_ref());
                let is_healthy =
                    !was_unreachable && health.runtime_problem.is_none() && health.network_problem.is_none();
                sleep(if is_healthy { PERIOD } else { PERIOD_WHILE_UNHEALTHY }).await;
                let outcome = health.refresh(&runtime, was_unreachable).await;
                was_unreachable = outcome.is_err();
                match outcome {
                    Ok(()) => last_response = Instant::now(),
                    Err(error) if last_response.elapsed() > OUTAGE_GRACE_PERIOD => {
                        health.runtime_problem = Some(format!("container runtime is down: {error}"));
                    }
                    Err(_) => {}
                }
                send_if_different(&sender, health);
            }
        });
        receiver
    }

    async fn wait_for_first(runtime: &Runtime) -> Self {
        let mut health = Self::default();
        let mut next_warning = Instant::now();
        while let Err(error) = health.refresh(runtime, true).await {
            if next_warning <= Instant::now() {
                warn!(%error, "waiting for the container runtime; check containerRuntimeEndpoint");
                next_warning += OUTAGE_GRACE_PERIOD;
            }
            sleep(PERIOD_WHILE_UNHEALTHY / 5).await;
        }
        health
    }

    /// Asks the runtime once.
    pub async fn query(runtime: &Runtime) -> Result<Self, Error> {
        let mut health = Self::default();
        health.refresh(runtime, true).await.map(|()| health)
    }

    /// With `verbose`, it also reads the runtime's configuration, which changes only when the runtime restarts.
    async fn refresh(&mut self, runtime: &Runtime, verbose: bool) -> Result<(), Error> {
        let version = runtime.version().await?;
        let response = runtime.status(verbose).await?;
        let conditions = response.status.unwrap_or_default().conditions;
        let problem = |kind: &str, what: &str| match conditions.iter().find(|condition| condition.r#type == kind) {
            Some(found) if found.status => None,
            Some(found) => {
                Some(format!("{what} not ready: {kind}=false reason:{} message:{}", found.reason, found.message))
            }
            None => Some(format!("{what} not ready: it does not report {kind}")),
        };
        self.runtime_problem = problem("RuntimeReady", "container runtime").or_else(|| runtime.pleg_health.problem());
        self.network_problem = problem("NetworkReady", "container runtime network");
        self.name = version.runtime_name;
        self.version = version.runtime_version;
        self.handlers = response.runtime_handlers;
        self.handlers.sort_by(|a, b| a.name.cmp(&b.name));
        self.supports_groups_policy = response.features.is_some_and(|features| features.supplemental_groups_policy);
        self.ignores_cdi |= self.is_containerd_before(1, 7);
        if let Some(Ok(config)) = response.info.get("config").map(|text| text.parse::<Value>()) {
            self.ignores_selinux = config["enableSelinux"] == false;
            self.ignores_cdi = self.is_containerd_before(1, 7) || config["enableCDI"] == false;
            let default = config["containerd"]["defaultRuntimeName"].as_str().unwrap_or_default();
            let options = config["containerd"]["runtimes"].get(default).map(|handler| &handler["options"]);
            self.uses_systemd = options.map(|options| options["SystemdCgroup"] == true);
            self.sandbox_image = config["sandboxImage"].as_str().map(Into::into);
        }
        Ok(())
    }

    /// A runtime that does not advertise a feature would ignore the request for it.
    pub fn features_of(&self, handler: &str) -> Features {
        self.handlers.iter().find(|known| known.name == handler).and_then(|known| known.features).unwrap_or_default()
    }
}
