//! Checks the machine, the runtime and the API server, for all that could refuse the daemon's start.

use k8s_openapi::api::core::v1 as core_v1;
use keelet_config::CgroupDriver;
use keelet_config::installed_file;
use keelet_host::cgroups::cgroupfs::Cgroupfs;
use keelet_host::machine;
use keelet_host::mounts::namespace;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Doctor, Level};
use crate::client::{ApiClient, resource_path};
use crate::flow_control::RateLimiter;
use crate::images::ImageManager;
use crate::resources::memory::MemoryManager;
use crate::resources::{Capacity, CpuManager, TopologyManager, kernel_tunables};
use crate::runtime::{Health, Runtime};

impl Doctor {
    /// Checks privileges, swap, sysctls, reservations and cgroups.
    pub async fn check_host(&mut self) {
        let Self { config, machine, findings } = self;
        let kubelet = &config.kubelet;
        if !rustix::process::geteuid().is_root() {
            findings.add(Level::Blocker, "permissions", "keelet and this check need root", "run it as root");
        }
        if config.options.containerized {
            let reached = namespace::use_host_namespace("/rootfs".as_ref(), &config.paths.root).await;
            findings.ok_or_blocker(reached, "host", &format!("run it as {} does", installed_file("run-in-container")));
        }
        if kubelet.fail_swap_on && machine::swap_is_on().unwrap_or(false) {
            findings.add(Level::Blocker, "host", "swap is on", "turn it off, or set failSwapOn: false");
        }
        if kubelet.protect_kernel_defaults {
            findings.ok_or_blocker(kernel_tunables::apply_defaults(config), "kernel", "set that sysctl");
        }
        findings.ok_or_blocker(Capacity::new(config, machine, 0).leaves_room_for_pods(machine), "host", "reserve less");
        findings.ok_or_blocker(CpuManager::check(config, machine), "host", "correct the CPU manager's settings");
        findings.ok_or_blocker(MemoryManager::check(config, machine), "host", "correct the memory manager's settings");
        findings.ok_or_blocker(TopologyManager::new(&config.kubelet, machine), "host", "turn the topology manager off");

        let Some(cgroups) = findings.ok_or_blocker(Cgroupfs::detect(), "cgroups", "mount them at /sys/fs/cgroup")
        else {
            return;
        };
        findings.add_ok("cgroups", if cgroups.is_v2() { "version 2" } else { "version 1" });
        if !cgroups.is_v2() && self.config.fails_on_cgroup_v1(self.config.release()) {
            findings.add(Level::Blocker, "cgroups", "failCgroupV1 is set", "boot with version 2, or unset it");
        }
        for controller in ["cpu", "memory"] {
            if cgroups.file("".as_ref(), &format!("{controller}.stat")).is_none() {
                let problem = format!("the {controller} controller is missing");
                findings.add(Level::Blocker, "cgroups", problem, "enable it on the kernel's command line");
            }
        }
    }

    /// Returns the runtime and its health, if it answers.
    pub async fn check_runtime(&mut self) -> Option<(Runtime, Health)> {
        let Self { config, findings, .. } = self;
        let remedy = format!(
            "start the runtime, or correct containerRuntimeEndpoint ({})",
            config.kubelet.container_runtime_endpoint
        );
        let runtime = findings.ok_or_blocker(Runtime::new(&config.kubelet), "runtime", &remedy)?;
        let health = findings.ok_or_blocker(Health::query(&runtime).await, "runtime", &remedy)?;
        findings.add_ok("runtime", format!("{} {} answers", health.name, health.version));
        if let Some(problem) = &health.runtime_problem {
            findings.add(Level::Blocker, "runtime", problem, "see the runtime's log");
        }
        if let Some(problem) = &health.network_problem {
            findings.add(
                Level::Warning,
                "runtime",
                problem,
                "install a CNI plugin; until then only hostNetwork pods start",
            );
        }
        let has_systemd = config.kubelet.cgroup_driver == CgroupDriver::Systemd;
        if matches!(runtime.cgroup_driver().await, Ok(None)) && health.uses_systemd == Some(!has_systemd) {
            let remedy = "make cgroupDriver agree with containerd's SystemdCgroup";
            findings.add(Level::Blocker, "cgroups", "keelet and the runtime have different drivers", remedy);
        }
        let images = ImageManager::new(config.clone(), runtime.clone(), ApiClient::standalone());
        findings.ok_or_blocker(images, "images", "correct the credential providers");
        Some((runtime, health))
    }

    /// Returns a client, if the API server answers. It uses the credentials as they are, and requests or renews none.
    pub async fn check_api(&mut self) -> Option<ApiClient> {
        let config = self.config.clone();
        let findings = &mut self.findings;
        let kubeconfig = config.options.kubeconfig.as_deref()?;
        if !kubeconfig.exists() && config.options.bootstrap_kubeconfig.is_some() {
            findings.add(Level::Warning, "API server", "the node has not joined a cluster", "join it");
            return None;
        }
        let api = ApiClient::new(Some(kubeconfig), RateLimiter::new(0, 0)).await;
        let api = findings.ok_or_blocker(api, "API server", "correct --kubeconfig")?;
        match api.get::<IgnoredAny>(&resource_path::object::<core_v1::Node>(&config.node_name)).await {
            Ok(_) => findings.add_ok("API server", format!("it knows the Node {}", config.node_name)),
            Err(error) if error.is(http::StatusCode::NOT_FOUND) => {
                findings.add(Level::Warning, "API server", error, "if it should exist, correct --hostname-override");
            }
            Err(error) => {
                let remedy = "check the kubeconfig and the Node's name; without the server, pods cannot be checked";
                findings.add(Level::Blocker, "API server", error, remedy);
                return None;
            }
        }
        if config.options.dynamic_config_dir.is_some() {
            let config_maps = json!({"resource": "configmaps", "namespace": "keelet-system"});
            self.require_watch(&api, config_maps, "dynamic-config-rbac.yaml").await;
        }
        Some(api)
    }
}
