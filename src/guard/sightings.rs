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

/// /run is emptied at boot, which is also when pids and uptime start again.
const FOLDER: &str = "/run/gpulock-guard";

/// What is remembered about one intruder.
#[derive(Serialize, Deserialize)]
pub struct Sighting {
    pid: i32,
    started: u64,
    /// As uptime.
    pub first_seen: Duration,
    pub was_told: bool,
    /// Once set, this stays set. Otherwise a user could make a claim look valid after the process had begun.
    pub was_in_doubt: bool,
}

pub struct Sightings {
    path: PathBuf,
    /// The sightings from the last pass that this pass has not noted yet.
    earlier: Vec<Sighting>,
    current: Vec<Sighting>,
    /// Allows one pass at a time. Two at once would tell a user twice.
    _lock: File,
}

impl Sightings {
    /// Waits for any other pass to finish, and reads the sightings for this lock folder.
    pub fn open(lock_folder: &Path) -> Result<Sightings> {
        make_private_folder()?;
        let lock = File::open(FOLDER).with_context(unwritable)?;
        lock.lock().with_context(unwritable)?;
        let path = Path::new(FOLDER).join(format!("{:016x}.json", fingerprint(&lock_folder.to_string_lossy())));
        // Without the file, everyone is seen for the first time.
        let earlier = fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default();
        Ok(Sightings { path, earlier, current: Vec::new(), _lock: lock })
    }

    /// Notes that this pass has seen the process, and returns what is remembered about it.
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

    /// Writes the sightings that this pass noted. All others are forgotten.
    pub fn save(self) -> Result<()> {
        if self.current.is_empty() && !self.path.exists() {
            return Ok(());
        }
        fs::write(&self.path, serde_json::to_vec(&self.current)?).with_context(unwritable)
    }
}

/// Makes `FOLDER` if it is missing, and checks that only root can use it.
fn make_private_folder() -> Result<()> {
    if let Err(error) = DirBuilder::new().mode(0o700).create(FOLDER)
        && error.kind() != ErrorKind::AlreadyExists
    {
        return Err(error).with_context(unwritable);
    }
    let metadata = fs::symlink_metadata(FOLDER).with_context(unwritable)?;
    ensure!(
        metadata.is_dir() && metadata.uid() == 0 && metadata.mode() & 0o077 == 0,
        "{FOLDER} is not a folder that only root can use\nRemove it; guard then makes it again."
    );
    Ok(())
}

fn unwritable() -> String {
    format!("guard needs a writable /run to remember whom it has seen: cannot use {FOLDER}")
}
