//! Each kind of trouble that the node can have, with what an operator can do about it.

use serde::Serialize;

/// Declares each variant with its summary and its remedy.
macro_rules! problems {
    ($($name:ident: $summary:literal, $remedy:literal;)*) => {
        /// The variants' names are the `reason` in `keelet explain -o json` and in the metric `keelet_problems`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum Problem {
            $($name,)*
        }

        impl Problem {
            #[cfg(test)]
            pub(super) const ALL: &[Self] = &[$(Self::$name),*];

            /// What is wrong, whatever the cause.
            pub fn summary(self) -> &'static str {
                match self {
                    $(Self::$name => $summary,)*
                }
            }

            pub fn remedy(self) -> &'static str {
                match self {
                    $(Self::$name => $remedy,)*
                }
            }
        }
    };
}

problems! {
    RuntimeNotReady: "the node is NotReady, because of the container runtime",
        "Start the runtime, and read its log: journalctl -u containerd, or -u crio";
    NetworkNotReady: "the node is NotReady, because of the pod network",
        "Install a CNI plugin, or look at its pod on this node. Its configuration belongs in /etc/cni/net.d";
    NodePressure: "the node is short of a resource, and takes no new pods of some kinds",
        "Free that resource, or give the pods requests and limits for it";
    NodeDeleted: "the Node was deleted",
        "To register it again: systemctl restart kubelet";
    NodeNotReported: "cannot report the Node",
        "Check the API server, the node's credentials, and any webhook for Nodes";
    LeaseNotRenewed: "cannot renew the Node's lease",
        "Check the API server, and the node's way to it. The control plane will soon evict this node's pods";
    NodeAddressUnknown: "cannot tell the node's address",
        "Give the node a default route, or set --node-ip to one of its addresses";
    WatchRefused: "the API server refuses a watch",
        "Check the node's credentials and roles. Those for Services are in proxy-rbac.yaml, which comes with keelet";
    CertificateNotIssued: "cannot get a certificate",
        "Find the node's request with kubectl get csr, and approve it";
    FileNotReloaded: "cannot reload a file; the earlier content stays in use",
        "Correct the file";
    ConfigNotUsed: "the assigned configuration is not in use",
        "Correct the ConfigMap or assign another. kubectl keelet config undo goes back on all of its nodes";

    StaticPodUnusable: "a static pod's manifest has a problem",
        "Correct the manifest or its source. Its running pod stays as it is meanwhile";
    MirrorPodNotSynced: "cannot bring a mirror pod up to date; the static pod is not affected",
        "Create the pod's namespace, or have admission control let the mirror pod in";
    PodUnreadable: "cannot understand a pod; leaving it alone",
        "Upgrade keelet, or delete the pod with --force";
    PodsNotListed: "cannot list the node's pods",
        "Read the runtime's log, and look for a shim that hangs";
    PodCidrNotSet: "cannot give the runtime the pod CIDRs",
        "Read the runtime's log";
    CgroupsNotUpdated: "cannot update the cgroups of pods",
        "Check that cgroupDriver is the runtime's, and that the pods fit into the allocatable memory";
    StateNotSaved: "cannot save the node's state",
        "Make room on the disk of --root-dir, and check that it is writable";
    ResourcesNotMeasured: "cannot measure all of the node's resources, so it is not guarded by eviction",
        "Check that --root-dir and the cgroups can be read";
    GracefulShutdownOff: "pods may not stop gracefully at a shutdown",
        "Start systemd-logind, and let no file in /etc/systemd/logind.conf.d lower InhibitDelayMaxSec";

    DevicePluginLost: "lost a device plugin; its devices count as unhealthy",
        "Look at the plugin's pod on this node. If it was removed on purpose, restart keelet to forget it";
    PluginNotRegistered: "cannot register a plugin",
        "Look at the plugin's pod on this node. If that is gone, delete the socket";
    DriverNotPublished: "cannot update what the cluster knows of a CSI or DRA driver",
        "Check the API server, and the driver's pod on this node";
    VolumeNotReleased: "cannot release a volume that no pod needs any more",
        "Mend what the cause names, in the driver or the storage system. keelet keeps trying, and forces nothing";
    VolumeUnidentified: "cannot tell which volume this is; it stays until it is unmounted",
        "Make sure that nothing uses it, and unmount it on the node";
    VolumesUnreadable: "cannot read the node's volumes; none is set up or released meanwhile",
        "Repair the path that the cause names";

    CredentialsUnusable: "cannot get a registry's credentials",
        "Correct the Docker config, or the credential provider and its configuration";
    ImageGcFailed: "cannot free enough room among the images",
        "Find what else fills the images' disk, or give that disk more room";
    LogNotRotated: "cannot rotate a log",
        "Make room on the disk of /var/log/pods, and read the runtime's log";
    TracesNotSent: "cannot send spans to tracing.endpoint; they are dropped",
        "Start the collector, or correct tracing.endpoint";

    ProxierNotRunning: "the proxier cannot run, so Service rules stay as they are",
        "Correct --proxy-config and what it names, or stop the kube-proxy that holds the proxier's health port";
    ServiceRulesNotWritten: "cannot write the Service rules; trying again",
        "Run keelet doctor, which names missing programs and kernel modules";
    HealthCheckPortTaken: "cannot open the healthCheckNodePort; trying again",
        "Stop the program that listens on that port";
    KubeletChainsMissing: "cannot apply makeIPTablesUtilChains",
        "Repair the node's iptables, or set makeIPTablesUtilChains: false";

    TaskFailed: "a task failed",
        "This is a fault in keelet. Please report it, with the log";
}
