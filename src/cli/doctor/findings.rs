//! The doctor's findings, their text and JSON output, and the exit code that they add up to.

use std::fmt;
use std::process::ExitCode;

use serde::Serialize;

/// The severity of a finding, from the least to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Level {
    Ok,
    Warning,
    /// The switch works, but the way back would disturb a pod.
    OneWay,
    Blocker,
}

#[derive(PartialEq, Serialize)]
struct Finding {
    level: Level,
    topic: &'static str,
    text: String,
    remedy: Option<String>,
}

/// The findings in the order of the checks. It serialises as the output of `-o json`.
#[derive(Default, Serialize)]
pub struct Findings {
    findings: Vec<Finding>,
}

impl Findings {
    /// Records a check that has passed.
    pub fn add_ok(&mut self, topic: &'static str, text: impl ToString) {
        self.findings.push(Finding { level: Level::Ok, topic, text: text.to_string(), remedy: None });
    }

    /// Records a problem, unless the same one is there already.
    pub fn add(&mut self, level: Level, topic: &'static str, text: impl ToString, remedy: impl ToString) {
        let finding = Finding { level, topic, text: text.to_string(), remedy: Some(remedy.to_string()) };
        if !self.findings.contains(&finding) {
            self.findings.push(finding);
        }
    }

    /// Returns the value, or records the error as a blocker.
    pub fn ok_or_blocker<T>(
        &mut self,
        outcome: Result<T, impl ToString>,
        topic: &'static str,
        remedy: &str,
    ) -> Option<T> {
        outcome.map_err(|error| self.add(Level::Blocker, topic, error, remedy)).ok()
    }

    /// Returns 0 if the node can be switched, 1 if it cannot, and 2 if the way back would disturb pods.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(match self.worst() {
            Level::Ok | Level::Warning => 0,
            Level::Blocker => 1,
            Level::OneWay => 2,
        })
    }

    pub fn has(&self, level: Level) -> bool {
        self.findings.iter().any(|finding| finding.level == level)
    }

    fn worst(&self) -> Level {
        self.findings.iter().map(|finding| finding.level).max().unwrap_or(Level::Ok)
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Finding { level, topic, text, remedy } in &self.findings {
            let label = match level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::OneWay => "ONE WAY",
                Level::Blocker => "BLOCKER",
            };
            writeln!(out, "{label:8} {topic}: {}", text.replace(char::is_control, " "))?;
            remedy.iter().try_for_each(|remedy| writeln!(out, "{:8} Remedy: {remedy}", ""))?;
        }
        out.write_str(match self.worst() {
            Level::Ok | Level::Warning => "\nThis node can be switched, and switched back.\n",
            Level::OneWay => "\nThis node can be switched, but the way back would disturb pods.\n",
            Level::Blocker => "\nThis node cannot be switched as it is.\n",
        })
    }
}
