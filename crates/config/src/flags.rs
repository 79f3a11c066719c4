//! The kubelet's flags, read as its flag library reads them.

use Syntax::{Gates, Headers, List, Number, Pairs, Switch, Taints, Text};
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::{Map, Value, json};

use crate::Error;

/// How a flag's text becomes a value.
#[derive(Clone, Copy, PartialEq)]
enum Syntax {
    Text,
    Number,
    Switch,
    /// `a,b`; repeats add to it.
    List,
    /// `key=value,…` with this separator; repeats merge.
    Pairs(char),
    Gates,
    /// `name:value,…`; a name may come again.
    Headers,
    /// `key=value:effect,…`
    Taints,
}

/// Flags that stand for a field of the KubeletConfiguration.
const FIELDS: &[(&str, Syntax, &str)] = &[
    ("address", Text, "address"),
    ("allowed-unsafe-sysctls", List, "allowedUnsafeSysctls"),
    ("anonymous-auth", Switch, "authentication.anonymous.enabled"),
    ("authentication-token-webhook", Switch, "authentication.webhook.enabled"),
    ("authentication-token-webhook-cache-ttl", Text, "authentication.webhook.cacheTTL"),
    ("authorization-mode", Text, "authorization.mode"),
    ("authorization-webhook-cache-authorized-ttl", Text, "authorization.webhook.cacheAuthorizedTTL"),
    ("authorization-webhook-cache-unauthorized-ttl", Text, "authorization.webhook.cacheUnauthorizedTTL"),
    ("cgroup-driver", Text, "cgroupDriver"),
    ("cgroup-root", Text, "cgroupRoot"),
    ("cgroups-per-qos", Switch, "cgroupsPerQOS"),
    ("client-ca-file", Text, "authentication.x509.clientCAFile"),
    ("cluster-dns", List, "clusterDNS"),
    ("cluster-domain", Text, "clusterDomain"),
    ("container-log-max-files", Number, "containerLogMaxFiles"),
    ("container-log-max-size", Text, "containerLogMaxSize"),
    ("container-runtime-endpoint", Text, "containerRuntimeEndpoint"),
    ("contention-profiling", Switch, "enableContentionProfiling"),
    ("cpu-cfs-quota", Switch, "cpuCFSQuota"),
    ("cpu-cfs-quota-period", Text, "cpuCFSQuotaPeriod"),
    ("cpu-manager-policy", Text, "cpuManagerPolicy"),
    ("cpu-manager-policy-options", Pairs('='), "cpuManagerPolicyOptions"),
    ("cpu-manager-reconcile-period", Text, "cpuManagerReconcilePeriod"),
    ("enable-controller-attach-detach", Switch, "enableControllerAttachDetach"),
    ("enable-debugging-handlers", Switch, "enableDebuggingHandlers"),
    ("enable-server", Switch, "enableServer"),
    ("enforce-node-allocatable", List, "enforceNodeAllocatable"),
    ("event-burst", Number, "eventBurst"),
    ("event-qps", Number, "eventRecordQPS"),
    ("eviction-hard", Pairs('<'), "evictionHard"),
    ("eviction-max-pod-grace-period", Number, "evictionMaxPodGracePeriod"),
    ("eviction-minimum-reclaim", Pairs('='), "evictionMinimumReclaim"),
    ("eviction-pressure-transition-period", Text, "evictionPressureTransitionPeriod"),
    ("eviction-soft", Pairs('<'), "evictionSoft"),
    ("eviction-soft-grace-period", Pairs('='), "evictionSoftGracePeriod"),
    ("fail-cgroupv1", Switch, "failCgroupV1"),
    ("fail-swap-on", Switch, "failSwapOn"),
    ("feature-gates", Gates, "featureGates"),
    ("file-check-frequency", Text, "fileCheckFrequency"),
    ("hairpin-mode", Text, "hairpinMode"),
    ("healthz-bind-address", Text, "healthzBindAddress"),
    ("healthz-port", Number, "healthzPort"),
    ("http-check-frequency", Text, "httpCheckFrequency"),
    ("image-gc-high-threshold", Number, "imageGCHighThresholdPercent"),
    ("image-gc-low-threshold", Number, "imageGCLowThresholdPercent"),
    ("image-service-endpoint", Text, "imageServiceEndpoint"),
    ("kernel-memcg-notification", Switch, "kernelMemcgNotification"),
    ("kube-api-burst", Number, "kubeAPIBurst"),
    ("kube-api-content-type", Text, "contentType"),
    ("kube-api-qps", Number, "kubeAPIQPS"),
    ("kube-reserved", Pairs('='), "kubeReserved"),
    ("kube-reserved-cgroup", Text, "kubeReservedCgroup"),
    ("kubelet-cgroups", Text, "kubeletCgroups"),
    ("local-storage-capacity-isolation", Switch, "localStorageCapacityIsolation"),
    ("log-flush-frequency", Text, "logging.flushFrequency"),
    ("logging-format", Text, "logging.format"),
    ("make-iptables-util-chains", Switch, "makeIPTablesUtilChains"),
    ("manifest-url", Text, "staticPodURL"),
    ("manifest-url-header", Headers, "staticPodURLHeader"),
    ("max-open-files", Number, "maxOpenFiles"),
    ("max-pods", Number, "maxPods"),
    ("memory-manager-policy", Text, "memoryManagerPolicy"),
    ("minimum-image-ttl-duration", Text, "imageMinimumGCAge"),
    ("node-status-max-images", Number, "nodeStatusMaxImages"),
    ("node-status-update-frequency", Text, "nodeStatusUpdateFrequency"),
    ("oom-score-adj", Number, "oomScoreAdj"),
    ("pod-cidr", Text, "podCIDR"),
    ("pod-manifest-path", Text, "staticPodPath"),
    ("pod-max-pids", Number, "podPidsLimit"),
    ("pods-per-core", Number, "podsPerCore"),
    ("port", Number, "port"),
    ("protect-kernel-defaults", Switch, "protectKernelDefaults"),
    ("provider-id", Text, "providerID"),
    ("qos-reserved", Pairs('='), "qosReserved"),
    ("read-only-port", Number, "readOnlyPort"),
    ("register-node", Switch, "registerNode"),
    ("register-with-taints", Taints, "registerWithTaints"),
    ("registry-burst", Number, "registryBurst"),
    ("registry-qps", Number, "registryPullQPS"),
    ("reserved-cpus", Text, "reservedSystemCPUs"),
    ("reserved-memory", List, "reservedMemory"),
    ("resolv-conf", Text, "resolvConf"),
    ("rotate-certificates", Switch, "rotateCertificates"),
    ("rotate-server-certificates", Switch, "serverTLSBootstrap"),
    ("runonce", Switch, "runOnce"),
    ("runtime-request-timeout", Text, "runtimeRequestTimeout"),
    ("seccomp-default", Switch, "seccompDefault"),
    ("serialize-image-pulls", Switch, "serializeImagePulls"),
    ("streaming-connection-idle-timeout", Text, "streamingConnectionIdleTimeout"),
    ("sync-frequency", Text, "syncFrequency"),
    ("system-cgroups", Text, "systemCgroups"),
    ("system-reserved", Pairs('='), "systemReserved"),
    ("system-reserved-cgroup", Text, "systemReservedCgroup"),
    ("tls-cert-file", Text, "tlsCertFile"),
    ("tls-cipher-suites", List, "tlsCipherSuites"),
    ("tls-min-version", Text, "tlsMinVersion"),
    ("tls-private-key-file", Text, "tlsPrivateKeyFile"),
    ("topology-manager-policy", Text, "topologyManagerPolicy"),
    ("topology-manager-policy-options", Pairs('='), "topologyManagerPolicyOptions"),
    ("topology-manager-scope", Text, "topologyManagerScope"),
    ("v", Number, "logging.verbosity"),
    ("vmodule", Text, "logging.vmodule"),
    ("volume-plugin-dir", Text, "volumePluginDir"),
    ("volume-stats-agg-period", Text, "volumeStatsAggPeriod"),
];

