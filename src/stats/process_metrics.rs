//! The metrics of keelet's own process, which both the kubelet's port and the proxier's serve.

use keelet_config::Release;
use keelet_host::{blocking, machine, process};

use super::exposition::{Exposition, Labels};

/// Returns the build information and the process's usage, as Prometheus text.
pub async fn process_metrics(release: Release) -> String {
    let mut text = Exposition::default();
    let no_labels = Labels::default();
    let build = Labels::of([
        ("compiler", "rustc"),
        ("git_version", &release.kubelet_version()),
        ("major", "1"),
        ("minor", &release.minor().to_string()),
        ("platform", &format!("linux/{}", machine::architecture())),
    ]);
    text.add("kubernetes_build_info", &build, Some(1));
    if let Ok(usage) = blocking(process::current_usage).await {
        text.add("process_cpu_seconds_total", &no_labels, Some(usage.cpu_seconds));
        text.add("process_resident_memory_bytes", &no_labels, Some(usage.resident_bytes));
        text.add("process_virtual_memory_bytes", &no_labels, Some(usage.virtual_bytes));
        text.add("process_virtual_memory_max_bytes", &no_labels, Some(usage.max_virtual_bytes.unwrap_or(u64::MAX)));
        text.add("process_start_time_seconds", &no_labels, Some(usage.started_at.as_second()));
        text.add("process_open_fds", &no_labels, Some(usage.open_files));
        text.add("process_max_fds", &no_labels, usage.max_files);
    }
    text.finish()
}

/// Returns only the time of the process's start, which tells a scraper when the counters were zero.
pub async fn process_start_metric() -> String {
    let started_at = blocking(process::current_usage).await.ok().map(|usage| usage.started_at.as_second());
    let mut text = Exposition::default();
    text.add("process_start_time_seconds", &Labels::default(), started_at);
    text.finish()
}
