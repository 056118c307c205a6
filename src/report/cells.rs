//! Cells that several tables show in the same way.

use jiff::Timestamp;

use super::grid::{Cell, Ink};
use crate::units;

pub fn note(note: &Option<String>) -> Option<Cell> {
    note.as_ref().filter(|note| !note.is_empty()).map(|note| Cell::new(format!("# {note}")).ink(Ink::Dim))
}

/// The time from one moment to another, or `0s` if it is negative.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    units::show_duration(units::time_between(from, to))
}
