//! Processes that work for gpulock out of the command's sight.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, clone};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::signals::{self, Blocked};
use super::{fd, memory};

/// That of a detached process. Only the pages that it touches take memory.
const STACK: usize = 2 << 20;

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

/// The descriptors that a detached process keeps, in rising order.
pub struct Keep(Vec<RawFd>);

impl Keep {
    pub fn of<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> Keep {
        let mut numbers: Vec<_> = fds.into_iter().map(|fd| fd.as_raw_fd()).collect();
        numbers.sort_unstable();
        Keep(numbers)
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
    const FAILED: &str = "cannot start a process; check `ulimit -u` and free memory";
    let _blocked = Blocked::new(&SigSet::all())?;
    // A subreaper would get the orphan back as its child.
    let subreaper = prctl::get_child_subreaper() == Ok(true) && prctl::set_child_subreaper(false).is_ok();
    let (mut work, started) = (Some(work), AtomicI32::new(0));
    let go_between = Box::new(|| {
        // All of this is done before the caller goes on, however late the new process is scheduled.
        let _ = (nix::unistd::setsid(), nix::unistd::chdir("/"), prctl::set_name(name));
        // SAFETY: this process has its own descriptor table, and neither it nor its child returns to the caller.
        unsafe { fd::keep_only(&keep.0) };
        match fork() {
            Ok(Some(pid)) => started.store(pid.as_raw(), Ordering::SeqCst),
            Ok(None) => work.take().into_iter().for_each(|work| work()),
            Err(_) => {}
        }
        vanish()
    });
    // The go-between borrows our memory, as after vfork, which saves one of two copies. It sends no SIGCHLD.
    let mut stack = memory::Stack::new(STACK).context(FAILED)?;
    // SAFETY: this thread is suspended until the go-between has gone, and the stack is far larger than `work` needs.
    let cloned = unsafe { clone(go_between, stack.bytes(), CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK, None) };
    if let Ok(WaitStatus::Signaled(..)) = cloned.and_then(|pid| waitpid(pid, Some(WaitPidFlag::__WALL))) {
        // It may have died holding our allocator's locks. The protocol survives our death, but not our hanging.
        signals::raise(Signal::SIGKILL);
    }
    if subreaper {
        prctl::set_child_subreaper(true)?;
    }
    let pid = Some(started.load(Ordering::SeqCst)).filter(|pid| *pid > 0);
    pid.context(FAILED)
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
    pub fn spawn(name: &std::ffi::CStr, keep: &[BorrowedFd], work: impl FnOnce(&Line) + Send) -> Result<Helper> {
        let (ours, theirs) = UnixStream::pair().context("cannot make a socket; check `ulimit -n`")?;
        let theirs = Line(theirs);
        let pid = detach(name, Keep::of(keep.iter().copied().chain([theirs.0.as_fd()])), || {
            std::thread::scope(|scope| {
                // A driver's code gets an ordinary thread, with a guarded stack of the usual size.
                let worker = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, || {
                    work(&theirs);
                    vanish()
                });
                // With no events asked for, poll reports only the hang-up.
                let mut hang_up = [PollFd::new(theirs.0.as_fd(), PollFlags::empty())];
                while worker.is_ok() && poll(&mut hang_up, PollTimeout::NONE).is_err() {}
                vanish()
            })
        })?;
        Ok(Helper { pid, line: Line(ours) })
    }

    /// Whether it spoke or ended before the deadline.
    pub fn has_reply_by(&self, deadline: Instant) -> bool {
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
