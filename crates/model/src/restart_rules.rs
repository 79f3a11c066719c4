//! A container's own restart policy, and its rules on exit codes.

use serde::Deserialize;

/// An entry of `restartPolicyRules`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerRestartRule {
    pub action: RestartAction,
    exit_codes: Option<OnExitCodes>,
}

/// What follows an exit that matches a rule.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum RestartAction {
    Restart,
    /// The whole pod starts again in its sandbox, from its first init container.
    RestartAllContainers,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
struct OnExitCodes {
    operator: Operator,
    #[serde(default)]
    values: Vec<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Operator {
    In,
    NotIn,
}

impl ContainerRestartRule {
    pub(crate) fn matches(&self, exit_code: i32) -> bool {
        self.exit_codes
            .as_ref()
            .is_some_and(|codes| codes.values.contains(&exit_code) == (codes.operator == Operator::In))
    }
}
