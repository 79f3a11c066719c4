//! Finds the flags of the kubelet or keelet that is running, for a `keelet doctor` that was given none.

use std::path::Path;

use anyhow::{Context, Result, bail};
use keelet_config::flags;
use keelet_config::flags::Flags;
use procfs::process::{Process, all_processes};

/// Returns its flags followed by `more`, and a description of their process. It also changes to that process's working directory, where
/// relative paths in the flags start.
pub fn flags(more: &[String]) -> Result<(Flags, String)> {
    let own_network = std::fs::read_link("/proc/self/ns/net")?;
    let shares_network_namespace = |process: &Process| {
        std::fs::read_link(format!("/proc/{}/ns/net", process.pid)).is_ok_and(|network| network == own_network)
    };
    let processes = all_processes()?.flatten().filter_map(|process| Some((process.cmdline().ok()?, process)));
    let agents: Vec<_> = processes
        .filter(|(command_line, process)| is_agent(command_line) && shares_network_namespace(process))
        .collect();
    // Between fork and exec, an agent's child has the agent's command line.
    let is_child =
        |process: &Process| process.stat().is_ok_and(|stat| agents.iter().any(|(_, parent)| parent.pid == stat.ppid));
    let (command_line, agent) = match agents.iter().filter(|(_, process)| !is_child(process)).collect::<Vec<_>>()[..] {
        [one] => one,
        [] => bail!("no flags were given, and no kubelet or keelet is running whose flags could be read"),
        _ => bail!("no flags were given, and several node agents are running"),
    };
    let description = format!("{} (process {})", command_line[0], agent.pid);
    std::env::set_current_dir(agent.cwd()?).ok();
    let matches = flags::declare(clap::Command::new("keelet")).try_get_matches_from(command_line.iter().chain(more));
    Ok((Flags(matches.with_context(|| format!("keelet does not accept the flags of {description}"))?), description))
}

/// Whether this is the daemon. A first argument that is not a flag is a subcommand, such as `doctor` itself.
fn is_agent(command_line: &[String]) -> bool {
    let [program, arguments @ ..] = command_line else { return false };
    let is_named = ["kubelet", "keelet"].iter().any(|name| Path::new(program).ends_with(name));
    is_named && arguments.first().is_none_or(|first| first.starts_with('-'))
}
