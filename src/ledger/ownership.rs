//! Which files in a shared folder can be trusted (guarantee 12).
//!
//! Anyone can see an id, and make a file of any name. So there is one rule: a job is known by its id *and* its owner. A
//! file says something of a job only if it has that owner, and nobody else could have written it. Every look-up by name
//! goes through [`OwnedFiles`].

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, SFlag, fstat};

use super::folder::Folder;
use super::lifeline::{Probe, is_fifo};
use super::{Id, is_out_of_room};

/// How many random names are tried. To take even one of them first, a stranger must win a race of microseconds.
const MAX_TAGGED_TRIES: usize = 20;

/// A view of a folder that shows only one user's files.
pub(super) struct OwnedFiles<'a> {
    folder: &'a Folder,
    owner: u32,
}

impl Folder {
    pub(super) fn owned_by(&self, owner: u32) -> OwnedFiles<'_> {
        OwnedFiles { folder: self, owner }
    }
}

/// Whether it is a plain file that only its owner can write.
pub(super) fn is_written_only_by_owner(stat: &FileStat) -> bool {
    SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT == SFlag::S_IFREG && stat.st_mode & 0o022 == 0
}

impl OwnedFiles<'_> {
    fn stat(&self, name: &str) -> Option<FileStat> {
        self.folder.stat(name).ok().filter(|stat| stat.st_uid == self.owner)
    }

    fn open(&self, name: &str, is_right_kind: fn(&FileStat) -> bool) -> Option<File> {
        let file = self.folder.open(name, OFlag::O_RDONLY).ok()?;
        fstat(&file).is_ok_and(|stat| stat.st_uid == self.owner && is_right_kind(&stat)).then_some(file)
    }

    pub fn stat_file(&self, name: &str) -> Option<FileStat> {
        self.stat(name).filter(is_written_only_by_owner)
    }

    /// Opens a plain file for reading, if only its owner can write it.
    pub fn open_file(&self, name: &str) -> Option<File> {
        self.open(name, is_written_only_by_owner)
    }

    /// The metadata of a lifeline, whether it is alive or dead.
    pub fn stat_lifeline(&self, name: &str) -> Option<FileStat> {
        self.stat(name).filter(is_fifo)
    }

    /// Opens the reading end of a lifeline, which keeps the lifeline alive.
    pub fn join_lifeline(&self, name: &str) -> Option<File> {
        self.open(name, is_fifo)
    }

    /// The writing end of a lifeline, if it is alive.
    pub fn lifeline(&self, name: &str) -> Result<Option<File>> {
        Ok(match self.folder.probe(name)? {
            Probe::Alive(file, metadata) if metadata.uid() == self.owner => Some(file),
            _ => None,
        })
    }

    pub fn remove(&self, name: &str) {
        if self.stat(name).is_some() {
            self.folder.remove(name);
        }
    }
}

/// Makes something under its usual name. If that fails, someone may have taken the name. So `make` is called again,
/// with a random tag to put in the name.
pub(super) fn under_a_free_name<T>(mut make: impl FnMut(Option<Id>) -> Result<T>) -> Result<T> {
    let mut made = make(None);
    for _ in 0..MAX_TAGGED_TRIES {
        match &made {
            Err(error) if !is_out_of_room(error) => made = make(Some(Id::new()?)),
            _ => break,
        }
    }
    made
}
