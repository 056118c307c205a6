//! An open folder that others may be able to write to. No operation on it follows a link or blocks.

use std::fs::{DirBuilder, File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, Mode};
use nix::sys::statvfs::{FsFlags, fstatvfs};
use nix::unistd::{self, UnlinkatFlags};

use super::{Id, folder_error, names};
use crate::sys;

/// The mode of a folder in which everyone can add files, and remove only their own.
pub const STICKY: u32 = 0o1777;
const AS_FOLDER: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_RDONLY).union(OFlag::O_CLOEXEC);

/// What to do about a folder that does not exist.
#[derive(Clone, Copy, PartialEq)]
pub enum IfMissing {
    Create,
    ReadAsEmpty,
}

pub struct Folder {
    /// None if the folder does not exist.
    file: Option<File>,
    path: PathBuf,
    /// The mode that the folder should have.
    mode: u32,
}

/// Runs `make` with no umask, so that a file has its whole mode from the start.
///
/// With a chmod afterwards, other users would be shut out for a moment, or for good if we were killed in between.
fn without_umask<T>(make: impl FnOnce() -> T) -> T {
    let umask = stat::umask(Mode::empty());
    let made = make();
    stat::umask(umask);
    made
}

impl Folder {
    /// Opens a folder by its path. It follows a link only if root or this user made the link.
    pub fn root(path: &Path, if_missing: IfMissing) -> Result<Folder> {
        let path: PathBuf = path.components().collect();
        let open = |flags| fcntl::open(&path, AS_FOLDER | flags, Mode::empty());
        let mut opened = open(OFlag::O_NOFOLLOW);
        if if_missing == IfMissing::Create && matches!(opened, Err(Errno::ENOENT)) {
            let made = without_umask(|| {
                if let Some(parent) = path.parent() {
                    DirBuilder::new().recursive(true).mode(0o755).create(parent)?;
                }
                DirBuilder::new().mode(STICKY).create(&path)
            });
            match made {
                Err(error) if !path.is_dir() => return Err(folder_error("create", &path, error)),
                _ => opened = open(OFlag::O_NOFOLLOW),
            }
        }
        if opened.is_err()
            && let Ok(link) = path.symlink_metadata()
            && link.is_symlink()
        {
            if ![sys::root_uid(), sys::uid()].contains(&link.uid()) {
                bail!("{} is a link that another user made\nRemove it, then run `sudo gpulock setup`.", path.display());
            }
            opened = open(OFlag::empty());
        }
        Folder::from_opened(opened.map(File::from), path, STICKY, if_missing)
    }

    /// Opens a folder inside this one.
    pub fn child(&self, name: &str, mode: u32, if_missing: IfMissing) -> Result<Folder> {
        let path = self.path_of(name);
        let mut opened = self.open(name, AS_FOLDER);
        if if_missing == IfMissing::Create && matches!(opened, Err(Errno::ENOENT)) {
            match without_umask(|| stat::mkdirat(self.fd()?, name, Mode::from_bits_truncate(mode))) {
                Ok(()) | Err(Errno::EEXIST) => opened = self.open(name, AS_FOLDER),
                Err(errno) => return Err(folder_error("create", &path, errno)),
            }
        }
        if matches!(opened, Err(Errno::ENOTDIR | Errno::ELOOP)) {
            bail!("{} is not a folder\nRemove it; gpulock then makes it again.", path.display());
        }
        Folder::from_opened(opened, path, mode, if_missing)
    }

    /// Opens a folder that exists, and follows no link to it. Its errors are plain, as it need not be a lock folder.
    pub fn existing(path: PathBuf) -> nix::Result<Folder> {
        let file = fcntl::open(&path, AS_FOLDER | OFlag::O_NOFOLLOW, Mode::empty())?;
        Ok(Folder { file: Some(file.into()), path, mode: 0o700 })
    }

    fn from_opened(opened: nix::Result<File>, path: PathBuf, mode: u32, if_missing: IfMissing) -> Result<Folder> {
        match opened {
            Ok(file) => Ok(Folder { file: Some(file), path, mode }),
            Err(Errno::ENOENT) if if_missing == IfMissing::ReadAsEmpty => Ok(Folder { file: None, path, mode }),
            Err(errno) => Err(folder_error("open", &path, errno)),
        }
    }

