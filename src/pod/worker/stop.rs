//! Stopping a container: its preStop hook, its turn, then the runtime's signal and kill, all within the grace period.

use std::collections::BTreeSet;
use std::time::Duration;

use keelet_model::{Container, seconds};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::act::Job;
use super::markers::Marker;
use super::observe::{Run, RunState};
use super::plan::Cause;

/// Even after a hook has used up the grace period, the process gets this long between SIGTERM and SIGKILL.
const LAST_CHANCE_SECONDS: u32 = 2;

/// What the worker tells the stops that are under way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WindDown {
    /// When the pod as a whole has to be gone. It only ever moves closer.
    pub deadline: Option<Instant>,
    /// The ids of the runs that are known to have ended.
    pub ended: BTreeSet<String>,
}

impl Job {
    pub async fn stop(&self, run: &Run, cause: Cause, after: &[String]) {
        if self.replaces(&run.name, cause) {
            self.mark(&run.id, Marker::Restart).await;
        } else if cause == Cause::PostStartFailed {
            self.mark(&run.id, Marker::Stop).await;
        }
        let spec = self.pod.container(&run.name);
        let events = spec.map_or_else(|| self.events.clone(), |(role, _)| self.events.about_container(role, &run.name));
        events.normal("Killing", self.announcement(&run.name, cause));
        let container = spec.map(|(_, container)| container).or(run.parting.as_deref());
        let own_deadline = Instant::now() + self.grace(container, cause);
        let mut news = self.wind_down.clone();
        let deadline = |news: &WindDown| news.deadline.map_or(own_deadline, |of_pod| of_pod.min(own_deadline));

        let prelude = async {
            if let Some((container, hook)) =
                container.and_then(|container| Some((container, container.lifecycle.pre_stop.as_ref()?)))
                && matches!(run.state, RunState::Running(_))
                && let target = self.target(&run.id, container)
                && let Err(problem) =
                    events.during(format!("the preStop hook of {}", run.name), target.hook(hook)).await
            {
                let problem = self.objects.conceal(problem);
                warn!(pod = %self.pod, container = run.name, problem, "a preStop hook failed");
                events.warning("FailedPreStopHook", "PreStopHook failed");
            }
            drop(self.wind_down.clone().wait_for(|news| after.iter().all(|id| news.ended.contains(id))).await);
        };
        let time_is_up = async {
            while !news.borrow_and_update().ended.contains(&run.id) {
                let until = deadline(&news.borrow());
                tokio::select! {
                    () = sleep_until(until) => break,
                    Ok(()) = news.changed() => {}
                }
            }
        };
        tokio::select! {
            () = prelude => {}
            () = time_is_up => {}
        }

        // A second, shorter deletion has to overtake the call that is waiting.
        let what = format!("StopContainer for {}", run.name);
        loop {
            let until = deadline(&news.borrow());
            let call = || {
                let left = until.saturating_duration_since(Instant::now()).as_secs_f64().ceil() as u32;
                self.shared.runtime.stop_container(&run.id, left.max(LAST_CHANCE_SECONDS))
            };
            let is_sooner = async { news.wait_for(|news| deadline(news) < until).await.is_ok() };
            tokio::select! {
                () = self.persist(&what, call) => return,
                true = is_sooner => {}
            }
        }
    }

    fn grace(&self, container: Option<&Container>, cause: Cause) -> Duration {
        let of_probe = match cause {
            Cause::Probe(kind) => container.and_then(|container| kind.of(container)?.termination_grace_period_seconds),
            _ => None,
        };
        of_probe.map_or(self.pod.grace(), seconds)
    }

    fn announcement(&self, name: &str, cause: Cause) -> String {
        let sequel = if self.replaces(name, cause) { ", will be restarted" } else { "" };
        match cause {
            Cause::PodEnds | Cause::SandboxLost | Cause::Stray | Cause::Unfinished => {
                format!("Stopping container {name}")
            }
            Cause::SpecChanged => format!("Container {name} definition changed{sequel}"),
            Cause::Resized => format!("Container {name} resize requires restart"),
            Cause::Probe(kind) => {
                format!("Container {name} failed {} probe{sequel}", format!("{kind:?}").to_lowercase())
            }
            Cause::StateUnknown => format!("Container {name} is in an unknown state, so it is stopped"),
            Cause::PostStartFailed => "FailedPostStartHook".into(),
        }
    }

    /// Whether a container that is stopped for this cause starts again, however it exits.
    pub fn replaces(&self, name: &str, cause: Cause) -> bool {
        use keelet_model::RestartPolicy::Never;
        use keelet_model::Role::Sidecar;
        let may_restart =
            self.pod.spec.restart_policy != Never || self.pod.container(name).is_some_and(|(role, _)| role == Sidecar);
        matches!(cause, Cause::SpecChanged | Cause::Resized)
            || (may_restart && !matches!(cause, Cause::PodEnds | Cause::Unfinished))
    }
}
