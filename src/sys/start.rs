//! The process's first and last steps, arranged so that the command inherits what gpulock did.
//!
//! Rust's own start-up would forget whether SIGPIPE was ignored, and reopen closed standard streams for good.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::libc::{c_char, c_int};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;

use super::signals;

static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main(_argc: c_int, _argv: *const *const c_char) -> c_int {
    SIGPIPE_WAS_IGNORED.store(signals::set_ignored(Signal::SIGPIPE, true), Ordering::Relaxed);
    // Plug closed standard streams until exec, or a lockfile would take their number.
    while let Ok(plug) = open("/", OFlag::O_RDONLY | OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()) {
        if plug.as_raw_fd() > 2 {
            break;
        }
        let _ = plug.into_raw_fd();
    }
    crate::run().into()
}

/// Becomes the command, with some variables set or removed. Returns only on failure.
pub fn exec(command: &[OsString], changes: &BTreeMap<String, Option<String>>) -> Errno {
    let c_string = |text: OsString| CString::new(text.into_vec()).ok();
    let kept = std::env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(|name| changes.contains_key(name)));
    let set = changes.iter().filter_map(|(name, value)| Some((name.into(), value.as_ref()?.into())));
    let pairs = kept.chain(set).map(|(name, value)| [name, value].join("=".as_ref()));
    let environment: Vec<_> = pairs.filter_map(c_string).collect();
    let arguments: Vec<_> = command.iter().cloned().filter_map(c_string).collect();
    let Some(program) = arguments.first() else { return Errno::ENOENT };

    signals::set_ignored(Signal::SIGPIPE, SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed));
    let Err(errno) = nix::unistd::execvpe(program, &arguments, &environment);
    signals::set_ignored(Signal::SIGPIPE, true);
    errno
}
