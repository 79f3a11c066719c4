//! Tests of loading the KubeProxyConfiguration.

use std::time::Duration;

use keelet_model::document;
use serde_json::{Value, json};

use super::*;
use crate::GoDuration;

const HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

fn load(text: &str, overlay: &Value) -> Result<(ProxyConfig, Vec<String>), document::Error> {
    ProxyConfig::new(document::parse(format!("{HEADER}{text}").as_bytes())?, overlay)
}

fn valid(text: &str) -> ProxyConfig {
    let (config, warnings) = load(text, &Value::Null).unwrap();
    assert_eq!(warnings, [""; 0]);
    config
}

#[test]
fn empty_values_ask_for_defaults() {
    let text = "mode: ''\nclusterCIDR: ''\nhealthzBindAddress: ''\nnodePortAddresses: null\ndetectLocalMode: ''\n\
        clientConnection: {burst: 0, qps: 0, kubeconfig: ''}\nconfigSyncPeriod: 0s\nipvs: {scheduler: ''}\n\
        iptables: {masqueradeBit: null, syncPeriod: 0s, localhostNodePorts: null}\nconntrack: {maxPerCore: null}\n";
    let config = valid(text);
    assert_eq!(config, ProxyConfig::default());
    assert_eq!(config.mode_settings().min_sync_period, Duration::ZERO);
    assert_eq!(config.health_address().to_string(), "0.0.0.0:10256");
    assert_eq!(config.metrics_address().to_string(), "127.0.0.1:10249");
}

#[test]
fn some_zeros_are_values() {
    let config = valid("iptables: {masqueradeBit: 0}\nconntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s}\n");
    assert_eq!((config.mode_settings().masquerade_bit, config.conntrack.max_per_core), (0, 0));
    assert_eq!(config.conntrack.tcp_established_timeout, GoDuration::default());
}

#[test]
fn addresses_take_the_usual_port_and_the_family_of_bind_address() {
    let config = valid("bindAddress: '::'\nhealthzBindAddress: 10.0.0.1\n");
    assert_eq!(config.health_address().to_string(), "10.0.0.1:10256");
    assert_eq!(config.metrics_address().to_string(), "[::1]:10249");
}

#[test]
fn an_overlay_changes_single_fields() {
    let overlay = json!({"mode": "ipvs", "ipvs": {"syncPeriod": "5s"}, "colour": "red"});
    let (config, warnings) = load("ipvs: {scheduler: lc}\niptables: {masqueradeAll: true}\n", &overlay).unwrap();
    assert_eq!((config.mode_settings().sync_period.as_secs(), config.mode_settings().masquerade_all), (5, true));
    assert_eq!((config.ipvs.scheduler.as_str(), &warnings[..]), ("lc", &["unknown field colour".to_owned()][..]));
    assert!(ProxyConfig::check_overlay(&json!({"mode": "userspace"})).is_err());
}

#[test]
fn a_refusal_names_the_field() {
    for (text, field) in [
        ("mode: kernelspace", "mode"),
        ("clusterCIDR: 10.0.0.0/8,11.0.0.0/8", "clusterCIDR"),
        ("nodePortAddresses: [primary, 10.0.0.0/8]", "nodePortAddresses"),
        ("nodePortAddresses: [10.0.0.1]", "nodePortAddresses[0]"),
        ("metricsBindAddress: 'localhost:1'", "metricsBindAddress"),
        ("iptables: {masqueradeBit: 32}", "iptables.masqueradeBit"),
        ("iptables: {minSyncPeriod: 1m}", "iptables.minSyncPeriod"),
        ("ipvs: {scheduler: 'rr; reboot'}", "ipvs.scheduler"),
        ("conntrack: {min: -1}", "conntrack.min"),
        ("detectLocalMode: BridgeInterface", "detectLocal.bridgeInterface"),
        (
            "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: 'a -j ACCEPT'}",
            "detectLocal.interfaceNamePrefix",
        ),
    ] {
        let error = load(text, &Value::Null).unwrap_err().to_string();
        assert!(error.starts_with(&format!("{field}: ")), "{text}: {error}");
    }
}
