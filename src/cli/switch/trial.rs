//! `keelet switch-trial`, which switches `kubelet.service`, waits for the node to come up, and otherwise goes back. After a
//! reboot it begins again.

use std::process::{Command as Process, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgMatches, Command};
use k8s_openapi::api::core::v1;
use keelet_host::machine;
use keelet_model::Node;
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
    let outcome = switch(&plan, plan.to).and_then(|()| runtime.block_on(await_node(&plan)));
    match &outcome {
        Ok(()) => println!("The node is Ready under {}.", plan.to.name()),
        Err(error) => {
            println!("The node did not come up under {}: {error:#}\n{}", plan.to.name(), last_lines());
            // If this fails too, the plan stays, and the next boot tries again.
            switch(&plan, plan.to.other())?;
            systemctl(&["start", SERVICE])?;
            println!("The node has gone back to {}.", plan.to.other().name());
        }
    }
    Plan::remove()?;
    Ok(if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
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

async fn await_node(plan: &Plan) -> Result<()> {
    let api = ApiClient::new(Some(&plan.kubeconfig), RateLimiter::new(0, 0)).await?;
    let path = resource_path::object::<v1::Node>(&plan.node_name);
    let began = Instant::now();
    // The agent's process, and since when the node has been up under it.
    let mut up: Option<(String, Instant)> = None;
    loop {
        match check(&api, &path, plan.to).await {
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
    if plan.to == Agent::Kubelet {
        let patched =
            api.patch::<PartialObjectMetadata>(&format!("{path}/status"), &dynamic_config::removal_patch()).await;
        patched.err().iter().for_each(|error| println!("The Node keeps the condition KubeletConfigOk: {error}"));
    }
    Ok(())
}

/// Returns the agent's process id, if the Node is Ready by that agent's word in this boot.
async fn check(api: &ApiClient, path: &str, agent: Agent) -> Result<String> {
    ensure!(activate::is_service_active()?, "{SERVICE} is not active");
    let node: Node = timeout(REQUEST_TIMEOUT, api.get(path)).await.context("the API server does not answer")??;
    let info = &node.status.node_info;
    let is_own_word =
        info.kubelet_version.contains("+keelet") == (agent == Agent::Keelet) && info.boot_id == machine::boot_id()?;
    ensure!(is_own_word, "it has not reported the Node");
    let ready =
        node.status.conditions.iter().find(|condition| condition.r#type == "Ready").context("no condition Ready")?;
    ensure!(ready.status == "True", "the Node is not Ready: {}", ready.message);
    property(SERVICE, "MainPID")
}

/// The end of the service's log, since nobody can log in to read it.
fn last_lines() -> String {
    let journal = Process::new("journalctl")
        .args(["--no-pager", "--quiet", "--output=cat", "--lines=12", "--unit", SERVICE])
        .output();
    let text = journal.map(|journal| String::from_utf8_lossy(&journal.stdout).into_owned()).unwrap_or_default();
    text.lines().map(|line| format!("  | {line}")).collect::<Vec<_>>().join("\n")
}
