//! The real binary, with a real runtime, control plane and kernel. `./dev test` runs this in private namespaces.

mod cgroups;
mod harness;