/// Flags without a field, with their help. They fill [`crate::Options`].
const OPTIONS: &[(&str, Syntax, &str)] = &[
    ("config", Text, "A KubeletConfiguration file, in YAML or JSON. Flags beat it"),
    ("config-dir", Text, "A directory of *.conf files that are laid over --config in name order"),
    ("kubeconfig", Text, "How to reach the API server. Without it, only static pods run"),
    ("bootstrap-kubeconfig", Text, "Credentials to request a client certificate with, while there is no valid one"),
    ("dynamic-config-dir", Text, "Lets a ConfigMap reconfigure the node, and keeps its checkpoints here"),
    ("config-trial-duration", Text, "How long a ConfigMap is on trial before it is last-known-good [default: 10m]"),
    ("lock-file", Text, "A file to lock before starting. Waits while another process holds the lock"),
    ("exit-on-lock-contention", Switch, "Exit when another process opens the file of --lock-file"),
    ("hostname-override", Text, "The Node's name, instead of the hostname"),
    ("node-ip", Text, "The node's address, or one of each family, instead of the default route's"),
    ("node-labels", Pairs('='), "Labels to register the Node with"),
    ("cloud-provider", Text, "\"external\" leaves the Node's addresses to a cloud controller"),
    ("proxy-config", Text, "A KubeProxyConfiguration file, or \"kubeadm\". With it, keelet replaces kube-proxy"),
    ("root-dir", Text, "Where pods' directories lie [default: /var/lib/kubelet]"),
    ("cert-dir", Text, "Where the node's certificates lie [default: /var/lib/kubelet/pki]"),
    ("offline-start", Switch, "Keep pods, their Secrets and Services on disk, to start them without the API server"),
    ("containerized", Switch, "keelet runs in a container that has the host's root at /rootfs"),
    ("image-credential-provider-config", Text, "A CredentialProviderConfig file, or a directory of them"),
    ("image-credential-provider-bin-dir", Text, "Where the credential provider plugins lie"),
    ("experimental-allocatable-ignore-eviction", Switch, "Do not subtract evictionHard from allocatable"),
];

