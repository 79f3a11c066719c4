//! How long the admission of a pod takes on a machine with 64 NUMA nodes, which files in place of sysfs describe.

use crate::contender::Contender;
use crate::harness::agent::{self, CONFIG, IN_CLUSTER, Signal};
use crate::harness::*;
use crate::report::{Figures, median};

const POLICIES: &str = "{cpuManagerPolicy: static, reservedSystemCPUs: '0', memoryManagerPolicy: Static, \
    reservedMemory: [{numaNode: 0, limits: {memory: 100Mi}}], topologyManagerPolicy: best-effort, \
    topologyManagerPolicyOptions: {prefer-closest-numa-nodes: 'true'}}";

/// Each node has 8 CPUs and 256 MiB, and is close to the others of its group of four.
const MACHINE: &str = "
    cd /sys/devices/system; mount -t tmpfs tmpfs cpu; mount -t tmpfs tmpfs node
    echo 0-511 >cpu/online
    for node in {0..63}; do
      mkdir node/node$node; echo \"Node $node MemTotal: 262144 kB\" >node/node$node/meminfo
      for to in {0..63}; do echo -n \"$((to == node ? 10 : to / 4 == node / 4 ? 16 : 32)) \"; done >node/node$node/distance
      for cpu in {0..7}; do mkdir -p cpu/cpu$((node * 8 + cpu))/node$node; done
    done";

pub fn measure(ns: &Space, contender: &Contender) -> Figures {
    let Contender::Keelet(binary) = contender else { return Figures::new() };
    agent::stop(Signal::TERM);
    sh(MACHINE);
    let _machine = Afterwards("umount -l /sys/devices/system/{cpu,node}".into());
    agent::launch(POLICIES, &format!("{binary} --config={CONFIG} {IN_CLUSTER}"));
    agent::await_health();
    let admissions = |part: &str| {
        let name = format!("kubelet_topology_manager_admission_duration_ms_{part} ");
        text(&api::from_node("/metrics")).lines().find_map(|line| line.strip_prefix(&name)?.parse::<f64>().ok())
    };
    let admit = |(number, cpus): (usize, u32)| {
        let before = wait_for("the metric", || admissions("sum"));
        // The image does not exist, so the kernel is never asked for CPUs that it lacks.
        let resources = format!("{{limits: {{cpu: {cpus}, memory: {}Mi}}}}", cpus * 32);
        ns.pod(
            &format!("p{number}"),
            &format!("{{image: 'localhost:5000/absent:1', resources: {resources}, spec: {{nodeName: {NODE}}}}}"),
        );
        until("its admission", || admissions("count") > Some(number as f64));
        wait_for("the metric", || admissions("sum")) - before
    };
    let times: Vec<f64> =
        [192, 2, 16, 4, 64, 8, 6, 32, 1, 24, 3, 48, 12, 5].into_iter().enumerate().map(admit).collect();
    vec![
        ("Admission on 64 NUMA nodes, worst of 14 (ms)".into(), times.iter().copied().fold(0.0, f64::max)),
        ("Admission on 64 NUMA nodes, median (ms)".into(), median(times)),
    ]
}
