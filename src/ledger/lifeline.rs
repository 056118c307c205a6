//! A FIFO that its owner keeps open for reading, so that the kernel vouches for the owner's life.
//!
//! Anyone can open it for writing. That fails once the last reader has gone, and a descriptor opened
//! earlier wakes poll at that moment. Unlike a lock, it can be tested without being taken, and
//! many can be waited for at once. Unlike a pid, it means the same in every container.

use std::fs::{File, Metadata};
use std::os::unix::fs::FileTypeExt;

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{FileStat, SFlag};

use super::folder::Folder;
use super::names::UNBORN;
use super::{Id, unusable};

/// Only the owner can read it, and so keep it alive. The sticky bit keeps systemd-tmpfiles from ageing it out.
pub const MODE: u32 = 0o1622;

pub enum Probe {
    Alive(File, Metadata),
    /// With its owner's uid.
    Dead(u32),
    /// Or not a lifeline at all.
    Missing,
}

/// A stranger can give any name to a label, and to any file that everyone may write, such as a lockfile. Neither is a
/// FIFO, so a name that is to prove something must be one.
pub(super) fn is_fifo(stat: &FileStat) -> bool {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFIFO
}

impl Folder {
    /// Makes a lifeline that is alive from the moment that it has its name.
    pub fn publish_lifeline(&self, name: &str, mode: u32) -> Result<File> {
        let unborn = format!("{UNBORN}{}", Id::new()?);
        let publish = || {
            let file = self.make_lifeline(&unborn, OFlag::O_RDWR, mode)?;
            // Its access time carries messages, which reading must not overwrite.
            let _ = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK | OFlag::O_NOATIME));
            self.rename(&unborn, name).map(|()| file).inspect_err(|_| self.remove(&unborn))
        };
        // Before it is open it looks like a leftover, and may be swept away.
        let outcome = (0..100).map(|_| publish()).find(|result| !matches!(result, Err(Errno::ENOENT)));
        outcome.unwrap_or(Err(Errno::ENOENT)).map_err(|errno| unusable("write in", &self.path_of(""), errno))
    }

    pub fn make_lifeline(&self, name: &str, access: OFlag, mode: u32) -> nix::Result<File> {
        self.make_fifo(name, mode)?;
        let file = self.open(name, access)?;
        // Each pipe counts 16 pages against its user's quota, and 1,000 waiters would use that up.
        let _ = fcntl(&file, FcntlArg::F_SETPIPE_SZ(1));
        Ok(file)
    }

    pub fn probe(&self, name: &str) -> Result<Probe> {
        match self.open(name, OFlag::O_WRONLY) {
            Ok(file) => {
                let metadata = file.metadata()?;
                Ok(if metadata.file_type().is_fifo() { Probe::Alive(file, metadata) } else { Probe::Missing })
            }
            // A socket fails in the same way, and the name may have gone to another file since.
            Err(Errno::ENXIO) => {
                Ok(self.stat(name).ok().filter(is_fifo).map_or(Probe::Missing, |stat| Probe::Dead(stat.st_uid)))
            }
            // These say nothing about the file, so they must not pass for a death.
            Err(errno @ (Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM | Errno::EIO | Errno::EINTR)) => {
                Err(unusable("open", &self.path_of(name), errno))
            }
            Err(_) => Ok(Probe::Missing),
        }
    }

    /// Lists the folder, and removes lifelines whose maker was killed before it could name them.
    pub fn entries(&self) -> Result<Vec<String>> {
        let names = self.names()?;
        for name in names.iter().filter(|name| name.starts_with(UNBORN)) {
            if matches!(self.probe(name)?, Probe::Dead(_)) {
                self.remove(name);
            }
        }
        Ok(names)
    }
}