/// Flags that change nothing here. They are accepted with a warning.
const INERT: &[(&str, Syntax)] = &[
    ("application-metrics-count-limit", Text),
    ("boot-id-file", Text),
    ("container-hints", Text),
    ("containerd", Text),
    ("containerd-namespace", Text),
    ("enable-load-reader", Switch),
    ("event-storage-age-limit", Text),
    ("event-storage-event-limit", Text),
    ("experimental-mounter-path", Text),
    ("global-housekeeping-interval", Text),
    ("housekeeping-interval", Text),
    ("log-cadvisor-usage", Switch),
    ("log-json-info-buffer-size", Text),
    ("log-json-split-stream", Switch),
    ("log-text-info-buffer-size", Text),
    ("log-text-split-stream", Switch),
    ("machine-id-file", Text),
    ("maximum-dead-containers", Text),
    ("maximum-dead-containers-per-container", Text),
    ("minimum-container-ttl-duration", Text),
    ("pod-infra-container-image", Text),
    ("runtime-cgroups", Text),
    ("storage-driver-buffer-duration", Text),
    ("storage-driver-db", Text),
    ("storage-driver-host", Text),
    ("storage-driver-password", Text),
    ("storage-driver-secure", Switch),
    ("storage-driver-table", Text),
    ("storage-driver-user", Text),
];

/// One flag that was given.
pub struct Setting {
    pub flag: &'static str,
    /// The dotted path of its field, or for an option the flag's own name.
    pub path: &'static str,
    pub value: Value,
}

/// What was given to a command that [`declare`] has equipped.
#[derive(Clone)]
pub struct Flags(pub ArgMatches);

