//! The real binary, with a real runtime, control plane and kernel. `./dev test` runs this in private namespaces.

mod admission;
mod cgroups;
mod config;
mod config_dynamic;
mod containers;
mod credentials;
mod devices;
mod harness;
mod housekeeping;
mod https_api;
mod images;
mod install;
mod kubeadm;
mod life;
mod monitoring;
mod node;
mod pod_volumes;
mod probes;
mod resize;
mod restarts;
mod services;
mod static_pods;
mod storage;
