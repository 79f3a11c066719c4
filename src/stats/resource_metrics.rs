//! Renders `/metrics/resource`, which metrics-server reads.

use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use keelet_host::blocking;

use super::StatsProvider;
use super::exposition::{Exposition, Labels, seconds};

const NODE_METRICS: [&str; 3] =
    ["node_cpu_usage_seconds_total", "node_memory_working_set_bytes", "node_swap_usage_bytes"];
const POD_METRICS: [&str; 3] = ["pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes", "pod_swap_usage_bytes"];
const CONTAINER_METRICS: [&str; 3] =
    ["container_cpu_usage_seconds_total", "container_memory_working_set_bytes", "container_swap_usage_bytes"];

impl StatsProvider {
    /// Returns the CPU, memory and swap usage of the node, each pod and each container, as Prometheus text.
    pub async fn resource_metrics(self: Arc<Self>) -> String {
        let pods = self.running_pods();
        let from_runtime = self.usage_from_runtime(&pods).await;
        blocking(move || {
            let cgroups = &self.cgroups;
            let mut text = Exposition::with_timestamp(Timestamp::now());
            let add =
                |text: &mut Exposition, [cpu, working_set, swap]: [&'static str; 3], labels: &Labels, cgroup: &Path| {
                    let cgroup_stats = cgroups.stats(cgroup);
                    let memory = cgroup_stats.memory();
                    text.add(cpu, labels, cgroup_stats.cpu_nanos().map(seconds));
                    text.add(working_set, labels, memory.map(|memory| memory.working_set));
                    text.add(swap, labels, memory.map(|memory| memory.swap));
                    memory.is_some()
                };
            let is_node_measured = add(&mut text, NODE_METRICS, &Labels::default(), Path::new(""));
            text.add("resource_scrape_error", &Labels::default(), Some(u8::from(!is_node_measured)));
            for snapshot in pods {
                let pod = [("namespace", snapshot.pod.meta.namespace.as_str()), ("pod", &snapshot.pod.meta.name)];
                add(&mut text, POD_METRICS, &Labels::of(pod), &cgroups.pod_path(&snapshot.pod));
                for container in &snapshot.running.containers {
                    let labels = Labels::of([("container", &container.name), pod[0], pod[1]]);
                    let is_measured = match (&container.cgroup, from_runtime.get(&container.id)) {
                        (Some(cgroup), _) => add(&mut text, CONTAINER_METRICS, &labels, cgroup),
                        (None, Some(usage)) => {
                            let [cpu, working_set, _] = CONTAINER_METRICS;
                            text.add(cpu, &labels, Some(seconds(usage.cpu_nanos)));
                            text.add(working_set, &labels, Some(usage.memory.working_set));
                            true
                        }
                        (None, None) => false,
                    };
                    if !is_measured {
                        continue;
                    }
                    text.add(
                        "container_start_time_seconds",
                        &labels,
                        Some(container.started_at.as_duration().as_secs_f64()),
                    );
                    if let Some(cgroup) = &container.cgroup {
                        let limit =
                            if self.machine.swap_bytes > 0 { cgroups.stats(cgroup).swap_limit() } else { Some(0) };
                        text.add("container_swap_limit_bytes", &labels, limit);
                    }
                }
            }
            text.finish()
        })
        .await
    }
}
