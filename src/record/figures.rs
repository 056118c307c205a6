//! The figures of a job's last try, in `ID.use`. They do not fit in the record's first line, and are no part of the
//! job's state. So a power cut or a full disk may lose them.

use std::io::{BufReader, Read, Write};

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::own::MODE;
use super::{OwnRecord, Record};
use crate::gpu::MeasuredUse;
use crate::ledger::Id;
use crate::units::MIB;

pub(super) const FIGURES: &str = ".use";

#[derive(Serialize, Deserialize)]
struct FiguresFile {
    /// The try that they are of. A later try may have been too short to measure.
    tries: u32,
    #[serde(rename = "use")]
    gpus: Vec<MeasuredUse>,
}

pub(super) fn figures_name(id: Id) -> String {
    format!("{id}{FIGURES}")
}

impl OwnRecord {
    /// Keeps the figures of the try that has just ended. A failure is ignored.
    pub fn save_figures(&self, gpus: Vec<MeasuredUse>) {
        let name = figures_name(self.id);
        self.folder.files.remove(&name);
        let json = serde_json::to_vec(&FiguresFile { tries: self.progress.tries, gpus });
        if let (Ok(mut file), Ok(json)) = (self.folder.files.create(&name, OFlag::O_WRONLY, MODE), json) {
            let _ = file.write_all(&json);
        }
    }
}

impl Record {
    /// The figures of the last try that has ended, unless the job has started again.
    pub fn figures(&self) -> Option<Vec<MeasuredUse>> {
        let file = self.folder.files.open(&figures_name(self.spec.id), OFlag::O_RDONLY).ok()?;
        let saved: FiguresFile = serde_json::from_reader(BufReader::new(file.take(MIB))).ok()?;
        (saved.tries == self.progress.tries).then_some(saved.gpus)
    }
}
