//! Child processes, and detached ones that work out of the command's sight.

use std::ffi::CStr;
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

use super::signals::Blocked;
use super::{fd, start};

const CANNOT_FORK: &str = "cannot start a process; check `ulimit -u` and free memory";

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
pub fn exit(status: u8) -> ! {
    // SAFETY: _exit has no preconditions.
    unsafe { libc::_exit(status.into()) }
}

/// Waits for a child, and returns its status as a shell gives it.
pub fn reap(child: Pid) -> Result<u8> {
    // Not through nix, which has no name for a real-time signal.
    let child = rustix::process::Pid::from_raw(child.as_raw());
    let (_, status) =
        rustix::process::waitpid(child, rustix::process::WaitOptions::empty())?.context("lost track of the job")?;
    Ok(super::process::shell_status(status.as_raw()))
}

/// Runs `work` in a child, and returns the text that it gives: none, if it was killed.
/// `work` is shown the descriptor that the text goes through, which it must leave open.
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
    // One read, because a grandchild may have the pipe open for a while yet.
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

/// Runs `work` in a process that is not our child, has a session and a command line of its own, holds
/// only the descriptors in `keep`, and is deaf to every signal that can be blocked. Returns its pid.
///
/// `work` must use no descriptor from outside but those in `keep`.
pub fn detach(name: &CStr, keep: KeptFds, work: impl FnOnce()) -> Result<i32> {
    let _blocked = Blocked::new(&SigSet::all())?;
    // A subreaper would get the orphan back as its child.
    let subreaper = prctl::get_child_subreaper() == Ok(true) && prctl::set_child_subreaper(false).is_ok();
    let pid = in_child(|reply| {
        // This much is done before the caller goes on, however late the new process is scheduled.
        let _ = (nix::unistd::setsid(), nix::unistd::chdir("/"), prctl::set_name(name));
        start::set_command_line(name.to_bytes());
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
    if subreaper {
        prctl::set_child_subreaper(true)?;
    }
    pid?.parse().ok().context(CANNOT_FORK)
}

/// One end of a conversation in lines of JSON, where the two ends take turns.
pub struct Channel(UnixStream);

impl Channel {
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
    pub channel: Channel,
}

impl Helper {
    pub fn spawn(name: &CStr, keep: &[BorrowedFd], work: impl FnOnce(&Channel) + Send) -> Result<Helper> {
        let (ours, theirs) = UnixStream::pair().context("cannot make a socket; check `ulimit -n`")?;
        let theirs = Channel(theirs);
        let pid = detach(name, KeptFds::of(keep.iter().copied().chain([theirs.0.as_fd()])), || {
            std::thread::scope(|scope| {
                // A driver's code gets an ordinary thread, with a guarded stack of the usual size.
                let worker = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, || {
                    work(&theirs);
                    exit(0)
                });
                // With no events asked for, poll reports only the hang-up.
                let mut hang_up = [PollFd::new(theirs.0.as_fd(), PollFlags::empty())];
                while worker.is_ok() && poll(&mut hang_up, PollTimeout::NONE).is_err() {}
                exit(0)
            })
        })?;
        Ok(Helper { pid, channel: Channel(ours) })
    }

    /// Whether it spoke or ended before the deadline.
    pub fn has_reply_by(&self, deadline: Instant) -> bool {
        fd::wait(&[self.as_fd()], Some(deadline))
    }
}

impl AsFd for Helper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.0.as_fd()
    }
}

/// Sets a variable in a helper, for a library that it has yet to load.
pub fn set_helper_variable(_helper: &Channel, name: &str, value: &str) {
    // SAFETY: a helper's only other thread sleeps in poll and never reads the environment.
    unsafe { std::env::set_var(name, value) }
}
