//! The error that tells an operator which setting to correct.

/// An invalid setting, with the place that gave it. Warnings have the same form.
#[derive(Debug, thiserror::Error)]
#[error("{origin}: {problem}")]
pub struct Error {
    /// Names the flag, or the file and the line.
    pub origin: String,
    pub problem: String,
}

impl Error {
    pub fn new(origin: impl ToString, problem: impl ToString) -> Self {
        Self { origin: origin.to_string(), problem: problem.to_string() }
    }
}
