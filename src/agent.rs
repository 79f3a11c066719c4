//! The bootstrap, to be read top to bottom. It is the only place that wires the parts together.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use keelet_config::Config;
use keelet_config::flags::Flags;
use keelet_host::machine::Machine;
use keelet_host::mounts::namespace;
use keelet_host::systemd::notify;
use keelet_host::{files, machine, mounts, process};
use tokio::sync::{oneshot, watch};
use tracing::{info, warn};

use crate::client::ApiClient;
use crate::client::events::EventRecorder;
use crate::client::events::WaitReason;
use crate::client::objects::ObjectCache;
use crate::client::offline::OfflineCache;
use crate::client::services::Services;
use crate::dynamic_config::AgentHandles;
use crate::eviction::pressure::PressureMonitor;
use crate::flow_control::RateLimiter;
use crate::images::ImageManager;
use crate::problems::Problem;
use crate::resources::devices::DeviceManager;
use crate::resources::dra::DraManager;
use crate::resources::memory::MemoryManager;
use crate::resources::{
    Capacity, CgroupManager, CpuManager, HealthWatch, ResourceCalculator, ResourceManagers, TopologyManager,
    kernel_tunables,
};
use crate::runtime::Runtime;
use crate::server::explain::Explainer;
use crate::server::{Listeners, ServerState};
use crate::stats::StatsProvider;
use crate::transport::traces;
use crate::volume::VolumeManager;
use crate::{dynamic_config, eviction, gc, node, plugins, pod, proxy, runtime, server, shutdown, supervisor};

