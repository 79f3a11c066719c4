//! Helpers that give errors their context.

use std::io;
use std::path::Path;

/// Formats an error with all its causes on one line. A cause that the text already holds is not repeated.
pub fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Makes an I/O error name the action and the file, as in "cannot read /a: …". The error keeps its kind.
pub trait IoContext<T> {
    fn on(self, action: &str, path: impl AsRef<Path>) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> IoContext<T> for Result<T, E> {
    fn on(self, action: &str, path: impl AsRef<Path>) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.as_ref().display()))
        })
    }
}

/// Turns "not found" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
