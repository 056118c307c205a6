//! Whose word counts in a shared folder (guarantee 12).
//!
//! Anyone can see an id, and make a file of any name. So there is one rule: a job is its id *and* its owner, and a
//! file says something of a job only if it has that owner. Every look-up by name goes through [`Owned`].

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use nix::fcntl::OFlag;
use nix::sys::stat::FileStat;

use super::folder::Folder;
use super::lifeline::Probe;
use super::{Id, is_out_of_room};
use crate::sys;

/// To take a random name first, a stranger must win a race of microseconds, and win it this many times running.
const TRIES: usize = 20;

/// Names one job. The id alone does not, as another user can copy it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    pub id: Id,
    pub owner: u32,
}

impl JobKey {
    pub fn ours(id: Id) -> JobKey {
        JobKey { id, owner: sys::uid() }
    }
}

/// A folder with everything left out that is not one user's.
pub(super) struct Owned<'a> {
    folder: &'a Folder,
    owner: u32,
}

impl Folder {
    pub(super) fn owned_by(&self, owner: u32) -> Owned<'_> {
        Owned { folder: self, owner }
    }
}

impl Owned<'_> {
    pub fn stat(&self, name: &str) -> Option<FileStat> {
        self.folder.stat(name).ok().filter(|stat| stat.st_uid == self.owner)
    }

    pub fn open(&self, name: &str, flags: OFlag) -> Option<File> {
        let file = self.folder.open(name, flags).ok()?;
        (file.metadata().ok()?.uid() == self.owner).then_some(file)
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

/// Makes something under its usual name. If that fails, someone may have taken the name, so `make` is called again
/// with a random tag to put in it.
pub(super) fn under_a_free_name<T>(mut make: impl FnMut(Option<Id>) -> Result<T>) -> Result<T> {
    let mut made = make(None);
    for _ in 0..TRIES {
        match &made {
            Err(error) if !is_out_of_room(error) => made = make(Some(Id::new()?)),
            _ => break,
        }
    }
    made
}