/// Starts every part of the node agent, and returns only if the node cannot be run.
///
/// While `config` is on trial, `last_known_good` holds the last-known-good configuration, and afterwards `config`
/// itself. Whatever destroys something (eviction, garbage collection, the limits of cgroups that hold running pods)
/// goes by `last_known_good`. `origin` names where `config` came from, and `started` fires once the agent runs.
pub async fn run(
    flags: Flags,
    config: Arc<Config>,
    origin: String,
    last_known_good: watch::Receiver<Arc<Config>>,
    started: oneshot::Sender<AgentHandles>,
) -> Result<()> {
    let kubelet = &config.kubelet;

    // 1. Make the checks that can refuse the start, before the node is changed. The ports keep a second agent out.
    let listeners = Listeners::bind(kubelet).await?;
    let proxy_source = config.proxy_source()?;
    let machine = Arc::new(Machine::inspect()?);
    let api = ApiClient::for_node(&config)?;
    if api.is_standalone() {
        info!("without --kubeconfig, only static pods run");
    }
    let runtime = Runtime::new(kubelet).context("containerRuntimeEndpoint")?;
    let images = Arc::new(ImageManager::new(config.clone(), runtime.clone(), api.clone())?);
    ensure!(
        !(kubelet.fail_swap_on && machine::swap_is_on()?),
        "the node has swap on; turn it off, or set failSwapOn: false"
    );
    if config.options.containerized {
        let remedy = "--containerized needs a privileged container with the host's root at /rootfs";
        namespace::use_host_namespace("/rootfs".as_ref(), &config.paths.root).await.context(remedy)?;
    }
    let node_informer = node::Informer::default();
    let listeners = listeners.secure(&config, &api, node_informer.node())?;

    // 2. Prepare the host, and start to record events.
    prepare_host(&config)?;
    let api = api.with_cache(OfflineCache::open(&config).context("--offline-start")?);
    let event_limiter = RateLimiter::new(kubelet.event_record_qps, kubelet.event_burst);
    traces::start(&config).context("tracing.endpoint")?;
    let events = EventRecorder::start(api.with_rate_limiter(event_limiter), &config.node_name);

    // 3. Watch the Node and start the proxier, because Services must not wait for the container runtime.
    node_informer.start(&api, &config.node_name, &events);
    let pods = pod::PodStore::default();
    if kubelet.make_iptables_util_chains {
        supervisor::spawn("kubelet chains", proxy::maintain_kubelet_chains());
    }
    let (health, proxier_health) = watch::channel(proxy::Health::default());
    let query_handle = proxy::QueryHandle::default();
    let services =
        Services::watch(&api, proxy_source.as_ref().map_or(Duration::ZERO, |_| proxy::STARTUP_PRIORITY_PERIOD));
    if let Some(source) = proxy_source {
        let services = services.clone();
        let config = config.clone();
        let machine = machine.clone();
        let api = api.clone();
        let pods = pods.clone();
        let events = events.for_proxier();
        let node = proxy::SharedNode { node: node_informer.node(), is_current: node_informer.is_current() };
        let query_handle = query_handle.clone();
        supervisor::spawn_vital(
            "proxier",
            proxy::Proxier { source, config, machine, api, events, pods, services, node, health, query_handle }.run(),
        );
    }

    // 4. Serve `keelet explain`, which has to answer during the wait for the runtime too.
    let explainer = Arc::new(Explainer {
        config: config.clone(),
        origin,
        last_known_good: last_known_good.clone(),
        api: api.clone(),
        events: events.clone(),
        pods: pods.clone(),
        proxier: query_handle,
        proxier_health: proxier_health.clone(),
        runtime_health: OnceLock::new(),
    });
    server::explain::serve(explainer.clone())
        .unwrap_or_else(|error| warn!(%error, "`keelet explain` will get no answer"));

    // 5. Wait for the container runtime, and set up the cgroups with its driver.
    notify::report_waiting("the container runtime");
    let runtime_health = events
        .during(WaitReason::ContainerRuntime, "the container runtime", runtime::Health::monitor(runtime.clone()))
        .await;
    explainer.runtime_health.get_or_init(|| runtime_health.clone());
    let capacity = Capacity::new(&config, &machine, machine::filesystem_stats(&config.paths.root)?.bytes.capacity);
    capacity.leaves_room_for_pods(&machine)?;
    events.normal("Starting", "Starting kubelet.");
    let cgroups = set_up_cgroups(&config, last_known_good.clone(), &runtime, &machine, &events).await?;

    // 6. Start the managers of CPUs, memory, devices and volumes, and let their plugins register.
    let topology = TopologyManager::new(kubelet, &machine)?;
    let cpus = CpuManager::new(&config, &machine)?;
    let memory = MemoryManager::new(&config, &machine)?;
    let devices = DeviceManager::start(&runtime).await?;
    let claims = DraManager::start(&config, api.clone())?;
    let objects = ObjectCache::new(api.clone());
    let (volumes, volumes_in_use) = VolumeManager::start(
        config.clone(),
        &machine,
        capacity.allocatable.clone(),
        api.clone(),
        objects.clone(),
        events.clone(),
    );
    if !api.is_standalone() {
        let handlers =
            vec![volumes.start_csi_registration(node_informer.node()), devices.clone(), claims.plugin_handler()];
        plugins::start_watcher(config.paths.plugin_registry(), handlers);
    }

    // 7. Measure node pressure, and prepare the Node, whose status reports it.
    let monitor = PressureMonitor::start(
        config.clone(),
        last_known_good.clone(),
        machine.clone(),
        cgroups.clone(),
        runtime.clone(),
    )
    .await;
    let allocatable_memory = capacity.allocatable.get(keelet_model::MEMORY);
    let is_shutting_down = watch::Sender::new(false);
    let pressure = monitor.pressure.clone();
    let (node, node_status) = node::start(node::Dependencies {
        config: config.clone(),
        last_known_good: last_known_good.clone(),
        machine: machine.clone(),
        is_cgroup_v2: cgroups.is_v2(),
        capacity,
        api: api.clone(),
        events: events.clone(),
        runtime: runtime.clone(),
        runtime_health: runtime_health.clone(),
        pressure: monitor.pressure.clone(),
        is_shutting_down: is_shutting_down.subscribe(),
        devices: devices.watch_state(),
        informer: node_informer.clone(),
        volumes: volumes_in_use,
    })
    .await;

    // 8. Assemble the pod manager. It starts no pod before stage 11.
    let resource_managers =
        ResourceManagers::new(topology, vec![cpus.clone(), memory.clone(), devices.clone(), claims.clone()]);
    let device_health =
        HealthWatch { config: config.clone(), devices: devices.watch_state(), claims: claims.watch_state() };
    let generator = Arc::new(pod::ConfigGenerator {
        config: config.clone(),
        machine: machine.clone(),
        node: node.clone(),
        api: api.clone(),
        services,
        runtime_health: runtime_health.clone(),
        cgroups: cgroups.clone(),
        resource_managers: resource_managers.clone(),
        resource_calculator: ResourceCalculator::new(
            &config,
            &machine,
            allocatable_memory,
            &cgroups,
            resource_managers.clone(),
        ),
        user_namespaces: pod::UserNamespaceManager::new(config.clone()),
    });
    let pod_runtime = pod::PodRuntime::new(runtime.clone(), generator.clone(), images.clone(), volumes.clone());
    let pod_manager = pod::ManagerTask {
        config: config.clone(),
        machine: machine.clone(),
        node,
        api: api.clone(),
        events: events.clone(),
        runtime: runtime.clone(),
        runtime_health: runtime_health.clone(),
        cgroups: cgroups.clone(),
        resource_managers,
        workers: pod::WorkerFactory::new(pod_runtime, api.clone(), objects, cpus.clone(), device_health),
        store: pods.clone(),
    };

    // 9. Serve the PodResources API and the ports.
    let stats = StatsProvider::new(config.clone(), machine, cgroups.clone(), runtime.clone(), volumes, pods.clone());
    supervisor::spawn_vital("runtime statistics", stats.clone().prefetch_while_scraped());
    server::pod_resources::Lister { cpus, memory, devices, claims, pods: pods.clone() }.serve(&config.paths)?;
    let plugin_routes =
        server::explain::routes(explainer).merge(dynamic_config::diff_route(flags, config.clone(), api.clone()));
    listeners.serve(
        ServerState { config: config.clone(), pods: pods.clone(), runtime: runtime.clone(), stats: stats.clone() },
        plugin_routes,
    );

    // 10. Arrange to tell systemd and the config controller of the start, at the pod manager's first heartbeat.
    let handles = AgentHandles {
        api: api.clone(),
        events: events.clone(),
        node: node_informer.node(),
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
            drop(started.send(handles));
        }),
    );

    // 11. Run the pods, the status of the Node, and the tasks that maintain the node.
    let image_gc = gc::images::ImageGarbageCollector::new(
        runtime.clone(),
        runtime_health,
        images,
        events.clone(),
        pods.clone(),
        last_known_good.clone(),
    );
    let eviction_manager = eviction::EvictionManager {
        config: config.clone(),
        cgroups,
        events,
        stats,
        monitor,
        images: image_gc.clone(),
        last_known_good: last_known_good.clone(),
    };
    supervisor::spawn_vital("pod manager", pod_manager.run(watchdog));
    supervisor::spawn_vital("node status", node_status);
    supervisor::spawn_vital("eviction manager", async move { eviction_manager.run().await });
    supervisor::spawn_vital("image garbage collection", async move { image_gc.run().await });
    supervisor::spawn_vital("container log rotation", {
        let pods = pods.clone();
        async move { gc::container_logs::rotate(&pods, &runtime, &last_known_good).await }
    });
    supervisor::spawn_vital("container log symlinks", {
        let config = config.clone();
        async move { gc::container_logs::sweep_links(&config.paths.container_logs).await }
    });
    supervisor::spawn_vital("kubelet checkpoints", {
        let config = config.clone();
        let pods = pods.clone();
        async move { pod::kubelet_checkpoints::write_on_change(&config.paths, &pods).await }
    });
    supervisor::spawn_vital("heap trimming", gc::heap::trim_periodically());
    // These two return at once if their feature is turned off.
    supervisor::spawn("offline cache cleanup", {
        let pods = pods.clone();
        async move { gc::offline_cache::sweep(&api, &pods).await }
    });
    supervisor::spawn("graceful node shutdown", async move { shutdown::run(&config, &pods, is_shutting_down).await });

    // This never returns, which also keeps alive the channels and handles above that no task owns.
    std::future::pending().await
}

