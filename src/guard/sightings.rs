//! What the guard remembers from one pass to the next, in a folder that only root can write to.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::ledger::fingerprint;
use crate::sys::{self, process::ProcessId};

/// Emptied at boot, when pids and uptime start again.
const FOLDER: &str = "/run/gpulock-guard";

#[derive(Serialize, Deserialize)]
pub struct Sighting {
    pid: i32,
    started: u64,
    /// As uptime.
    pub first_seen: Duration,
    pub was_told: bool,
    /// This lasts, or a claim could be made to look sound after the process had begun.
    pub was_in_doubt: bool,
}

pub struct Sightings {
    path: PathBuf,
    earlier: Vec<Sighting>,
    current: Vec<Sighting>,
    /// Two passes at once would tell a user twice.
    _lock: File,
}

impl Sightings {
    /// Each lock folder has its own.
    pub fn open(lock_folder: &Path) -> Result<Sightings> {
        let made = DirBuilder::new().mode(0o700).create(FOLDER);
        let made = made.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) });
        let metadata = made.and_then(|()| fs::symlink_metadata(FOLDER)).with_context(unwritable)?;
        ensure!(
            metadata.is_dir() && metadata.uid() == 0 && metadata.mode() & 0o077 == 0,
            "{FOLDER} is not a folder that only root can use\nRemove it; guard then makes it again."
        );
        let lock = File::open(FOLDER).and_then(|folder| folder.lock().map(|()| folder)).with_context(unwritable)?;
        let path = Path::new(FOLDER).join(format!("{:016x}.json", fingerprint(&lock_folder.to_string_lossy())));
        // Without the file, everyone is seen for the first time.
        let earlier = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Ok(Sightings { path, earlier, current: Vec::new(), _lock: lock })
    }

    pub fn note(&mut self, process: ProcessId) -> &mut Sighting {
        let ProcessId { pid, started } = process;
        let find = |all: &[Sighting]| all.iter().position(|seen| (seen.pid, seen.started) == (pid, started));
        let at = find(&self.current).unwrap_or_else(|| {
            let new = Sighting { pid, started, first_seen: sys::uptime(), was_told: false, was_in_doubt: false };
            let known = find(&self.earlier).map(|at| self.earlier.swap_remove(at));
            self.current.push(known.unwrap_or(new));
            self.current.len() - 1
        });
        &mut self.current[at]
    }

    /// Forgets those that this pass did not note.
    pub fn save(self) -> Result<()> {
        if self.current.is_empty() && !self.path.exists() {
            return Ok(());
        }
        fs::write(&self.path, serde_json::to_vec(&self.current)?).with_context(unwritable)
    }
}

fn unwritable() -> String {
    format!("guard needs a writable /run to remember whom it has seen: cannot use {FOLDER}")
}