    pub fn fd(&self) -> nix::Result<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd).ok_or(Errno::ENOENT)
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn owner(&self) -> Option<u32> {
        Some(self.file.as_ref()?.metadata().ok()?.uid())
    }

    pub fn exists(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.metadata().is_ok_and(|metadata| metadata.nlink() > 0))
    }

    pub fn is_read_only(&self) -> bool {
        self.fd().and_then(fstatvfs).is_ok_and(|filesystem| filesystem.flags().contains(FsFlags::ST_RDONLY))
    }

    /// None on a filesystem that has no limit on inodes.
    pub fn free_inodes(&self) -> Option<u64> {
        let filesystem = self.fd().and_then(fstatvfs).ok()?;
        (filesystem.files() > 0).then(|| filesystem.files_free())
    }

    /// The name of the network filesystem that the folder is on. None for a local filesystem.
    pub fn network_filesystem(&self) -> Option<&'static str> {
        Some(match nix::sys::statfs::fstatfs(self.fd().ok()?).ok()?.filesystem_type().0 as u32 {
            0x6969 => "NFS",
            0x517B | 0xFF53_4D42 | 0xFE53_4D42 => "SMB",
            0x0BD0_0BD0 => "Lustre",
            0x4750_4653 => "GPFS",
            0x00C3_6400 => "Ceph",
            0x1983_0326 => "BeeGFS",
            0x5346_414F | 0x6B41_4653 => "AFS",
            0xAAD7_AAEA => "PanFS",
            0x0116_1970 | 0x7461_636F => "GFS2 or OCFS2",
            _ => return None,
        })
    }

    pub fn give_to_root(&self) -> Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        give_to_root(file, self.mode).map_err(|error| folder_error("take over", &self.path, error))
    }

    /// The names in the folder. There are none if it does not exist.
    pub fn names(&self) -> Result<Vec<String>> {
        self.first_names(usize::MAX)
    }

    /// Some of the names, at a cost that does not grow with the folder.
    pub fn first_names(&self, most: usize) -> Result<Vec<String>> {
        let Ok(fd) = self.fd() else { return Ok(Vec::new()) };
        let list = || {
            let entries = Dir::openat(fd, ".", AS_FOLDER, Mode::empty())?.into_iter().take(most);
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect::<nix::Result<_>>()
        };
        list().map_err(|errno| folder_error("list", &self.path, errno))
    }

    pub fn open(&self, name: &str, flags: OFlag) -> nix::Result<File> {
        self.open_with_mode(name, flags, 0)
    }

    /// Creates a file. Fails if the name exists.
    pub fn create(&self, name: &str, flags: OFlag, mode: u32) -> nix::Result<File> {
        without_umask(|| self.open_with_mode(name, flags | OFlag::O_CREAT | OFlag::O_EXCL, mode))
    }

    fn open_with_mode(&self, name: &str, flags: OFlag, mode: u32) -> nix::Result<File> {
        let safe_flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        fcntl::openat(self.fd()?, name, flags | safe_flags, Mode::from_bits_truncate(mode)).map(File::from)
    }

    pub fn make_fifo(&self, name: &str, mode: u32) -> nix::Result<()> {
        without_umask(|| unistd::mkfifoat(self.fd()?, name, Mode::from_bits_truncate(mode)))
    }

    pub fn stat(&self, name: &str) -> nix::Result<stat::FileStat> {
        stat::fstatat(self.fd()?, name, AtFlags::AT_SYMLINK_NOFOLLOW)
    }

    pub fn rename(&self, from: &str, to: &str) -> nix::Result<()> {
        fcntl::renameat(self.fd()?, from, self.fd()?, to)
    }

    pub fn link(&self, from: &str, to: &str) -> nix::Result<()> {
        unistd::linkat(self.fd()?, from, self.fd()?, to, AtFlags::empty())
    }

    /// Removes a name, and ignores a failure, as on another user's file. Removal is only ever tidying.
    pub fn remove(&self, name: &str) {
        let _ = self.fd().and_then(|fd| unistd::unlinkat(fd, name, UnlinkatFlags::NoRemoveDir));
    }

    /// Frees a name, whatever kind of file has it. A folder that is not empty is moved aside.
    pub fn clear_away(&self, name: &str) {
        let Ok(fd) = self.fd() else { return };
        let remove = |flag| unistd::unlinkat(fd, name, flag).is_ok();
        if !remove(UnlinkatFlags::NoRemoveDir)
            && !remove(UnlinkatFlags::RemoveDir)
            && let Ok(tag) = Id::new()
        {
            let _ = self.rename(name, &names::stray(tag));
        }
    }
}

/// Makes root the file's owner, and sets its mode.
pub fn give_to_root(file: &File, mode: u32) -> std::io::Result<()> {
    fchown(file, Some(0), Some(0))?;
    file.set_permissions(Permissions::from_mode(mode))
}
