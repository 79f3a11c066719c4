//! Writes to standard output. Most text comes from nodes and pods, so none of it may steer the terminal.

use std::io::{self, Write};

use jiff::Timestamp;
use serde::Serialize;

/// How many members of a group are named, unless `-o wide` asks for all.
pub const FEW: usize = 5;

/// Replaces control characters, except for the ends of lines.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

pub fn one_line(text: &str) -> String {
    text.trim().replace(char::is_control, " ")
}

/// Prints the text as whole lines.
pub fn print(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{}", printable(text.trim_end()))
}

pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

/// Lines the cells up in columns, as kubectl does.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{:width$}   ", one_line(cell))).collect();
        cells.trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Names the first few, as in `a, b and 7 more`.
pub fn some_of(names: &[impl AsRef<str>], limit: usize) -> String {
    let named = names.iter().take(limit).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > limit { format!("{named} and {} more", names.len() - limit) } else { named }
}

/// As in `1 node` and `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The time that has passed, in its largest unit.
pub fn age(since: Timestamp) -> String {
    match Timestamp::now().duration_since(since).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_stays_in_its_row_and_column() {
        let rows = [["NAME", "STATE"], ["é\x1b[2J", "a\nb"]].map(|row| row.map(String::from).into());
        assert_eq!(table(&rows), "NAME    STATE\né [2J   a b\n");
    }
}
