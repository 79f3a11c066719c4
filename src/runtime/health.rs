//! Whether the runtime and the pod network work, and what the runtime can do.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{Error, Runtime, wire};
use crate::supervisor;

/// A runtime that is away for less than this, as in a restart, leaves the node Ready.
const PATIENCE: Duration = Duration::from_secs(30);
const PERIOD: Duration = Duration::from_secs(5);
const PERIOD_WHILE_UNWELL: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    /// As in `containerd`.
    pub name: String,
    pub version: String,
    pub runtime_problem: Option<String>,
    pub network_problem: Option<String>,
    pub handlers: Vec<wire::RuntimeHandler>,
    pub strict_groups: bool,
    /// Set if the runtime says that it drops SELinux labels.
    pub ignores_selinux: bool,
    pub ignores_cdi: bool,
    /// Older runtimes do not pin it, so it has to be kept by its name.
    pub sandbox_image: Option<String>,
    /// Whether its default handler uses the systemd cgroup driver, where it tells that only in its configuration.
    pub uses_systemd: Option<bool>,
}

pub use wire::RuntimeHandlerFeatures as Features;

impl Health {
    /// Waits for the runtime's first answer, and keeps asking from then on.
    pub async fn monitor(runtime: Runtime) -> watch::Receiver<Health> {
        let (sender, receiver) = watch::channel(Self::first(&runtime).await);
        supervisor::spawn("runtime health", async move {
            let mut answered = Instant::now();
            let mut was_away = false;
            loop {
                let mut health = sender.borrow().clone();
                let is_well = !was_away && health.runtime_problem.is_none() && health.network_problem.is_none();
                sleep(if is_well { PERIOD } else { PERIOD_WHILE_UNWELL }).await;
                let outcome = health.refresh(&runtime, was_away).await;
                was_away = outcome.is_err();
                match outcome {
                    Ok(()) => answered = Instant::now(),
                    Err(error) if answered.elapsed() > PATIENCE => {
                        health.runtime_problem = Some(format!("container runtime is down: {error}"));
                    }
                    Err(_) => {}
                }
                if *sender.borrow() != health {
                    info!(
                        runtime = health.runtime_problem,
                        network = health.network_problem,
                        "the runtime's health changed"
                    );
                    sender.send_replace(health);
                }
            }
        });
        receiver
    }

    async fn first(runtime: &Runtime) -> Self {
        let mut health = Self::default();
        let mut next_warning = Instant::now();
        while let Err(error) = health.refresh(runtime, true).await {
            if next_warning <= Instant::now() {
                warn!(%error, "waiting for the container runtime; check containerRuntimeEndpoint");
                next_warning += PATIENCE;
            }
            sleep(PERIOD_WHILE_UNWELL / 5).await;
        }
        health
    }

    pub async fn ask(runtime: &Runtime) -> Result<Self, Error> {
        let mut health = Self::default();
        health.refresh(runtime, true).await.map(|()| health)
    }

    /// `fully` also asks for what changes only when the runtime restarts.
    async fn refresh(&mut self, runtime: &Runtime, fully: bool) -> Result<(), Error> {
        let version = runtime.version().await?;
        let report = runtime.status(fully).await?;
        let conditions = report.status.unwrap_or_default().conditions;
        let problem = |kind: &str, what: &str| match conditions.iter().find(|condition| condition.r#type == kind) {
            Some(found) if found.status => None,
            Some(found) => {
                Some(format!("{what} not ready: {kind}=false reason:{} message:{}", found.reason, found.message))
            }
            None => Some(format!("{what} not ready: it does not report {kind}")),
        };
        self.runtime_problem = problem("RuntimeReady", "container runtime").or_else(|| runtime.relists.problem());
        self.network_problem = problem("NetworkReady", "container runtime network");
        self.name = version.runtime_name;
        self.version = version.runtime_version;
        self.handlers = report.runtime_handlers;
        self.handlers.sort_by(|a, b| a.name.cmp(&b.name));
        self.strict_groups = report.features.is_some_and(|features| features.supplemental_groups_policy);
        if let Some(Ok(config)) = report.info.get("config").map(|text| text.parse::<Value>()) {
            self.ignores_selinux = config["enableSelinux"] == false;
            self.ignores_cdi = self.name == "containerd" && config["enableCDI"] != true;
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
