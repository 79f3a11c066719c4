//! The machine, the runtime and the API server: all that could refuse the daemon's start.

use keelet_config::CgroupDriver;
use keelet_host::cgroups::cgroupfs::Cgroupfs;
use keelet_host::machine;
use keelet_host::mounts::namespace;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Doctor, Level};
use crate::client::ApiClient;
use crate::flow_control::RateLimiter;
use crate::images::Images;
use crate::resources::{Capacity, CpuManager, kernel};
use crate::runtime::{Health, Runtime};

impl Doctor {
    pub async fn check_host(&mut self) {
        let Self { config, machine, findings } = self;
        let kubelet = &config.kubelet;
        if !rustix::process::geteuid().is_root() {
            findings.add(Level::Blocker, "permissions", "keelet and this check need root", "run it as root");
        }
        if config.options.containerized {
            let reached = namespace::reach_through("/rootfs".as_ref(), &config.paths.root).await;
            findings.expect(reached, "host", "run it as packaging/container/run does");
        }
        if kubelet.fail_swap_on && machine::swap_is_on().unwrap_or(false) {
            findings.add(Level::Blocker, "host", "swap is on", "turn it off, or set failSwapOn: false");
        }
        if kubelet.protect_kernel_defaults {
            findings.expect(kernel::apply_defaults(true), "kernel", "set that sysctl");
        }
        findings.expect(Capacity::new(config, machine, 0).leaves_room_for_pods(machine), "host", "reserve less");
        findings.expect(CpuManager::check(config, machine), "host", "correct the CPU manager's settings");

        let Some(cgroups) = findings.expect(Cgroupfs::detect(), "cgroups", "mount them at /sys/fs/cgroup") else {
            return;
        };
        findings.fine("cgroups", if cgroups.is_v2() { "version 2" } else { "version 1" });
        if !cgroups.is_v2() && kubelet.fail_cgroup_v1 {
            findings.add(Level::Blocker, "cgroups", "failCgroupV1 is set", "boot with version 2, or unset it");
        }
        for controller in ["cpu", "memory"] {
            if cgroups.file("".as_ref(), &format!("{controller}.stat")).is_none() {
                let problem = format!("the {controller} controller is missing");
                findings.add(Level::Blocker, "cgroups", problem, "enable it on the kernel's command line");
            }
        }
    }

    pub async fn check_runtime(&mut self) -> Option<(Runtime, Health)> {
        let Self { config, findings, .. } = self;
        let remedy = format!(
            "start the runtime, or correct containerRuntimeEndpoint ({})",
            config.kubelet.container_runtime_endpoint
        );
        let runtime = findings.expect(Runtime::new(&config.kubelet), "runtime", &remedy)?;
        let health = findings.expect(Health::ask(&runtime).await, "runtime", &remedy)?;
        findings.fine("runtime", format!("{} {} answers", health.name, health.version));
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
        let images = Images::new(config.clone(), runtime.clone(), ApiClient::standalone());
        findings.expect(images, "images", "correct the credential providers");
        Some((runtime, health))
    }

    /// With the credentials as they are: it requests and renews nothing.
    pub async fn check_api(&mut self) -> Option<ApiClient> {
        let config = self.config.clone();
        let findings = &mut self.findings;
        let kubeconfig = config.options.kubeconfig.as_deref()?;
        if !kubeconfig.exists() && config.options.bootstrap_kubeconfig.is_some() {
            findings.add(Level::Warning, "API server", "the node has not joined a cluster", "join it");
            return None;
        }
        let api = ApiClient::new(Some(kubeconfig), RateLimiter::new(0, 0)).await;
        let api = findings.expect(api, "API server", "correct --kubeconfig")?;
        match api.get::<IgnoredAny>(&format!("/api/v1/nodes/{}", config.node_name)).await {
            Ok(_) => findings.fine("API server", format!("it knows the Node {}", config.node_name)),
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
            self.require_watch(&api, config_maps, "packaging/dynamic-config-rbac.yaml").await;
        }
        Some(api)
    }
}
