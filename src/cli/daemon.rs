//! `keelet` without a subcommand, which runs the node agent until it is told to stop or needs a restart.

use std::process::ExitCode;
use std::time::Duration;

use futures::future::OptionFuture;
use keelet_config::Options;
use keelet_config::flags::Flags;
use keelet_host::systemd::notify;
use keelet_host::{process, with_causes};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::info;

use super::lock_file::LockFile;
use crate::dynamic_config::Controller;
use crate::{agent, supervisor};

/// keelet mostly waits, so more threads would only cost memory on large machines.
const WORKER_THREADS: usize = 2;
/// Blocking work rotates through the idle threads, so with a longer keep-alive a little work would keep many alive.
const THREAD_KEEP_ALIVE: Duration = Duration::from_secs(2);
/// This is `EX_TEMPFAIL`. It is not 0, so that a service manager which restarts only on failure restarts too.
const RESTART_EXIT_CODE: u8 = 75;

/// Runs the agent and the config controller side by side. Whichever way it ends, the pods keep running.
pub fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    process::restart_without_thread_caches();
    let options = Options::of(&flags)?;
    let lock = options.lock_file.as_deref().map(LockFile::acquire).transpose()?;
    process::use_one_malloc_arena();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(WORKER_THREADS).thread_keep_alive(THREAD_KEEP_ALIVE).enable_all().build()?;
    let outcome = runtime.block_on(async {
        // The signal handlers are installed before a trial begins, or an early stop would count as a crash.
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let contention =
            lock.as_ref().filter(|_| options.exit_on_lock_contention).map(LockFile::contention).transpose()?;

        let mut controller = Controller::bootstrap(flags.clone(), agent::preflight).await?;
        super::logging::start(&controller.config.kubelet.logging);
        info!(version = controller.config.release().kubelet_version(), node = controller.config.node_name, "starting");
        controller.log_selection();

        let (started, agent_handles) = oneshot::channel();
        let agent = agent::run(
            flags,
            controller.config.clone(),
            controller.origin(),
            controller.last_known_good.subscribe(),
            started,
        );
        let outcome = tokio::select! {
            outcome = agent => outcome.map(|()| ("the agent has ended", 0)),
            failure = supervisor::fatal_failure() => Err(failure.into()),
            () = controller.run(agent_handles) => Ok(("another configuration is due", RESTART_EXIT_CODE)),
            Some(()) = OptionFuture::from(contention) => Ok(("another process wants the lock file", 0)),
            _ = terminate.recv() => Ok(("SIGTERM", 0)),
            _ = interrupt.recv() => Ok(("SIGINT", 0)),
        };
        let (cause, code) = outcome
            .inspect_err(|error| controller.record_failure(format!("keelet failed: {}", with_causes(&**error))))?;
        controller.stop();
        notify::report_stopping();
        info!(cause, "stopping; the pods keep running");
        Ok(ExitCode::from(code))
    });
    // Dropping the tasks would cancel the runtime's calls in flight, and a thread may be stuck on a dead mount.
    std::mem::forget(runtime);
    outcome
}
