//! `keelet` without a command: the node agent, until it is told to stop.

use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::agent;
use crate::config::flags::Flags;
use crate::config::{Config, VERSION};

/// The work is waiting, not computing. More threads would only cost memory on large machines.
const THREADS: usize = 2;

pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let config = Arc::new(Config::load(flags)?);
    super::logging::start(&config.kubelet.logging);
    info!(version = VERSION, node = config.node_name, "starting");
    config.warnings.iter().for_each(|warning| warn!("{warning}"));

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(THREADS).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            outcome = agent::run(config.clone(), watch::channel(config).1) => return outcome,
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        info!("stopping; the pods keep running");
        Ok(())
    });
    // A thread may be stuck on a dead mount.
    runtime.shutdown_background();
    outcome
}
