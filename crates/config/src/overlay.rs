//! A ConfigMap laid over the local files. Whoever writes one must not gain the node, so it changes only what is listed.

use std::collections::BTreeSet;

use keelet_model::document::Document;
use serde_json::{Value, json};

use crate::flags::Flags;
use crate::layers::{Layer, pointer};
use crate::proxy::ProxyConfig;
use crate::{Config, Error, Lines};

const KUBELET_MAY_CHANGE: &[&str] = &[
    // Limits
    "containerLogMaxFiles",
    "containerLogMaxSize",
    "containerLogMaxWorkers",
    "eventBurst",
    "eventRecordQPS",
    "kubeAPIBurst",
    "kubeAPIQPS",
    "maxOpenFiles",
    "maxParallelImagePulls",
    "maxPods",
    "nodeStatusMaxImages",
    "podPidsLimit",
    "podsPerCore",
    "registryBurst",
    "registryPullQPS",
    "serializeImagePulls",
    // Reservations
    "kubeReserved",
    "systemReserved",
    // Thresholds
    "evictionHard",
    "evictionMinimumReclaim",
    "evictionSoft",
    "imageGCHighThresholdPercent",
    "imageGCLowThresholdPercent",
    "imageMaximumGCAge",
    "imageMinimumGCAge",
    "mergeDefaultEvictionSettings",
    // Periods
    "containerLogMonitorInterval",
    "cpuManagerReconcilePeriod",
    "crashLoopBackOff",
    "evictionMaxPodGracePeriod",
    "evictionPressureTransitionPeriod",
    "evictionSoftGracePeriod",
    "fileCheckFrequency",
    "httpCheckFrequency",
    "nodeLeaseDurationSeconds",
    "nodeStatusReportFrequency",
    "nodeStatusUpdateFrequency",
    "runtimeRequestTimeout",
    "shutdownGracePeriod",
    "shutdownGracePeriodByPodPriority",
    "shutdownGracePeriodCriticalPods",
    "streamingConnectionIdleTimeout",
    "syncFrequency",
    "volumeStatsAggPeriod",
    // DNS, logging and health
    "clusterDNS",
    "clusterDomain",
    "logging",
    "healthzPort",
];

const PROXY_MAY_CHANGE: &[&str] = &[
    "clientConnection.burst",
    "clientConnection.qps",
    "configSyncPeriod",
    "conntrack.maxPerCore",
    "conntrack.min",
    "conntrack.tcpBeLiberal",
    "conntrack.tcpCloseWaitTimeout",
    "conntrack.tcpEstablishedTimeout",
    "conntrack.udpStreamTimeout",
    "conntrack.udpTimeout",
    "iptables.minSyncPeriod",
    "iptables.syncPeriod",
    "ipvs.minSyncPeriod",
    "ipvs.scheduler",
    "ipvs.syncPeriod",
    "ipvs.tcpFinTimeout",
    "ipvs.tcpTimeout",
    "ipvs.udpTimeout",
    "nftables.minSyncPeriod",
    "nftables.syncPeriod",
];

/// With too few, keelet could start and yet not reach the API server, and so never hear of a correction.
const MIN_OPEN_FILES: u64 = 1024;

const STAYS_LOCAL: &str = "only the node's own files and flags can change this; remove it";

