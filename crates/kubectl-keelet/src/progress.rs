//! Shows how far a long command has come: on a terminal as a bar, and otherwise only by its lines.

use std::io::{self, IsTerminal};

use crate::output;

const WIDTH: usize = 30;
const MAX_NOTE_CHARACTERS: usize = 36;
/// Returns to the start of the line, and erases it.
const ERASE: &str = "\r\x1b[K";

/// The bar is on standard error, below all that has been said. It goes when this is dropped.
pub struct Progress {
    /// This is `None` if standard error is no terminal.
    bar: Option<String>,
}

impl Progress {
    pub fn new() -> Self {
        Self { bar: io::stderr().is_terminal().then(String::new) }
    }

    pub fn show(&mut self, done: usize, total: usize, note: &str) {
        if let Some(shown) = &mut self.bar {
            *shown = bar(done, total, note);
            eprint!("{ERASE}{shown}");
        }
    }

    /// Prints lines that stay.
    pub fn say(&self, text: &str) -> io::Result<()> {
        self.bar.iter().for_each(|_| eprint!("{ERASE}"));
        output::print(text)?;
        self.bar.iter().for_each(|bar| eprint!("{bar}"));
        Ok(())
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(|_| eprint!("{ERASE}"));
    }
}

/// It fits into 80 columns, because a line that wraps could not be erased.
fn bar(done: usize, total: usize, note: &str) -> String {
    let filled = (done * WIDTH).checked_div(total).unwrap_or(WIDTH).min(WIDTH);
    let note = output::one_line(note);
    format!("{}{} {done}/{total} {note:.MAX_NOTE_CHARACTERS$}", "█".repeat(filled), "░".repeat(WIDTH - filled))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_fills_and_fits_a_line() {
        assert_eq!(bar(1, 3, "node-b"), "██████████░░░░░░░░░░░░░░░░░░░░ 1/3 node-b");
        assert!(bar(5000, 5000, &"n".repeat(99)).chars().count() < 80);
        assert!(!bar(0, 0, "").contains('░'));
    }
}
