//! Writes a message on a terminal that belongs to a given user.

use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use nix::libc;

use super::procfs;

/// Writes a line on the process's terminal if the user owns it, or else on the terminal that the user last typed on.
/// Returns whether the line was written.
///
/// Root calls this, so it never goes through the process's descriptors, which may lead to any file.
pub fn tell(user: u32, pid: i32, line: &str) -> bool {
    let is_theirs = |metadata: &Metadata| metadata.file_type().is_char_device() && metadata.uid() == user;
    let pseudo_terminals = procfs::numbers_in("/dev/pts").into_iter().map(|number| format!("/dev/pts/{number}"));
    let paths = pseudo_terminals.chain((1..64).map(|number| format!("/dev/tty{number}")));
    let found = paths.filter_map(|path| Some((fs::symlink_metadata(&path).ok().filter(is_theirs)?, path)));
    let of_process = procfs::stat(pid).map(|stat| stat.terminal);
    let Some((_, path)) = found.max_by_key(|(metadata, _)| (Some(metadata.rdev()) == of_process, metadata.atime()))
    else {
        return false;
    };
    let opened =
        File::options().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    // Check the owner again, because the terminal's number may have gone to another user meanwhile.
    let terminal = opened.ok().filter(|file| file.metadata().is_ok_and(|metadata| is_theirs(&metadata)));
    terminal.is_some_and(|mut terminal| terminal.write_all(format!("\r\n{line}\r\n").as_bytes()).is_ok())
}
