//! The proxier, which does the work of kube-proxy. The rest of the node never waits for it.
//!
//! A change takes this path:
//!
//! 1. The [`informers`] watch the API server and this node's pods, and queue each change as an [`input`].
//! 2. The [`sync_loop`] applies the inputs to the [`model`], which plans again the Services that they affect.
//! 3. One [`family_syncer`] for each IP family has the [`backend`] write the changed plans. The back ends are
//!    [`iptables`], [`ipvs`] and [`nftables`].
//! 4. [`conntrack`] deletes the entries that the change has made stale.
//!
//! Beside that path, checks for [`drift`] compare the kernel with the plans, and damage leads to a full sync.
//!
//! [`proxier`] starts these tasks, and starts them again if one fails.

mod backend;
mod chain_hash;
mod conntrack;
mod drift;
mod error;
mod family_syncer;
mod health;
mod health_check_node_ports;
mod informers;
mod input;
mod iptables;
mod ipvs;
mod kubeadm;
mod metrics;
mod metrics_server;
mod model;
mod modes;
mod nftables;
mod node_watch;
mod proxier;
mod query_handle;
mod ref_counts;
mod source_ranges;
mod sync_loop;
mod sync_reporter;
mod task_group;

pub use self::health::Health;
pub use self::iptables::kubelet_chains::maintain as maintain_kubelet_chains;
pub use self::kubeadm::load_without_copy as fetch_kubeadm_config;
pub use self::modes::remove_modes;
pub use self::node_watch::SharedNode;
pub use self::proxier::{Proxier, STARTUP_PRIORITY_PERIOD};
pub use self::query_handle::QueryHandle;
pub use self::source_ranges::families_blocked_by_source_ranges;
