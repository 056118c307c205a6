//! Appends to the history, and keeps a user's files within their size.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::file::{HistoryFile, is_own, open_own};
use super::{History, HistoryEntry};
use crate::ledger::Id;
use crate::sys;
use crate::units::MIB;

/// A file this large is set aside, and a new one begun.
const FILE_SIZE: u64 = 8 * MIB;
/// A user's oldest files are deleted to keep those set aside within this.
const KEPT_SIZE: u64 = 64 * MIB;

/// The line that was written at a job's grant.
pub struct FirstLine {
    file: File,
    /// Where the value of `last_seen` is.
    offset: u64,
}

impl FirstLine {
    /// In place, as a line for each beat would crowd out other jobs.
    pub fn set_last_seen(&self, time: Timestamp) {
        let _ = self.file.write_all_at(fixed_width(time).as_bytes(), self.offset);
    }
}

fn fixed_width(time: Timestamp) -> String {
    format!("{time:.9}")
}

impl History {
    /// Writes a job's first line. A history that cannot be written is no reason to trouble a job.
    pub fn begin(&self, entry: &HistoryEntry) -> Option<FirstLine> {
        let (fields, time) = (serde_json::to_string(entry).ok()?, fixed_width(entry.started));
        let mut file = self.append(&format!(r#"{},"last_seen":"{time}"}}"#, fields.strip_suffix('}')?))?;
        let offset = file.stream_position().ok()?.checked_sub((time.len() + "\"}\n".len()) as u64)?;
        // With O_APPEND, Linux appends even a write that names its place.
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty())).ok().map(|_| FirstLine { file, offset })
    }

    pub fn end(&self, entry: &HistoryEntry) {
        serde_json::to_string(entry).ok().and_then(|line| self.append(&line));
    }

    /// The folder that the next entry would go to, or why it would not take it. It leaves nothing behind.
    pub fn check_writable(&self) -> Result<&Path> {
        let takes_entry = |dir: &Path| {
            let path = dir.join(format!("{}.jsonl", self.stem()?));
            if path.symlink_metadata().is_ok_and(|metadata| is_own(&path, &metadata)) {
                open_own(&path)?;
            }
            tempfile::tempfile_in(dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir))?.write_all(b"\n")
        };
        let first = self.folders.first().context("there is no home folder for it")?;
        takes_entry(first).with_context(|| format!("cannot write in {}", first.display()))?;
        Ok(first)
    }

    pub fn append(&self, line: &str) -> Option<File> {
        self.folders.iter().find_map(|dir| self.append_in(dir, line).ok())
    }

    fn stem(&self) -> io::Result<String> {
        // Hosts often share a home over NFS, where appends from two of them can overwrite each other.
        let host = nix::unistd::gethostname()?.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Ok(format!("{}{}.{host}", self.prefix, sys::uid()))
    }

    /// The file to append to.
    fn open_current(&self, dir: &Path, stem: &str) -> io::Result<((File, fs::Metadata), PathBuf)> {
        let usual = dir.join(format!("{stem}.jsonl"));
        if let Ok(opened) = open_own(&usual) {
            return Ok((opened, usual));
        }
        fs::create_dir_all(dir)?;
        match open_own(&usual) {
            // Whoever had the name may have given it up already, only to take it again.
            Err(_) if !usual.symlink_metadata().is_ok_and(|metadata| is_own(&usual, &metadata)) => {
                let spare = spare_file(dir, stem)?;
                Ok((open_own(&spare)?, spare))
            }
            opened => Ok((opened?, usual)),
        }
    }

    fn append_in(&self, dir: &Path, line: &str) -> io::Result<File> {
        let stem = self.stem()?;
        let ((mut file, metadata), path) = self.open_current(dir, &stem)?;
        if metadata.len() == 0 {
            // Whatever the umask, others can read the host's history.
            file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        }
        // One write, so that entries never interleave. The first line break ends a line that a crash tore.
        file.write_all(format!("\n{line}\n").as_bytes())?;
        if metadata.len() >= FILE_SIZE {
            // The new name is unique, so two who do this at once overwrite nothing.
            let aside = dir.join(format!("{stem}.{}.jsonl", Id::new().map_err(io::Error::other)?));
            let _ = fs::rename(&path, aside).and_then(|()| self.prune(dir));
        }
        Ok(file)
    }

    /// Deletes our oldest files that do not fit within `KEPT_SIZE`.
    fn prune(&self, dir: &Path) -> io::Result<()> {
        let mut files = HistoryFile::all_in(dir)?;
        files.retain(|file| file.has_prefix(&self.prefix) && file.owner == sys::uid());
        files.sort_by_key(|file| Reverse(file.metadata.modified().ok()));
        let mut size = 0;
        for file in files {
            size += file.metadata.len();
            if size > KEPT_SIZE {
                fs::remove_file(file.path)?;
            }
        }
        Ok(())
    }
}

/// For when someone else has taken the usual name. Nobody can guess this one.
fn spare_file(dir: &Path, stem: &str) -> io::Result<PathBuf> {
    let spare = format!("{stem}.spare-");
    let is_ours = |file: &HistoryFile| file.has_prefix(&spare) && is_own(&file.path, &file.metadata);
    match HistoryFile::all_in(dir)?.into_iter().find(is_ours) {
        Some(file) => Ok(file.path),
        None => Ok(dir.join(format!("{spare}{}.jsonl", Id::new().map_err(io::Error::other)?))),
    }
}
