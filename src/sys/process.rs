//! Names and handles for a process that stay correct even if its pid is reused.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::{fd, procfs, start};

/// Identifies a process by its pid and its start time. It needs no descriptor. Older processes sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    /// Clock ticks after boot.
    pub started: u64,
    pub pid: i32,
}

impl ProcessId {
    pub fn of(pid: i32) -> Option<ProcessId> {
        Some(ProcessId { started: procfs::stat(pid)?.started, pid })
    }

    pub fn is_alive(self) -> bool {
        procfs::stat(self.pid).is_some_and(|now| !now.ended && now.started == self.started)
    }

    /// Opens a handle on the process. None if the process has ended.
    pub fn open(self) -> Option<Process> {
        // Check after opening. If the process is alive now, the pid was still its own when the handle was made.
        Process::open(self.pid).filter(|_| self.is_alive())
    }
}

/// Whether we may not signal the process, because it runs as another user. False if it has just ended.
pub fn refuses_our_signals(pid: i32) -> bool {
    kill(Pid::from_raw(pid), None) == Err(Errno::EPERM)
}

/// Whether another user has a process with this pid that /proc does not show, as under `hidepid`.
pub fn is_hidden(pid: i32) -> bool {
    pid > 0 && procfs::stat(pid).is_none() && refuses_our_signals(pid)
}

/// A handle on a process, to wait for it or signal it.
pub struct Process {
    pub pid: i32,
    handle: Handle,
}

enum Handle {
    /// Readable only once the process is wholly gone, which is when its GPU memory is free.
    Pidfd(OwnedFd),
    /// Before Linux 5.3, and in sandboxes that forbid pidfds.
    Id(ProcessId),
}

impl Process {
    /// None if there is no such process.
    pub fn open(pid: i32) -> Option<Process> {
        let handle = match pidfd_open(rustix::process::Pid::from_raw(pid.max(0))?, PidfdFlags::empty()) {
            Ok(fd) => Handle::Pidfd(fd),
            Err(rustix::io::Errno::SRCH | rustix::io::Errno::INVAL | rustix::io::Errno::NOENT) => return None,
            Err(_) => Handle::Id(ProcessId::of(pid)?),
        };
        Some(Process { pid, handle })
    }

    pub fn has_ended(&self) -> bool {
        match &self.handle {
            Handle::Pidfd(fd) => fd::is_ready(fd),
            Handle::Id(id) => !id.is_alive(),
        }
    }

    /// Whether the process has ended or begun to. To free much memory can take it seconds.
    pub fn is_exiting(&self) -> bool {
        procfs::is_exiting(self.pid) || self.has_ended()
    }

    /// A descriptor that wakes poll when the process ends. None if there is no pidfd: use `next_look` then.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.handle {
            Handle::Pidfd(fd) => Some(fd.as_fd()),
            Handle::Id(_) => None,
        }
    }

    /// When to check again whether the process has ended. None if `fd` gives a descriptor to sleep on.
    pub fn next_look(&self) -> Option<Instant> {
        self.fd().is_none().then(|| Instant::now() + Duration::from_millis(50))
    }

    /// Sleeps until the process has ended. Returns false if the deadline comes first.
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
        match &self.handle {
            Handle::Pidfd(fd) => {
                if let Some(signal) = rustix::process::Signal::from_named_raw(signal as i32) {
                    let _ = pidfd_send_signal(fd, signal);
                }
            }
            Handle::Id(id) => {
                if id.is_alive() {
                    let _ = kill(Pid::from_raw(self.pid), signal);
                }
            }
        }
    }

    /// Sends SIGCONT after the signal, because a stopped process would not act on a SIGTERM.
    pub fn signal_and_continue(&self, signal: Signal) {
        self.signal(signal);
        self.signal(Signal::SIGCONT);
    }

    /// The exit status as a shell gives it, with 128 + N for a signal.
    ///
    /// Before Linux 6.15 only the parent can learn it, so this may be None even after the process has ended.
    pub fn exit_status(&self) -> Option<u8> {
        let pidfd = self.fd().filter(|_| self.has_ended())?;
        // The pidfd has the status only once the parent has reaped the process. Until then, /proc has the status.
        let as_zombie = procfs::wait_status(self.pid);
        // SAFETY: the structure holds only integers, and is the one that this request fills in.
        let info = unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = libc::PIDFD_INFO_EXIT.into();
            Errno::result(libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info)).ok()?;
            info
        };
        let status = if info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0 { info.exit_code } else { as_zombie? };
        Some(shell_status(status))
    }

    /// Opens the process's standard error for writing.
    pub fn stderr(&self) -> Option<File> {
        let number = procfs::stderr_number(self.pid, start::ORIGINAL_STDERR.get().copied());
        // A copy of the descriptor is best: it shares the offset in a file, and works for a socket. But it needs the
        // right to trace the process.
        if let Some(pidfd) = self.fd()
            && let Ok(copy) = pidfd_getfd(pidfd, number, PidfdGetfdFlags::empty())
        {
            return Some(File::from(copy));
        }
        let path = procfs::writable_descriptor(self.pid, number)?;
        let file = File::options().append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
        file.ok().filter(|_| !self.has_ended())
    }
}

/// Turns a status from wait(2) into an exit status as a shell gives it.
pub(super) fn shell_status(wait_status: i32) -> u8 {
    if libc::WIFSIGNALED(wait_status) {
        (128 + libc::WTERMSIG(wait_status)) as u8
    } else {
        libc::WEXITSTATUS(wait_status) as u8
    }
}
