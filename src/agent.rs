//! The bootstrap, to be read top to bottom. It is the only place that wires the parts together.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keelet_config::Config;
use keelet_host::machine::Machine;
use keelet_host::mounts::namespace;
use keelet_host::systemd::notify;
use keelet_host::{files, machine, mounts, process};
use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::objects::ObjectCache;
use crate::client::offline::OfflineCache;
use crate::client::services::Services;
use crate::dynamic_config::Links;
use crate::eviction::pressure::Monitor;
use crate::flow_control::RateLimiter;
use crate::resources::devices::DeviceManager;
use crate::resources::{Capacity, CgroupManager, CpuManager, ResourceCalculator, ResourceManagers, kernel};
use crate::runtime::Runtime;
use crate::server::explain::Explainer;
use crate::stats::Stats;
use crate::volume::{DevicePlugins, Volumes};
use crate::{eviction, gc, node, pod, proxy, runtime, server, shutdown, supervisor};

/// Returns only if the node cannot be run.
///
/// While `config` is on trial, `last_known_good` holds the last-known-good one, and afterwards `config` itself. Whatever
/// destroys something (eviction, garbage collection, the limits of cgroups that hold running pods) goes by `last_known_good`.
pub async fn run(
    config: Arc<Config>,
    origin: String,
    last_known_good: watch::Receiver<Arc<Config>>,
    running: oneshot::Sender<Links>,
) -> Result<()> {
    let kubelet = &config.kubelet;

    // All that can refuse the start comes before the node is changed. The ports also keep a second agent out.
    let listeners = server::Listeners::bind(kubelet).await?;
    let proxy_source = config.proxy_source()?;
    let machine = Arc::new(Machine::inspect()?);
    let api = ApiClient::of_node(&config)?;
    if api.is_standalone() {
        info!("without --kubeconfig, only static pods run");
    }
    let runtime = Runtime::new(kubelet).context("containerRuntimeEndpoint")?;
    let images = Arc::new(crate::images::Images::new(config.clone(), runtime.clone(), api.clone())?);
    ensure!(
        !(kubelet.fail_swap_on && machine::swap_is_on()?),
        "the node has swap on; turn it off, or set failSwapOn: false"
    );
    if config.options.containerized {
        let remedy = "--containerized needs a privileged container with the host's root at /rootfs";
        namespace::reach_through("/rootfs".as_ref(), &config.paths.root).await.context(remedy)?;
    }
    let watched_node = watch::Sender::new(None);
    let listeners = listeners.secure(&config, &api, watched_node.subscribe())?;

    prepare_host(&config)?;
    let api = api.with_cache(OfflineCache::open(&config).context("--offline-start")?);
    let events = RateLimiter::new(kubelet.event_record_qps, kubelet.event_burst);
    let events = EventRecorder::start(api.throttled_by(events), &config.node_name);

    // Services do not wait for the container runtime.
    let pods = pod::PodStore::default();
    if kubelet.make_iptables_util_chains {
        supervisor::spawn("kubelet chains", proxy::keep_kubelet_chains());
    }
    let (health, proxier_health) = watch::channel(proxy::Health::default());
    let query_handle = proxy::QueryHandle::default();
    if let Some(source) = proxy_source {
        let config = config.clone();
        let machine = machine.clone();
        let api = api.clone();
        let pods = pods.clone();
        let events = events.of_proxier();
        let query_handle = query_handle.clone();
        supervisor::spawn_vital(
            "proxier",
            proxy::Proxier { source, config, machine, api, events, pods, health, query_handle }.run(),
        );
    }
    let explainer = Arc::new(Explainer {
        config: config.clone(),
        origin,
        last_known_good: last_known_good.clone(),
        api: api.clone(),
        events: events.clone(),
        pods: pods.clone(),
        proxier: query_handle,
        proxier_health: proxier_health.clone(),
        runtime_and_node: OnceLock::new(),
    });
    explainer.clone().serve().unwrap_or_else(|error| warn!(%error, "`keelet explain` will get no answer"));

    notify::report_waiting("the container runtime");
    let runtime_health = events.during("the container runtime", runtime::Health::monitor(runtime.clone())).await;
    let capacity = Capacity::new(&config, &machine, machine::filesystem(&config.paths.root)?.bytes.capacity);
    capacity.leaves_room_for_pods(&machine)?;
    events.normal("Starting", "Starting kubelet.");
    let cgroups = set_up_cgroups(&config, last_known_good.clone(), &runtime, &machine, &events).await?;

    let cpus = CpuManager::new(&config, &machine)?;
    let devices = DeviceManager::start(&runtime).await?;
    let registrar = devices.clone();
    let device_plugins: DevicePlugins =
        Box::new(move |name, versions, socket| Box::pin(registrar.clone().register(name, versions, socket)));
    let objects = ObjectCache::new(api.clone());
    let (volumes, volumes_in_use) = Volumes::start(
        config.clone(),
        &machine,
        capacity.allocatable.clone(),
        api.clone(),
        objects.clone(),
        device_plugins,
    );
    let monitor =
        Monitor::start(config.clone(), last_known_good.clone(), machine.clone(), cgroups.clone(), runtime.clone())
            .await;
    let is_shutting_down = watch::Sender::new(false);
    let node_watch = watched_node.subscribe();
    let pressure = monitor.pressure.clone();
    let (node, node_upkeep) = node::start(node::Sources {
        config: config.clone(),
        machine: machine.clone(),
        capacity,
        api: api.clone(),
        events: events.clone(),
        runtime: runtime.clone(),
        runtime_health: runtime_health.clone(),
        pressure: monitor.pressure.clone(),
        is_shutting_down: is_shutting_down.subscribe(),
        devices: devices.ledger(),
        node: watched_node,
        volumes: volumes_in_use,
    })
    .await;

    let services_delay = config.options.proxy_config.as_ref().map_or(Duration::ZERO, |_| proxy::HEAD_START);
    let generator = Arc::new(pod::ConfigGenerator {
        config: config.clone(),
        machine: machine.clone(),
        node: node.clone(),
        api: api.clone(),
        services: Services::watch(&api, services_delay),
        runtime_health: runtime_health.clone(),
        cgroups: cgroups.clone(),
        devices: devices.clone(),
        resource_calculator: ResourceCalculator::new(kubelet, &machine, &cgroups, cpus.clone()),
        user_ids: pod::UserIds::new(config.clone()),
    });
    let resource_managers = ResourceManagers(vec![cpus.clone(), devices.clone()]);
    let pod_runtime = pod::PodRuntime::new(
        runtime.clone(),
        generator.clone(),
        images.clone(),
        volumes.clone(),
        resource_managers.clone(),
    );
    let pod_manager = pod::ManagerTask {
        config: config.clone(),
        machine: machine.clone(),
        node: node.clone(),
        api: api.clone(),
        events: events.clone(),
        runtime: runtime.clone(),
        runtime_health: runtime_health.clone(),
        cgroups: cgroups.clone(),
        resource_managers,
        workers: pod::WorkerFactory::new(pod_runtime, api.clone(), objects, cpus.clone()),
        store: pods.clone(),
    };
    explainer.runtime_and_node.get_or_init(|| (runtime_health.clone(), node));
    let stats = Stats::new(config.clone(), machine, cgroups.clone(), runtime.clone(), volumes, pods.clone());
    server::pod_resources::serve(&config.paths, cpus, devices, pods.clone())?;
    listeners.serve(server::Backend {
        config: config.clone(),
        pods: pods.clone(),
        runtime: runtime.clone(),
        stats: stats.clone(),
    });
    let links = Links {
        api: api.clone(),
        events: events.clone(),
        node: node_watch,
        pressure,
        runtime_health: runtime_health.clone(),
        proxier_health,
        runtime: runtime.clone(),
        trial_sandbox: pod::TrialSandbox { generator, runtime: runtime.clone() },
    };
    let watchdog = notify::Watchdog::default();
    supervisor::spawn(
        "watchdog",
        watchdog.relay(|| {
            info!("running");
            drop(running.send(links));
        }),
    );

    let images = gc::images::Collector::new(
        runtime.clone(),
        runtime_health,
        images,
        events.clone(),
        pods.clone(),
        last_known_good.clone(),
    );
    let evictor = eviction::Evictor {
        config: config.clone(),
        cgroups,
        events,
        stats,
        monitor,
        images: images.clone(),
        last_known_good: last_known_good.clone(),
    };
    supervisor::spawn_vital("pod manager", pod_manager.run(watchdog));
    supervisor::spawn_vital("node status", node_upkeep);
    supervisor::spawn_vital("node maintenance", async move {
        tokio::join!(
            evictor.run(),
            images.run(),
            gc::container_logs::rotate(&pods, &runtime, &last_known_good),
            gc::container_logs::sweep_links(&config.paths.container_logs),
            pod::kubelet_checkpoints::keep_checkpoints(&config.paths, &pods),
            gc::offline_cache::sweep(&api, &pods),
            gc::heap::trim_periodically(),
            shutdown::run(&config, &pods, is_shutting_down),
        );
    });
    std::future::pending().await
}

