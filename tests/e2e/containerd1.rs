//! The tests that depend on the runtime, once more on containerd 1.

use crate::harness::*;

const DEPEND_ON_THE_RUNTIME: &str = "containers:: doctor::another_cgroup images:: https_api::exec https_api::attach \
    https_api::a_port monitoring::a_pods_figures releases::an_image runtimes:: takeover::";

#[test]
fn what_depends_on_the_runtime_works_on_the_older_one() {
    let _turn = await_idle_cpu();
    let program = std::env::current_exe().unwrap();
    let settings = "KEELET_RUNTIME=containerd1 KEELET_LOGS=$KEELET_LOGS/containerd1";
    let output =
        attempt(&format!("{settings} scripts/isolate {} {DEPEND_ON_THE_RUNTIME} 2>&1", program.display()), b"");
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("test takeover::"), "{report}");
}
