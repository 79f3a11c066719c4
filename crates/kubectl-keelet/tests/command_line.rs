//! What the plugin does without a cluster. `tests/e2e/plugin/` has the rest.

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Returns what it prints on both streams, and whether it has succeeded.
fn run(program: &str, words: &[&str]) -> (String, bool) {
    let home = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-keelet"));
    let output = command.arg0(program).args(words).env_clear().env("HOME", home.path()).output().unwrap();
    (String::from_utf8([output.stdout, output.stderr].concat()).unwrap(), output.status.success())
}

#[test]
fn a_mistake_is_named_before_any_request() {
    for (line, wanted) in [
        ("status", "there is no kubeconfig"),
        ("status --kubeconfig=/none", "cannot use /none"),
        ("switch --image=i", "<NODE|--selector <SELECTOR>|--all>"),
        ("switch --all", "--image"),
        ("config rollout c", "<--selector <SELECTOR>|--all>"),
        ("config rollout c --all --wave=0", "give a number from 1 on"),
        ("config rollout c --all --timeout=soon", "give a time"),
        ("logs ../secrets", "is no name"),
        ("explain p -n a/b", "is no name"),
    ] {
        let (said, has_succeeded) = run("kubectl-keelet", &line.split(' ').collect::<Vec<_>>());
        assert!(!has_succeeded && said.contains(wanted), "{line}: {said}");
    }
}

#[test]
fn commands_flags_and_values_are_completed() {
    for (line, wanted) in [
        ("s", "status switch :4"),
        ("--context c config r", "rollout :4"),
        ("switch --ba", "--back --batch :4"),
        ("status -o ", "json wide :4"),
        ("explain ", "pod/ service/ node/ :6"),
        ("logs ", ":4"),
    ] {
        let (said, _) = run("/bin/kubectl_complete-keelet", &line.split(' ').collect::<Vec<_>>());
        assert_eq!(said.lines().collect::<Vec<_>>().join(" "), wanted, "{line}");
    }
}
