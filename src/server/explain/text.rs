//! The pieces of text output that the node and pod reports share.

use std::fmt;
use std::fmt::Formatter;

use jiff::{SignedDuration, Timestamp};

use crate::client::events::timeline::{Entry, Wait};

/// Puts text from pods and programs on one line, without the control characters that a terminal would act on.
pub fn sanitize(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

/// Formats the time that has passed, in whole seconds.
pub fn age(since: Timestamp) -> String {
    format!("{:#}", SignedDuration::from_secs(Timestamp::now().duration_since(since).as_secs().max(0)))
}

/// Writes a line for each wait, and below it the cause, if one is known.
pub fn write_waits(out: &mut Formatter, waits: &[Wait]) -> fmt::Result {
    for Wait { what, since, cause } in waits {
        writeln!(out, "  {}, since {since:.0} ({})", sanitize(what), age(*since))?;
        cause.iter().try_for_each(|cause| writeln!(out, "    {}", sanitize(cause)))?;
    }
    Ok(())
}

/// Writes the sections "Waiting for" and "History".
pub fn write_waits_and_history(out: &mut Formatter, waiting_for: &[Wait], history: &[Entry]) -> fmt::Result {
    writeln!(out, "\nWaiting for{}", if waiting_for.is_empty() { " nothing" } else { "" })?;
    write_waits(out, waiting_for)?;
    if !history.is_empty() {
        writeln!(out, "\nHistory")?;
    }
    for Entry { time, reason, message, count, .. } in history {
        let repeats = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        writeln!(out, "  {time:.0}  {reason}: {}{repeats}", sanitize(message))?;
    }
    Ok(())
}
