//! `run` as a container's PID 1. Here gpulock stays, and the command runs as its child.
//!
//! The kernel treats PID 1 specially: signals have no default action on it, it inherits every orphan, and all other
//! processes are killed when it ends.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::sys::signals::{self, BlockedSignals};
use crate::sys::{fd, fork};

/// How long the keeper gets to release and write the history before the container ends.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

/// If we are PID 1, forks and passes signals on to the child until it ends.
///
/// Returns the command's status in PID 1. Returns None in the process that is to carry on with `run`.
pub fn stay_as_pid_1() -> Result<Option<u8>> {
    if std::process::id() != 1 {
        return Ok(None);
    }
    let blocked = BlockedSignals::new(&SigSet::all())?;
    let was_ignored = signals::set_ignored(Signal::SIGCHLD, false);
    let Some(command) = fork::fork().context("cannot start the command")? else {
        signals::set_ignored(Signal::SIGCHLD, was_ignored);
        return Ok(None);
    };
    // The signals stay blocked to the end, so that a late signal cannot replace the command's status.
    std::mem::forget(blocked);
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_CLOEXEC)?;
    let mut status = None;
    let mut deadline = None;
    while fd::wait(&[signals.as_fd()], deadline) {
        let Some(info) = signals.read_signal()? else { continue };
        match Signal::try_from(info.ssi_signo as i32) {
            Ok(Signal::SIGCHLD) | Err(_) => {}
            // A signal from the terminal has SI_KERNEL, and reaches the command without our help.
            Ok(signal) if status.is_none() && info.ssi_code != libc::SI_KERNEL => {
                let _ = kill(command, signal);
            }
            Ok(_) => {}
        }
        if !reap(command, &mut status) {
            break;
        }
        if status.is_some() && deadline.is_none() {
            // Everything in the container is about to be killed. End the job first, so that its keeper sees that.
            let _ = kill(Pid::from_raw(-1), Signal::SIGTERM);
            deadline = Some(Instant::now() + SHUTDOWN_GRACE);
        }
    }
    status.context("lost track of the command").map(Some)
}

/// Collects every child that has ended, and sets `status` if the command has. Returns whether any child is left.
fn reap(command: Pid, status: &mut Option<u8>) -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, code)) if pid == command => *status = Some(code as u8),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == command => *status = Some(128 + signal as u8),
            Ok(WaitStatus::StillAlive) => return true,
            Err(Errno::ECHILD) => return false,
            // For a child that a real-time signal ended, nix gives an error and no pid. So see if the command is gone.
            Err(_) if status.is_none() && kill(command, None).is_err() => *status = Some(128 + libc::SIGRTMIN() as u8),
            _ => {}
        }
    }
}
