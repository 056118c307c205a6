//! Starts child processes, and detached processes, which the command does not see as its children.

use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid};

use super::channel::Channel;
use super::signals::BlockedSignals;
use super::{fd, start};

pub const CANNOT_FORK: &str = "cannot start a process; check `ulimit -u` and free memory";

/// Returns the child's pid to the parent, and None to the child.
pub fn fork() -> nix::Result<Option<Pid>> {
    // SAFETY: a driver's threads live only in helpers that never fork. Our own few threads
    // share no lock with the child but the allocator's, which libc resets.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    })
}

/// Ends the process at once. It runs no destructors of inherited values, and no exit handlers of a driver.
pub fn exit(status: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Waits for a child, and returns its status as a shell gives it.
pub fn reap(child: Pid) -> Result<u8> {
    // This uses rustix, because nix cannot report that a real-time signal ended the child.
    let child = rustix::process::Pid::from_raw(child.as_raw());
    let (_, status) =
        rustix::process::waitpid(child, rustix::process::WaitOptions::empty())?.context("lost track of the job")?;
    Ok(super::process::shell_status(status.as_raw()))
}

/// Runs `work` in a child, and returns the text that `work` returns. The text is empty if the child was killed.
///
/// `work` is given the pipe that carries the text, and must leave it open.
pub fn in_child(work: impl FnOnce(BorrowedFd) -> String) -> Result<String> {
    let (mut reader, mut writer) = io::pipe().context("cannot make a pipe; check `ulimit -n`")?;
    let Some(child) = fork().context(CANNOT_FORK)? else {
        let text = work(writer.as_fd());
        let _ = writer.write_all(text.as_bytes());
        exit(0)
    };
    drop(writer);
    // This fails where SIGCHLD is ignored, but only once the child has gone.
    let _ = waitpid(child, None);
    // Read only once, and not to the end, because a grandchild may keep the pipe open for a while.
    let mut text = [0; 4096];
    let length = reader.read(&mut text)?;
    Ok(String::from_utf8_lossy(&text[..length]).into_owned())
}

/// The descriptors that a detached process keeps, in rising order.
pub struct KeptFds(Vec<RawFd>);

impl KeptFds {
    pub fn of<'a>(fds: impl IntoIterator<Item = BorrowedFd<'a>>) -> KeptFds {
        let mut numbers: Vec<_> = fds.into_iter().map(|fd| fd.as_raw_fd()).collect();
        numbers.sort_unstable();
        KeptFds(numbers)
    }
}

/// Runs `work` in a detached process, and returns its pid.
///
/// That process is not our child, and has its own session and command line. It holds only the descriptors in `keep`,
/// and blocks every signal that can be blocked.
///
/// `work` must use no descriptor from outside but those in `keep`.
pub fn detach(name: &CStr, keep: KeptFds, work: impl FnOnce()) -> Result<i32> {
    let _blocked = BlockedSignals::new(&SigSet::all())?;
    // We fork twice, so that the new process is an orphan. A subreaper would get that orphan back as its child.
    let was_subreaper = prctl::get_child_subreaper() == Ok(true) && prctl::set_child_subreaper(false).is_ok();
    let pid = in_child(|reply| {
        // The caller waits for this first child. So these steps are done before the caller goes on, however late the
        // second child is scheduled.
        let _ = nix::unistd::setsid();
        take_name(name);
        let mut with_reply = [&keep.0[..], &[reply.as_raw_fd()]].concat();
        with_reply.sort_unstable();
        // SAFETY: neither this process nor its child returns to the owners of the other descriptors.
        unsafe { fd::keep_only(&with_reply) };
        match fork() {
            Ok(Some(pid)) => pid.to_string(),
            Ok(None) => {
                let _ = nix::unistd::close(reply.as_raw_fd());
                work();
                exit(0)
            }
            Err(_) => String::new(),
        }
    });
    if was_subreaper {
        prctl::set_child_subreaper(true)?;
    }
    pid?.parse().map_err(|_| Errno::EAGAIN).context(CANNOT_FORK)
}

/// Gives this process the name and the folder of a detached one.
pub fn take_name(name: &CStr) {
    let _ = nix::unistd::chdir("/");
    let _ = prctl::set_name(name);
    start::set_command_line(name.to_bytes());
}

/// A detached process for work that may hang. It ends when the last copy of this handle closes.
pub struct Helper {
    pub pid: i32,
    pub channel: Channel,
}

impl Helper {
    pub fn spawn(name: &CStr, keep: &[BorrowedFd], work: impl FnOnce(&Channel) + Send) -> Result<Helper> {
        let (ours, theirs) = Channel::pair()?;
        let keep = KeptFds::of(keep.iter().copied().chain([theirs.as_fd()]));
        let pid = detach(name, keep, || work_until_hang_up(&theirs, work))?;
        Ok(Helper { pid, channel: ours })
    }

    /// Waits until the helper sends a message or ends. Returns false if the deadline comes first.
    pub fn has_reply_by(&self, deadline: Instant) -> bool {
        fd::wait(&[self.as_fd()], Some(deadline))
    }
}

impl AsFd for Helper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

/// A helper's whole life. It exits when `work` returns or the channel's other end closes, even if `work` hangs.
fn work_until_hang_up(channel: &Channel, work: impl FnOnce(&Channel) + Send) {
    std::thread::scope(|scope| {
        // A driver's code gets an ordinary thread, with a guarded stack of the usual size.
        let worker = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, || {
            work(channel);
            exit(0)
        });
        // With no events asked for, poll reports only the hang-up.
        let mut hang_up = [PollFd::new(channel.as_fd(), PollFlags::empty())];
        while worker.is_ok() && poll(&mut hang_up, PollTimeout::NONE).is_err() {}
        exit(0)
    })
}

/// Sets a variable in a helper, for a library that the helper has not loaded yet.
///
/// `_helper` is the channel that the helper's `work` was given. It is a reminder that only a helper may call this.
pub fn set_helper_variable(_helper: &Channel, name: &str, value: &str) {
    // SAFETY: a helper's only other thread sleeps in poll and never reads the environment.
    unsafe { std::env::set_var(name, value) }
}
