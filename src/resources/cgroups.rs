//! The cgroups above containers: one for all pods, one for each lower class of service, and one for each pod.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use keelet_config::{CgroupDriver, Config, KubeletConfig};
use keelet_host::cgroups::cgroupfs::Cgroupfs;
use keelet_host::cgroups::memory_notifier::MemoryNotifier;
use keelet_host::machine::Machine;
use keelet_host::systemd::slices::Systemd;
use keelet_host::{blocking, machine};
use keelet_model::{Amounts, CPU, MEMORY, Pod, QosClass};
use prometheus::{DEFAULT_BUCKETS, HistogramVec};

use super::limits::{Limits, MIN_SHARES, shares};
use super::{Capacity, CgroupStats};
use crate::metrics::histogram;

static TIMES: LazyLock<HistogramVec> = LazyLock::new(|| {
    histogram(
        "kubelet_cgroup_manager_duration_seconds",
        "The times of changes to cgroups",
        &["operation_type"],
        DEFAULT_BUCKETS,
    )
});

/// A cgroup's place in the tree, which each driver spells in its own way.
#[derive(Clone, Debug)]
struct Name(Vec<String>);

impl Name {
    /// Reads `cgroupRoot`, in either spelling.
    fn parse(path: &str) -> Self {
        match path.rsplit('/').next().and_then(|last| last.strip_suffix(".slice")) {
            Some(slice) => Self(slice.split('-').filter(|part| !part.is_empty()).map(Into::into).collect()),
            None => Self(path.split('/').filter(|part| !part.is_empty()).map(Into::into).collect()),
        }
    }

    fn child(&self, name: &str) -> Self {
        Self(self.0.iter().cloned().chain([name.to_owned()]).collect())
    }

    /// The slice of the first `depth` parts. A dash is systemd's separator, so it cannot be in a part.
    fn slice(&self, depth: usize) -> String {
        let parts: Vec<String> = self.0.iter().take(depth).map(|part| part.replace('-', "_")).collect();
        format!("{}.slice", parts.join("-"))
    }

    fn path(&self, driver: CgroupDriver) -> PathBuf {
        match driver {
            CgroupDriver::Cgroupfs => self.0.iter().collect(),
            CgroupDriver::Systemd => (1..=self.0.len()).map(|depth| self.slice(depth)).collect(),
        }
    }
}

pub struct CgroupManager {
    config: Arc<Config>,
    driver: CgroupDriver,
    fs: Arc<Cgroupfs>,
    systemd: Systemd,
    all_pods: Name,
    page_sizes: Vec<i64>,
}

impl CgroupManager {
    pub fn new(config: Arc<Config>, driver: CgroupDriver, machine: &Machine) -> io::Result<Self> {
        let fs = Arc::new(Cgroupfs::detect()?);
        let all_pods = Name::parse(&config.kubelet.cgroup_root).child("kubepods");
        let can_limit_pages = fs.file(Path::new(""), "hugetlb.max").is_some();
        let page_sizes = machine.huge_pages.keys().copied().filter(|_| can_limit_pages).collect();
        Ok(Self { config, driver, fs, systemd: Systemd::default(), all_pods, page_sizes })
    }

    pub fn is_v2(&self) -> bool {
        self.fs.is_v2()
    }

    /// Whether the kernel accounts for swap. Its root cgroup does not tell, so ours has to exist.
    pub fn can_limit_swap(&self) -> bool {
        let (cgroup, file) = match self.is_v2() {
            true => (self.all_pods.path(self.driver), "memory.swap.max"),
            false => (PathBuf::new(), "memory.memsw.limit_in_bytes"),
        };
        self.fs.file(&cgroup, file).is_some_and(|path| path.exists())
    }