impl Config {
    /// The local files, then the keys `kubelet` and `proxy` of the ConfigMap called `name`, then the flags.
    pub fn with_overlay(flags: &Flags, name: &str, kubelet: &str, proxy: Option<&str>) -> Result<Self, Error> {
        let local = Self::load(flags)?;
        let mut layers = local.options.files()?;
        let by_files = json!(layers.sum()?);
        let origin = format!("{name}, key kubelet");
        let blame = |field: &str, problem: &str| Lines::of(kubelet.as_bytes()).blame(&origin, field, problem);
        layers.add_strictly(Layer::parse(origin.clone(), kubelet.as_bytes())?)?;

        // It may repeat what the files say, or what a flag makes of that.
        let asked = json!(layers.sum()?);
        let against_flags = forbidden_changes(&json!(local.kubelet), &asked, KUBELET_MAY_CHANGE);
        if let Some(field) =
            forbidden_changes(&by_files, &asked, KUBELET_MAY_CHANGE).intersection(&against_flags).next()
        {
            return Err(blame(field, STAYS_LOCAL));
        }
        let mut config = Self::assemble(local.options, layers, flags)?;
        if config.kubelet.max_open_files < MIN_OPEN_FILES.min(local.kubelet.max_open_files) {
            return Err(blame("maxOpenFiles", &format!("must be {MIN_OPEN_FILES} or more")));
        }
        if let Some(text) = proxy {
            config.lay_over_proxy(&format!("{name}, key proxy"), text)?;
        }
        Ok(config)
    }

    fn lay_over_proxy(&mut self, origin: &str, text: &str) -> Result<(), Error> {
        let lines = Lines::of(text.as_bytes());
        let invalid = |error| lines.place(origin, error);
        let Document { fields, warnings } = Document::parse(text.as_bytes()).map_err(invalid)?;
        if let Some(warning) = warnings.first() {
            return Err(Error::new(origin, warning));
        }
        self.proxy_overlay = fields;
        let mut forbidden = forbidden_changes(&Value::Null, &self.proxy_overlay, PROXY_MAY_CHANGE);
        let is_empty = |field: &str| self.proxy_overlay.pointer(&pointer(field)) == Some(&json!({}));
        forbidden.retain(|field| !["", "apiVersion", "kind"].contains(&field.as_str()) && !is_empty(field));
        match self.options.proxy_config.as_ref().filter(|path| path.as_os_str() != "kubeadm") {
            Some(path) => {
                let unusable = |error| Error::new(path.display(), error);
                let file = Document::read(path).map_err(unusable)?.fields;
                let local = json!(ProxyConfig::new(file.clone(), &Value::Null).map_err(unusable)?.0);
                let asked = json!(ProxyConfig::new(file, &self.proxy_overlay).map_err(invalid)?.0);
                let is_repeated =
                    |pointer: &str| local.pointer(pointer).is_some_and(|own| asked.pointer(pointer) == Some(own));
                forbidden.retain(|field| !is_repeated(&pointer(field)));
            }
            // Without a file there is no value that it could repeat.
            None => drop(ProxyConfig::check_overlay(&self.proxy_overlay).map_err(invalid)?),
        }
        if self.options.proxy_config.is_none() {
            self.warnings.push(format!("{origin}: has no effect without --proxy-config"));
        }
        forbidden.first().map_or(Ok(()), |field| Err(lines.blame(origin, field, STAYS_LOCAL)))
    }
}

