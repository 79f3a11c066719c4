//! Declares the kubelet's flags, and reads the values that were given.

mod syntax;
mod table;

use clap::{ArgMatches, Command};
use serde_json::Value;

use self::syntax::Syntax;
pub(crate) use self::syntax::parse_bool;
use self::table::{FIELD_GROUPS, IGNORED, OPTION_GROUPS};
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
    pub(super) fn fields(&self) -> Vec<Result<FlagValue, Error>> {
        self.given(
            FIELD_GROUPS.iter().flat_map(|(_, flags)| *flags).map(|&(flag, syntax, path, _)| (flag, syntax, path)),
        )
    }

    /// Returns the given flags that have no such field.
    pub(super) fn options(&self) -> Result<Vec<FlagValue>, Error> {
        let mut values = Vec::new();
        let mut errors = Vec::new();
        for given in self
            .given(OPTION_GROUPS.iter().flat_map(|(_, flags)| *flags).map(|&(flag, syntax, _)| (flag, syntax, flag)))
        {
            match given {
                Ok(value) => values.push(value),
                Err(error) => errors.push(error),
            }
        }
        Error::any_of(errors).map(|()| values)
    }

    /// Returns the names of the given flags that have no effect.
    pub(super) fn ignored(&self) -> impl Iterator<Item = &'static str> {
        IGNORED.iter().map(|(flag, _)| *flag).filter(|flag| self.0.contains_id(flag))
    }

    fn given(
        &self,
        table: impl Iterator<Item = (&'static str, Syntax, &'static str)>,
    ) -> Vec<Result<FlagValue, Error>> {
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
    let options = OPTION_GROUPS.iter().flat_map(|&(heading, flags)| {
        flags.iter().map(move |&(flag, syntax, help)| syntax.argument(flag).help(help).help_heading(heading))
    });
    let fields = FIELD_GROUPS.iter().flat_map(|&(heading, flags)| {
        flags.iter().map(move |&(flag, syntax, path, help)| {
            syntax.argument(flag).help(format!("{help} [field: {path}]")).help_heading(heading)
        })
    });
    let ignored = IGNORED.iter().map(|&(flag, syntax)| syntax.argument(flag).hide(true));
    let note = "A flag with a [field] overrides that field of the KubeletConfiguration.";
    command
        .after_help(note)
        .args(options.chain(fields).chain(ignored))
        .arg(Syntax::Bool.argument("version").help("Print the version"))
}
