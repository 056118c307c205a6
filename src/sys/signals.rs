//! Signals as events. No handler is ever installed.

use std::os::fd::{AsFd, BorrowedFd};

use nix::libc;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde::{Deserialize, Serialize};

/// What a user or a scheduler sends to cancel.
pub const CANCELLING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];

/// Ignores the signal, or gives it its default action. Returns whether it was ignored before.
pub fn set_ignored(signal: Signal, ignored: bool) -> bool {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither disposition runs any code.
    matches!(unsafe { signal::signal(signal, handler) }, Ok(SigHandler::SigIgn))
}

/// Sends this process a signal that it had caught, and unblocks it briefly, so that the signal has its usual effect.
pub fn raise(signal: Signal) {
    let _ = signal::raise(signal);
    let Ok(before) = SigSet::from(signal).thread_swap_mask(SigmaskHow::SIG_UNBLOCK) else { return };
    let _ = before.thread_set_mask();
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid sigaction, and with a null new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as libc::c_int, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Blocks signals in this thread until it is dropped. It holds the earlier signal mask.
pub struct BlockedSignals(SigSet);

impl BlockedSignals {
    pub fn new(signals: &SigSet) -> nix::Result<BlockedSignals> {
        signals.thread_swap_mask(SigmaskHow::SIG_BLOCK).map(BlockedSignals)
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        let _ = self.0.thread_set_mask();
    }
}

/// Turns signals into a readable descriptor until it is dropped.
pub struct SignalCatcher {
    fd: SignalFd,
    _blocked: BlockedSignals,
}

impl SignalCatcher {
    /// Catches these signals, except any that are already blocked or ignored, such as SIGHUP under nohup.
    pub fn new(signals: &[Signal]) -> nix::Result<SignalCatcher> {
        let blocked = SigSet::thread_get_mask()?;
        let set: SigSet = signals.iter().copied().filter(|s| !is_ignored(*s) && !blocked.contains(*s)).collect();
        SignalCatcher::of_all(&set)
    }

    /// Catches every one of these signals, even if it was blocked or ignored.
    pub fn of_all(signals: &SigSet) -> nix::Result<SignalCatcher> {
        let fd = SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        Ok(SignalCatcher { fd, _blocked: BlockedSignals::new(signals)? })
    }

    /// Takes the next signal that has arrived. Does not wait.
    pub fn caught(&self) -> Option<Signal> {
        Signal::try_from(self.fd.read_signal().ok()??.ssi_signo as i32).ok()
    }
}

impl AsFd for SignalCatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// What a job inherits of signals, and a supervisor must change for itself.
#[derive(Clone, Serialize, Deserialize)]
pub struct InheritedSignals {
    blocked: Vec<i32>,
    ignores_sigchld: bool,
}

impl InheritedSignals {
    pub fn present() -> nix::Result<InheritedSignals> {
        let mask = SigSet::thread_get_mask()?;
        // nix has no names for the real-time signals.
        // SAFETY: the set is initialised, and the call only reads it.
        let is_blocked = |number: &i32| unsafe { libc::sigismember(mask.as_ref(), *number) } == 1;
        let blocked = (1..=libc::SIGRTMAX()).filter(is_blocked).collect();
        Ok(InheritedSignals { blocked, ignores_sigchld: is_ignored(Signal::SIGCHLD) })
    }

    pub fn restore(&self) -> nix::Result<()> {
        set_ignored(Signal::SIGCHLD, self.ignores_sigchld);
        let mut mask = *SigSet::empty().as_ref();
        // SAFETY: the set is initialised, and a number that is no signal leaves it as it is.
        let mask = unsafe {
            for number in &self.blocked {
                libc::sigaddset(&mut mask, *number);
            }
            SigSet::from_sigset_t_unchecked(mask)
        };
        mask.thread_set_mask()
    }
}
