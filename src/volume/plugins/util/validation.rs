//! Refuses text that would not stay one argument of a tool, or one name in a path.

use crate::volume::error::Error;

pub fn check_text(field: &str, text: &str, forbidden: &str) -> Result<(), Error> {
    match text.chars().find(|c| c.is_control() || forbidden.contains(*c)) {
        Some(character) => Err(Error::Invalid(format!("{field} {text:?} must not contain {character:?}"))),
        None if text.is_empty() => Err(Error::Invalid(format!("{field} must not be empty"))),
        None => Ok(()),
    }
}

/// Accepts a host or an address, with or without a port.
pub fn check_address(field: &str, text: &str) -> Result<(), Error> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || ".:[]%_-".contains(c));
    match is_plain && !text.is_empty() && !text.starts_with(['-', '.']) {
        true => Ok(()),
        false => Err(Error::Invalid(format!("{field} {text:?} is not a host or an address"))),
    }
}
