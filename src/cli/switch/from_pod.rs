//! `keelet from-pod`, which enters the host from a privileged pod that shares its PID and network namespaces.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use keelet_host::mounts::namespace;
use keelet_host::{IoContext, files, if_present};

use super::plan::{Agent, FLAGS_FILE, Plan, TRIAL_LOG, TRIAL_SERVICE};
use crate::cli::activate;
use crate::cli::doctor::{self, Level};
use crate::cli::output::{output_flag, wants_json};
use crate::cli::systemctl::systemctl;

const PACKAGED_KEELET: &str = "/usr/bin/keelet";
const LOCAL_KEELET: &str = "/usr/local/bin/keelet";

pub fn command() -> Command {
    Command::new("from-pod")
        .hide(true)
        .arg(Arg::new("task").required(true).value_parser(["doctor", "switch", "switch-back"]))
        .arg(Arg::new("force").long("force").action(ArgAction::SetTrue))
        .arg(Arg::new("timeout").long("timeout").value_parser(value_parser!(u64)).default_value("180"))
        .arg(Arg::new("flags").num_args(0..).last(true))
        .arg(output_flag())
}

pub fn run(matches: ArgMatches) -> Result<ExitCode> {
    let flags: Vec<String> = matches.get_many("flags").unwrap_or_default().cloned().collect();
    let flags_file = flags_file(&flags)?;
    // The program's own file is out of reach once it has entered the host.
    let program = std::fs::read("/proc/self/exe").on("read", "keelet's own program")?;
    namespace::enter_that_of_init().context("this needs a privileged pod with hostPID")?;

    let (findings, config) = doctor::check_running_agent(&flags)?;
    let to = match matches.get_one::<String>("task").map(String::as_str) {
        Some("switch") => Agent::Keelet,
        Some("switch-back") => Agent::Kubelet,
        _ => return doctor::print(&findings, wants_json(&matches)),
    };
    // What blocks keelet is no reason to stay on it.
    let is_blocked = to == Agent::Keelet && findings.has(Level::Blocker);
    let needs_force = findings.has(Level::OneWay) && !matches.get_flag("force");
    let Some(config) = config.filter(|_| !is_blocked && !needs_force) else {
        doctor::print(&findings, false)?;
        println!("Nothing was changed.{}", if is_blocked { "" } else { " With --force, it is switched all the same." });
        return Ok(ExitCode::FAILURE);
    };

    ensure!(activate::is_service_active()?, "the node's agent is not systemd's kubelet.service, so switch it by hand");
    ensure!(!Plan::is_under_way()?, "another switch is under way on this node");
    let kubeconfig = config.options.kubeconfig.as_deref().context("the node's agent has no --kubeconfig")?;
    let plan = Plan {
        to,
        kubeconfig: std::path::absolute(kubeconfig)?,
        node_name: config.node_name.clone(),
        flags_file,
        previous_flags_file: if_present(files::read_text(FLAGS_FILE))?,
        timeout_seconds: matches.get_one("timeout").copied().unwrap_or_default(),
        keelet: match to {
            Agent::Keelet => install(&program)?,
            Agent::Kubelet => activate::replaced_kubelet_by()?,
        },
    };
    plan.hand_over(&program)?;
    drop(program);
    let outcome = systemctl(&["start", TRIAL_SERVICE]);
    // Without this, a trial that has gone back would leave the system degraded.
    systemctl(&["reset-failed", TRIAL_SERVICE]).ok();
    match if_present(files::read_text(TRIAL_LOG))?.filter(|log| !log.is_empty()) {
        Some(log) => print!("{log}"),
        None => {
            Plan::remove()?;
            return outcome.map(|_| ExitCode::FAILURE);
        }
    }
    Ok(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// A keelet from a package is left to its package manager, and is the one to run.
fn install(program: &[u8]) -> Result<PathBuf> {
    if Path::new(PACKAGED_KEELET).exists() {
        println!("The node has {PACKAGED_KEELET} from a package, and runs that.");
        return Ok(PACKAGED_KEELET.into());
    }
    files::make_parent_dirs(LOCAL_KEELET.as_ref(), 0o755)?;
    files::write_durably(LOCAL_KEELET.as_ref(), program, 0o755)?;
    Ok(LOCAL_KEELET.into())
}

/// Returns the text of [`FLAGS_FILE`], or `None` without flags. A flag that systemd would split or unquote is refused.
fn flags_file(flags: &[String]) -> Result<Option<String>> {
    for flag in flags {
        let is_plain = |c: char| !c.is_whitespace() && !c.is_control() && !"\"'\\$`".contains(c);
        ensure!(flag.chars().all(is_plain), "the flag {flag:?} has a space, a quote, a backslash or a dollar sign");
    }
    Ok((!flags.is_empty()).then(|| format!("KEELET_ARGS=\"{}\"\n", flags.join(" "))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flag_stays_one_word_of_one_variable() {
        let flags = ["--eviction-hard=memory.available<5%".to_owned(), "-v=4".into()];
        assert_eq!(flags_file(&flags).unwrap().unwrap(), "KEELET_ARGS=\"--eviction-hard=memory.available<5% -v=4\"\n");
        for flag in ["a b", "a\nPATH=/tmp", "a\"", "$HOME", "a\\"] {
            assert!(flags_file(&[flag.into()]).is_err(), "{flag}");
        }
    }
}
