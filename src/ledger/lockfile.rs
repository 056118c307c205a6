//! One lockfile for each GPU. Its flock is the truth (guarantee 1).

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use fs4::{FileExt, TryLockError};
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::folder::{Folder, give_to_root};
use super::{Id, Ledger, folder_error, names};
use crate::gpu::Uuid;
use crate::sys::procfs;

/// The mode of a lockfile. Everyone can write to it, for a script's `exec 9>FILE`. The sticky bit stops
/// systemd-tmpfiles from deleting it when it is old.
pub const LOCKFILE_MODE: u32 = 0o1666;

#[derive(Clone, Copy, PartialEq)]
pub enum LockMode {
    Exclusive,
    Shared,
}

impl LockMode {
    /// The mode in which to lock a GPU of which `taken` parts are claimed already.
    ///
    /// It is shared only to join other shares. The first share locks exclusively and changes to shared afterwards, so
    /// that a plain `flock --shared` keeps it out.
    pub fn for_parts_taken(taken: u64) -> LockMode {
        if taken > 0 { LockMode::Shared } else { LockMode::Exclusive }
    }
}

/// Tries to take the file's flock without blocking. Returns whether it was taken.
pub(super) fn try_lock(file: &File, mode: LockMode) -> Result<bool> {
    let result = match mode {
        LockMode::Exclusive => FileExt::try_lock(file),
        LockMode::Shared => FileExt::try_lock_shared(file),
    };
    match result {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => {
            bail!("cannot lock in the lock folder: {error}\nSet GPULOCK_DIR to a folder on a local filesystem.")
        }
    }
}

/// Ends the lock for every process that shares the descriptor.
pub(super) fn unlock(file: &File) {
    let _ = FileExt::unlock(file);
}

impl Ledger {
    /// The GPUs that have a lockfile.
    pub fn lockfiles(&self) -> Result<Vec<Uuid>> {
        Ok(self.root.names()?.iter().filter_map(|name| names::gpu_of_lockfile(name)).collect())
    }

    /// Makes the lockfiles that are missing.
    ///
    /// With fs.protected_regular, flock(1) can open another user's lockfile only if that user also owns the folder. So
    /// whoever comes first makes them all.
    pub fn make_lockfiles(&self, gpus: &[Uuid]) {
        for name in gpus.iter().map(names::lockfile) {
            let _ = self.root.create(&name, OFlag::O_RDONLY, LOCKFILE_MODE);
        }
    }

    fn lockfile(&self, gpu: &Uuid) -> Result<File> {
        open_or_create(&self.root, &names::lockfile(gpu))
    }

    /// The file to lock for a GPU. Nested runs have their own lockfiles, because their parent has locked the real ones.
    ///
    /// None for a nested run if another user could lock its file. The claims alone then keep nested runs apart.
    pub(super) fn lockfile_within(&self, parent: Option<Id>, gpu: &Uuid) -> Result<Option<File>> {
        let Some(parent) = parent else { return self.lockfile(gpu).map(Some) };
        let name = names::nested_lockfile(parent, gpu);
        let _ = self.held.create(&name, OFlag::O_RDONLY, 0o1600);
        let is_private = |file: &File| file.metadata().is_ok_and(|metadata| metadata.mode() & 0o077 == 0);
        Ok(self.held.owned_by(crate::sys::uid()).open_file(&name).filter(is_private))
    }

    /// Fails if the GPU's lockfile exists but cannot be used. A missing lockfile is left to be made on first use.
    pub fn check_lockfile(&self, gpu: &Uuid) -> Result<()> {
        if self.root.stat(&names::lockfile(gpu)).is_ok() {
            self.lockfile(gpu)?;
        }
        Ok(())
    }

    /// Makes root the owner of a lockfile. The file is not replaced, so a lock on it stays.
    pub fn give_lockfile_to_root(&self, gpu: &Uuid) -> Result<()> {
        let file = self.lockfile(gpu)?;
        let path = self.root.path_of(&names::lockfile(gpu));
        if file.metadata()?.nlink() > 1 {
            bail!("{} is a hard link to another file\nRemove it, then try again.", path.display());
        }
        give_to_root(&file, LOCKFILE_MODE).map_err(|error| folder_error("take over", &path, error))
    }

    /// Whether the GPU's flock is taken. This tries the lock and gives it straight back, so it is only for a waiter
    /// that would take the GPU if it were free.
    pub fn is_locked(&self, parent: Option<Id>, gpu: &Uuid, mode: LockMode) -> bool {
        let file = self.lockfile_within(parent, gpu).ok().flatten();
        file.is_some_and(|file| try_lock(&file, mode).is_ok_and(|was_free| !was_free))
    }

    /// The GPUs among these whose lockfile is locked. Each comes with the pid that took the lock, if that is known.
    ///
    /// Trying a lock could make someone's `flock -n` fail, so that is done only where /proc/locks cannot tell.
    pub fn locked_gpus(&self, gpus: &[&Uuid]) -> Vec<(Uuid, Option<i32>)> {
        let flocks = std::cell::LazyCell::new(procfs::flocks);
        let if_locked = |gpu: &Uuid| {
            let file = self.root.open(&names::lockfile(gpu), OFlag::O_RDONLY).ok()?;
            let (device, inode) = procfs::file_id(&file.metadata().ok()?);
            let same_inode: Vec<_> = flocks.iter().flatten().filter(|((_, other), _)| *other == inode).collect();
            if let Some((_, pid)) = same_inode.iter().find(|((other, _), _)| *other == device) {
                return Some((gpu.clone(), Some(*pid)));
            }
            // On btrfs and overlayfs, /proc/locks gives another device number than stat. So the inode may be this file.
            let is_unsure = !same_inode.is_empty() || flocks.is_none() || procfs::in_container();
            let is_locked = is_unsure && !try_lock(&file, LockMode::Exclusive).ok()?;
            is_locked.then(|| (gpu.clone(), same_inode.first().map(|(_, pid)| *pid)))
        };
        gpus.iter().copied().filter_map(if_locked).collect()
    }
}

fn open_or_create(folder: &Folder, name: &str) -> Result<File> {
    // Never use O_CREAT on a file that exists, because fs.protected_regular forbids that.
    let opened = match folder.open(name, OFlag::O_RDONLY) {
        Err(Errno::ENOENT) => match folder.create(name, OFlag::O_RDONLY, LOCKFILE_MODE) {
            Err(Errno::EEXIST) => folder.open(name, OFlag::O_RDONLY),
            created => created,
        },
        opened => opened,
    };
    match opened {
        Ok(file) if file.metadata()?.is_file() => Ok(file),
        Ok(_) | Err(Errno::ELOOP | Errno::ENXIO) => bail!(
            "{} is not a plain file, so it cannot serve as a lockfile\nRemove it, then run `sudo gpulock setup`.",
            folder.path_of(name).display()
        ),
        Err(errno) => Err(folder_error("open", &folder.path_of(name), errno)),
    }
}
