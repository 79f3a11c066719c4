//! Starts the proxier's tasks, and starts them again after a failure.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_config::proxy::{Mode, ProxyConfig, ProxySource};
use keelet_host::machine::Machine;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::{info, warn};

use super::error::{NotRunning, RunError};
use super::health::Health;
use super::input::QUEUE_LENGTH;
use super::node_watch::{self, SharedNode};
use super::query_handle::QueryHandle;
use super::sync_loop::SyncLoop;
use super::task_group::TaskGroup;
use super::{health, informers, kubeadm, metrics_server};
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::services::Services;
use crate::flow_control::{BackOff, RateLimiter};
use crate::pod;
use crate::problems::Problem;
use crate::transport::http_server;

/// How long other watchers of Services should wait when keelet starts, for the proxier to share its watch.
pub const STARTUP_PRIORITY_PERIOD: Duration = Duration::from_secs(3);
const LISTEN_RETRY_PERIOD: Duration = Duration::from_millis(500);

/// What the proxier needs from the rest of keelet.
pub struct Proxier {
    pub source: ProxySource,
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    /// The client that has the node's credentials.
    pub api: ApiClient,
    pub events: EventRecorder,
    pub pods: pod::PodStore,
    /// The informer with which the proxier shares its watch.
    pub services: Services,
    pub node: SharedNode,
    pub health: watch::Sender<Health>,
    pub query_handle: QueryHandle,
}

impl Proxier {
    /// Runs the proxier, and restarts it with a back-off after any failure. The rules stay in place meanwhile, as they
    /// do when keelet exits.
    pub async fn run(self) {
        if let ProxySource::File { warnings, .. } = &self.source {
            warnings.iter().for_each(|warning| warn!("{warning}"));
        }
        let mut back_off = BackOff::for_api();
        self.query_handle.set_not_running(NotRunning::ReadingConfig);
        loop {
            let Err(error) = self.run_until_failure().await;
            Problem::ProxierNotRunning.report("", &error);
            self.query_handle.set_not_running(NotRunning::Failed(Arc::new(error)));
            back_off.wait().await;
        }
    }

    async fn run_until_failure(&self) -> Result<Infallible, RunError> {
        let settings = Arc::new(match &self.source {
            ProxySource::File { config, .. } => ProxyConfig::clone(config),
            ProxySource::Kubeadm => kubeadm::load(&self.config, &self.api).await?,
        });
        let api = self.api_client(&settings).await?;

        // The health port also serves as a lock, so that keelet and kube-proxy never write rules at the same time.
        self.query_handle.set_not_running(NotRunning::WaitingForHealthPort(settings.health_address()));
        let health_listener = listen_with_retries(
            settings.health_address(),
            "another proxier holds it, so keelet writes no Service rule until that one is gone",
            |error| {
                Problem::ProxierNotRunning.report("", error);
                self.events.warning("FailedToStartProxierHealthcheck", error);
            },
        )
        .await;
        Problem::ProxierNotRunning.clear("");
        info!(mode = settings.mode.name(), "the proxier is starting");
        self.events.normal("Starting", "");
        if settings.mode == Mode::Ipvs && self.config.release().deprecates_ipvs() {
            let message = "Kubernetes has deprecated the mode ipvs. It still works; the mode nftables is its successor";
            warn!("{message}");
            self.events.warning("IPVSDeprecation", message);
        }

        Err(self.start_tasks(settings, api, health_listener).first_failure().await)
    }

    fn start_tasks(&self, settings: Arc<ProxyConfig>, api: ApiClient, health_listener: TcpListener) -> TaskGroup {
        let mut tasks = TaskGroup::default();
        let (inputs, queue) = mpsc::channel(QUEUE_LENGTH);
        self.query_handle.set_running(inputs.clone());
        // Containers' variables come from the node's own API server, which the proxier's kubeconfig need not name.
        let services = if api.has_server_of(&self.api) { self.services.clone() } else { Services::default() };
        tasks
            .spawn("proxier services", informers::services(api.clone(), self.config.clone(), services, inputs.clone()));
        tasks.spawn("proxier endpoint slices", informers::endpoint_slices(api.clone(), inputs.clone()));
        // Only the proxier's own watch keeps the Node in the offline cache.
        let node = (api.has_server_of(&self.api) && api.cache.is_none()).then(|| self.node.clone());
        tasks.spawn("proxier node", node_watch::run(api.clone(), self.config.node_name.clone(), node, inputs.clone()));
        if settings.mode == Mode::Nftables {
            tasks.spawn("proxier service cidrs", informers::service_cidrs(api, inputs.clone()));
        }
        tasks.spawn("proxier pods", informers::local_pods(self.pods.clone(), inputs));

        let health_routes = health::routes(self.health.subscribe());
        let sync_loop = SyncLoop::new(
            &self.config,
            settings.clone(),
            self.machine.clone(),
            self.health.clone(),
            self.events.clone(),
        );
        tasks.spawn("proxier sync loop", sync_loop.run(queue));
        tasks.spawn("proxier health port", http_server::serve(health_listener, None, health_routes));

        let events = self.events.clone();
        let config = self.config.clone();
        tasks.spawn("proxier metrics port", async move {
            let report = |error: &io::Error| events.warning("FailedToStartMetricServer", error);
            let listener =
                listen_with_retries(settings.metrics_address(), "the proxier's metrics wait for it", report).await;
            http_server::serve(listener, None, metrics_server::routes(config, settings)).await;
        });
        tasks
    }

    /// The proxier only lists and watches, with a back-off of its own, so `clientConnection.qps` does not apply.
    async fn api_client(&self, settings: &ProxyConfig) -> Result<ApiClient, RunError> {
        let unlimited = RateLimiter::new(0, 0);
        match &settings.client_connection.kubeconfig {
            Some(path) => match ApiClient::new(Some(path), unlimited).await {
                Ok(own) => Ok(own.sharing_state_with(&self.api)),
                Err(error) => Err(RunError::Kubeconfig(error)),
            },
            None if self.api.is_standalone() => Err(RunError::NoCredentials),
            None => Ok(self.api.with_rate_limiter(unlimited)),
        }
    }
}

/// Waits until the port is free. An error is logged and passed to `report` only if its kind differs from the last
/// one's.
async fn listen_with_retries(address: SocketAddr, if_taken: &str, report: impl Fn(&io::Error)) -> TcpListener {
    let mut last_kind = None;
    loop {
        let error = match http_server::listen(address.ip(), address.port()).await {
            Ok(listener) => return listener,
            Err(error) => error,
        };
        if last_kind != Some(error.kind()) {
            report(&error);
            match error.kind() {
                io::ErrorKind::AddrInUse => warn!("{address} is in use: {if_taken}"),
                _ => warn!(%error, "the proxier waits for its port"),
            }
        }
        last_kind = Some(error.kind());
        sleep(LISTEN_RETRY_PERIOD).await;
    }
}
