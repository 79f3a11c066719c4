//! `keelet doctor`, which checks whether this node can be switched to keelet, and back. It changes nothing.

mod findings;
mod images;
mod node;
mod pods;
mod running_agent;
mod services;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{ArgMatches, Command};
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use keelet_config::flags::Flags;
use keelet_config::{Config, flags, installed_file};
use keelet_host::kernel::modules;
use keelet_host::machine::Machine;
use keelet_host::mounts::namespace::on_host;
use serde_json::{Value, json};

use self::findings::Findings;
pub use self::findings::Level;
use super::output::{output_flag, wants_json};
use crate::client::{ApiClient, resource_path};
use crate::dynamic_config;

pub fn command() -> Command {
    let about =
        "Say whether this node can be switched to keelet, and back. Without flags, it reads the running agent's";
    flags::declare(Command::new("doctor").about(about)).arg(output_flag())
}

pub fn run(matches: ArgMatches) -> anyhow::Result<ExitCode> {
    let as_json = wants_json(&matches);
    // The defaults would not do for flags: they describe a node without a cluster or pods, so every check would pass.
    let (findings, _) = match matches.ids().any(|id| id != "output") {
        true => check_node(&Flags(matches), Findings::default())?,
        false => check_running_agent(&[])?,
    };
    print(&findings, as_json)
}

/// Returns the exit code that the findings add up to.
pub fn print(findings: &Findings, as_json: bool) -> anyhow::Result<ExitCode> {
    let report = if as_json { format!("{:#}\n", json!(findings)) } else { findings.to_string() };
    std::io::stdout().write_all(report.as_bytes())?;
    Ok(findings.exit_code())
}

/// Checks the node with the flags of its running agent, followed by `more_flags`. It also returns their configuration, if
/// that is valid.
pub fn check_running_agent(more_flags: &[String]) -> anyhow::Result<(Findings, Option<Arc<Config>>)> {
    let mut findings = Findings::default();
    let found = running_agent::flags(more_flags).map_err(|error| format!("{error:#}"));
    let remedy = "run it as root, or give it the daemon's flags";
    let Some((flags, agent)) = findings.ok_or_blocker(found, "configuration", remedy) else {
        return Ok((findings, None));
    };
    findings.add_ok("configuration", format!("using the flags of {agent}"));
    check_node(&flags, findings)
}

fn check_node(flags: &Flags, mut findings: Findings) -> anyhow::Result<(Findings, Option<Arc<Config>>)> {
    let (config, warnings) = match dynamic_config::preview(flags) {
        Ok(preview) => preview,
        Err(refusals) => {
            for refusal in refusals.each() {
                findings.add(Level::Blocker, "configuration", refusal, "correct or remove that setting");
            }
            return Ok((findings, None));
        }
    };
    findings.add_ok("configuration", "keelet accepts the flags and files");
    for warning in warnings {
        findings.add(Level::Warning, "configuration", warning, "correct or remove it");
    }
    let mut doctor = Doctor { config, machine: Machine::inspect()?, findings };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(doctor.run_checks());
    Ok((doctor.findings, Some(doctor.config)))
}

/// What the checks share. Each file of this folder adds the checks of one topic.
struct Doctor {
    config: Arc<Config>,
    machine: Machine,
    findings: Findings,
}

impl Doctor {
    async fn run_checks(&mut self) {
        self.check_host().await;
        let runtime = self.check_runtime().await;
        let api = self.check_api().await;
        self.check_services(api.as_ref()).await;
        if let Some((runtime, health)) = runtime {
            self.check_pods(api.as_ref(), &runtime, &health).await;
        }
    }

    /// Records a blocker for each program or kernel module that `user` needs and the host lacks. A module is given by
    /// its name and a path that exists while it is loaded, as for [`modules::has_module`].
    async fn require(&mut self, user: &str, programs: &[&'static str], modules: &[(&str, &str)]) {
        for &program in programs {
            if !on_host(move || std::io::Result::Ok(keelet_host::process::command::has_program(program)))
                .await
                .unwrap_or(false)
            {
                self.findings.add(Level::Blocker, "tools", format!("{user} needs {program}"), "install it on the PATH");
            }
        }
        for (name, loaded_path) in modules {
            let arguments = [&*self.machine.kernel, name, loaded_path].map(String::from);
            let has_module =
                move || std::io::Result::Ok(modules::has_module(&arguments[0], &arguments[1], &arguments[2]));
            if !on_host(has_module).await.unwrap_or(false) {
                let problem = format!("{user} needs the kernel module {name}");
                self.findings.add(Level::Blocker, "kernel", problem, "install the kernel's extra modules");
            }
        }
    }

    /// Records a blocker unless keelet may list and watch a resource. `subject` has the fields of a review's
    /// `resourceAttributes` except the verb, and `manifest` is the file that would grant the access.
    async fn require_watch(&mut self, api: &ApiClient, mut subject: Value, manifest: &str) {
        for verb in ["list", "watch"] {
            subject["verb"] = verb.into();
            let review = json!({"spec": {"resourceAttributes": subject}});
            let response = api.create::<Value>(&resource_path::collection::<SelfSubjectAccessReview>(), &review).await;
            let resource = subject["resource"].as_str().unwrap_or_default();
            let (problem, remedy) = match response {
                Ok(review) if review["status"]["allowed"] == true => continue,
                Ok(_) => (
                    format!("keelet may not {verb} {resource}"),
                    format!("kubectl apply -f {}", installed_file(manifest)),
                ),
                Err(error) => (format!("cannot ask about {resource}: {error}"), "check the kubeconfig".into()),
            };
            return self.findings.add(Level::Blocker, "permissions", problem, remedy);
        }
    }
}
