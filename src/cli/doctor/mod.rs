//! `keelet doctor`: whether this node can be switched to keelet, and back. It changes nothing.

mod findings;
mod images;
mod node;
mod pods;
mod running;
mod services;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use clap::{ArgMatches, Command};
use keelet_config::flags::Flags;
use keelet_config::{Config, flags};
use keelet_host::kernel::modules;
use keelet_host::machine::Machine;
use keelet_host::mounts::namespace::on_host;
use serde_json::{Value, json};

use self::findings::{Findings, Level};
use super::{output_flag, wants_json};
use crate::client::ApiClient;
use crate::dynamic_config;

pub fn command() -> Command {
    let about =
        "Say whether this node can be switched to keelet, and back. Without flags, it reads the running agent's";
    flags::declare(Command::new("doctor").about(about)).arg(output_flag())
}

pub fn run(given: ArgMatches) -> anyhow::Result<ExitCode> {
    let as_json = wants_json(&given);
    let mut findings = Findings::default();
    if let Some(flags) = flags_to_judge(given, &mut findings) {
        findings = judge(&flags, findings)?;
    }
    let report = if as_json { format!("{:#}\n", json!(findings)) } else { findings.to_string() };
    std::io::stdout().write_all(report.as_bytes())?;
    Ok(findings.exit_code())
}

/// The defaults would describe a node without a cluster or pods, and so pass whatever this one has.
fn flags_to_judge(given: ArgMatches, findings: &mut Findings) -> Option<Flags> {
    if given.ids().any(|id| id != "output") {
        return Some(Flags(given));
    }
    let found = running::flags().map_err(|error| format!("{error:#}"));
    let (flags, whose) = findings.expect(found, "configuration", "run it as root, or give it the daemon's flags")?;
    findings.fine("configuration", format!("using the flags of {whose}"));
    Some(flags)
}

fn judge(flags: &Flags, mut findings: Findings) -> anyhow::Result<Findings> {
    let Some((config, warnings)) =
        findings.expect(dynamic_config::preview(flags), "configuration", "correct or remove that setting")
    else {
        return Ok(findings);
    };
    findings.fine("configuration", "keelet accepts the flags and files");
    for warning in warnings {
        findings.add(Level::Warning, "configuration", warning, "correct or remove it");
    }
    let mut doctor = Doctor { config, machine: Machine::inspect()?, findings };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(doctor.examine());
    Ok(doctor.findings)
}

struct Doctor {
    config: Arc<Config>,
    machine: Machine,
    findings: Findings,
}

impl Doctor {
    async fn examine(&mut self) {
        self.check_host().await;
        let runtime = self.check_runtime().await;
        let api = self.check_api().await;
        self.check_services(api.as_ref()).await;
        if let Some((runtime, health)) = runtime {
            self.check_pods(api.as_ref(), &runtime, &health).await;
        }
    }

    /// `modules` have a name and a sign, as for [`modules::has_module`].
    async fn require(&mut self, user: &str, programs: &[&'static str], modules: &[(&str, &str)]) {
        for &program in programs {
            if !on_host(move || std::io::Result::Ok(modules::has_program(program))).await.unwrap_or(false) {
                self.findings.add(Level::Blocker, "tools", format!("{user} needs {program}"), "install it on the PATH");
            }
        }
        for (name, sign) in modules {
            let words = [&*self.machine.kernel, name, sign].map(String::from);
            let look = move || std::io::Result::Ok(modules::has_module(&words[0], &words[1], &words[2]));
            if !on_host(look).await.unwrap_or(false) {
                let problem = format!("{user} needs the kernel module {name}");
                self.findings.add(Level::Blocker, "kernel", problem, "install the kernel's extra modules");
            }
        }
    }

    /// `subject` has the fields of a review's `resourceAttributes`, all but the verb.
    async fn require_watch(&mut self, api: &ApiClient, mut subject: Value, manifest: &str) {
        for verb in ["list", "watch"] {
            subject["verb"] = verb.into();
            let review = json!({"spec": {"resourceAttributes": subject}});
            let answer = api.create::<Value>("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review).await;
            let resource = subject["resource"].as_str().unwrap_or_default();
            let (problem, remedy) = match answer {
                Ok(review) if review["status"]["allowed"] == true => continue,
                Ok(_) => (format!("keelet may not {verb} {resource}"), format!("kubectl apply -f {manifest}")),
                Err(error) => (format!("cannot ask about {resource}: {error}"), "check the kubeconfig".into()),
            };
            return self.findings.add(Level::Blocker, "permissions", problem, remedy);
        }
    }
}
