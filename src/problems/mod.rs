//! The node's own troubles: all that keelet is retrying or has given up on, apart from what single pods wait for.
//!
//! Like the metrics, they are in one registry for the process. A problem is logged as a warning when it begins and when
//! its cause changes, and `keelet explain` shows it until it is cleared.

mod catalogue;

use std::collections::BTreeMap;
use std::sync::Mutex;

use jiff::Timestamp;
use keelet_host::lock;
use serde::Serialize;
use tracing::{info, warn};

pub use self::catalogue::Problem;

/// Further subjects of one problem are only logged, so that the registry stays small.
const MAX_SUBJECTS: usize = 32;
const MAX_CAUSE_BYTES: usize = 1 << 10;

static CURRENT: Mutex<BTreeMap<(Problem, String), ReportedProblem>> = Mutex::new(BTreeMap::new());

/// The field names are keys of `keelet explain -o json`, which scripts read.
#[derive(Clone, Serialize)]
pub struct ReportedProblem {
    pub reason: Problem,
    /// What has the problem, such as a volume or a file. It is empty for the node as a whole.
    pub subject: String,
    pub summary: &'static str,
    pub cause: String,
    pub remedy: &'static str,
    pub since: Timestamp,
}

/// Clears a problem when it is dropped, for a subject that can go away while it has the problem.
pub struct ProblemGuard {
    problem: Problem,
    subject: String,
}

/// Returns the problems that have not been cleared, in the order of the catalogue.
pub fn current() -> Vec<ReportedProblem> {
    lock(&CURRENT).values().cloned().collect()
}

impl Problem {
    /// Returns whether the problem or its cause is new.
    pub fn report(self, subject: &str, cause: impl ToString) -> bool {
        let mut cause = cause.to_string();
        cause.truncate(cause.floor_char_boundary(MAX_CAUSE_BYTES));
        let key = (self, subject.to_owned());
        let mut all = lock(&CURRENT);
        let known = all.get(&key);
        if known.is_some_and(|known| known.cause == cause) {
            return false;
        }
        let since = known.map_or_else(Timestamp::now, |known| known.since);
        if known.is_some() || all.keys().filter(|(problem, _)| *problem == self).count() < MAX_SUBJECTS {
            let reported = ReportedProblem {
                reason: self,
                subject: subject.into(),
                summary: self.summary(),
                cause: cause.clone(),
                remedy: self.remedy(),
                since,
            };
            all.insert(key, reported);
        }
        drop(all);
        warn!(reason = ?self, subject = named(subject), cause, "{}", self.summary());
        true
    }

    pub fn clear(self, subject: &str) {
        let cleared = lock(&CURRENT).remove(&(self, subject.into()));
        if cleared.is_some() {
            info!(reason = ?self, subject = named(subject), "a problem has ended");
        }
    }

    /// Reports the cause if there is one, and otherwise clears the problem.
    pub fn set(self, subject: &str, cause: Option<impl ToString>) {
        match cause {
            Some(cause) => _ = self.report(subject, cause),
            None => self.clear(subject),
        }
    }

    pub fn about(self, subject: impl ToString) -> ProblemGuard {
        ProblemGuard { problem: self, subject: subject.to_string() }
    }
}

impl ProblemGuard {
    pub fn report(&self, cause: impl ToString) {
        self.problem.report(&self.subject, cause);
    }

    pub fn set(&self, cause: Option<impl ToString>) {
        self.problem.set(&self.subject, cause);
    }
}

impl Drop for ProblemGuard {
    fn drop(&mut self) {
        self.problem.clear(&self.subject);
    }
}

fn named(subject: &str) -> Option<&str> {
    Some(subject).filter(|subject| !subject.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other tests share the registry, so each test here has a problem of its own.
    fn reported(problem: Problem) -> Vec<ReportedProblem> {
        current().into_iter().filter(|reported| reported.reason == problem).collect()
    }

    #[test]
    fn a_problem_keeps_its_age_through_a_new_cause_and_goes_with_its_guard() {
        let problem = Problem::VolumeUnidentified;
        let guard = problem.about("v");
        assert_eq!([problem.report("v", "first"), problem.report("v", "first")], [true, false]);
        let since = reported(problem)[0].since;
        guard.report("second");
        let [second] = &reported(problem)[..] else { panic!() };
        assert_eq!((second.cause.as_str(), second.since), ("second", since));
        drop(guard);
        assert!(reported(problem).is_empty());
    }

    #[test]
    fn the_registry_is_bounded() {
        for index in 0..100 {
            Problem::PodUnreadable.report(&index.to_string(), "é".repeat(MAX_CAUSE_BYTES));
        }
        let all = reported(Problem::PodUnreadable);
        assert_eq!((all.len(), all[0].cause.len()), (MAX_SUBJECTS, MAX_CAUSE_BYTES));
    }

    #[test]
    fn the_manual_names_every_problem() {
        let manual = include_str!("../../docs/troubleshooting.md");
        let missing: Vec<_> =
            Problem::ALL.iter().filter(|problem| !manual.contains(&format!("`{problem:?}`"))).collect();
        assert!(missing.is_empty(), "{missing:?}");
    }
}