/// Makes those checks of a start whose outcome a ConfigMap can change. It leaves the node as it is.
pub async fn preflight(config: &Config, machine: &Machine) -> Result<()> {
    server::try_health_port(&config.kubelet).await?;
    config.proxy_source()?;
    Capacity::new(config, machine, 0).leaves_room_for_pods(machine)?;
    TopologyManager::new(&config.kubelet, machine)?;
    CpuManager::check(config, machine)?;
    MemoryManager::check(config, machine)?;
    Ok(())
}

/// Sets the sysctls and this process's limits, and creates the kubelet's directories.
fn prepare_host(config: &Config) -> Result<()> {
    let paths = &config.paths;
    let kubelet = &config.kubelet;
    kernel_tunables::apply_defaults(config)?;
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
    files::make_dirs(&paths.keelet_state(), 0o700)?;
    files::make_dirs(&paths.pod_logs, 0o755)?;
    files::make_dirs(&paths.container_logs, 0o755)?;
    Ok(mounts::ensure_shared(&paths.root)?)
}

/// Creates the cgroups for pods, and keeps their limits in step with `last_known_good`.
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
        ensure!(
            !config.fails_on_cgroup_v1(config.release()),
            "the node uses cgroup v1; boot it with v2, or set failCgroupV1: false"
        );
        events.warning("CgroupV1", "Kubernetes only maintains cgroup v1; move this node to cgroup v2");
    }
    let manager = cgroups.clone();
    let machine = machine.clone();
    let apply = async move |config: Arc<Config>| {
        manager.set_up(&Capacity::new(&config, &machine, 0), &machine).await?;
        manager.enforce_reservations(&config.kubelet).await
    };
    let first = last_known_good.borrow_and_update().clone();
    apply(first).await.context("cannot set up the cgroups for pods")?;
    // A lower limit on all pods can kill some, so a new one is applied only once it has passed its trial.
    supervisor::spawn("cgroup reservations", async move {
        while last_known_good.changed().await.is_ok() {
            let next = last_known_good.borrow_and_update().clone();
            Problem::CgroupsNotUpdated.set("the reservations", apply(next).await.err());
        }
    });
    if kubelet.enforces("pods") {
        events.normal("NodeAllocatableEnforced", "Updated Node Allocatable limit across pods");
    }
    Ok(cgroups)
}
