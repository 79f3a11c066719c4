//! Runs `systemctl`, for the commands that switch a node's agent.

use std::process::Command;

use anyhow::{Result, ensure};
use keelet_host::IoContext;

pub fn property(unit: &str, name: &str) -> Result<String> {
    systemctl(&["show", "--value", "--property", name, unit])
}

/// Returns what it prints, trimmed.
pub fn systemctl(arguments: &[&str]) -> Result<String> {
    let output = Command::new("systemctl").args(arguments).output().on("run", "systemctl")?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text.trim_ascii()));
    ensure!(output.status.success(), "systemctl {} failed: {stderr}", arguments.join(" "));
    Ok(stdout.into())
}
