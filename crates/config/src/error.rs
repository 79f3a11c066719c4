//! The error that tells an operator which settings to correct.

use std::fmt;

/// An invalid setting, with the place that gave it. Warnings have the same form.
#[derive(Debug, thiserror::Error)]
pub struct Error {
    /// Names the flag, or the file and the line.
    pub origin: String,
    pub problem: String,
    /// The other settings that the same run has found invalid.
    others: Vec<Error>,
}

impl Error {
    pub fn new(origin: impl ToString, problem: impl ToString) -> Self {
        Self { origin: origin.to_string(), problem: problem.to_string(), others: Vec::new() }
    }

    /// Fails with all of `errors`, if there are any.
    pub fn any_of(errors: impl IntoIterator<Item = Self>) -> Result<(), Self> {
        errors.into_iter().reduce(Self::and).map_or(Ok(()), Err)
    }

    pub fn and(mut self, mut other: Self) -> Self {
        let more = std::mem::take(&mut other.others);
        self.others.push(other);
        self.others.extend(more);
        self
    }

    /// One line for each invalid setting.
    pub fn each(&self) -> impl Iterator<Item = String> {
        [self].into_iter().chain(&self.others).map(|Self { origin, problem, .. }| format!("{origin}: {problem}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.each().collect::<Vec<_>>().join(". Also, "))
    }
}
