//! Structured logs on standard error, one line each.

use std::fmt;
use std::io::Write;

use keelet_config::{LogFormat, Logging};
use keelet_host::systemd::notify;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

/// Debug messages start at this `--v`, because upstream's convention keeps levels up to 3 for production.
const DEBUG_VERBOSITY: u32 = 4;

/// Installs the global subscriber. A process may call it only once.
pub fn start(settings: &Logging) {
    let level = if settings.verbosity >= DEBUG_VERBOSITY { Level::DEBUG } else { Level::INFO };
    // Libraries log only errors, because their debug output can quote requests, and so credentials.
    let filter = Targets::new().with_target("keelet", level).with_default(Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match (settings.format, notify::logs_to_journal()) {
        (LogFormat::Text, false) => lines.map_event_format(|format| SingleLine { format, has_priority: false }).boxed(),
        // The journal has the time and the level as fields of its own.
        (LogFormat::Text, true) => lines
            .without_time()
            .with_level(false)
            .map_event_format(|format| SingleLine { format, has_priority: true })
            .boxed(),
        (LogFormat::Json, has_priority) => {
            lines.json().flatten_event(true).map_event_format(|format| SingleLine { format, has_priority }).boxed()
        }
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
}

/// Prints the error that ends the process, whether or not logging has started.
pub fn print_fatal_error(error: &str) {
    let prefix = if notify::logs_to_journal() { "<3>" } else { "keelet: " };
    writeln!(std::io::stderr(), "{prefix}{}", on_one_line(error)).ok();
}

/// Keeps an event on one line, so that no text from outside passes for an entry of its own.
struct SingleLine<F> {
    format: F,
    /// Whether the line starts with its syslog priority, which the journal takes off.
    has_priority: bool,
}

impl<S, N, F> FormatEvent<S, N> for SingleLine<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut out: Writer, event: &Event) -> fmt::Result {
        let mut text = String::new();
        self.format.format_event(context, Writer::new(&mut text), event)?;
        let priority = match *event.metadata().level() {
            _ if !self.has_priority => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        writeln!(out, "{priority}{}", on_one_line(&text))
    }
}

fn on_one_line(text: &str) -> String {
    text.trim().replace('\n', "\\n").replace('\r', "\\r")
}
