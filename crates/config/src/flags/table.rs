//! The tables of all flags that keelet accepts.

use super::syntax::Syntax;
use super::syntax::Syntax::{Bool, FeatureGates, Headers, List, MemoryReservations, Number, Pairs, Taints, Text};

/// A heading of `--help`, and the flags under it.
type Group<Flag> = (&'static str, &'static [Flag]);

/// The flags that have no field, each with its help text. They fill [`crate::Options`].
#[rustfmt::skip]
pub(super) const OPTION_GROUPS: &[Group<(&str, Syntax, &str)>] = &[
    ("Configuration", &[
        ("config", Text, "A KubeletConfiguration file, in YAML or JSON. Flags beat it"),
        ("config-dir", Text, "A directory of *.conf files that are laid over --config in name order"),
        ("dynamic-config-dir", Text, "Lets a ConfigMap reconfigure the node, and keeps its checkpoints here"),
        ("config-trial-duration", Text, "How long a ConfigMap is on trial before it is last-known-good [default: 10m]"),
        ("emulated-version", Text, "The Kubernetes release to behave as, such as 1.36. The node keeps it afterwards"),
        ("root-dir", Text, "Where pods' directories lie [default: /var/lib/kubelet]"),
        ("lock-file", Text, "A file to lock before starting. Waits while another process holds the lock"),
        ("exit-on-lock-contention", Bool, "Exit when another process opens the file of --lock-file"),
        ("containerized", Bool, "keelet runs in a container that has the host's root at /rootfs"),
    ]),
    ("The Node", &[
        ("hostname-override", Text, "The Node's name, instead of the hostname"),
        ("node-ip", Text, "The node's address, or one of each family, instead of the default route's"),
        ("node-labels", Pairs('='), "Labels to register the Node with"),
        ("cloud-provider", Text, "\"external\" leaves the Node's addresses to a cloud controller"),
    ]),
    ("The API server", &[
        ("kubeconfig", Text, "How to reach the API server. Without it, only static pods run"),
        ("bootstrap-kubeconfig", Text, "Credentials to request a client certificate with, while there is no valid one"),
        ("cert-dir", Text, "Where the node's certificates lie [default: /var/lib/kubelet/pki]"),
        ("offline-start", Bool, "Keep pods, their Secrets and Services on disk, to start them without the API server"),
    ]),
    ("Services", &[
        ("proxy-config", Text, "A KubeProxyConfiguration file, or \"kubeadm\". With it, keelet replaces kube-proxy"),
    ]),
    ("Images", &[
        ("image-credential-provider-config", Text, "A CredentialProviderConfig file, or a directory of them"),
        ("image-credential-provider-bin-dir", Text, "Where the credential provider plugins lie"),
    ]),
    ("Eviction", &[
        ("experimental-allocatable-ignore-eviction", Bool, "Do not subtract evictionHard from allocatable"),
    ]),
];

