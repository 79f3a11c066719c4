//! Completes a command line for kubectl, which runs a plugin's program under the name `kubectl_complete-keelet` for that.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Arg, Command, CommandFactory, FromArgMatches};
use tokio::time::timeout;

use crate::arguments::{Arguments, Connection};
use crate::cluster::Cluster;
use crate::node::{NODES, PartialObject};
use crate::output;

/// The last line tells the shell what else to do: offer no files, also add no space, or do as it likes.
const NO_FILES: &str = ":4";
const NO_FILES_NO_SPACE: &str = ":6";
const FILES: &str = ":0";
const TIMEOUT: Duration = Duration::from_secs(5);

pub fn is_asked_for() -> bool {
    let program = std::env::args_os().next().unwrap_or_default();
    Path::new(&program).file_stem().is_some_and(|name| name == "kubectl_complete-keelet")
}

/// The last of `words` is the one to complete.
pub async fn run(words: &[String]) -> Result<ExitCode> {
    let (last, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    let mut root = Arguments::command();
    root.build();
    let command = before.iter().fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    let flag = before.last().and_then(|word| flag_named(command, word)).filter(|flag| flag.get_action().takes_values());
    let value_name = flag.or(command.get_positionals().next()).and_then(|argument| argument.get_value_names()?.first());

    let mut candidates: Vec<String> = match flag {
        None if last.starts_with('-') => {
            command.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect()
        }
        None if command.has_subcommands() => {
            command.get_subcommands().map(|command| command.get_name().into()).collect()
        }
        Some(flag) if flag.get_id() == "kubeconfig" => return Ok(output::print(FILES).map(|()| ExitCode::SUCCESS)?),
        Some(flag) if flag.get_id() == "namespace" => names(before, "", |_| "/api/v1/namespaces".into()).await,
        Some(flag) if flag.get_id() == "output" => {
            flag.get_possible_values().iter().map(|value| value.get_name().into()).collect()
        }
        _ => match (value_name.map(|name| name.as_str()), last.split_once('/')) {
            (Some("NODE"), _) => names(before, "", |_| NODES.into()).await,
            (Some("CONFIGMAP"), _) => names(before, "", |_| "/api/v1/namespaces/keelet-system/configmaps".into()).await,
            (Some("SUBJECT"), Some(("node", _))) => names(before, "node/", |_| NODES.into()).await,
            (Some("SUBJECT"), Some((kind @ ("pod" | "service"), _))) => {
                names(before, &format!("{kind}/"), |namespace| format!("/api/v1/namespaces/{namespace}/{kind}s")).await
            }
            (Some("SUBJECT"), _) => ["pod/", "service/", "node/"].map(String::from).into(),
            _ => Vec::new(),
        },
    };
    candidates.retain(|candidate| candidate.starts_with(last));
    let goes_on = candidates.iter().any(|candidate| candidate.ends_with('/'));
    candidates.push(if goes_on { NO_FILES_NO_SPACE } else { NO_FILES }.into());
    output::print(&candidates.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}

fn flag_named<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

/// Lists a collection, whose path may depend on the namespace. A cluster that does not answer offers nothing.
async fn names(words: &[String], prefix: &str, path: impl Fn(&str) -> String) -> Vec<String> {
    let line = ["kubectl-keelet"].into_iter().chain(words.iter().map(String::as_str));
    let matches = Arguments::command().ignore_errors(true).try_get_matches_from(line).ok();
    let connection = matches.and_then(|matches| Connection::from_arg_matches(&matches).ok()).unwrap_or_default();
    let list = async {
        let cluster = Cluster::connect(&connection).await?;
        anyhow::Ok(cluster.list::<PartialObject>(&path(cluster.namespace_or_default()), &[]).await?.items)
    };
    let objects = timeout(TIMEOUT, list).await.into_iter().flatten().flatten();
    objects.map(|object| format!("{prefix}{}", object.metadata.name)).collect()
}
