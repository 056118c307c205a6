//! A handle on one process that a reused pid cannot fool.

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{fd, procfs};

pub struct Process {
    pub pid: i32,
    identity: Identity,
}

enum Identity {
    /// Readable only once the process is wholly gone, which is when its GPU memory is free.
    Pidfd(OwnedFd),
    /// Also serves before Linux 5.3, and in sandboxes that forbid pidfds.
    StartTime(u64),
}

impl Process {
    /// None if there is no such process.
    pub fn open(pid: i32) -> Option<Process> {
        // SAFETY: the call takes two integers.
        let identity = match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }) {
            // SAFETY: the descriptor is new, so nothing else owns it.
            Ok(fd) => Identity::Pidfd(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }),
            Err(Errno::ESRCH | Errno::EINVAL | Errno::ENOENT) => return None,
            Err(_) => return Process::without_fd(pid),
        };
        Some(Process { pid, identity })
    }

    pub fn without_fd(pid: i32) -> Option<Process> {
        Some(Process { pid, identity: Identity::StartTime(procfs::stat(pid)?.started) })
    }

    pub fn is_alive(pid: i32) -> bool {
        Process::open(pid).is_some_and(|process| !process.has_ended())
    }

    pub fn has_ended(&self) -> bool {
        match &self.identity {
            Identity::Pidfd(fd) => fd::is_ready(fd),
            Identity::StartTime(started) => {
                procfs::stat(self.pid).is_none_or(|now| now.ended || now.started != *started)
            }
        }
    }

    /// What to sleep on to learn of its end.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.identity {
            Identity::Pidfd(fd) => Some(fd.as_fd()),
            Identity::StartTime(_) => None,
        }
    }

    /// When to look again, where there is nothing to sleep on.
    pub fn next_look(&self) -> Option<Instant> {
        self.fd().is_none().then(|| Instant::now() + Duration::from_millis(50))
    }

    /// Sleeps until it has ended, and returns true; or until the deadline.
    pub fn ends_by(&self, deadline: Option<Instant>) -> bool {
        while !self.has_ended() {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return false;
            }
            fd::wait(self.fd().as_slice(), fd::earliest([deadline, self.next_look()]));
        }
        true
    }

    pub fn signal(&self, signal: Signal) {
        if !self.has_ended() {
            let _ = kill(Pid::from_raw(self.pid), signal);
        }
    }
}
