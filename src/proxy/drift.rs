//! Tells drift, which means other programs' changes to the rules, from the proxier's own.
//!
//! A check reads the kernel while changes go on being written, so it finds those changes too, and may miss an object
//! that a change has moved in the kernel's lists. So an object counts as damaged only if the proxier has not written it
//! meanwhile, and either nothing was written at all or two checks in a row have found it.

use std::io;

use super::backend::KernelObjects;

/// What the checks of one IP family have found so far.
#[derive(Default)]
pub struct DriftDetector {
    running: Option<RunningCheck>,
    /// The objects that the last check found wrong while others were being written.
    suspects: KernelObjects,
}

#[derive(Default)]
struct RunningCheck {
    written: KernelObjects,
    /// Whether a full sync has made the check's result meaningless.
    is_superseded: bool,
}

/// What follows from a check.
#[derive(Debug, PartialEq)]
pub enum Finding {
    /// Nothing has to be done before the next regular check.
    None,
    /// Another check has to confirm it, at once.
    Suspicion,
    /// A full sync is needed. It holds one of the damaged objects, or why the kernel could not be read.
    Damage(String),
}

impl DriftDetector {
    pub fn is_checking(&self) -> bool {
        self.running.is_some()
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub fn begin_check(&mut self) {
        self.running = Some(RunningCheck::default());
    }

    pub fn record_partial_sync(&mut self, written: KernelObjects) {
        if let Some(check) = &mut self.running {
            check.written.extend(written);
        }
    }

    pub fn record_full_sync(&mut self) {
        self.suspects.clear();
        if let Some(check) = &mut self.running {
            check.is_superseded = true;
        }
    }

    /// `differing` are the objects that were not as they had been written when the check began.
    pub fn finish_check(&mut self, differing: io::Result<KernelObjects>) -> Finding {
        let Some(RunningCheck { written, is_superseded: false }) = self.running.take() else { return Finding::None };
        let former = std::mem::take(&mut self.suspects);
        match differing {
            Ok(differing) => self.suspects = &differing - &written,
            Err(error) => return Finding::Damage(error.to_string()),
        }
        match self.suspects.iter().find(|object| written.is_empty() || former.contains(*object)) {
            Some(object) => Finding::Damage(object.clone()),
            None if self.has_suspects() && former.is_empty() => Finding::Suspicion,
            None => Finding::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an object.
    fn check(detector: &mut DriftDetector, written: &str, differing: &str) -> Finding {
        let objects = |letters: &str| letters.chars().map(String::from).collect();
        detector.begin_check();
        detector.record_partial_sync(objects(written));
        detector.finish_check(Ok(objects(differing)))
    }

    #[test]
    fn own_writes_are_no_damage_and_damage_without_them_needs_no_second_check() {
        let detector = &mut DriftDetector::default();
        assert_eq!((check(detector, "ab", "a"), detector.has_suspects()), (Finding::None, false));
        assert_eq!(check(detector, "", "c"), Finding::Damage("c".into()));
    }

    #[test]
    fn among_writes_an_object_has_to_be_wrong_twice_in_a_row() {
        let detector = &mut DriftDetector::default();
        assert_eq!(check(detector, "a", "ab"), Finding::Suspicion);
        assert_eq!((check(detector, "a", "c"), detector.has_suspects()), (Finding::None, true));
        assert_eq!(check(detector, "a", "bc"), Finding::Damage("c".into()));
    }

    #[test]
    fn a_full_sync_voids_a_running_check() {
        let mut detector = DriftDetector::default();
        detector.begin_check();
        detector.record_full_sync();
        assert_eq!(detector.finish_check(Ok(["a".into()].into())), Finding::None);
        assert!(!detector.is_checking());
    }
}