/// The flags that override a field of the KubeletConfiguration, each with the field's dotted path and its help text.
#[rustfmt::skip]
pub(super) const FIELD_GROUPS: &[Group<(&str, Syntax, &str, &str)>] = &[
    ("Configuration", &[
        ("feature-gates", FeatureGates, "featureGates", "Features to turn on or off, as in EnvFiles=false"),
    ]),
    ("The Node", &[
        ("register-node", Bool, "registerNode", "Create the Node if it does not exist"),
        ("register-with-taints", Taints, "registerWithTaints", "Taints for a new Node, as in key=value:NoSchedule"),
        ("provider-id", Text, "providerID", "The cloud provider's id of this machine"),
        ("pod-cidr", Text, "podCIDR", "The range of pods' addresses on a node without an API server"),
        ("node-status-update-frequency", Text, "nodeStatusUpdateFrequency", "How often to look for changes of the Node's status"),
        ("node-status-max-images", Number, "nodeStatusMaxImages", "How many images the Node's status lists. -1 is all"),
    ]),
    ("The API server", &[
        ("rotate-certificates", Bool, "rotateCertificates", "Renew the client certificate before it expires"),
        ("kube-api-qps", Number, "kubeAPIQPS", "Requests a second to the API server. 0 is no limit"),
        ("kube-api-burst", Number, "kubeAPIBurst", "Requests that may go at once, beyond that rate"),
        ("event-qps", Number, "eventRecordQPS", "Events a second. 0 is no limit"),
        ("event-burst", Number, "eventBurst", "Events that may go at once, beyond that rate"),
    ]),
    ("Services", &[
        ("make-iptables-util-chains", Bool, "makeIPTablesUtilChains", "Keep the iptables chains that CNI plugins look for"),
        ("cluster-dns", List, "clusterDNS", "The name servers of pods, as in 10.96.0.10"),
        ("cluster-domain", Text, "clusterDomain", "The domain that pods search, as in cluster.local"),
        ("resolv-conf", Text, "resolvConf", "The file that pods' DNS settings start from"),
    ]),
    ("Images", &[
        ("image-service-endpoint", Text, "imageServiceEndpoint", "The CRI socket for images, if it is not the runtime's"),
        ("serialize-image-pulls", Bool, "serializeImagePulls", "Pull one image at a time"),
        ("registry-qps", Number, "registryPullQPS", "Pulls that may begin in a second. 0 is no limit"),
        ("registry-burst", Number, "registryBurst", "Pulls that may begin at once, beyond that rate"),
        ("image-gc-high-threshold", Number, "imageGCHighThresholdPercent", "Remove unused images once their disk is this full, in percent"),
        ("image-gc-low-threshold", Number, "imageGCLowThresholdPercent", "Stop removing them once it is only this full"),
        ("minimum-image-ttl-duration", Text, "imageMinimumGCAge", "Keep an unused image at least this long"),
    ]),
    ("Eviction", &[
        ("eviction-hard", Pairs('<'), "evictionHard", "Evict pods at once below these, as in memory.available<100Mi"),
        ("eviction-soft", Pairs('<'), "evictionSoft", "Evict pods below these, after a grace period"),
        ("eviction-soft-grace-period", Pairs('='), "evictionSoftGracePeriod", "How long each soft threshold may be crossed, as in memory.available=1m"),
        ("eviction-max-pod-grace-period", Number, "evictionMaxPodGracePeriod", "The most seconds that a pod gets to stop in a soft eviction"),
        ("eviction-minimum-reclaim", Pairs('='), "evictionMinimumReclaim", "How much more than the shortfall to free, as in nodefs.available=1Gi"),
        ("eviction-pressure-transition-period", Text, "evictionPressureTransitionPeriod", "How long a pressure condition outlasts its cause"),
        ("kernel-memcg-notification", Bool, "kernelMemcgNotification", "Have the kernel report a memory threshold, on cgroup v1"),
        ("local-storage-capacity-isolation", Bool, "localStorageCapacityIsolation", "Enforce pods' limits on ephemeral storage"),
    ]),
    ("Pods", &[
        ("container-runtime-endpoint", Text, "containerRuntimeEndpoint", "The CRI socket, as in unix:///run/containerd/containerd.sock"),
        ("runtime-request-timeout", Text, "runtimeRequestTimeout", "The time limit of a call to the runtime, other than a pull or a stream"),
        ("max-pods", Number, "maxPods", "The most pods that the node takes"),
        ("pods-per-core", Number, "podsPerCore", "The most pods for each CPU. 0 is no limit"),
        ("pod-max-pids", Number, "podPidsLimit", "The most processes and threads in a pod. -1 is no limit"),
        ("allowed-unsafe-sysctls", List, "allowedUnsafeSysctls", "More sysctls that pods may set, as in net.core.*"),
        ("seccomp-default", Bool, "seccompDefault", "Give pods without a seccomp profile the runtime's default"),
        ("sync-frequency", Text, "syncFrequency", "How often to list all containers and to look at volumes again"),
    ]),
    ("Static pods", &[
        ("pod-manifest-path", Text, "staticPodPath", "A directory or a file of static pods' manifests"),
        ("file-check-frequency", Text, "fileCheckFrequency", "How often to read those again, besides at each change"),
        ("manifest-url", Text, "staticPodURL", "A URL that serves static pods' manifests"),
        ("manifest-url-header", Headers, "staticPodURLHeader", "Headers for that request, as in name:value"),
        ("http-check-frequency", Text, "httpCheckFrequency", "How often to read that URL again"),
    ]),
    ("Volumes", &[
        ("enable-controller-attach-detach", Bool, "enableControllerAttachDetach", "Leave attaching and detaching to the control plane"),
        ("volume-plugin-dir", Text, "volumePluginDir", "Where FlexVolume drivers lie"),
        ("volume-stats-agg-period", Text, "volumeStatsAggPeriod", "How old the figures of a volume's usage may be"),
    ]),
    ("Cgroups and reservations", &[
        ("cgroup-driver", Text, "cgroupDriver", "cgroupfs or systemd, for a runtime that does not tell its own"),
        ("cgroup-root", Text, "cgroupRoot", "The cgroup below which pods' cgroups lie"),
        ("cgroups-per-qos", Bool, "cgroupsPerQOS", "Give each QoS class and each pod a cgroup"),
        ("enforce-node-allocatable", List, "enforceNodeAllocatable", "What gets limits: pods, system-reserved, kube-reserved, or none"),
        ("kube-reserved", Pairs('='), "kubeReserved", "What to keep from pods for Kubernetes' daemons, as in cpu=200m,memory=500Mi"),
        ("kube-reserved-cgroup", Text, "kubeReservedCgroup", "The cgroup of those daemons, to enforce that"),
        ("system-reserved", Pairs('='), "systemReserved", "What to keep from pods for the rest of the system"),
        ("system-reserved-cgroup", Text, "systemReservedCgroup", "The cgroup of the rest of the system, to enforce that"),
        ("cpu-cfs-quota", Bool, "cpuCFSQuota", "Throttle containers at their CPU limits"),
        ("cpu-cfs-quota-period", Text, "cpuCFSQuotaPeriod", "The period over which that limit is counted"),
    ]),
    ("CPUs and NUMA", &[
        ("cpu-manager-policy", Text, "cpuManagerPolicy", "none, or static to give Guaranteed containers CPUs of their own"),
        ("cpu-manager-policy-options", Pairs('='), "cpuManagerPolicyOptions", "Options of the static policy, as in full-pcpus-only=true"),
        ("reserved-cpus", Text, "reservedSystemCPUs", "The CPUs that no container gets for itself, as in 0-1"),
        ("memory-manager-policy", Text, "memoryManagerPolicy", "None, or Static to pin Guaranteed pods' memory to NUMA nodes"),
        ("reserved-memory", MemoryReservations, "reservedMemory", "What each NUMA node keeps from pods, as in 0:memory=1Gi"),
        ("topology-manager-policy", Text, "topologyManagerPolicy", "none, best-effort, restricted or single-numa-node"),
        ("topology-manager-policy-options", Pairs('='), "topologyManagerPolicyOptions", "Options of that policy, as in prefer-closest-numa-nodes=true"),
        ("topology-manager-scope", Text, "topologyManagerScope", "Align each container, or each whole pod"),
    ]),
    ("The host", &[
        ("fail-cgroupv1", Bool, "failCgroupV1", "Refuse to start on cgroup v1"),
        ("fail-swap-on", Bool, "failSwapOn", "Refuse to start while the node has swap on"),
        ("protect-kernel-defaults", Bool, "protectKernelDefaults", "Refuse to start if a sysctl differs from what is needed, instead of setting it"),
        ("max-open-files", Number, "maxOpenFiles", "keelet's own limit of open files"),
        ("oom-score-adj", Number, "oomScoreAdj", "keelet's own OOM score, from -1000 to 1000"),
    ]),
    ("Ports", &[
        ("enable-server", Bool, "enableServer", "Serve the HTTPS API, which kubectl logs and exec need"),
        ("address", Text, "address", "The address of the HTTPS API and of the read-only port"),
        ("port", Number, "port", "The port of the HTTPS API"),
        ("read-only-port", Number, "readOnlyPort", "A port that serves pods and metrics to anyone. 0 is off"),
        ("healthz-bind-address", Text, "healthzBindAddress", "The address of the health port"),
        ("healthz-port", Number, "healthzPort", "The port that serves /healthz. 0 is off"),
        ("enable-debugging-handlers", Bool, "enableDebuggingHandlers", "Serve logs, exec, attach and port-forward"),
    ]),
    ("TLS and access to the HTTPS API", &[
        ("tls-cert-file", Text, "tlsCertFile", "The serving certificate. Without it, keelet signs its own"),
        ("tls-private-key-file", Text, "tlsPrivateKeyFile", "The key of that certificate"),
        ("rotate-server-certificates", Bool, "serverTLSBootstrap", "Request the serving certificate from the cluster, and renew it"),
        ("tls-min-version", Text, "tlsMinVersion", "VersionTLS12 or VersionTLS13"),
        ("tls-cipher-suites", List, "tlsCipherSuites", "The cipher suites to offer in TLS 1.2"),
        ("client-ca-file", Text, "authentication.x509.clientCAFile", "The CA whose client certificates are accepted"),
        ("anonymous-auth", Bool, "authentication.anonymous.enabled", "Let clients without credentials in, as system:anonymous"),
        ("authentication-token-webhook", Bool, "authentication.webhook.enabled", "Accept bearer tokens that the API server confirms"),
        ("authentication-token-webhook-cache-ttl", Text, "authentication.webhook.cacheTTL", "How long to remember that answer"),
        ("authorization-mode", Text, "authorization.mode", "Webhook asks the API server about each client. AlwaysAllow does not"),
        ("authorization-webhook-cache-authorized-ttl", Text, "authorization.webhook.cacheAuthorizedTTL", "How long to remember a yes"),
        ("authorization-webhook-cache-unauthorized-ttl", Text, "authorization.webhook.cacheUnauthorizedTTL", "How long to remember a no"),
    ]),
    ("Logs", &[
        ("v", Number, "logging.verbosity", "4 or more adds debug messages"),
        ("logging-format", Text, "logging.format", "text or json"),
        ("container-log-max-size", Text, "containerLogMaxSize", "The size at which a container's log is rotated, as in 10Mi"),
        ("container-log-max-files", Number, "containerLogMaxFiles", "How many files of a container's log are kept"),
    ]),
    ("The kubelet's flags that do nothing here", &[
        ("contention-profiling", Bool, "enableContentionProfiling", "It is for Go's profiler"),
        ("cpu-manager-reconcile-period", Text, "cpuManagerReconcilePeriod", "CPUs are reassigned at each change"),
        ("hairpin-mode", Text, "hairpinMode", "The CNI plugin decides"),
        ("kube-api-content-type", Text, "contentType", "keelet chooses the encoding for each request"),
        ("kubelet-cgroups", Text, "kubeletCgroups", "keelet stays in its service's cgroup"),
        ("log-flush-frequency", Text, "logging.flushFrequency", "The log is not buffered"),
        ("streaming-connection-idle-timeout", Text, "streamingConnectionIdleTimeout", "The runtime ends idle streams"),
        ("system-cgroups", Text, "systemCgroups", "keelet moves no processes"),
        ("vmodule", Text, "logging.vmodule", "Use --v"),
        ("qos-reserved", Pairs('='), "qosReserved", "Any value is refused"),
        ("runonce", Bool, "runOnce", "true is refused"),
    ]),
];

/// The kubelet's flags that have no effect on keelet. They are accepted with a warning.
pub(super) const IGNORED: &[(&str, Syntax)] = &[
    ("application-metrics-count-limit", Text),
    ("boot-id-file", Text),
    ("container-hints", Text),
    ("containerd", Text),
    ("containerd-namespace", Text),
    ("enable-load-reader", Bool),
    ("event-storage-age-limit", Text),
    ("event-storage-event-limit", Text),
    ("experimental-mounter-path", Text),
    ("global-housekeeping-interval", Text),
    ("housekeeping-interval", Text),
    ("log-cadvisor-usage", Bool),
    ("log-json-info-buffer-size", Text),
    ("log-json-split-stream", Bool),
    ("log-text-info-buffer-size", Text),
    ("log-text-split-stream", Bool),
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
    ("storage-driver-secure", Bool),
    ("storage-driver-table", Text),
    ("storage-driver-user", Text),
];
