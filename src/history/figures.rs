//! The line that keeps a job's figures while it runs, so that a killed keeper or a power cut does not lose them.
//!
//! It is overwritten in place. It is a line of its own, so that a torn write costs only the figures.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::write::InPlace;
use super::{History, HistoryEntry};
use crate::gpu::MeasuredUse;
use crate::ledger::Id;

/// How the line begins.
pub(super) const PREFIX: &str = r#"{"use_of":"#;
/// The bytes by which one GPU's figures can grow.
const ROOM_FOR_EACH_GPU: usize = 16;

#[derive(Serialize, Deserialize)]
pub(super) struct FiguresLine {
    pub use_of: Id,
    pub started: Timestamp,
    #[serde(rename = "use")]
    pub gpus: Vec<MeasuredUse>,
}

impl History {
    /// Writes the entry's figures so far. `line` is where they were last written. A failure is ignored.
    pub fn note_figures(&self, entry: &HistoryEntry, line: &mut Option<InPlace>) {
        let Some(gpus) = entry.used.clone() else { return };
        let room = ROOM_FOR_EACH_GPU * gpus.len();
        let Ok(json) = serde_json::to_string(&FiguresLine { use_of: entry.id, started: entry.started, gpus }) else {
            return;
        };
        match line {
            Some(line) => line.overwrite(&json),
            None => {
                let length = json.len() + room;
                *line = self.append_with_part(&format!("{json:length$}"), length, 0);
            }
        }
    }
}
