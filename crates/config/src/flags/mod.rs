//! Declares the kubelet's flags, and reads the values that were given.

mod syntax;
mod table;

use clap::{ArgMatches, Command};
use serde_json::Value;

use self::syntax::Syntax;
pub(crate) use self::syntax::parse_bool;
use self::table::{FIELDS, IGNORED, OPTIONS};
use crate::Error;

/// A flag that was given, with its parsed value.
pub struct FlagValue {
    pub flag: &'static str,
    /// The dotted path of the field that the flag sets. For a flag without a field, this is the flag's name.
    pub path: &'static str,
    pub value: Value,
}

/// The parsed command line of a command that [`declare`] has added the flags to.
#[derive(Clone)]
pub struct Flags(pub ArgMatches);

impl Flags {
    pub fn asks_for_version(&self) -> bool {
        self.0.get_one::<String>("version").is_some_and(|value| value != "false")
    }

    /// Returns the given flags that override a field of the KubeletConfiguration.
    pub(super) fn fields(&self) -> Result<Vec<FlagValue>, Error> {
        self.given(FIELDS.iter().copied())
    }

    /// Returns the given flags that have no such field.
    pub(super) fn options(&self) -> Result<Vec<FlagValue>, Error> {
        self.given(OPTIONS.iter().map(|&(flag, syntax, _)| (flag, syntax, flag)))
    }

    /// Returns the names of the given flags that have no effect.
    pub(super) fn ignored(&self) -> impl Iterator<Item = &'static str> {
        IGNORED.iter().map(|(flag, _)| *flag).filter(|flag| self.0.contains_id(flag))
    }

    fn given(
        &self,
        table: impl Iterator<Item = (&'static str, Syntax, &'static str)>,
    ) -> Result<Vec<FlagValue>, Error> {
        let flag_value = |(flag, syntax, path): (&'static str, Syntax, _)| {
            let texts: Vec<&str> = self.0.get_many::<String>(flag)?.map(String::as_str).collect();
            let value = syntax.parse(&texts).map_err(|problem| Error::new(format!("--{flag}"), problem));
            Some(value.map(|value| FlagValue { flag, path, value }))
        };
        table.filter_map(flag_value).collect()
    }
}

/// Adds the daemon's flags to a command.
pub fn declare(command: Command) -> Command {
    let options = OPTIONS.iter().map(|&(flag, syntax, help)| syntax.argument(flag).help(help));
    let fields = FIELDS.iter().map(|&(flag, syntax, path)| {
        syntax.argument(flag).help(path).help_heading("Flags that override a field of the KubeletConfiguration")
    });
    let ignored = IGNORED.iter().map(|&(flag, syntax)| syntax.argument(flag).hide(true));
    command.args(options.chain(fields).chain(ignored)).arg(Syntax::Bool.argument("version").help("Print the version"))
}
