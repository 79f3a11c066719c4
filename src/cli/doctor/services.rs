//! Checks the programs, kernel modules and permissions that the built-in proxier needs.

use keelet_config::installed_file;
use keelet_config::proxy::{Mode, ProxyConfig, ProxySource};
use keelet_host::netlink::nftables;
use serde_json::json;

use super::{Doctor, Level};
use crate::client::ApiClient;
use crate::flow_control::RateLimiter;
use crate::proxy;

impl Doctor {
    /// Checks nothing if the proxier is turned off.
    pub async fn check_services(&mut self, node_api: Option<&ApiClient>) {
        let Some(settings) = self.proxy_config(node_api).await else { return };
        let user = format!("the proxier's {} mode", settings.mode.name());
        self.findings.add_ok("services", format!("keelet routes them with {}", settings.mode.name()));
        self.require(&user, &[], &[("nf_conntrack", "/proc/sys/net/netfilter/nf_conntrack_max")]).await;
        if settings.mode != Mode::Nftables {
            self.require(&user, &["iptables", "iptables-save", "iptables-restore"], &[]).await;
        } else if !nftables::is_available() {
            self.require(&user, &[], &[("nf_tables", "/sys/module/nf_tables")]).await;
        }
        if settings.mode == Mode::Ipvs {
            let scheduler = format!("ip_vs_{}", settings.ipvs.scheduler);
            for module in ["ip_vs", &scheduler, "ip_set", "dummy"] {
                self.require(&user, &["ipset"], &[(module, &format!("/sys/module/{module}"))]).await;
            }
        }

        let proxier_api = match &settings.client_connection.kubeconfig {
            Some(path) => {
                let proxier_api = ApiClient::new(Some(path), RateLimiter::new(0, 0)).await;
                self.findings.ok_or_blocker(proxier_api, "services", "correct or remove clientConnection.kubeconfig")
            }
            None => node_api.cloned(),
        };
        let Some(api) = proxier_api else { return };
        let ranges = (settings.mode == Mode::Nftables).then_some(("networking.k8s.io", "servicecidrs"));
        for (group, resource) in [("", "services"), ("discovery.k8s.io", "endpointslices")].into_iter().chain(ranges) {
            self.require_watch(&api, json!({"group": group, "resource": resource}), "proxy-rbac.yaml").await;
        }
        for (service, family) in proxy::families_blocked_by_source_ranges(&api).await.unwrap_or_default() {
            let problem =
                format!("loadBalancerSourceRanges of {service} has no {family} range, so no {family} client gets in");
            self.findings.add(Level::Warning, "services", problem, format!("add the {family} ranges that should"));
        }
    }

    async fn proxy_config(&mut self, api: Option<&ApiClient>) -> Option<ProxyConfig> {
        let Self { config, findings, .. } = self;
        match findings.ok_or_blocker(config.proxy_source(), "services", "correct the file of --proxy-config")?? {
            ProxySource::File { config, warnings } => {
                warnings.iter().for_each(|text| findings.add(Level::Warning, "services", text, "correct or remove it"));
                Some(*config)
            }
            ProxySource::Kubeadm => {
                let remedy = &format!("apply {}, or give --proxy-config a file", installed_file("proxy-rbac.yaml"));
                findings.ok_or_blocker(proxy::fetch_kubeadm_config(config, api?).await, "services", remedy)
            }
        }
    }
}
