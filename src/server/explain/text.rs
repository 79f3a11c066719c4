//! Waits and history, as people read them.

use std::fmt;
use std::fmt::Formatter;

use jiff::{SignedDuration, Timestamp};

use crate::client::events::timeline::{Entry, Wait};

/// Text from pods and programs, on one line and unable to steer a terminal.
pub fn plain(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

pub fn age(since: Timestamp) -> String {
    format!("{:#}", SignedDuration::from_secs(Timestamp::now().duration_since(since).as_secs().max(0)))
}

pub fn waits(out: &mut Formatter, waits: &[Wait]) -> fmt::Result {
    for Wait { what, since, cause } in waits {
        writeln!(out, "  {}, since {since:.0} ({})", plain(what), age(*since))?;
        cause.iter().try_for_each(|cause| writeln!(out, "    {}", plain(cause)))?;
    }
    Ok(())
}

pub fn waits_and_history(out: &mut Formatter, waiting_for: &[Wait], history: &[Entry]) -> fmt::Result {
    writeln!(out, "\nWaiting for{}", if waiting_for.is_empty() { " nothing" } else { "" })?;
    waits(out, waiting_for)?;
    if !history.is_empty() {
        writeln!(out, "\nHistory")?;
    }
    for Entry { time, reason, message, count, .. } in history {
        let repeats = if *count > 1 { format!(" ({count} times)") } else { String::new() };
        writeln!(out, "  {time:.0}  {reason}: {}{repeats}", plain(message))?;
    }
    Ok(())
}
