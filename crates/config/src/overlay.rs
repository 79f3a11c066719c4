//! Applies the ConfigMap of dynamic configuration on top of the local files.
//!
//! The right to write a ConfigMap must not give control of the node, so it can change only the fields listed here.

use std::collections::BTreeSet;

use keelet_model::document::Document;
use serde_json::{Value, json};

use crate::difference::differences;
use crate::flags::{FlagValue, Flags};
use crate::layer::Layer;
use crate::layers::{Layers, pointer};
use crate::proxy::ProxyConfig;
use crate::{Config, Error, LineNumbers};

const KUBELET_OVERLAY_FIELDS: &[&str] = &[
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

const PROXY_OVERLAY_FIELDS: &[&str] = &[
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

/// With fewer files, keelet could start and yet not reach the API server, so it would never receive a correction.
const MIN_OPEN_FILES: u64 = 1024;

const LOCAL_ONLY_MESSAGE: &str = "only the node's own files and flags can change this; remove it";

/// The text of a ConfigMap's keys.
pub struct Overlay<'a> {
    pub kubelet: &'a str,
    pub proxy: Option<&'a str>,
    pub emulated_version: Option<&'a str>,
}

impl Config {
    /// Loads the local files, then the ConfigMap called `name`, and then the flags.
    pub fn with_overlay(flags: &Flags, name: &str, overlay: Overlay) -> Result<Self, Error> {
        let Overlay { kubelet, proxy, emulated_version } = overlay;
        let release = emulated_version.map(str::parse).transpose();
        let release = release.map_err(|error| Error::new(format!("{name}, key emulatedVersion"), error))?;
        let local = Self::load(flags)?;
        let mut layers = Layers::from_files(&local.options)?;
        let by_files = json!(layers.merged()?);
        let origin = format!("{name}, key kubelet");
        let field_error =
            |field: &str, problem: &str| LineNumbers::of(kubelet.as_bytes()).field_error(&origin, field, problem);
        let layer = Layer::parse(origin.clone(), kubelet.as_bytes())?;
        let field_flags: Vec<FlagValue> = flags.fields().into_iter().flatten().collect();
        let is_given =
            |flag: &&FlagValue| layer.fields.pointer(&pointer(flag.path)).is_some_and(|value| !value.is_null());
        let overriding: Vec<&FlagValue> = field_flags.iter().filter(is_given).collect();
        layers.add_strictly(layer);

        // The ConfigMap may repeat any value of the local configuration, either with or without the flags applied.
        let asked = json!(layers.merged()?);
        let against_flags = forbidden_changes(&json!(local.kubelet), &asked, KUBELET_OVERLAY_FIELDS);
        let against_files = forbidden_changes(&by_files, &asked, KUBELET_OVERLAY_FIELDS);
        let forbidden = against_files.intersection(&against_flags);
        layers.refusals.extend(forbidden.map(|field| field_error(field, LOCAL_ONLY_MESSAGE)));
        let has_few_files = asked["maxOpenFiles"].as_u64() < Some(MIN_OPEN_FILES.min(local.kubelet.max_open_files));
        if has_few_files && field_flags.iter().all(|flag| flag.path != "maxOpenFiles") {
            layers.refusals.push(field_error("maxOpenFiles", &format!("must be {MIN_OPEN_FILES} or more")));
        }
        let mut config = Self::assemble(local.options, layers, flags, release)?;
        if let Some(text) = proxy {
            config.apply_proxy_overlay(&format!("{name}, key proxy"), text)?;
        }

        let effective = json!(config.kubelet);
        for &FlagValue { flag, path, .. } in overriding {
            if path != "featureGates" && effective.pointer(&pointer(path)) != asked.pointer(&pointer(path)) {
                config
                    .warnings
                    .push(field_error(path, &format!("has no effect, because --{flag} overrides it")).to_string());
            }
        }
        config.overlay_warnings =
            config.warnings.iter().filter(|warning| !local.warnings.contains(warning)).cloned().collect();
        Ok(config)
    }

    fn apply_proxy_overlay(&mut self, origin: &str, text: &str) -> Result<(), Error> {
        let lines = LineNumbers::of(text.as_bytes());
        let invalid = |error| lines.document_error(origin, error);
        let Document { fields, warnings } = Document::parse(text.as_bytes()).map_err(invalid)?;
        if let Some(warning) = warnings.first() {
            return Err(Error::new(origin, warning));
        }
        self.proxy_overlay = fields;
        let mut forbidden = forbidden_changes(&Value::Null, &self.proxy_overlay, PROXY_OVERLAY_FIELDS);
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
            // Without a local file, there is no value that the ConfigMap could repeat.
            None => drop(ProxyConfig::check_overlay(&self.proxy_overlay).map_err(invalid)?),
        }
        if self.options.proxy_config.is_none() {
            self.warnings.push(format!("{origin}: has no effect without --proxy-config"));
        }
        Error::any_of(forbidden.iter().map(|field| lines.field_error(origin, field, LOCAL_ONLY_MESSAGE)))
    }
}

