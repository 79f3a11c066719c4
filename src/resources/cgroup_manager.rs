//! Manages the cgroups above containers: `kubepods`, one each for the Burstable and BestEffort QoS classes, and one for
//! each pod. The runtime manages the containers' own cgroups.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keelet_config::{CgroupDriver, Config, KubeletConfig};
use keelet_host::cgroups::cgroupfs::Cgroupfs;
use keelet_host::cgroups::memory_notifier::MemoryNotifier;
use keelet_host::machine::Machine;
use keelet_host::systemd::slices::Systemd;
use keelet_host::{blocking, files, machine};
use keelet_model::{CPU, MEMORY, Pod, QosClass, ResourceAmounts};

use super::cgroup_limits::{CgroupLimits, MIN_SHARES, milli_cpus_to_shares};
use super::cgroup_name::CgroupName;
use super::memory_qos::{MemoryProtection, MemoryQos};
use super::{Capacity, CgroupStats};
use crate::metrics::Histogram;

static OPERATION_DURATION: Histogram =
    Histogram::new("kubelet_cgroup_manager_duration_seconds", "The times of changes to cgroups", &["operation_type"]);

/// What the admitted pods of each QoS class request together.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QosRequests {
    pub burstable_milli_cpus: i64,
    pub burstable_memory: i64,
    pub guaranteed_memory: i64,
}

/// Creates, limits and removes cgroups, under either cgroup version and driver.
pub struct CgroupManager {
    config: Arc<Config>,
    driver: CgroupDriver,
    pub(super) fs: Arc<Cgroupfs>,
    systemd: Systemd,
    /// The cgroup of all pods. Guaranteed pods are its direct children.
    kubepods: CgroupName,
    /// The huge page sizes that can be limited, in bytes.
    page_sizes: Vec<i64>,
}

impl CgroupManager {
    pub fn new(config: Arc<Config>, driver: CgroupDriver, machine: &Machine) -> io::Result<Self> {
        let fs = Arc::new(Cgroupfs::detect()?);
        let kubepods = CgroupName::parse(&config.kubelet.cgroup_root).child("kubepods");
        let can_limit_pages = fs.file(Path::new(""), "hugetlb.max").is_some();
        let page_sizes = machine.huge_pages.keys().copied().filter(|_| can_limit_pages).collect();
        Ok(Self { config, driver, fs, systemd: Systemd::default(), kubepods, page_sizes })
    }

    pub fn is_v2(&self) -> bool {
        self.fs.is_v2()
    }

    /// Returns whether the kernel accounts for swap. The root of cgroup v2 does not show that, so `kubepods` has to
    /// exist first.
    pub fn can_limit_swap(&self) -> bool {
        let (cgroup, file) = match self.is_v2() {
            true => (self.kubepods.path(self.driver), "memory.swap.max"),
            false => (PathBuf::new(), "memory.memsw.limit_in_bytes"),
        };
        self.fs.file(&cgroup, file).is_some_and(|path| path.exists())
    }

    /// Creates `kubepods` and the QoS cgroups. If node allocatable is enforced, pods are limited to what is not
    /// reserved.
    pub async fn set_up(&self, capacity: &Capacity, machine: &Machine) -> io::Result<()> {
        let is_enforced = self.config.kubelet.enforces("pods");
        let less_reserved = |total: i64, name| if is_enforced { total - capacity.reserved.get(name) } else { total };
        let limits = CgroupLimits {
            cpu_shares: milli_cpus_to_shares(less_reserved(capacity.total.get(CPU), CPU)),
            cpu_quota: None,
            memory_protection: None,
            memory: Some(less_reserved(machine.memory_bytes, MEMORY)),
            pids: Some(less_reserved(machine.max_pids, "pid"))
                .filter(|_| self.fs.file(Path::new(""), "pids.max").is_some()),
            huge_pages: capacity
                .total
                .huge_pages()
                .into_iter()
                .filter(|(size, _)| self.page_sizes.contains(size))
                .collect(),
        };
        self.ensure(&self.kubepods, limits).await?;
        self.ensure(
            &self.qos_cgroup(QosClass::BestEffort),
            CgroupLimits { cpu_shares: MIN_SHARES, ..CgroupLimits::default() },
        )
        .await?;
        if !self.fs.exists(&self.qos_cgroup(QosClass::Burstable).path(self.driver)) {
            self.set_qos_requests(QosRequests::default()).await?;
        }
        Ok(())
    }

