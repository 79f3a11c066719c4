//! The flags of the node agent that is running, for a doctor that was given none.

use std::path::Path;

use anyhow::{Context, Result, bail};
use keelet_config::flags;
use keelet_config::flags::Flags;
use procfs::process::{Process, all_processes};

/// Also says whose they are. It moves to the agent's directory, where relative paths among them start.
pub fn flags() -> Result<(Flags, String)> {
    let own_network = std::fs::read_link("/proc/self/ns/net")?;
    let is_here = |process: &Process| {
        std::fs::read_link(format!("/proc/{}/ns/net", process.pid)).is_ok_and(|network| network == own_network)
    };
    let processes = all_processes()?.flatten().filter_map(|process| Some((process.cmdline().ok()?, process)));
    let agents: Vec<_> = processes.filter(|(line, process)| is_agent(line) && is_here(process)).collect();
    // An agent's child looks like it until it has become the program that it was started for.
    let is_child =
        |process: &Process| process.stat().is_ok_and(|stat| agents.iter().any(|(_, parent)| parent.pid == stat.ppid));
    let (line, agent) = match agents.iter().filter(|(_, process)| !is_child(process)).collect::<Vec<_>>()[..] {
        [one] => one,
        [] => bail!("no flags were given, and no kubelet or keelet is running whose flags could be read"),
        _ => bail!("no flags were given, and several node agents are running"),
    };
    let whose = format!("{} (process {})", line[0], agent.pid);
    std::env::set_current_dir(agent.cwd()?).ok();
    let given = flags::declare(clap::Command::new("keelet")).try_get_matches_from(line);
    Ok((Flags(given.with_context(|| format!("keelet does not accept the flags of {whose}"))?), whose))
}

/// A word that is no flag would be a command, such as this one.
fn is_agent(command_line: &[String]) -> bool {
    let [program, arguments @ ..] = command_line else { return false };
    let is_named = ["kubelet", "keelet"].iter().any(|name| Path::new(program).ends_with(name));
    is_named && arguments.first().is_none_or(|first| first.starts_with('-'))
}
