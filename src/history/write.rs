//! Appends to the history, and limits the size of a user's files.

use std::cmp::Reverse;
use std::fs::{self, File, Permissions};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::file::{HistoryFile, OwnHistoryFile, is_own, open_own};
use super::{History, HistoryEntry};
use crate::ledger::Id;
use crate::sys;
use crate::units::MIB;

/// A file this large is renamed, and a new file is begun.
const MAX_FILE_SIZE: u64 = 8 * MIB;
/// After such a renaming, a user's oldest files are deleted until the rest fit within this size.
const MAX_TOTAL_SIZE: u64 = 64 * MIB;

/// A part of a line that is overwritten. A new line for each update would crowd other jobs out of the history.
pub struct InPlace {
    file: File,
    offset: u64,
    length: usize,
}

impl InPlace {
    /// Pads the text with spaces. Text that does not fit is left out.
    pub(super) fn overwrite(&self, text: &str) {
        let length = self.length;
        if text.len() <= length {
            let _ = self.file.write_all_at(format!("{text:length$}").as_bytes(), self.offset);
        }
    }
}

/// The line that was written when a job got its GPUs.
pub struct FirstLine {
    last_seen: InPlace,
}

impl FirstLine {
    pub fn set_last_seen(&self, time: Timestamp) {
        self.last_seen.overwrite(&fixed_width(time));
    }
}

fn fixed_width(time: Timestamp) -> String {
    format!("{time:.9}")
}

impl History {
    /// Writes a job's first line. None if that fails, because the history is no reason to trouble a job.
    pub fn begin(&self, entry: &HistoryEntry) -> Option<FirstLine> {
        let json = serde_json::to_string(entry).ok()?;
        let time = fixed_width(entry.started);
        // `last_seen` goes last, so that its offset can be counted from the end of the line.
        let line = format!(r#"{},"last_seen":"{time}"}}"#, json.strip_suffix('}')?);
        Some(FirstLine { last_seen: self.append_with_part(&line, time.len(), "\"}".len())? })
    }

    /// Appends a line, and returns the part of it that has `length` bytes, and ends `before_end` bytes before the line.
    pub(super) fn append_with_part(&self, line: &str, length: usize, before_end: usize) -> Option<InPlace> {
        let mut file = self.append(line)?;
        let offset = file.stream_position().ok()?.checked_sub((length + before_end + "\n".len()) as u64)?;
        // Turn off O_APPEND. With it, Linux appends even a write that gives an offset.
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty())).ok()?;
        Some(InPlace { file, offset, length })
    }

    /// Writes a job's last line. A failure is ignored.
    pub fn end(&self, entry: &HistoryEntry) {
        if let Ok(line) = serde_json::to_string(entry) {
            self.append(&line);
        }
    }

    /// The folder that the next entry would go to. Fails if that folder cannot be written. Leaves no file behind.
    pub fn check_writable(&self) -> Result<&Path> {
        let first = self.folders.first().context("there is no home folder for it")?;
        self.try_writing_in(first).with_context(|| format!("cannot write in {}", first.display()))?;
        Ok(first)
    }

    fn try_writing_in(&self, dir: &Path) -> io::Result<()> {
        let path = dir.join(format!("{}.jsonl", self.stem()?));
        if is_own_path(&path) {
            open_own(&path)?;
        }
        let nearest_existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
        tempfile::tempfile_in(nearest_existing)?.write_all(b"\n")
    }

    /// Appends a line in the first folder that takes it, and returns the file.
    pub fn append(&self, line: &str) -> Option<File> {
        self.folders.iter().find_map(|dir| self.append_in(dir, line).ok())
    }

    /// How the names of this user's files on this host start.
    fn stem(&self) -> io::Result<String> {
        // Each host has its own files. Hosts often share a home over NFS, where their appends can overwrite each other.
        Ok(format!("{}{}.{}", self.prefix, sys::uid(), sys::host_name()?))
    }

    fn append_in(&self, dir: &Path, line: &str) -> io::Result<File> {
        let stem = self.stem()?;
        let OwnHistoryFile { mut file, metadata, path } = open_current(dir, &stem)?;
        if metadata.len() == 0 {
            // Whatever the umask, others can read the host's history.
            file.set_permissions(Permissions::from_mode(0o644))?;
        }
        // One write, so that entries never mix. The first line break ends any line that a crash left unfinished.
        file.write_all(format!("\n{line}\n").as_bytes())?;
        if metadata.len() >= MAX_FILE_SIZE {
            // The new name is unique, so two processes that do this at once overwrite nothing.
            let aside = dir.join(format!("{stem}.{}.jsonl", Id::new().map_err(io::Error::other)?));
            if fs::rename(&path, aside).is_ok() {
                let _ = self.prune(dir);
            }
        }
        Ok(file)
    }

    /// Deletes our oldest files that do not fit within `MAX_TOTAL_SIZE`.
    fn prune(&self, dir: &Path) -> io::Result<()> {
        let mut files = HistoryFile::all_in(dir)?;
        files.retain(|file| file.has_prefix(&self.prefix) && file.owner == sys::uid());
        files.sort_by_key(|file| Reverse(file.metadata.modified().ok()));
        let mut size = 0;
        for file in files {
            size += file.metadata.len();
            if size > MAX_TOTAL_SIZE {
                fs::remove_file(file.path)?;
            }
        }
        Ok(())
    }
}

/// Opens the file to append to: the one with the usual name, or a spare if someone else has taken that name.
fn open_current(dir: &Path, stem: &str) -> io::Result<OwnHistoryFile> {
    let usual = dir.join(format!("{stem}.jsonl"));
    if let Ok(opened) = open_own(&usual) {
        return Ok(opened);
    }
    fs::create_dir_all(dir)?;
    match open_own(&usual) {
        // Use a spare even if the name is free by now. A stranger may have given it up only to take it again.
        Err(_) if !is_own_path(&usual) => open_own(&spare_path(dir, stem)?),
        opened => opened,
    }
}

fn is_own_path(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| is_own(path, &metadata))
}

/// The path of our spare file, or a path for a new one. The name is random, so nobody can take it first.
fn spare_path(dir: &Path, stem: &str) -> io::Result<PathBuf> {
    let spare = format!("{stem}.spare-");
    let is_ours = |file: &HistoryFile| file.has_prefix(&spare) && is_own(&file.path, &file.metadata);
    match HistoryFile::all_in(dir)?.into_iter().find(is_ours) {
        Some(file) => Ok(file.path),
        None => Ok(dir.join(format!("{spare}{}.jsonl", Id::new().map_err(io::Error::other)?))),
    }
}
