//! The command line.

mod daemon;
mod logging;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use crate::config::VERSION;
use crate::config::flags::Flags;
use crate::host::with_causes;

/// Does what the process's arguments ask for.
pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().collect();
    let flags = Flags::parse(arguments.clone()).unwrap_or_else(|error| error.exit());
    let outcome = if flags.asks_for_version() { print_version(&arguments) } else { daemon::run(&flags) };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("keelet: {}", with_causes(&*error));
            ExitCode::FAILURE
        }
    }
}

/// kubeadm runs `kubelet --version`, and accepts only upstream's wording.
fn print_version(arguments: &[OsString]) -> anyhow::Result<()> {
    let is_kubelet = arguments.first().is_some_and(|program| Path::new(program).ends_with("kubelet"));
    Ok(writeln!(std::io::stdout(), "{} {VERSION}", if is_kubelet { "Kubernetes" } else { "keelet" })?)
}
