//! When a probe runs, and when its outcomes reach a threshold. All times count from the container's start.

use std::time::Duration;

use keelet_model::Probe;

use super::results::ProbeKind;

const FIRST_EXTRA_PROBE: Duration = Duration::from_millis(250);

/// The timing and the consecutive outcomes of one probe.
pub struct Schedule<'a> {
    kind: ProbeKind,
    probe: &'a Probe,
    period: Duration,
    /// When the next probe is due, whether it is a regular or an extra one.
    pub next: Duration,
    next_regular: Duration,
    /// The last result, and how often in a row it came.
    streak: (bool, u32),
}

impl<'a> Schedule<'a> {
    pub fn new(kind: ProbeKind, probe: &'a Probe, age: Duration) -> Self {
        let next = age.max(Duration::from_secs(probe.initial_delay_seconds.into()));
        Self {
            kind,
            probe,
            period: Duration::from_secs(probe.period_seconds().into()),
            next,
            next_regular: next,
            streak: (true, 0),
        }
    }

    /// Returns false if the next probe is an extra one between two periods.
    pub fn is_regular(&self) -> bool {
        self.next == self.next_regular
    }

    /// Whether the probe has reached its threshold of successes, and has not failed since.
    pub fn is_passing(&self) -> bool {
        self.streak.0 && self.streak.1 >= self.probe.threshold(true)
    }

    /// Delays the next probe, and so all later ones.
    pub fn postpone(&mut self, delay: Duration) {
        self.next += delay;
        self.next_regular += delay;
    }

    /// Takes the outcome of the probe that was due, and returns it as the result if it reaches its threshold.
    ///
    /// The first probe comes so early that few servers are up. So in a container's first period, a failure
    /// cannot count towards a kill, and readiness is tried again at doubling ages instead of a period later.
    pub fn record(&mut self, passed: Option<bool>, age: Duration) -> Option<bool> {
        let is_early_failure = passed == Some(false) && self.next < self.period;
        if self.is_regular() || passed == Some(true) {
            self.next_regular = (self.next + self.period).max(age);
        }
        let extra = (is_early_failure && self.kind == ProbeKind::Readiness).then(|| (2 * age).max(FIRST_EXTRA_PROBE));
        self.next = extra.filter(|age| *age < self.period).unwrap_or(Duration::MAX).min(self.next_regular);

        let passed = passed?;
        let count = if self.streak.0 == passed { self.streak.1.saturating_add(1) } else { 1 };
        self.streak = (passed, if is_early_failure { 0 } else { count });
        (self.streak.1 >= self.probe.threshold(passed)).then_some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds outcomes (`+`, `-`, or `?` for an error), and returns each probe's time in ms with the result that it
    /// gave.
    fn play(kind: ProbeKind, settings: &str, results: &str) -> String {
        let probe = serde_json::from_value(
            keelet_model::document::parse(format!("{{exec: {{}}, {settings}}}").as_bytes()).unwrap(),
        )
        .unwrap();
        let mut schedule = Schedule::new(kind, &probe, Duration::ZERO);
        let step = |result: char| {
            let at = schedule.next;
            let reached = schedule.record((result != '?').then_some(result == '+'), at);
            format!("{}{}", at.as_millis(), reached.map_or("", |passed| if passed { "+" } else { "-" }))
        };
        results.chars().map(step).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn thresholds_count_results_in_a_row_and_skip_errors() {
        let settings = "initialDelaySeconds: 2, periodSeconds: 1, successThreshold: 2, failureThreshold: 2";
        assert_eq!(play(ProbeKind::Readiness, settings, "+-++-?-"), "2000 3000 4000 5000+ 6000 7000 8000-");
    }

    #[test]
    fn the_first_probe_comes_at_once_but_cannot_kill() {
        assert_eq!(play(ProbeKind::Liveness, "failureThreshold: 1", "--"), "0 10000-");
        assert_eq!(play(ProbeKind::Startup, "periodSeconds: 5", "----"), "0 5000 10000 15000-");
        assert_eq!(play(ProbeKind::Startup, "periodSeconds: 5", "+"), "0+");
    }

    #[test]
    fn early_readiness_is_tried_again_soon() {
        assert_eq!(play(ProbeKind::Readiness, "periodSeconds: 3", "-------"), "0 250 500 1000 2000 3000 6000");
        assert_eq!(play(ProbeKind::Readiness, "periodSeconds: 3", "--++"), "0 250 500+ 3500+");
    }
}
