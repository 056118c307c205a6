//! Reaches a user on a terminal of their own.

use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use nix::libc;

use super::procfs;

/// Writes on the process's terminal if that is the user's, or else on the one that they last typed on.
/// Returns whether it did.
///
/// Root calls this, so it never goes through the process's descriptors, which may lead to any file.
pub fn tell(user: u32, pid: i32, line: &str) -> bool {
    let is_theirs = |metadata: &Metadata| metadata.file_type().is_char_device() && metadata.uid() == user;
    let remote = procfs::numbers_in("/dev/pts").into_iter().map(|number| format!("/dev/pts/{number}"));
    let paths = remote.chain((1..64).map(|number| format!("/dev/tty{number}")));
    let found = paths.filter_map(|path| Some((fs::symlink_metadata(&path).ok().filter(is_theirs)?, path)));
    let own = procfs::stat(pid).map(|stat| stat.terminal);
    let Some((_, path)) = found.max_by_key(|(metadata, _)| (Some(metadata.rdev()) == own, metadata.atime())) else {
        return false;
    };
    let opened =
        File::options().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    // Its number may have gone to someone else meanwhile.
    let terminal = opened.ok().filter(|file| file.metadata().is_ok_and(|metadata| is_theirs(&metadata)));
    terminal.is_some_and(|mut terminal| terminal.write_all(format!("\r\n{line}\r\n").as_bytes()).is_ok())
}
