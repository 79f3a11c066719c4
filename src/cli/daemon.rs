//! `keelet` without a command: the node agent, until it is told to stop or needs a restart.

use std::process::ExitCode;
use std::time::Duration;

use futures::future::OptionFuture;
use keelet_config::flags::Flags;
use keelet_config::{Options, VERSION};
use keelet_host::systemd::notify;
use keelet_host::{process, with_causes};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::info;

use super::lock::Lock;
use crate::dynamic_config::Controller;
use crate::{agent, supervisor};

/// The work is waiting, not computing. More threads would only cost memory on large machines.
const THREADS: usize = 2;
/// Threads for blocking work take turns, so with a longer life a little work would keep many.
const IDLE_THREAD_LIFE: Duration = Duration::from_secs(2);
/// `EX_TEMPFAIL`. It is not 0, so that a supervisor which restarts only on failure restarts too.
const RESTART: u8 = 75;

pub fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    let options = Options::of(&flags)?;
    let lock = options.lock_file.as_deref().map(Lock::acquire).transpose()?;
    process::share_one_heap();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(THREADS).thread_keep_alive(IDLE_THREAD_LIFE).enable_all().build()?;
    let outcome = runtime.block_on(async {
        // Before a trial begins, or an early stop would count as a crash.
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let contention = lock.as_ref().filter(|_| options.exit_on_lock_contention).map(Lock::contention).transpose()?;

        let mut controller = Controller::bootstrap(flags).await?;
        super::logging::start(&controller.config.kubelet.logging);
        info!(version = VERSION, node = controller.config.node_name, "starting");
        controller.log_choice();

        let (running, links) = oneshot::channel();
        let agent =
            agent::run(controller.config.clone(), controller.origin(), controller.last_known_good.subscribe(), running);
        let outcome = tokio::select! {
            outcome = agent => outcome.map(|()| ("the agent has ended", 0)),
            failure = supervisor::fatal_failure() => Err(failure.into()),
            () = controller.run(links) => Ok(("another configuration is due", RESTART)),
            Some(()) = OptionFuture::from(contention) => Ok(("another process wants the lock file", 0)),
            _ = terminate.recv() => Ok(("SIGTERM", 0)),
            _ = interrupt.recv() => Ok(("SIGINT", 0)),
        };
        let (cause, code) =
            outcome.inspect_err(|error| controller.blame(format!("keelet failed: {}", with_causes(&**error))))?;
        controller.stop();
        notify::report_stopping();
        info!(cause, "stopping; the pods keep running");
        Ok(ExitCode::from(code))
    });
    // Dropping the tasks would cancel the runtime's calls in flight, and a thread may be stuck on a dead mount.
    std::mem::forget(runtime);
    outcome
}
