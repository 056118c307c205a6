//! Reads and writes the files of labels.
//!
//! Anyone can remove, rename or forge a label, and the folder can fill up. None of that may cost a job more than its
//! description.

use std::fs::File;
use std::io::{self, Read, Write};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::label::MAX_RESERVATION_LINE;
use super::{Holder, Id, JobKey, Ledger, ReservationLabel, TicketLabel, compat, names};

const MAX_FILE_SIZE: u64 = 128 * 1024;

impl Ledger {
    pub(super) fn reservation_label(&self, holder: &Holder) -> Option<ReservationLabel> {
        let label: ReservationLabel = self.read_label(&names::reservation_label(holder.id), holder.owner)?;
        let is_misplaced = compat::is_misplaced(&label.job, || self.marks(holder).is_some());
        (label.job.may_describe(holder.id) && !is_misplaced).then_some(label)
    }

    pub fn ticket_label(&self, job: JobKey) -> Option<TicketLabel> {
        let label: TicketLabel = self.read_label(&names::ticket_label(job.id), job.owner)?;
        label.job.may_describe(job.id).then_some(label)
    }

    /// Reads a label. None if it is missing, damaged or too large, or if anyone but `owner` could have written it.
    pub(super) fn read_label<T: DeserializeOwned>(&self, name: &str, owner: u32) -> Option<T> {
        let file = self.labels.owned_by(owner).open_file(name)?;
        let metadata = file.metadata().ok()?;
        if metadata.len() > MAX_FILE_SIZE {
            return None;
        }
        let mut bytes = Vec::with_capacity(metadata.len() as usize + 1);
        file.take(MAX_FILE_SIZE).read_to_end(&mut bytes).ok()?;
        parse(&bytes)
    }

    /// Makes an empty label. It replaces any file that has the name.
    pub(super) fn create_label(&self, name: &str) -> nix::Result<File> {
        let create = || self.labels.create(name, OFlag::O_WRONLY | OFlag::O_APPEND, 0o1644);
        match create() {
            Err(Errno::EEXIST) => {
                self.labels.clear_away(name);
                create()
            }
            created => created,
        }
    }

    /// Writes a label as a draft, and then renames it into place in one step. `id` goes into the draft's name.
    pub(super) fn replace_label(&self, name: &str, id: Id, label: &impl Serialize) -> io::Result<File> {
        let draft = names::draft_label(id);
        let write = || {
            let file = self.create_label(&draft)?;
            append(&file, label)?;
            if self.labels.rename(&draft, name).is_err() {
                self.labels.clear_away(name);
                self.labels.rename(&draft, name)?;
            }
            Ok(file)
        };
        write().inspect_err(|_| self.labels.remove(&draft))
    }
}

/// Adds the label to its file as a new line, so that a reader never sees half of a change.
///
/// If the file has grown long or has no room to grow, it is emptied first. If writing still fails, the file is left
/// empty, because an outdated label misleads.
pub(super) fn append(mut file: &File, label: &impl Serialize) -> io::Result<()> {
    let line = serde_json::to_string(label)? + "\n";
    if file.metadata()?.len() <= 2 * MAX_RESERVATION_LINE as u64 && file.write_all(line.as_bytes()).is_ok() {
        return Ok(());
    }
    file.set_len(0)?;
    let written = file.write_all(line.as_bytes());
    if written.is_err() {
        let _ = file.set_len(0);
    }
    written
}

/// The last whole line of a label's file. Only the last few lines are tried.
fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    bytes.rsplit(|byte| *byte == b'\n').take(4).find_map(|line| serde_json::from_slice(line).ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const LINE: &str = r#"{"job":{"pid":7,"pid_namespace":1,"command":"sh","note":null,"queued":"2026-01-01T00:00:00Z"},"want":{"gpus":["GPU-1"],"count":1,"rule":0,"busy":[]},"share":0.5}"#;

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn a_torn_line_leaves_the_one_before_it(cut in 0..LINE.len()) {
            let label: TicketLabel = parse(format!("{LINE}\n{}", &LINE.replace('7', "8")[..cut]).as_bytes()).unwrap();
            prop_assert_eq!(label.job.pid, 7);
        }

        #[test]
        fn a_fuzzed_label_never_names_a_path(edits in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
            let mut bytes = LINE.as_bytes().to_vec();
            for (at, byte) in edits {
                *at.get_mut(&mut bytes) = byte;
            }
            for gpu in parse::<TicketLabel>(&bytes).into_iter().flat_map(|label| label.want.gpus) {
                prop_assert!(!gpu.file_stem().contains(['/', '.', '\0']));
            }
        }
    }
}