/// Returns the dotted paths at which two configurations differ, apart from those in or below `allowed`.
fn forbidden_changes(before: &Value, after: &Value, allowed: &[&str]) -> BTreeSet<String> {
    differences(before, after, allowed).into_keys().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::KubeletConfig;
    use crate::tests::HEADER;

    const PROXY_HEADER: &str = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n";

    /// Applies an overlay. `{dir}` in the flags stands for a directory that holds `config.yaml` and `proxy.yaml`.
    fn overlaid(flags: &str, kubelet: &str, proxy: Option<&str>) -> Result<Config, Error> {
        let dir = tempfile::tempdir().unwrap();
        let local =
            "maxPods: 7\nstaticPodPath: /m\nkubeReserved: {cpu: 1}\nauthentication: {x509: {clientCAFile: /ca}}";
        std::fs::write(dir.path().join("config.yaml"), format!("{HEADER}{local}")).unwrap();
        std::fs::write(dir.path().join("proxy.yaml"), format!("{PROXY_HEADER}mode: ipvs")).unwrap();
        let flags = format!("--config={{dir}}/config.yaml {flags}").replace("{dir}", dir.path().to_str().unwrap());
        let kubelet = format!("{HEADER}{kubelet}");
        let proxy = proxy.map(|text| format!("{PROXY_HEADER}{text}"));
        Config::with_overlay(
            &Flags::sample(&flags),
            "c",
            Overlay { kubelet: &kubelet, proxy: proxy.as_deref(), emulated_version: None },
        )
    }

    #[test]
    fn it_merges_over_the_files_and_under_the_flags() {
        let text = "maxPods: 9\npodsPerCore: 3\nkubeReserved: {memory: 1Gi}\nstaticPodPath: /m\nport: 1";
        let kubelet = overlaid("--pods-per-core=5 --port=1", text, None).unwrap().kubelet;
        assert_eq!((kubelet.max_pods, kubelet.pods_per_core), (9, 5));
        assert_eq!(json!(kubelet.kube_reserved), json!({"cpu": "1", "memory": "1Gi"}));
    }

    #[test]
    fn a_field_that_has_no_effect_is_named() {
        let text = "maxPods: 9\npodsPerCore: 5\ncpuManagerReconcilePeriod: 3s";
        let wanted = [
            "c, key kubelet, line 5: cpuManagerReconcilePeriod: has no effect on keelet",
            "c, key kubelet, line 3: maxPods: has no effect, because --max-pods overrides it",
        ];
        assert_eq!(overlaid("--max-pods=8 --pods-per-core=5", text, None).unwrap().overlay_warnings, wanted);
    }

    #[test]
    fn one_run_names_every_refusal() {
        let text = "maxPods: many\nmaxpods: 1\nport: 1\nimageGCHighThresholdPercent: 200\nmaxOpenFiles: 20";
        let error = overlaid("", text, None).unwrap_err();
        let fields: Vec<_> = error.each().map(|line| line.split(": ").nth(1).unwrap().to_owned()).collect();
        assert_eq!(fields, ["maxPods", "maxpods", "port", "maxOpenFiles", "imageGCHighThresholdPercent"]);
    }

    #[test]
    fn changes_are_listed_by_field() {
        let before = overlaid("", "", None).unwrap();
        let after = overlaid("", "maxPods: 9\nkubeReserved: {memory: 1Gi}", Some("conntrack: {min: 9}")).unwrap();
        let wanted = json!([
            {"field": "kubeReserved.memory", "from": null, "to": "1Gi"},
            {"field": "maxPods", "from": 7, "to": 9},
            {"field": "proxy.conntrack.min", "from": null, "to": 9},
        ]);
        assert_eq!(json!(before.changes_to(&after)), wanted);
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
            ("", "tracing: {}", "tracing.endpoint"),
            ("", "maxOpenFiles: 20", "maxOpenFiles"),
            ("", "maxPod: 1", "maxPod"),
        ] {
            let error = overlaid(flags, text, None).unwrap_err().to_string();
            assert!(error.starts_with(&format!("c, key kubelet, line 3: {field}: ")), "{error}");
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
                let error = overlaid(flags, "", Some(text)).unwrap_err().to_string();
                assert!(error.starts_with(&format!("c, key proxy, line 3: {field}: ")), "{error}");
            }
        }
        assert!(overlaid(file, "", Some("mode: ipvs")).is_ok());
    }

    #[test]
    fn the_lists_name_real_fields_and_the_manual_has_them() {
        let manual = include_str!("../../../docs/configuration.md");
        let kinds = [
            (json!(KubeletConfig::default()), KUBELET_OVERLAY_FIELDS),
            (json!(ProxyConfig::default()), PROXY_OVERLAY_FIELDS),
        ];
        for (defaults, list) in kinds {
            for field in list {
                assert!(defaults.pointer(&pointer(field)).is_some(), "{field}");
                assert!(manual.contains(&format!("`{field}`")), "{field}");
            }
        }
    }
}
