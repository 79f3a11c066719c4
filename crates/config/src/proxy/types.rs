//! The types of KubeProxyConfiguration v1alpha1, with upstream's defaults.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{BindAddress, Cidr, ClusterCidrs, NodePortAddress};
use crate::GoDuration;
use crate::section::section;

section! {
    /// The KubeProxyConfiguration. Each field has the meaning that Kubernetes documents for it.
    ProxyConfig {
        "mode" mode: Mode,
        "clientConnection" client_connection: ClientConnection,
        "bindAddress" bind_address: IpAddr = Ipv4Addr::UNSPECIFIED.into(),
        "healthzBindAddress" healthz_bind_address: Option<BindAddress>,
        "metricsBindAddress" metrics_bind_address: Option<BindAddress>,
        "nodePortAddresses" node_port_addresses: Vec<NodePortAddress>,
        "clusterCIDR" cluster_cidr: ClusterCidrs,
        "detectLocalMode" detect_local_mode: DetectLocalMode,
        "detectLocal" detect_local: DetectLocal,
        "iptables" iptables: Iptables,
        "ipvs" ipvs: Ipvs,
        "nftables" nftables: Nftables,
        "conntrack" conntrack: Conntrack,
        "featureGates" feature_gates: BTreeMap<String, bool>,

        // These fields configure kube-proxy as a separate process. keelet's proxier is not one.
        "bindAddressHardFail" bind_address_hard_fail: bool,
        "configSyncPeriod" config_sync_period: GoDuration = GoDuration::seconds(900),
        "enableProfiling" enable_profiling: bool,
        "hostnameOverride" hostname_override: String,
        "logging" logging: Value,
        "oomScoreAdj" oom_score_adj: Option<i32>,
        "portRange" port_range: String,
        "showHiddenMetricsForVersion" show_hidden_metrics_for_version: String,
        "windowsRunAsService" windows_run_as_service: bool,
        "winkernel" winkernel: Value,
    }
}

section!(ClientConnection {
    "kubeconfig" kubeconfig: Option<PathBuf>,
    "qps" qps: Option<f32>,
    "burst" burst: u32 = 10,
    "acceptContentTypes" accept_content_types: String,
    "contentType" content_type: String,
});

section!(DetectLocal {
    "bridgeInterface" bridge_interface: String,
    "interfaceNamePrefix" interface_name_prefix: String,
});

section!(Iptables {
    "syncPeriod" sync_period: GoDuration = GoDuration::seconds(30),
    "minSyncPeriod" min_sync_period: GoDuration,
    "masqueradeAll" masquerade_all: bool,
    "masqueradeBit" masquerade_bit: u32 = 14,
    "localhostNodePorts" localhost_node_ports: bool = true,
});

section!(Ipvs {
    "syncPeriod" sync_period: GoDuration = GoDuration::seconds(30),
    "minSyncPeriod" min_sync_period: GoDuration,
    "scheduler" scheduler: String = "rr".into(),
    "excludeCIDRs" exclude_cidrs: Vec<Cidr>,
    "strictARP" strict_arp: bool,
    "tcpTimeout" tcp_timeout: GoDuration,
    "tcpFinTimeout" tcp_fin_timeout: GoDuration,
    "udpTimeout" udp_timeout: GoDuration,
});

section!(Nftables {
    "syncPeriod" sync_period: GoDuration = GoDuration::seconds(30),
    "minSyncPeriod" min_sync_period: GoDuration,
    "masqueradeAll" masquerade_all: bool,
    "masqueradeBit" masquerade_bit: u32 = 14,
});

section!(Conntrack {
    "maxPerCore" max_per_core: u32 = 32 * 1024,
    "min" min: u32 = 128 * 1024,
    "tcpEstablishedTimeout" tcp_established_timeout: GoDuration = GoDuration::seconds(24 * 3600),
    "tcpCloseWaitTimeout" tcp_close_wait_timeout: GoDuration = GoDuration::seconds(3600),
    "tcpBeLiberal" tcp_be_liberal: bool,
    "udpTimeout" udp_timeout: GoDuration,
    "udpStreamTimeout" udp_stream_timeout: GoDuration,
});

/// The back end that programs Services into the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Iptables,
    Ipvs,
    Nftables,
}

/// Says how the proxier recognises traffic that comes from a pod.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub enum DetectLocalMode {
    #[default]
    #[serde(rename = "ClusterCIDR")]
    ClusterCidr,
    #[serde(rename = "NodeCIDR")]
    NodeCidr,
    BridgeInterface,
    InterfaceNamePrefix,
}

impl Ipvs {
    /// Returns `excludeCIDRs`, the ranges whose virtual servers belong to other programs.
    pub fn excluded(&self) -> Vec<ipnet::IpNet> {
        self.exclude_cidrs.iter().map(|range| range.0).collect()
    }
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
            Self::Nftables => "nftables",
        }
    }
}

/// The settings that each mode reads from its own section.
pub struct ModeSettings {
    pub sync_period: std::time::Duration,
    pub min_sync_period: std::time::Duration,
    pub masquerade_all: bool,
    pub masquerade_bit: u32,
}

impl ProxyConfig {
    /// Returns the settings of the chosen mode. IPVS masquerades with iptables, so it uses that section's masquerade
    /// settings.
    pub fn mode_settings(&self) -> ModeSettings {
        let Self { iptables, ipvs, nftables, .. } = self;
        let (GoDuration(sync_period), GoDuration(min_sync_period)) = match self.mode {
            Mode::Iptables => (iptables.sync_period, iptables.min_sync_period),
            Mode::Ipvs => (ipvs.sync_period, ipvs.min_sync_period),
            Mode::Nftables => (nftables.sync_period, nftables.min_sync_period),
        };
        let (masquerade_all, masquerade_bit) = match self.mode {
            Mode::Iptables | Mode::Ipvs => (iptables.masquerade_all, iptables.masquerade_bit),
            Mode::Nftables => (nftables.masquerade_all, nftables.masquerade_bit),
        };
        ModeSettings { sync_period, min_sync_period, masquerade_all, masquerade_bit }
    }

    pub fn health_address(&self) -> SocketAddr {
        self.address(self.healthz_bind_address, Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED, 10256)
    }

    pub fn metrics_address(&self) -> SocketAddr {
        self.address(self.metrics_bind_address, Ipv4Addr::LOCALHOST, Ipv6Addr::LOCALHOST, 10249)
    }

    fn address(&self, given: Option<BindAddress>, ipv4: Ipv4Addr, ipv6: Ipv6Addr, default_port: u16) -> SocketAddr {
        let default_ip = if self.bind_address.is_ipv4() { ipv4.into() } else { ipv6.into() };
        let BindAddress(ip, port) = given.unwrap_or(BindAddress(default_ip, None));
        SocketAddr::new(ip, port.unwrap_or(default_port))
    }
}
