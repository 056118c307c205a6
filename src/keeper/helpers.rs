//! The processes that a keeper restarts if they die: the touches, and a hold's anchor.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::gpu::Uuid;
use crate::gpu::touch::{self, Touch};
use crate::ledger::{Claim, Kind, Ledger};
use crate::sys::fd::earliest;
use crate::sys::fork;
use crate::sys::process::Process;

/// The delay before a helper that died is started again. It doubles, so a helper that always dies costs little.
#[derive(Default)]
pub struct Backoff {
    seconds: u32,
}

impl Backoff {
    /// Doubles the delay, and returns when to try again.
    pub fn next_try(&mut self) -> Instant {
        self.seconds = (self.seconds * 2).clamp(1, 60);
        Instant::now() + Duration::from_secs(self.seconds.into())
    }
}

#[derive(Default)]
pub struct Helpers {
    touches: Vec<Touch>,
    anchor: Option<Process>,
    /// The helpers that have died, and when to start each again.
    dead: Vec<(Role, Instant)>,
    backoff: Backoff,
}

enum Role {
    Touch(Uuid),
    Anchor,
}

impl Helpers {
    /// Takes over the touches, which run already. For a hold, starts the anchor.
    pub fn start(touches: Vec<Touch>, claim: &Claim, process: &Process) -> Result<Helpers> {
        let anchor = if claim.label.kind == Kind::Hold { start_anchor(claim.job_fds(), process)? } else { None };
        Ok(Helpers { touches, anchor, ..Helpers::default() })
    }

    /// Descriptors that wake poll when a helper sends a message or dies.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let touches = self.touches.iter().map(|touch| touch.helper.as_fd());
        touches.chain(self.anchor.iter().filter_map(Process::fd)).collect()
    }

    /// When the next dead helper is due to be started again.
    pub fn next_start(&self) -> Option<Instant> {
        earliest(self.dead.iter().map(|(_, at)| Some(*at)))
    }

    /// Notes which helpers have died, and restarts the helpers whose delay has passed.
    /// `process` is the command, or the process of a hold.
    pub fn restart_dead(&mut self, ledger: &Ledger, claim: &mut Claim, process: &Process) {
        let touches = self.touches.extract_if(.., |touch| touch.has_failed()).map(|touch| Role::Touch(touch.gpu));
        let mut died: Vec<_> = touches.collect();
        if self.anchor.as_ref().is_some_and(Process::has_ended) {
            self.anchor = None;
            died.push(Role::Anchor);
        }
        for (role, _) in self.dead.extract_if(.., |(_, at)| Instant::now() >= *at) {
            let has_started = match &role {
                Role::Touch(gpu) => Touch::start(gpu).map(|touch| self.touches.push(touch)).is_ok(),
                Role::Anchor if process.has_ended() => continue,
                Role::Anchor => {
                    let Some(lifeline) = claim.join(ledger) else { continue };
                    let fds = claim.job_fds().into_iter().chain([lifeline.as_fd()]).collect();
                    start_anchor(fds, process).map(|anchor| self.anchor = anchor).is_ok()
                }
            };
            claim.relabel(|label| label.touch_pids = self.touches.iter().map(|touch| touch.helper.pid).collect());
            if !has_started {
                died.push(role);
            }
        }
        for role in died {
            self.dead.push((role, self.backoff.next_try()));
        }
    }

    pub fn stop(self) {
        touch::close(self.touches);
        if let Some(anchor) = &self.anchor {
            anchor.signal(Signal::SIGKILL);
        }
    }
}

/// Starts a process that holds the locks until the hold's `process` ends.
///
/// The hold's process runs already, so it cannot inherit the locks. With an anchor, a hold survives the loss of its
/// keeper, as a run does.
fn start_anchor(locks: Vec<BorrowedFd>, process: &Process) -> Result<Option<Process>> {
    let keep = fork::KeptFds::of(locks.into_iter().chain(process.fd()));
    let pid = fork::detach(c"gpulock-anchor", keep, || {
        process.ends_by(None);
    })?;
    Ok(Process::open(pid))
}
