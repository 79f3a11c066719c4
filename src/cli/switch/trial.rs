//! `keelet switch-trial`, which switches `kubelet.service`, waits for the node to come up, and otherwise goes back. After a
//! reboot it begins again.

use std::process::{Command as Process, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Command};
use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use keelet_host::machine;
use keelet_model::{Node, NodeCondition};
use tokio::time::{Instant, sleep, timeout};

use super::plan::{Agent, Plan, set_flags_file};
use crate::cli::activate::{self, SERVICE};
use crate::cli::systemctl::{property, systemctl};
use crate::client::{ApiClient, PartialObjectMetadata, resource_path};
use crate::dynamic_config;
use crate::flow_control::RateLimiter;

/// The node counts as up once one process has kept it Ready for this long.
const SETTLING_TIME: Duration = Duration::from_secs(5);
const POLL_PERIOD: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub fn command() -> Command {
    Command::new("switch-trial").hide(true)
}

pub fn run(_: ArgMatches) -> Result<ExitCode> {
    let plan = Plan::read()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let before = BeforeSwitch::now()?;
    let outcome = switch(&plan, plan.to).and_then(|()| runtime.block_on(await_node(&plan, plan.to, &before)));
    let Err(error) = outcome else {
        println!("The node is Ready under {}.", plan.to.name());
        Plan::remove()?;
        return Ok(ExitCode::SUCCESS);
    };

    println!("The node did not come up under {}: {error:#}\n{}", plan.to.name(), last_lines());
    let previous = plan.to.other();
    // If this fails too, the plan stays, and the next boot tries again.
    switch(&plan, previous)?;
    systemctl(&["start", SERVICE])?;
    Plan::remove()?;
    // An agent that has just started may be NotReady for a while, and the next switch would leave its node out.
    match runtime.block_on(await_node(&plan, previous, &before)) {
        Ok(()) => println!("The node has gone back to {}, and is Ready.", previous.name()),
        Err(error) => println!("The node has gone back to {}, but has not come up: {error:#}", previous.name()),
    }
    Ok(ExitCode::FAILURE)
}

/// Tells a report of the running agent from one that an earlier process has left on the Node.
struct BeforeSwitch {
    pid: String,
    time: Timestamp,
}

impl BeforeSwitch {
    fn now() -> Result<Self> {
        Ok(Self { pid: property(SERVICE, "MainPID")?, time: Timestamp::now() })
    }

    /// Both agents report at their start. A heartbeat's time is in whole seconds, by this machine's clock.
    fn is_report_of(&self, pid: &str, ready: &NodeCondition) -> bool {
        pid == self.pid || ready.last_heartbeat_time.is_some_and(|time| time.as_second() >= self.time.as_second())
    }
}

fn switch(plan: &Plan, to: Agent) -> Result<()> {
    if plan.flags_file.is_some() {
        set_flags_file(if to == plan.to { &plan.flags_file } else { &plan.previous_flags_file }.as_deref())?;
    }
    match to {
        Agent::Keelet => activate::activate_with(&plan.keelet),
        Agent::Kubelet => activate::restore_kubelet(),
    }
}

async fn await_node(plan: &Plan, agent: Agent, before: &BeforeSwitch) -> Result<()> {
    let api = ApiClient::new(Some(&plan.kubeconfig), RateLimiter::new(0, 0)).await?;
    let path = resource_path::object::<v1::Node>(&plan.node_name);
    let began = Instant::now();
    // The agent's process, and since when the node has been up under it.
    let mut up: Option<(String, Instant)> = None;
    loop {
        match check(&api, &path, agent, before).await {
            Ok(pid) => {
                up.take_if(|(known, _)| *known != pid);
                if up.get_or_insert_with(|| (pid, Instant::now())).1.elapsed() >= SETTLING_TIME {
                    break;
                }
            }
            Err(error) if began.elapsed().as_secs() >= plan.timeout_seconds => return Err(error),
            Err(_) => up = None,
        }
        let is_overdue = began.elapsed().as_secs() > plan.timeout_seconds.saturating_add(2 * SETTLING_TIME.as_secs());
        ensure!(!is_overdue, "{SERVICE} keeps starting again");
        sleep(POLL_PERIOD).await;
    }
    // The kubelet would leave keelet's last word on its configuration on the Node.
    if agent == Agent::Kubelet {
        let patched =
            api.patch::<PartialObjectMetadata>(&format!("{path}/status"), &dynamic_config::removal_patch()).await;
        patched.err().iter().for_each(|error| println!("The Node keeps the condition KubeletConfigOk: {error}"));
    }
    Ok(())
}

/// Returns the agent's process id, if the Node is Ready by that agent's word in this boot.
async fn check(api: &ApiClient, path: &str, agent: Agent, before: &BeforeSwitch) -> Result<String> {
    ensure!(activate::is_service_active()?, "{SERVICE} is not active");
    let pid = property(SERVICE, "MainPID")?;
    let node: Node = timeout(REQUEST_TIMEOUT, api.get(path)).await.context("the API server does not answer")??;
    let info = &node.status.node_info;
    let ready =
        node.status.conditions.iter().find(|condition| condition.r#type == "Ready").context("no condition Ready")?;
    let is_own_word = info.kubelet_version.contains("+keelet") == (agent == Agent::Keelet)
        && info.boot_id == machine::boot_id()?
        && before.is_report_of(&pid, ready);
    ensure!(is_own_word, "it has not reported the Node");
    ensure!(ready.status == "True", "the Node is not Ready: {}", ready.message);
    Ok(pid)
}

/// The end of the service's log, since nobody can log in to read it.
fn last_lines() -> String {
    let journal = Process::new("journalctl")
        .args(["--no-pager", "--quiet", "--output=cat", "--lines=12", "--unit", SERVICE])
        .output();
    let text = journal.map(|journal| String::from_utf8_lossy(&journal.stdout).into_owned()).unwrap_or_default();
    text.lines().map(|line| format!("  | {line}")).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_from_before_the_switch_counts_only_for_the_process_that_ran_then() {
        let before = BeforeSwitch { pid: "7".into(), time: "2030-01-01T00:00:10.9Z".parse().unwrap() };
        let at = |time: &str| NodeCondition { last_heartbeat_time: time.parse().ok(), ..NodeCondition::default() };
        assert!(before.is_report_of("7", &at("2030-01-01T00:00:09Z")));
        assert!(!before.is_report_of("8", &at("2030-01-01T00:00:09Z")));
        assert!(!before.is_report_of("8", &at("")));
        assert!(before.is_report_of("8", &at("2030-01-01T00:00:10Z")));
    }
}
