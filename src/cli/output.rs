//! The `--output` flag, which `keelet doctor` and `keelet explain` share.

use clap::{Arg, ArgMatches};

/// Declares `-o text|json`.
pub fn output_flag() -> Arg {
    Arg::new("output").short('o').long("output").value_parser(["text", "json"]).help("json is for scripts")
}

/// Whether `-o json` was given.
pub fn wants_json(matches: &ArgMatches) -> bool {
    matches.get_one::<String>("output").is_some_and(|format| format == "json")
}
