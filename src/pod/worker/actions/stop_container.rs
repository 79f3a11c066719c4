//! Stops a container: its preStop hook, a wait for those that stop before it, then the runtime's signal and kill, all
//! within the grace period.

use std::time::Duration;

use keelet_model::{Container, seconds};
use tokio::time::{Instant, sleep_until};
use tracing::info;

use super::ActionRunner;
use crate::client::events::WaitReason;
use crate::pod::observed_state::{Instance, InstanceState, Marker};
use crate::pod::worker::effect::Termination;
use crate::pod::worker::plan::{StopReason, is_replaced_after};

/// Even after a hook has used up the grace period, the process gets this long between SIGTERM and SIGKILL.
const LAST_CHANCE_SECONDS: u32 = 2;

impl ActionRunner {
    pub async fn stop(&self, instance: &Instance, reason: StopReason, after: &[String]) {
        if is_replaced_after(&self.pod, &instance.name, reason) {
            self.mark(&instance.id, Marker::Restart).await;
        } else if reason == StopReason::PostStartFailed {
            self.mark(&instance.id, Marker::Stop).await;
        }
        let spec = self.pod.container(&instance.name);
        let events =
            spec.map_or_else(|| self.events.clone(), |(role, _)| self.events.about_container(role, &instance.name));
        events.normal("Killing", self.killing_message(&instance.name, reason));
        let container = spec.map(|(_, container)| container).or(instance.pre_stop_spec.as_deref());
        let own_deadline = Instant::now() + self.grace(container, reason);
        let mut termination = self.termination.clone();
        let deadline =
            |termination: &Termination| termination.deadline.map_or(own_deadline, |of_pod| of_pod.min(own_deadline));

        let hook_and_order = async {
            if let Some((container, hook)) =
                container.and_then(|container| Some((container, container.lifecycle.pre_stop.as_ref()?)))
                && matches!(instance.state, InstanceState::Running(_))
                && reason != StopReason::RestartAllContainers
                && let target = self.target(&instance.id, container)
                && let Err(problem) = events
                    .during(WaitReason::Hook, format!("the preStop hook of {}", instance.name), target.run_hook(hook))
                    .await
            {
                let problem = self.objects.redact(problem.to_string());
                info!(pod = %self.pod, container = instance.name, problem, "a preStop hook failed");
                events.warning("FailedPreStopHook", "PreStopHook failed");
            }
            drop(
                self.termination
                    .clone()
                    .wait_for(|termination| after.iter().all(|id| termination.ended.contains(id)))
                    .await,
            );
        };
        let time_is_up = async {
            while !termination.borrow_and_update().ended.contains(&instance.id) {
                let until = deadline(&termination.borrow());
                tokio::select! {
                    () = sleep_until(until) => break,
                    Ok(()) = termination.changed() => {}
                }
            }
        };
        tokio::select! {
            () = hook_and_order => {}
            () = time_is_up => {}
        }

        // A second, shorter deletion has to overtake the call that is waiting.
        let what = format!("StopContainer for {}", instance.name);
        loop {
            let until = deadline(&termination.borrow());
            let call = || {
                let left = until.saturating_duration_since(Instant::now()).as_secs_f64().ceil() as u32;
                self.runtime.cri.stop_container(&instance.id, left.max(LAST_CHANCE_SECONDS))
            };
            let is_sooner = async { termination.wait_for(|termination| deadline(termination) < until).await.is_ok() };
            tokio::select! {
                () = self.retry_until_done(WaitReason::Teardown, &what, call) => return,
                true = is_sooner => {}
            }
        }
    }

    fn grace(&self, container: Option<&Container>, reason: StopReason) -> Duration {
        let of_reason = match reason {
            StopReason::RestartAllContainers => Some(0),
            StopReason::Probe(kind) => {
                container.and_then(|container| kind.of(container)?.termination_grace_period_seconds)
            }
            _ => None,
        };
        of_reason.map_or(self.pod.grace_period(), seconds)
    }

    fn killing_message(&self, name: &str, reason: StopReason) -> String {
        let suffix = if is_replaced_after(&self.pod, name, reason) { ", will be restarted" } else { "" };
        match reason {
            StopReason::PodTerminating | StopReason::SandboxLost | StopReason::Stray | StopReason::Unfinished => {
                format!("Stopping container {name}")
            }
            StopReason::SpecChanged => format!("Container {name} definition changed{suffix}"),
            StopReason::RestartAllContainers => format!("Stopping container {name} to restart all containers"),
            StopReason::Resized => format!("Container {name} resize requires restart"),
            StopReason::Probe(kind) => {
                format!("Container {name} failed {} probe{suffix}", format!("{kind:?}").to_lowercase())
            }
            StopReason::StateUnknown => format!("Container {name} is in an unknown state, so it is stopped"),
            StopReason::PostStartFailed => "FailedPostStartHook".into(),
        }
    }
}