    /// Creates the cgroups that all pods share, and holds pods to what is not reserved.
    pub async fn set_up(&self, capacity: &Capacity, machine: &Machine) -> io::Result<()> {
        let is_enforced = self.config.kubelet.enforces("pods");
        let less_reserved = |total: i64, name| if is_enforced { total - capacity.reserved.get(name) } else { total };
        let limits = Limits {
            cpu_shares: shares(less_reserved(capacity.total.get(CPU), CPU)),
            cpu_quota: None,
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
        self.ensure(&self.all_pods, limits).await?;
        self.ensure(&self.of_class(QosClass::BestEffort), Limits { cpu_shares: MIN_SHARES, ..Limits::default() })
            .await?;
        if !self.fs.exists(&self.of_class(QosClass::Burstable).path(self.driver)) {
            self.weigh_burstable(0).await?;
        }
        Ok(())
    }

    /// Holds the operator's cgroups for the system and for Kubernetes' daemons to their reservations, if asked to.
    pub async fn enforce_reservations(&self, config: &KubeletConfig) -> io::Result<()> {
        let reservations = [
            ("system-reserved", &config.system_reserved_cgroup, &config.system_reserved),
            ("kube-reserved", &config.kube_reserved_cgroup, &config.kube_reserved),
        ];
        for (entry, cgroup, reserved) in reservations {
            let in_full = config.enforces(entry);
            let name = Name::parse(cgroup);
            let reserved = Amounts::of(reserved);
            if !in_full && !config.enforces(&format!("{entry}-compressible")) {
                continue;
            } else if name.0.is_empty() || !self.fs.exists(&name.path(self.driver)) {
                return Err(io::Error::other(format!("{entry} is to be enforced on {cgroup}; create that cgroup")));
            }
            let limit = |resource: &str| reserved.0.get(resource).copied().filter(|_| in_full);
            let cpu_shares = reserved.0.get(CPU).map_or(1024, |milli| shares(*milli));
            self.ensure(&name, Limits { cpu_shares, memory: limit(MEMORY), pids: limit("pid"), ..Limits::default() })
                .await?;
        }
        Ok(())
    }

    /// Gives the Burstable pods together the CPU that they request.
    pub async fn weigh_burstable(&self, milli_cpus: i64) -> io::Result<()> {
        self.ensure(&self.of_class(QosClass::Burstable), Limits { cpu_shares: shares(milli_cpus), ..Limits::default() })
            .await
    }

    /// The parent of a pod's containers, as the runtime wants it spelled.
    pub fn parent_for(&self, pod: &Pod) -> String {
        match self.config.kubelet.cgroups_per_qos {
            true => format!("/{}", self.of_pod(pod.qos(), &pod.meta.uid).path(self.driver).display()),
            false => String::new(),
        }
    }

    pub fn path_of(&self, pod: &Pod) -> PathBuf {
        self.of_pod(pod.qos(), &pod.meta.uid).path(self.driver)
    }

    /// That of all pods, then those of the classes.
    pub fn shared_paths(&self) -> Vec<PathBuf> {
        [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort]
            .map(|qos| self.of_class(qos).path(self.driver))
            .into()
    }

    pub fn gauge<'a>(&'a self, cgroup: &'a Path) -> CgroupStats<'a> {
        CgroupStats { fs: &self.fs, cgroup }
    }

    /// For version 1: rings when the node uses this much more memory. Blocks.
    pub fn alarm_after(&self, bytes: i64) -> io::Result<MemoryNotifier> {
        let usage = self.fs.file(Path::new(""), "memory.usage_in_bytes").ok_or(io::ErrorKind::Unsupported)?;
        MemoryNotifier::at_usage(&usage, machine::number(&usage)?.saturating_add(bytes))
    }

    /// Creates a pod's cgroup, or changes its limits.
    pub async fn create_for(&self, pod: &Pod, limits: Limits) -> io::Result<()> {
        let huge_pages =
            self.page_sizes.iter().map(|size| (*size, limits.huge_pages.get(size).copied().unwrap_or(0))).collect();
        self.ensure(&self.of_pod(pod.qos(), &pod.meta.uid), Limits { huge_pages, ..limits }).await
    }

    /// Looks in every class, because an orphan's is unknown.
    pub async fn remove_for(&self, uid: &str) -> io::Result<()> {
        for name in [QosClass::BestEffort, QosClass::Burstable, QosClass::Guaranteed].map(|qos| self.of_pod(qos, uid)) {
            let fs = self.fs.clone();
            let path = name.path(self.driver);
            if !fs.exists(&path) {
                continue;
            }
            let _timer = TIMES.with_label_values(&["destroy"]).start_timer();
            if self.driver == CgroupDriver::Systemd {
                self.systemd.stop_slice(&name.slice(name.0.len())).await?;
            }
            blocking(move || fs.remove(&path)).await?;
        }
        Ok(())
    }

    fn of_class(&self, qos: QosClass) -> Name {
        match qos {
            QosClass::BestEffort => self.all_pods.child("besteffort"),
            QosClass::Burstable => self.all_pods.child("burstable"),
            QosClass::Guaranteed => self.all_pods.clone(),
        }
    }

    fn of_pod(&self, qos: QosClass, uid: &str) -> Name {
        self.of_class(qos).child(&format!("pod{uid}"))
    }

    async fn ensure(&self, name: &Name, limits: Limits) -> io::Result<()> {
        if !self.config.kubelet.cgroups_per_qos {
            return Ok(());
        }
        let is_new = !self.fs.exists(&name.path(self.driver));
        let _timer = TIMES.with_label_values(&[if is_new { "create" } else { "update" }]).start_timer();
        if self.driver == CgroupDriver::Systemd {
            self.systemd.ensure_slice(&name.slice(name.0.len()), &limits.systemd_properties(self.is_v2())).await?;
        }
        // Also under systemd, which knows neither huge pages nor most hierarchies of version 1.
        let fs = self.fs.clone();
        let path = name.path(self.driver);
        blocking(move || {
            fs.create(&path)?;
            limits.files(fs.is_v2()).iter().try_for_each(|(file, value)| fs.write(&path, file, value))
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_upstreams_under_both_drivers() {
        let pod = Name::parse("/").child("kubepods").child("burstable").child("poda-b");
        assert_eq!(pod.path(CgroupDriver::Cgroupfs), Path::new("kubepods/burstable/poda-b"));
        assert_eq!(
            pod.path(CgroupDriver::Systemd),
            Path::new("kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice")
        );
        for root in ["/kubelet", "/kubelet.slice"] {
            assert_eq!(
                Name::parse(root).child("kubepods").path(CgroupDriver::Systemd),
                Path::new("kubelet.slice/kubelet-kubepods.slice")
            );
        }
    }
}