impl Flags {
    pub fn asks_for_version(&self) -> bool {
        self.0.get_one::<String>("version").is_some_and(|value| value != "false")
    }

    pub(super) fn fields(&self) -> Result<Vec<Setting>, Error> {
        self.given(FIELDS.iter().copied())
    }

    pub(super) fn options(&self) -> Result<Vec<Setting>, Error> {
        self.given(OPTIONS.iter().map(|&(flag, syntax, _)| (flag, syntax, flag)))
    }

    pub(super) fn inert(&self) -> impl Iterator<Item = &'static str> {
        INERT.iter().map(|(flag, _)| *flag).filter(|flag| self.0.contains_id(flag))
    }

    fn given(&self, table: impl Iterator<Item = (&'static str, Syntax, &'static str)>) -> Result<Vec<Setting>, Error> {
        let setting = |(flag, syntax, path): (&'static str, Syntax, _)| {
            let texts: Vec<&str> = self.0.get_many::<String>(flag)?.map(String::as_str).collect();
            let value = syntax.read(&texts).map_err(|problem| Error::new(format!("--{flag}"), problem));
            Some(value.map(|value| Setting { flag, path, value }))
        };
        table.filter_map(setting).collect()
    }
}

/// Gives a command the daemon's flags.
pub fn declare(command: Command) -> Command {
    let options = OPTIONS.iter().map(|&(flag, syntax, help)| syntax.argument(flag).help(help));
    let fields = FIELDS.iter().map(|&(flag, syntax, path)| {
        syntax.argument(flag).help(path).help_heading("Flags that override a field of the KubeletConfiguration")
    });
    let inert = INERT.iter().map(|&(flag, syntax)| syntax.argument(flag).hide(true));
    command.args(options.chain(fields).chain(inert)).arg(Switch.argument("version").help("Print the version"))
}

impl Syntax {
    fn argument(self, flag: &'static str) -> Arg {
        let underscored = flag.contains('-').then(|| flag.replace('-', "_"));
        let argument = Arg::new(flag).long(flag).aliases(underscored).short((flag == "v").then_some('v'));
        let argument = argument.action(ArgAction::Append);
        match self {
            Switch => argument.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
            _ => argument.value_name("VALUE").allow_hyphen_values(true),
        }
    }

    /// The value of a flag that was given once for each of `texts`.
    fn read(self, texts: &[&str]) -> Result<Value, String> {
        let last = texts.last().copied().unwrap_or_default();
        let pairs = |separator: char| {
            items(texts).map(move |item| match item.split_once(separator) {
                Some((key, value)) => Ok((key.trim().to_owned(), value.trim())),
                None => Err(format!("{item:?} is not of the form key{separator}value")),
            })
        };
        Ok(match self {
            Text => last.into(),
            Number => last.parse::<i64>().map_err(|_| format!("{last:?} is not a whole number"))?.into(),
            Switch => switch(last)?.into(),
            List => items(texts).collect(),
            Pairs(separator) => pairs(separator).collect::<Result<_, _>>()?,
            Gates => {
                pairs('=').map(|pair| pair.and_then(|(gate, on)| Ok((gate, switch(on)?)))).collect::<Result<_, _>>()?
            }
            Taints => items(&[last]).map(taint).collect::<Result<_, _>>()?,
            Headers => {
                let mut headers = Map::new();
                for (name, value) in pairs(':').collect::<Result<Vec<_>, _>>()? {
                    if let Value::Array(values) = headers.entry(name).or_insert(json!([])) {
                        values.push(value.into());
                    }
                }
                headers.into()
            }
        })
    }
}

fn items<'a>(texts: &[&'a str]) -> impl Iterator<Item = &'a str> {
    texts.iter().flat_map(|text| text.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

fn taint(text: &str) -> Result<Value, String> {
    let (pair, effect) = text.split_once(':').ok_or_else(|| format!("{text:?} is not of the form key=value:effect"))?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    Ok(json!({"key": key, "value": value, "effect": effect}))
}