fn prepare_host(config: &Config) -> Result<()> {
    let paths = &config.paths;
    let kubelet = &config.kubelet;
    kernel::apply_defaults(kubelet.protect_kernel_defaults)?;
    for outcome in
        [process::set_oom_score_adj(kubelet.oom_score_adj), process::raise_open_files(kubelet.max_open_files)]
    {
        if let Err(error) = outcome {
            warn!(%error, "cannot apply oomScoreAdj or maxOpenFiles");
        }
    }
    // CSI drivers' manifests mount these as host paths that must exist.
    for dir in [paths.pods(), paths.plugins(), paths.plugin_registry()] {
        files::make_dirs(&dir, 0o750)?;
    }
    files::make_dirs(&paths.own(), 0o700)?;
    files::make_dirs(&paths.pod_logs, 0o755)?;
    files::make_dirs(&paths.container_logs, 0o755)?;
    Ok(mounts::ensure_shared(&paths.root)?)
}

async fn set_up_cgroups(
    config: &Arc<Config>,
    mut last_known_good: watch::Receiver<Arc<Config>>,
    runtime: &Runtime,
    machine: &Arc<Machine>,
    events: &EventRecorder,
) -> Result<Arc<CgroupManager>> {
    let kubelet = &config.kubelet;
    let driver = runtime::with_retries(|| runtime.cgroup_driver()).await.unwrap_or(kubelet.cgroup_driver);
    let cgroups = Arc::new(CgroupManager::new(config.clone(), driver, machine)?);
    if !cgroups.is_v2() {
        ensure!(!kubelet.fail_cgroup_v1, "the node uses cgroup v1; boot it with v2, or set failCgroupV1: false");
        events.warning("CgroupV1", "Kubernetes only maintains cgroup v1; move this node to cgroup v2");
    }
    let own = cgroups.clone();
    let machine = machine.clone();
    let apply = async move |config: Arc<Config>| {
        own.set_up(&Capacity::new(&config, &machine, 0), &machine).await?;
        own.enforce_reservations(&config.kubelet).await
    };
    let first = last_known_good.borrow_and_update().clone();
    apply(first).await.context("cannot set up the cgroups for pods")?;
    // A lower limit on all pods can kill some, so it waits for the end of its trial.
    supervisor::spawn("cgroup reservations", async move {
        while last_known_good.changed().await.is_ok() {
            let next = last_known_good.borrow_and_update().clone();
            apply(next).await.unwrap_or_else(|error| warn!(%error, "cannot apply the new reservations to the cgroups"));
        }
    });
    if kubelet.enforces("pods") {
        events.normal("NodeAllocatableEnforced", "Updated Node Allocatable limit across pods");
    }
    Ok(cgroups)
}
