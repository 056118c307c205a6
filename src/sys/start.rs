//! The start of the process, and its exec. The command must inherit the same state that gpulock inherited.
//!
//! Rust's own start-up would forget whether SIGPIPE was ignored, and reopen closed standard streams for good.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc::c_char;
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use super::procfs::{self, FileId};
use super::signals;

/// This very program, even if its file has been replaced since it started.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

pub(super) static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);
/// The file that our stderr referred to at the start.
pub(super) static ORIGINAL_STDERR: OnceLock<FileId> = OnceLock::new();
static COMMAND_LINE: AtomicPtr<c_char> = AtomicPtr::new(std::ptr::null_mut());

/// `argv`. Only the C runtime can make one.
#[repr(transparent)]
pub struct Arguments(*const *mut c_char);

/// Takes the place of Rust's own start-up. `main` must call it first.
pub fn prepare(arguments: Arguments) {
    // SAFETY: argv has at least its closing null.
    COMMAND_LINE.store(unsafe { *arguments.0 }, Ordering::Relaxed);
    SIGPIPE_WAS_IGNORED.store(signals::set_ignored(Signal::SIGPIPE, true), Ordering::Relaxed);
    if let Ok(stat) = nix::sys::stat::fstat(std::io::stderr()) {
        let _ = ORIGINAL_STDERR.set((stat.st_dev, stat.st_ino));
    }
    // Fill each closed standard stream with a dummy until exec. Otherwise a lockfile would get the stream's number.
    while let Ok(plug) = open("/", OFlag::O_RDONLY | OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) {
        if plug.as_raw_fd() > 2 {
            break;
        }
        let _ = plug.into_raw_fd();
    }
}

/// The arguments as the kernel keeps them, each followed by a zero.
pub fn command_line() -> Vec<u8> {
    std::env::args_os().flat_map(|word| word.into_vec().into_iter().chain([0])).collect()
}

/// Changes what ps and `pkill -f` see, as far as the original's length allows. The program's arguments are lost.
pub fn set_command_line(text: &[u8]) {
    let start = COMMAND_LINE.load(Ordering::Relaxed);
    // The memory where the kernel put the arguments. Under `ld.so PROGRAM`, argv starts some way into it.
    let Some(area) = procfs::stat_of_self().map(|stat| stat.arguments).filter(|area| area.contains(&start.addr()))
    else {
        return;
    };
    // SAFETY: this is the rest of the arguments' area, on our own stack. Nothing borrows it, as std copies from it.
    let area = unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), area.end - start.addr()) };
    let length = text.len().min(area.len() - 1);
    area.fill(0);
    area[..length].copy_from_slice(&text[..length]);
}

/// Becomes the command, with some variables set or removed. Returns only on failure.
pub fn exec(command: &[OsString], changes: &BTreeMap<String, Option<String>>) -> Errno {
    let kept = std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(|name| changes.contains_key(name)));
    let set = changes.iter().filter_map(|(name, value)| Some((name.into(), value.as_ref()?.into())));
    command.first().map_or(Errno::ENOENT, |program| exec_with(program, command, kept.chain(set)))
}

/// Becomes the program, with only these variables. `command` begins with its name. Returns only on failure.
pub fn exec_with(
    program: &OsStr,
    command: &[OsString],
    variables: impl Iterator<Item = (OsString, OsString)>,
) -> Errno {
    let c_string = |text: OsString| CString::new(text.into_vec()).ok();
    let pairs = variables.map(|(name, value)| [name, value].join("=".as_ref()));
    let environment: Vec<_> = pairs.filter_map(c_string).collect();
    let arguments: Vec<_> = command.iter().cloned().filter_map(c_string).collect();
    let Some(program) = c_string(program.to_owned()) else { return Errno::ENOENT };

    signals::set_ignored(Signal::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed));
    let Err(errno) = nix::unistd::execvpe(&program, &arguments, &environment);
    signals::set_ignored(Signal::SIGPIPE, true);
    errno
}