    /// Limits `systemReservedCgroup` and `kubeReservedCgroup` to their reservations, if `enforceNodeAllocatable` asks
    /// for that.
    pub async fn enforce_reservations(&self, config: &KubeletConfig) -> io::Result<()> {
        let reservations = [
            ("system-reserved", &config.system_reserved_cgroup, &config.system_reserved),
            ("kube-reserved", &config.kube_reserved_cgroup, &config.kube_reserved),
        ];
        for (enforcement_key, cgroup, reserved) in reservations {
            let is_fully_enforced = config.enforces(enforcement_key);
            let name = CgroupName::parse(cgroup);
            let reserved = ResourceAmounts::of(reserved);
            if !is_fully_enforced && !config.enforces(&format!("{enforcement_key}-compressible")) {
                continue;
            } else if name.is_root() || !self.fs.exists(&name.path(self.driver)) {
                return Err(io::Error::other(format!(
                    "{enforcement_key} is to be enforced on {cgroup}; create that cgroup"
                )));
            }
            let limit = |resource: &str| reserved.0.get(resource).copied().filter(|_| is_fully_enforced);
            let memory_protection = self.memory_qos().and(limit(MEMORY)).map(|min| MemoryProtection { min, low: 0 });
            let cpu_shares = reserved.0.get(CPU).map_or(1024, |milli| milli_cpus_to_shares(*milli));
            self.ensure(
                &name,
                CgroupLimits {
                    cpu_shares,
                    memory: limit(MEMORY),
                    memory_protection,
                    pids: limit("pid"),
                    ..CgroupLimits::default()
                },
            )
            .await?;
        }
        Ok(())
    }

    /// Sets the CPU shares of the Burstable cgroup, and the protection of the QoS cgroups' memory.
    pub async fn set_qos_requests(&self, requests: QosRequests) -> io::Result<()> {
        // The kernel protects no more of a cgroup's memory than of its parent's.
        if let Some(qos) = self.memory_qos().filter(|_| self.config.kubelet.cgroups_per_qos) {
            let burstable = qos.protection(QosClass::Burstable, requests.burstable_memory);
            let all = qos
                .protection(QosClass::Guaranteed, requests.guaranteed_memory.saturating_add(requests.burstable_memory));
            let protection = MemoryProtection { low: burstable.low, ..all };
            self.write(&self.kubepods, &protection.systemd_properties(), protection.files()).await?;
        }
        let limits = CgroupLimits {
            cpu_shares: milli_cpus_to_shares(requests.burstable_milli_cpus),
            memory_protection: self
                .memory_qos()
                .map(|qos| qos.protection(QosClass::Burstable, requests.burstable_memory)),
            ..CgroupLimits::default()
        };
        self.ensure(&self.qos_cgroup(QosClass::Burstable), limits).await
    }

    fn memory_qos(&self) -> Option<MemoryQos> {
        MemoryQos::of(&self.config, self.is_v2())
    }

    /// Returns the `cgroup_parent` of a pod's sandbox, in the form that the runtime expects.
    pub fn cgroup_parent(&self, pod: &Pod) -> String {
        match self.config.kubelet.cgroups_per_qos {
            true => format!("/{}", self.pod_cgroup(pod.qos(), &pod.meta.uid).path(self.driver).display()),
            false => String::new(),
        }
    }

    /// Returns the path of a pod's cgroup, relative to the root of the hierarchy.
    pub fn pod_path(&self, pod: &Pod) -> PathBuf {
        self.pod_cgroup(pod.qos(), &pod.meta.uid).path(self.driver)
    }

    /// Returns the cgroup in a pod's that is named after a container, unless it is only an empty stand-in for a
    /// container in a virtual machine. CRI-O's monitor of the container has such a name too.
    pub fn find_container(&self, pod: &Pod, id: &str) -> Option<PathBuf> {
        let parent = self.pod_path(pod);
        let names = files::names_in(self.fs.file(&parent, "memory.stat")?.parent()?).ok()?;
        let cgroup = parent.join(names.iter().find(|name| name.contains(id) && !name.contains("conmon"))?);
        self.stats(&cgroup).memory().is_some_and(|memory| memory.usage > 0).then_some(cgroup)
    }