/// The dotted paths at which two configurations differ, apart from those in or below `allowed`.
fn forbidden_changes(before: &Value, after: &Value, allowed: &[&str]) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut open = vec![(String::new(), before, after)];
    while let Some((path, before, after)) = open.pop() {
        if before == after || allowed.contains(&path.as_str()) {
            continue;
        }
        let keys = before.as_object().into_iter().chain(after.as_object()).flat_map(|fields| fields.keys());
        let keys: BTreeSet<&String> = keys.collect();
        let dot = if path.is_empty() { "" } else { "." };
        open.extend(keys.iter().map(|&key| (format!("{path}{dot}{key}"), &before[key], &after[key])));
        if keys.is_empty() {
            found.insert(path);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KubeletConfig;
    use crate::tests::HEADER;

    const PROXY_HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

    /// `{dir}` in the flags holds `config.yaml` and `proxy.yaml`.
    fn overlaid(flags: &str, kubelet: &str, proxy: Option<&str>) -> Result<Config, String> {
        let dir = tempfile::tempdir().unwrap();
        let local =
            "maxPods: 7\nstaticPodPath: /m\nkubeReserved: {cpu: 1}\nauthentication: {x509: {clientCAFile: /ca}}";
        std::fs::write(dir.path().join("config.yaml"), format!("{HEADER}{local}")).unwrap();
        std::fs::write(dir.path().join("proxy.yaml"), format!("{PROXY_HEADER}mode: ipvs")).unwrap();
        let flags = format!("--config={{dir}}/config.yaml {flags}").replace("{dir}", dir.path().to_str().unwrap());
        let kubelet = format!("{HEADER}{kubelet}");
        let proxy = proxy.map(|text| format!("{PROXY_HEADER}{text}"));
        Config::with_overlay(&Flags::sample(&flags), "c", &kubelet, proxy.as_deref()).map_err(|error| error.to_string())
    }

    #[test]
    fn it_merges_over_the_files_and_under_the_flags() {
        let text = "maxPods: 9\npodsPerCore: 3\nkubeReserved: {memory: 1Gi}\nstaticPodPath: /m\nport: 1";
        let kubelet = overlaid("--pods-per-core=5 --port=1", text, None).unwrap().kubelet;
        assert_eq!((kubelet.max_pods, kubelet.pods_per_core), (9, 5));
        assert_eq!(json!(kubelet.kube_reserved), json!({"cpu": "1", "memory": "1Gi"}));
    }

    #[test]
    fn all_else_is_refused_by_name() {
        for (flags, text, field) in [
            ("", "authorization: {mode: AlwaysAllow}", "authorization.mode"),
            ("--authorization-mode=Webhook", "authorization: {mode: AlwaysAllow}", "authorization.mode"),
            ("", "authentication: {webhook: {cacheTTL: 9h}}", "authentication.webhook.cacheTTL"),
            ("", "authentication: null", "authentication.x509.clientCAFile"),
            ("", "staticPodPath: ''", "staticPodPath"),
            ("", "staticPodURL: http://192.0.2.1", "staticPodURL"),
            ("", "featureGates: {EventedPLEG: true}", "featureGates.EventedPLEG"),
            ("", "allowedUnsafeSysctls: [net.*]", "allowedUnsafeSysctls"),
            ("", "healthzBindAddress: 0.0.0.0", "healthzBindAddress"),
            ("", "resolvConf: /etc/shadow", "resolvConf"),
            ("", "tracing: {}", "tracing"),
            ("", "maxOpenFiles: 20", "maxOpenFiles"),
            ("", "maxPod: 1", "maxPod"),
        ] {
            let refusal = overlaid(flags, text, None).unwrap_err();
            assert!(refusal.starts_with(&format!("c, key kubelet, line 3: {field}: ")), "{refusal}");
        }
    }

    #[test]
    fn the_proxier_can_only_be_tuned() {
        let file = "--proxy-config={dir}/proxy.yaml";
        for flags in [file, "--proxy-config=kubeadm", ""] {
            let tuned = overlaid(flags, "", Some("ipvs: {scheduler: lc}\nconntrack: {min: 9}")).unwrap();
            assert_eq!(tuned.proxy_overlay["ipvs"]["scheduler"], "lc");
            for (text, field) in [
                ("mode: iptables", "mode"),
                ("clientConnection: {qps: 9, kubeconfig: /k}", "clientConnection.kubeconfig"),
                ("ipvs: {scheduler: 'a b'}", "ipvs.scheduler"),
                ("colour: red", "colour"),
            ] {
                let refusal = overlaid(flags, "", Some(text)).unwrap_err();
                assert!(refusal.starts_with(&format!("c, key proxy, line 3: {field}: ")), "{refusal}");
            }
        }
        assert!(overlaid(file, "", Some("mode: ipvs")).is_ok());
    }

    #[test]
    fn the_lists_name_real_fields_and_the_manual_has_them() {
        let manual = include_str!("../../../docs/configuration.md");
        let kinds =
            [(json!(KubeletConfig::default()), KUBELET_MAY_CHANGE), (json!(ProxyConfig::default()), PROXY_MAY_CHANGE)];
        for (defaults, list) in kinds {
            for field in list {
                assert!(defaults.pointer(&pointer(field)).is_some(), "{field}");
                assert!(manual.contains(&format!("`{field}`")), "{field}");
            }
        }
    }
}
