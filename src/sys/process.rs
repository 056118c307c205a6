//! A handle on one process that a reused pid cannot fool.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{fd, procfs};

/// Names one process for good, and takes no descriptor. They sort oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

    /// None if it has ended.
    pub fn open(self) -> Option<Process> {
        // Checked afterwards: if it lives now, it had its pid when the handle was made.
        Process::open(self.pid).filter(|_| self.is_alive())
    }
}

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
        // SAFETY: the call takes two integers, and returns a new descriptor.
        let handle = match unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid, 0)) } {
            Ok(fd) => Handle::Pidfd(fd),
            Err(Errno::ESRCH | Errno::EINVAL | Errno::ENOENT) => return None,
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

    /// What to sleep on to learn of its end.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        match &self.handle {
            Handle::Pidfd(fd) => Some(fd.as_fd()),
            Handle::Id(_) => None,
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
        match &self.handle {
            // SAFETY: the call takes integers, and a pointer that may be null.
            Handle::Pidfd(fd) => unsafe {
                let no_info = std::ptr::null::<libc::siginfo_t>();
                libc::syscall(libc::SYS_pidfd_send_signal, fd.as_raw_fd(), signal as libc::c_int, no_info, 0);
            },
            Handle::Id(id) if id.is_alive() => drop(kill(Pid::from_raw(self.pid), signal)),
            Handle::Id(_) => {}
        }
    }

    /// As a shell gives it, with 128 + N for a signal. Linux tells it to others than the parent from 6.15 on.
    pub fn exit_status(&self) -> Option<u8> {
        let pidfd = self.fd().filter(|_| self.has_ended())?;
        // The pidfd has it only once the parent has collected the process. Until then, /proc has.
        let as_zombie = procfs::wait_status(self.pid);
        // SAFETY: the structure holds only integers, and is the one that this request fills in.
        let info = unsafe {
            let mut info: libc::pidfd_info = std::mem::zeroed();
            info.mask = libc::PIDFD_INFO_EXIT.into();
            Errno::result(libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &mut info)).ok()?;
            info
        };
        let status = if info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0 { info.exit_code } else { as_zombie? };
        Some(if libc::WIFSIGNALED(status) { 128 + libc::WTERMSIG(status) } else { libc::WEXITSTATUS(status) } as u8)
    }

    /// Its standard error, for writing.
    pub fn stderr(&self) -> Option<File> {
        // A true copy shares the offset in a file, and works for a socket, but needs the right to trace.
        // SAFETY: the call takes three integers, and returns a new descriptor.
        let copy = |pidfd: BorrowedFd| unsafe { own(libc::syscall(libc::SYS_pidfd_getfd, pidfd.as_raw_fd(), 2, 0)) };
        self.fd().and_then(|pidfd| copy(pidfd).ok()).map(File::from).or_else(|| {
            let path = procfs::writable_descriptor(self.pid, 2)?;
            let file = File::options().append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
            file.ok().filter(|_| !self.has_ended())
        })
    }
}

/// # Safety
/// The argument must be the result of a call that makes a new descriptor.
unsafe fn own(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
