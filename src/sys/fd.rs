//! Waiting on descriptors, and choosing which ones a new process keeps.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::time::Instant;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};

/// Sleeps until a descriptor is readable or its other end has gone. Returns false if the deadline comes first.
///
/// Unlike ppoll, poll counts time spent stopped, so a process that is continued acts at once.
pub fn wait(fds: &[BorrowedFd], deadline: Option<Instant>) -> bool {
    !wait_for_which(fds, deadline).is_empty()
}

/// Like `wait`, but it returns the indices of the descriptors that are ready.
pub fn wait_for_which(fds: &[BorrowedFd], deadline: Option<Instant>) -> Vec<usize> {
    let mut polled: Vec<_> = fds.iter().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = left.map_or(PollTimeout::NONE, |left| {
            PollTimeout::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
        });
        if poll(&mut polled, timeout).is_ok_and(|ready| ready > 0) {
            return (0..polled.len()).filter(|at| polled[*at].any() != Some(false)).collect();
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Vec::new();
        }
    }
}

/// Whether the descriptor is readable or its other end has gone. Does not wait.
pub fn is_ready(fd: impl AsFd) -> bool {
    wait(&[fd.as_fd()], Some(Instant::now()))
}

/// How many descriptors this process may have open.
pub fn limit() -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft.try_into().unwrap_or(usize::MAX))
}

/// The earliest of some optional deadlines.
pub fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

/// Makes a copy of the descriptor that stays open across exec.
///
/// The copy gets a high number, so that a script's `exec 3>log` or `exec 200>lock` does not close it.
pub fn keep_across_exec(fd: BorrowedFd) -> nix::Result<()> {
    fcntl(fd, FcntlArg::F_DUPFD(300)).or_else(|_| fcntl(fd, FcntlArg::F_DUPFD(10)))?;
    Ok(())
}

/// Closes every descriptor that is not in `keep`, and points the standard streams at /dev/null. `keep` must be sorted.
///
/// # Safety
/// The owners of the other descriptors must never use or drop them again.
pub(super) unsafe fn keep_only(keep: &[RawFd]) {
    let mut first = 3;
    let mut all_closed = true;
    for next in keep.iter().copied().chain([RawFd::MAX]) {
        if first < next {
            // SAFETY: the caller gave these descriptors up.
            all_closed &= unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) } == 0;
        }
        first = next.saturating_add(1);
    }
    if !all_closed {
        // close_range came with Linux 5.9.
        for fd in super::procfs::numbers_in("/proc/self/fd") {
            if fd > 2 && !keep.contains(&fd) {
                // SAFETY: as above.
                unsafe { libc::close(fd) };
            }
        }
    }
    silence_standard_streams();
}

/// Points the standard streams at /dev/null.
pub fn silence_standard_streams() {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null").or_else(|_| File::open("/")) {
        let _ = nix::unistd::dup2_stdin(&null);
        let _ = nix::unistd::dup2_stdout(&null);
        let _ = nix::unistd::dup2_stderr(&null);
    }
}
