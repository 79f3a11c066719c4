//! Structured logs on standard error.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{LogFormat, Logging};

/// Upstream's convention: levels up to 3 are for production.
const DEBUG_VERBOSITY: u32 = 4;

pub fn start(settings: &Logging) {
    let own = if settings.verbosity >= DEBUG_VERBOSITY { Level::DEBUG } else { Level::INFO };
    // The libraries' detail can quote requests, and so credentials.
    let filter = Targets::new().with_target("keelet", own).with_default(Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match settings.format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
}
