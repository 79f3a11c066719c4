//! kube-proxy's job. [`feeds`] watch the cluster, the [`model`] says what each address should do, and the [`engine`]
//! has the [`backend`] of the chosen mode write it. The rest of the node never waits for any of this.

mod attempts;
mod backend;
mod conntrack;
mod engine;
mod feeds;
mod flows;
mod health;
mod health_ports;
mod iptables;
mod ipvs;
mod kubeadm;
mod lane;
mod metrics;
mod model;
mod nftables;
mod progress;
mod query_handle;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use keelet_config::Config;
use keelet_config::proxy::{Mode, ProxyConfig, ProxySource};
use keelet_host::machine::Machine;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{info, warn};

pub use self::backend::remove_modes;
use self::engine::Engine;
pub use self::feeds::closed_families;
pub use self::health::Health;
pub use self::iptables::kubelet_chains::keep as keep_kubelet_chains;
pub use self::kubeadm::peek as peek_at_kubeadm_config;
pub use self::query_handle::QueryHandle;
use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::flow_control::{BackOff, RateLimiter};
use crate::pod;
use crate::transport::http_server;

/// How long other readers of Services should leave the API server to the proxier when keelet starts.
pub const HEAD_START: Duration = Duration::from_secs(3);
/// How many inputs may wait for the engine before the watches have to.
const QUEUE: usize = 512;
const PORT_RETRY: Duration = Duration::from_millis(500);

pub struct Proxier {
    pub source: ProxySource,
    pub config: Arc<Config>,
    pub machine: Arc<Machine>,
    /// With the node's credentials.
    pub api: ApiClient,
    pub events: EventRecorder,
    pub pods: pod::PodStore,
    pub health: watch::Sender<Health>,
    pub query_handle: QueryHandle,
}

impl Proxier {
    /// Starts again after whatever stops it. The rules stay in place meanwhile, as they do when keelet exits.
    pub async fn run(self) {
        if let ProxySource::File { warnings, .. } = &self.source {
            warnings.iter().for_each(|warning| warn!("{warning}"));
        }
        let mut back_off = BackOff::for_api();
        let mut last_problem = String::new();
        self.query_handle.close("it is reading its configuration");
        loop {
            let Err(problem) = self.attempt().await;
            self.query_handle.close(&problem);
            if problem != last_problem {
                warn!(problem, "the proxier cannot run; trying again");
            }
            last_problem = problem;
            back_off.wait().await;
        }
    }

    async fn attempt(&self) -> Result<std::convert::Infallible, String> {
        let settings = Arc::new(match &self.source {
            ProxySource::File { config, .. } => ProxyConfig::clone(config),
            ProxySource::Kubeadm => kubeadm::load(&self.config, &self.api).await?,
        });
        let api = self.identity(&settings).await?;
        self.query_handle.close(format!("another proxier holds {}", settings.health_address()));
        let health_port = claim(
            settings.health_address(),
            "another proxier holds it, so keelet writes no Service rule until that one is gone",
            |error| self.events.warning("FailedToStartProxierHealthcheck", error),
        )
        .await;
        info!(mode = settings.mode.name(), "the proxier is starting");
        self.events.normal("Starting", "");

        let mut tasks = JoinSet::new();
        let health = self.health.clone();
        let (inputs, queue) = mpsc::channel(QUEUE);
        self.query_handle.open(inputs.clone());
        tasks.spawn(feeds::services(api.clone(), inputs.clone()));
        tasks.spawn(feeds::slices(api.clone(), inputs.clone()));
        tasks.spawn(feeds::node(api.clone(), self.config.node_name.clone(), inputs.clone()));
        if settings.mode == Mode::Nftables {
            tasks.spawn(feeds::service_cidrs(api, inputs.clone()));
        }
        tasks.spawn(feeds::pods(self.pods.clone(), inputs));
        let health_routes = health::routes(health.subscribe());
        tasks.spawn(
            Engine::new(&self.config, settings.clone(), self.machine.clone(), health, self.events.clone()).run(queue),
        );
        tasks.spawn(http_server::serve(health_port, None, health_routes));
        let events = self.events.clone();
        tasks.spawn(async move {
            let report = |error: &io::Error| events.warning("FailedToStartMetricServer", error);
            let port = claim(settings.metrics_address(), "the proxier's metrics wait for it", report).await;
            http_server::serve(port, None, health::metrics_routes(settings)).await;
        });

        // None of them ends but by a panic.
        let ended = tasks.join_next().await.and_then(Result::err);
        tasks.shutdown().await;
        Err(ended.map_or_else(|| "one of its tasks ended".into(), |panic| panic.to_string()))
    }

    /// It only lists and watches, with a back-off of its own, so `clientConnection.qps` does not apply.
    async fn identity(&self, settings: &ProxyConfig) -> Result<ApiClient, String> {
        let unlimited = RateLimiter::new(0, 0);
        match &settings.client_connection.kubeconfig {
            Some(path) => match ApiClient::new(Some(path), unlimited).await {
                Ok(own) => Ok(own.beside(&self.api)),
                Err(error) => Err(format!("clientConnection.kubeconfig: {error}")),
            },
            None if self.api.is_standalone() => Err("it needs clientConnection.kubeconfig or --kubeconfig".into()),
            None => Ok(self.api.throttled_by(unlimited)),
        }
    }
}

/// Waits until the port is free.
async fn claim(address: SocketAddr, if_taken: &str, report: impl Fn(&io::Error)) -> TcpListener {
    let mut last_fault = None;
    loop {
        let error = match http_server::listen(address.ip(), address.port()).await {
            Ok(listener) => return listener,
            Err(error) => error,
        };
        if last_fault.replace(error.kind()) != Some(error.kind()) {
            report(&error);
            match error.kind() {
                io::ErrorKind::AddrInUse => warn!("{address} is in use: {if_taken}"),
                _ => warn!(%error, "the proxier waits for its port"),
            }
        }
        sleep(PORT_RETRY).await;
    }
}
