//! The command line. Its doc comments are the text of `--help`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use jiff::SignedDuration;

/// Try, switch, configure and question keelet's nodes, through the API server
#[derive(Parser)]
#[command(name = "kubectl-keelet", bin_name = "kubectl keelet", version)]
pub struct Arguments {
    #[command(flatten)]
    pub connection: Connection,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Default)]
#[command(next_help_heading = "As in kubectl")]
pub struct Connection {
    /// The kubeconfig to use, instead of $KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    pub cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true, value_name = "NAME")]
    pub user: Option<String>,
    /// A user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    pub impersonate: Option<String>,
    /// The namespace of a pod or a Service. For doctor and switch, that of their own pods [default there: kube-system]
    #[arg(short, long, global = true, value_name = "NAME", value_parser = object_name)]
    pub namespace: Option<String>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Show a row for each node, with its agent, configuration and problems
    Status(Status),
    /// Say why a pod, a Service or a node is as it is, or list all that is stuck in the cluster
    Explain(Explain),
    /// Print keelet's recent log on a node
    Logs(Logs),
    /// Say whether nodes can be switched to keelet, and back. It runs a privileged pod on each, and changes nothing
    Doctor(Doctor),
    /// Switch nodes from the kubelet to keelet, or back, under their running pods
    Switch(Switch),
    /// Compare, roll out and undo the ConfigMaps in keelet-system that configure nodes
    #[command(subcommand)]
    Config(ConfigCommand),
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Show what a ConfigMap would change on each node, and what the node would refuse
    Diff(Diff),
    /// Assign a ConfigMap to a canary and then in waves, and halt at the first failure. Run it again to resume
    Rollout(Rollout),
    /// Give the nodes of a ConfigMap back the configuration that they had before it
    Undo(Undo),
}

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    pub nodes: Nodes,
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Args)]
pub struct Explain {
    /// pod/NAME, service/NAME or node/NAME. Without it, all that is stuck, grouped by cause
    #[arg(value_name = "SUBJECT", num_args = 0..=2)]
    pub subject: Vec<String>,
    /// Ask only the nodes with these labels
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
    /// The node whose view of a Service to show [default: the first that routes it]
    #[arg(long, value_name = "NODE", value_parser = object_name)]
    pub node: Option<String>,
    /// wide lists every member of a group
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Args)]
pub struct Logs {
    #[arg(value_name = "NODE", value_parser = node_name)]
    pub node: String,
    /// How many lines to print, up to 10000
    #[arg(long, default_value_t = 200, value_name = "LINES")]
    pub tail: usize,
    /// Print only warnings and errors, which are the node's own troubles
    #[arg(long)]
    pub warnings: bool,
}

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    pub on: PodsOnNodes,
    /// wide also prints the checks that have passed
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Args)]
pub struct Switch {
    #[command(flatten)]
    pub on: PodsOnNodes,
    /// Go back to the kubelet
    #[arg(long, conflicts_with = "flags")]
    pub back: bool,
    /// How many nodes are switched at once, after the first has gone alone
    #[arg(long, default_value = "5", value_name = "N|N%")]
    pub batch: Size,
    /// How long a node has to come up, before it goes back by itself
    #[arg(long, default_value = "3m", value_parser = duration)]
    pub timeout: Duration,
    /// Switch also where the doctor says that the way back would disturb a pod
    #[arg(long)]
    pub force: bool,
    /// Only print the batches
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Diff {
    #[command(flatten)]
    pub config: ConfigOnNodes,
    /// wide names every node
    #[arg(short, long, value_name = "FORMAT")]
    pub output: Option<Format>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).args(["selector", "all"])))]
pub struct Rollout {
    #[command(flatten)]
    pub config: ConfigOnNodes,
    /// Take every node
    #[arg(long)]
    pub all: bool,
    /// How many nodes have to pass their trial before any other gets the ConfigMap
    #[arg(long, default_value = "1", value_name = "N|N%")]
    pub canary: Size,
    #[command(flatten)]
    pub waves: Waves,
}

#[derive(Args)]
pub struct Undo {
    #[command(flatten)]
    pub config: ConfigOnNodes,
    #[command(flatten)]
    pub waves: Waves,
}

#[derive(Args)]
pub struct Nodes {
    /// The nodes, by name
    #[arg(value_name = "NODE", value_parser = node_name)]
    pub names: Vec<String>,
    /// Take the nodes with these labels, as in pool=web
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true).args(["names", "selector", "all"])))]
pub struct PodsOnNodes {
    #[command(flatten)]
    pub nodes: Nodes,
    /// Take every node
    #[arg(long)]
    pub all: bool,
    #[command(flatten)]
    pub pod: NodePod,
}

#[derive(Args)]
pub struct ConfigOnNodes {
    /// A ConfigMap in the namespace keelet-system
    #[arg(value_name = "CONFIGMAP", value_parser = object_name)]
    pub name: String,
    /// Take the nodes with these labels, as in pool=web
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
}

#[derive(Args)]
pub struct Waves {
    /// How many nodes go at once
    #[arg(long, default_value = "10%", value_name = "N|N%")]
    pub wave: Size,
    /// How long to wait for one wave. A trial takes 10m, unless the nodes have --config-trial-duration
    #[arg(long, default_value = "20m", value_parser = duration)]
    pub timeout: Duration,
    /// Only print the waves
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct NodePod {
    /// keelet's image, in a registry that the nodes reach
    #[arg(long, env = "KEELET_IMAGE", value_name = "IMAGE")]
    pub image: String,
    /// A Secret with which to pull it
    #[arg(long, value_name = "NAME")]
    pub image_pull_secret: Option<String>,
    /// Flags that keelet is to get beyond the kubelet's, as in -- --proxy-config=kubeadm
    #[arg(last = true, value_name = "FLAG")]
    pub flags: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Json,
    Wide,
}

/// A number of nodes.
#[derive(Clone, Copy, Debug)]
pub enum Size {
    Count(NonZeroUsize),
    Percent(NonZeroUsize),
}

impl Size {
    /// It is one at the least.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count.get(),
            Self::Percent(percent) => (total * percent.get() / 100).max(1),
        }
    }
}

impl FromStr for Size {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let size = match text.strip_suffix('%') {
            Some(percent) => {
                percent.parse().ok().filter(|percent: &NonZeroUsize| percent.get() <= 100).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Count),
        };
        size.ok_or_else(|| anyhow::anyhow!("give a number from 1 on, or a share from 1% to 100%"))
    }
}

fn duration(text: &str) -> anyhow::Result<Duration> {
    let duration = text.parse::<SignedDuration>().ok().filter(|duration| (1..=86_400).contains(&duration.as_secs()));
    duration
        .map(SignedDuration::unsigned_abs)
        .ok_or_else(|| anyhow::anyhow!("give a time from 1s to 24h, as in 90s or 5m"))
}

/// Names become parts of URLs' paths.
pub fn object_name(text: &str) -> anyhow::Result<String> {
    let is_name = text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.len() <= 253
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c));
    anyhow::ensure!(is_name, "{text:?} is no name: one has up to 253 small letters, digits, dots and dashes");
    Ok(text.into())
}

/// It also takes what `kubectl get nodes -o name` prints.
fn node_name(text: &str) -> anyhow::Result<String> {
    object_name(text.strip_prefix("node/").unwrap_or(text))
}
