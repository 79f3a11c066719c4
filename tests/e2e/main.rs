//! The real binary, with a real runtime, control plane and kernel. `./dev test` runs this in private namespaces.

#![allow(clippy::disallowed_methods, reason = "the tests' own servers are not keelet's tasks")]

mod admission;
mod cgroups;
mod chaos;
mod config;
mod config_dynamic;
mod containerd1;
mod containers;
mod credentials;
mod devices;
mod doctor;
mod dra;
mod encodings;
mod explain;
mod faults;
mod harness;
mod https_api;
mod images;
mod install;
mod kubeadm;
mod metric_families;
mod monitoring;
mod node;
mod node_maintenance;
mod numa;
mod offline;
mod plugin;
mod pod_lifecycle;
mod pod_volumes;
mod probes;
mod pulls;
mod releases;
mod resize;
mod restarts;
mod runtimes;
mod security;
mod services;
mod static_pods;
mod storage;
mod takeover;
mod traces;
mod websockets;
