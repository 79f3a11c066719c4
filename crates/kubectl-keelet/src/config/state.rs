//! How far a node has come with a configuration, by what its Node shows.

use crate::node::{Node, name_of};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State<'a> {
    /// The Node's label names another configuration.
    Unassigned,
    /// The node has not answered to its label yet.
    Assigned,
    OnTrial,
    Passed,
    /// The reason and the message of the condition `KubeletConfigOk`.
    Failed(&'a str, &'a str),
}

/// A configuration: a ConfigMap in this resource version or a later one, or with no name the node's own files.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub name: Option<&'a str>,
    pub version: u64,
}

impl Target<'_> {
    pub fn state_of<'n>(&self, node: &'n Node) -> State<'n> {
        if node.config_label.as_deref() != self.name {
            return State::Unassigned;
        }
        let Some(config) = node.config.as_ref().filter(|config| name_of(&config.assigned) == self.name) else {
            return State::Assigned;
        };
        // What a node says of an earlier version of the ConfigMap does not count.
        let version = config.assigned.as_ref().and_then(|assigned| assigned.resource_version.parse::<u64>().ok());
        match config.condition.reason.as_str() {
            _ if version.is_some_and(|version| version < self.version) => State::Assigned,
            reason if config.condition.status == "False" => State::Failed(reason, &config.condition.message),
            _ if name_of(&config.active) != self.name => State::Assigned,
            "OnTrial" => State::OnTrial,
            _ => State::Passed,
        }
    }
}

/// Says what a node that has not passed is at, for the message after a timeout.
pub fn describe_wait(node: &Node, state: State) -> String {
    match state {
        _ if !node.is_ready() => format!("{} is NotReady ({})", node.name, node.ready.message),
        State::OnTrial => format!("{} is still on trial", node.name),
        _ => format!("{} has not answered to its label", node.name),
    }
}
