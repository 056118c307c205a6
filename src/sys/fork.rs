//! Processes that work for gpulock out of the command's sight.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fd;
use super::signals::Blocked;

/// Returns the child's pid to the parent, and None to the child.
pub fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: a driver's threads live only in helpers that never fork. Our own few threads
    // share no lock with the child but the allocator's, which libc resets.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Ends the process without the destructors of what it inherited, or a driver's exit handlers.
fn vanish() -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(0) }
}

/// The descriptors that a detached process keeps.
pub struct Keep(Vec<RawFd>);

impl Keep {
    pub fn of<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Keep {
        Keep(fds.into_iter().map(|fd| fd.as_raw_fd()).collect())
    }
}

/// Whether a process of this name is one that `detach` started.
pub fn is_helper_name(name: &str) -> bool {
    let roles = ["keeper", "anchor", "timer", "driver", "touch", "idle", "sentry", "confine"];
    name.strip_prefix("gpulock-").is_some_and(|role| roles.contains(&role))
}

/// Runs `work` in a process that is not our child, has a session of its own, holds only the
/// descriptors in `keep`, and is deaf to every signal that can be blocked. Returns its pid.
///
/// `work` must use no descriptor from outside but those in `keep`.
pub fn detach(name: &std::ffi::CStr, keep: Keep, work: impl FnOnce()) -> Result<i32> {
    const FAILED: &str = "cannot start a process; check `ulimit -u`, `ulimit -n` and free memory";
    let (mut reader, mut writer) = io::pipe().context(FAILED)?;
    let _blocked = Blocked::new(&SigSet::all())?;
    // A subreaper would get the orphan back as its child.
    let subreaper = prctl::get_child_subreaper() == Ok(true) && prctl::set_child_subreaper(false).is_ok();
    let Some(go_between) = fork().context(FAILED)? else {
        // All of this is done before the caller goes on, however late the new process is scheduled.
        let _ = (nix::unistd::setsid(), nix::unistd::chdir("/"), prctl::set_name(name));
        // SAFETY: this process ends in `vanish`, so it never returns to the descriptors' owners.
        unsafe { fd::keep_only([keep.0, vec![writer.as_raw_fd()]].concat()) };
        match fork() {
            Ok(Some(pid)) => drop(writer.write_all(&pid.as_raw().to_ne_bytes())),
            Ok(None) => {
                drop(writer);
                work();
            }
            Err(_) => {}
        }
        vanish()
    };
    drop(writer);
    // Where SIGCHLD is ignored this fails, but not before the child has gone.
    let _ = waitpid(go_between, None);
    if subreaper {
        prctl::set_child_subreaper(true)?;
    }
    let mut pid = [0; 4];
    reader.read_exact(&mut pid).ok().context(FAILED)?;
    Ok(i32::from_ne_bytes(pid))
}

/// One end of a conversation in lines of JSON, where the two ends take turns.
pub struct Line(UnixStream);

impl Line {
    pub fn send(&self, message: &impl Serialize) {
        if let Ok(text) = serde_json::to_string(message) {
            // A failure shows as the end of the conversation.
            let _ = (&self.0).write_all((text + "\n").as_bytes());
        }
    }

    /// None once the other end has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        let mut text = String::new();
        BufReader::new(&self.0).read_line(&mut text).ok()?;
        serde_json::from_str(&text).ok()
    }
}

/// A detached process for work that may hang. It ends when the last copy of this handle closes.
pub struct Helper {
    pub pid: i32,
    pub line: Line,
}

impl Helper {
    pub fn spawn(name: &std::ffi::CStr, keep: &[BorrowedFd], work: impl FnOnce(&Line)) -> Result<Helper> {
        let (ours, theirs) = UnixStream::pair().context("cannot make a socket; check `ulimit -n`")?;
        let theirs = Line(theirs);
        let pid = detach(name, Keep::of(keep.iter().copied().chain([theirs.0.as_fd()])), || {
            let leash = || {
                // With no events asked for, poll reports only the hang-up.
                let mut hang_up = [PollFd::new(theirs.0.as_fd(), PollFlags::empty())];
                while poll(&mut hang_up, PollTimeout::NONE).is_err() {}
                vanish()
            };
            std::thread::scope(|scope| {
                if std::thread::Builder::new().stack_size(64 * 1024).spawn_scoped(scope, leash).is_ok() {
                    work(&theirs);
                }
                vanish()
            })
        })?;
        Ok(Helper { pid, line: Line(ours) })
    }

    /// Whether it spoke or ended before the deadline.
    pub fn stirs_by(&self, deadline: Instant) -> bool {
        fd::wait(&[self.as_fd()], Some(deadline))
    }
}

impl AsFd for Helper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.0.as_fd()
    }
}

/// Sets a variable in a helper, for a library that it has yet to load.
pub fn set_helper_variable(_helper: &Line, name: &str, value: &str) {
    // SAFETY: a helper's only other thread sleeps in poll and never reads the environment.
    unsafe { std::env::set_var(name, value) }
}
