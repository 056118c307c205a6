//! A lifeline is a FIFO that its owner keeps open for reading. So the kernel shows whether the owner lives.
//!
//! Anyone can open it for writing. That fails once the last reader has gone, and a descriptor that was opened earlier
//! wakes poll at that moment. Unlike a lock, a lifeline can be tested without being taken, and a process can wait for
//! many at once. Unlike a pid, it means the same in every container.

use std::fs::{File, Metadata};
use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{FileStat, SFlag};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::folder::Folder;
use super::names::DRAFT_LIFELINE;
use super::{Id, folder_error};

/// The mode of a lifeline. Only the owner can read it, and so keep it alive. The sticky bit stops systemd-tmpfiles from
/// deleting it when it is old.
pub const MODE: u32 = 0o1622;

const MAX_PUBLISH_TRIES: usize = 100;

/// The state of a lifeline.
pub enum Probe {
    /// The file is the writing end.
    Alive(File, Metadata),
    /// The number is the owner's uid.
    Dead(u32),
    /// Nothing has that name, or the file is not a lifeline.
    Missing,
}

/// Whether the file is a FIFO. Only the name of a FIFO proves anything.
///
/// A stranger can give any name to a label, or to a file that all may write, such as a lockfile. Neither is a FIFO.
pub(super) fn is_fifo(stat: &FileStat) -> bool {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFIFO
}

/// Writes a message to a lifeline, as a line of JSON. A failure is ignored.
pub(super) fn write_message(mut lifeline: &File, message: &impl Serialize) {
    if let Ok(line) = serde_json::to_string(message) {
        let _ = lifeline.write(format!("\n{line}\n").as_bytes());
    }
}

/// Reads the messages in a lifeline, and skips other lines. None if nothing at all had been written.
pub(super) fn read_messages<T: DeserializeOwned>(mut lifeline: &File) -> Option<Vec<T>> {
    let mut bytes = [0; 4096];
    let length = lifeline.read(&mut bytes).ok().filter(|length| *length > 0)?;
    let lines = bytes[..length].split(|byte| *byte == b'\n');
    Some(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
}

/// The access time carries a heartbeat or an extension, so reading must not change it.
pub(super) fn keep_access_time(lifeline: &File) {
    let _ = fcntl(lifeline, FcntlArg::F_SETFL(OFlag::O_NONBLOCK | OFlag::O_NOATIME));
}

/// A pipe counts 16 pages against its user's quota, and 1,000 waiters would use that up.
pub(super) fn shrink(lifeline: &File) {
    let _ = fcntl(lifeline, FcntlArg::F_SETPIPE_SZ(1));
}

impl Folder {
    /// Makes a lifeline that is alive from the moment that it has its name.
    pub fn publish_lifeline(&self, name: &str, mode: u32) -> Result<File> {
        let draft = format!("{DRAFT_LIFELINE}{}", Id::new()?);
        let to_error = |errno: Errno| folder_error("write in", &self.path_of(""), errno);
        for _ in 0..MAX_PUBLISH_TRIES {
            match self.try_to_publish(&draft, name, mode) {
                // Until the draft is open it looks dead, so another process may have removed it.
                Err(Errno::ENOENT) => {}
                result => return result.map_err(to_error),
            }
        }
        Err(to_error(Errno::ENOENT))
    }

    fn try_to_publish(&self, draft: &str, name: &str, mode: u32) -> nix::Result<File> {
        let file = self.make_lifeline(draft, OFlag::O_RDWR, mode)?;
        keep_access_time(&file);
        self.rename(draft, name).map(|()| file).inspect_err(|_| self.remove(draft))
    }

    /// Makes a lifeline and opens it. Between those two steps, it looks dead.
    pub fn make_lifeline(&self, name: &str, access: OFlag, mode: u32) -> nix::Result<File> {
        self.make_fifo(name, mode)?;
        let file = self.open(name, access)?;
        shrink(&file);
        Ok(file)
    }

    /// Finds out whether a lifeline is alive, by opening it for writing.
    pub fn probe(&self, name: &str) -> Result<Probe> {
        match self.open(name, OFlag::O_WRONLY) {
            Ok(file) => {
                let metadata = file.metadata()?;
                Ok(if metadata.file_type().is_fifo() { Probe::Alive(file, metadata) } else { Probe::Missing })
            }
            // Check that it is a FIFO. A socket fails in the same way, and another file may have the name by now.
            Err(Errno::ENXIO) => {
                Ok(self.stat(name).ok().filter(is_fifo).map_or(Probe::Missing, |stat| Probe::Dead(stat.st_uid)))
            }
            // These errors say nothing about the file, so they must not be taken for the owner's death.
            Err(errno @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::EIO | Errno::EINTR)) => {
                Err(folder_error("open", &self.path_of(name), errno))
            }
            Err(_) => Ok(Probe::Missing),
        }
    }

    /// Lists the folder, and removes the drafts of lifelines whose maker was killed before it could rename them.
    pub fn list_and_sweep(&self) -> Result<Vec<String>> {
        let names = self.names()?;
        for name in names.iter().filter(|name| name.starts_with(DRAFT_LIFELINE)) {
            if matches!(self.probe(name)?, Probe::Dead(_)) {
                self.remove(name);
            }
        }
        Ok(names)
    }
}