    /// Returns the paths of `kubepods`, the Burstable cgroup and the BestEffort cgroup, in that order.
    pub fn qos_paths(&self) -> Vec<PathBuf> {
        [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort]
            .map(|qos| self.qos_cgroup(qos).path(self.driver))
            .into()
    }

    /// Returns a reader of a cgroup's statistics. The empty path is the root cgroup.
    pub fn stats<'a>(&'a self, cgroup: &'a Path) -> CgroupStats<'a> {
        CgroupStats::new(&self.fs, cgroup)
    }

    /// Returns a notifier that fires when the node uses `bytes` more memory than now. It needs cgroup v1, and blocks.
    pub fn notify_after_growth(&self, bytes: i64) -> io::Result<MemoryNotifier> {
        let usage = self.fs.file(Path::new(""), "memory.usage_in_bytes").ok_or(io::ErrorKind::Unsupported)?;
        MemoryNotifier::at_usage(&usage, machine::read_number(&usage)?.saturating_add(bytes))
    }

    /// Creates a pod's cgroup, or changes its limits.
    pub async fn ensure_pod(&self, pod: &Pod, limits: CgroupLimits) -> io::Result<()> {
        let huge_pages =
            self.page_sizes.iter().map(|size| (*size, limits.huge_pages.get(size).copied().unwrap_or(0))).collect();
        self.ensure(&self.pod_cgroup(pod.qos(), &pod.meta.uid), CgroupLimits { huge_pages, ..limits }).await
    }

    /// Removes a pod's cgroup. It looks in every QoS class, because the class of an orphaned pod is unknown.
    pub async fn remove_pod(&self, uid: &str) -> io::Result<()> {
        for name in
            [QosClass::BestEffort, QosClass::Burstable, QosClass::Guaranteed].map(|qos| self.pod_cgroup(qos, uid))
        {
            let fs = self.fs.clone();
            let path = name.path(self.driver);
            if !fs.exists(&path) {
                continue;
            }
            let _timer = OPERATION_DURATION.with(&["destroy"]).start_timer();
            if self.driver == CgroupDriver::Systemd {
                self.systemd.stop_slice(&name.unit()).await?;
            }
            blocking(move || fs.remove(&path)).await?;
        }
        Ok(())
    }

    fn qos_cgroup(&self, qos: QosClass) -> CgroupName {
        match qos {
            QosClass::BestEffort => self.kubepods.child("besteffort"),
            QosClass::Burstable => self.kubepods.child("burstable"),
            QosClass::Guaranteed => self.kubepods.clone(),
        }
    }

    fn pod_cgroup(&self, qos: QosClass, uid: &str) -> CgroupName {
        self.qos_cgroup(qos).child(&format!("pod{uid}"))
    }

    /// Creates a cgroup if it is missing, and sets its limits.
    async fn ensure(&self, name: &CgroupName, limits: CgroupLimits) -> io::Result<()> {
        if !self.config.kubelet.cgroups_per_qos {
            return Ok(());
        }
        let is_new = !self.fs.exists(&name.path(self.driver));
        let _timer = OPERATION_DURATION.with(&[if is_new { "create" } else { "update" }]).start_timer();
        self.write(name, &limits.systemd_properties(self.is_v2()), limits.files(self.is_v2())).await
    }

    async fn write(
        &self,
        name: &CgroupName,
        properties: &[(&'static str, u64)],
        files: Vec<(String, String)>,
    ) -> io::Result<()> {
        if self.driver == CgroupDriver::Systemd {
            self.systemd.ensure_slice(&name.unit(), properties).await?;
        }
        // The files are written under systemd too, which manages neither huge pages nor most hierarchies of cgroup v1.
        let fs = self.fs.clone();
        let path = name.path(self.driver);
        blocking(move || {
            fs.create(&path)?;
            files.iter().try_for_each(|(file, value)| fs.write(&path, file, value))
        })
        .await
    }
}
