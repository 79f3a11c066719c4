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

/// Writes a line for each wait, and below it the cause, if one is known. One that is stuck gets its remedy.
pub fn write_waits(out: &mut Formatter, waits: &[Wait]) -> fmt::Result {
    for wait @ Wait { what, since, cause, remedy, .. } in waits {
        writeln!(out, "  {}, since {since:.0} ({})", sanitize(what), age(*since))?;
        cause.iter().try_for_each(|cause| writeln!(out, "    {}", sanitize(cause)))?;
        if wait.is_stuck(Timestamp::now()) {
            writeln!(out, "    Remedy: {remedy}")?;
        }
    }
    Ok(())
}

pub fn write_history(out: &mut Formatter, history: &[Entry]) -> fmt::Result {
    if !history.is_empty() {
        writeln!(out, "\nHistory")?;
    }
    for Entry { time, reason, message, count, .. } in history {
        let repeats = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        writeln!(out, "  {time:.0}  {reason}: {}{repeats}", sanitize(message))?;
    }
    Ok(())
}
