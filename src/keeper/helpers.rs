//! The processes that a keeper keeps going: the touch contexts, and a hold's anchor.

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

/// The pause before a helper that died is started again. It doubles, so one that always dies costs little.
#[derive(Default)]
pub struct Pause(u32);

impl Pause {
    pub fn next(&mut self) -> Instant {
        self.0 = (self.0 * 2).clamp(1, 60);
        Instant::now() + Duration::from_secs(self.0.into())
    }
}

#[derive(Default)]
pub struct Helpers {
    touches: Vec<Touch>,
    anchor: Option<Process>,
    /// Those to start again, and when.
    dead: Vec<(Role, Instant)>,
    pause: Pause,
}

enum Role {
    Touch(Uuid),
    Anchor,
}

impl Helpers {
    pub fn start(touches: Vec<Touch>, claim: &Claim, process: &Process) -> Result<Helpers> {
        let anchor = if claim.label.kind == Kind::Hold { anchor(claim.job_fds(), process)? } else { None };
        Ok(Helpers { touches, anchor, ..Helpers::default() })
    }

    /// Each wakes poll when its helper speaks or dies.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        let touches = self.touches.iter().map(|touch| touch.helper.as_fd());
        touches.chain(self.anchor.iter().filter_map(Process::fd)).collect()
    }

    pub fn next_start(&self) -> Option<Instant> {
        earliest(self.dead.iter().map(|(_, at)| Some(*at)))
    }

    /// Notes which have died, and starts those that are due. `process` is the one that the reservation is for.
    pub fn restart_dead(&mut self, ledger: &Ledger, claim: &mut Claim, process: &Process) {
        let touches = self.touches.extract_if(.., |touch| touch.has_failed()).map(|touch| Role::Touch(touch.gpu));
        let mut died: Vec<_> = touches.collect();
        died.extend(self.anchor.take_if(|anchor| anchor.has_ended()).map(|_| Role::Anchor));
        for (role, _) in self.dead.extract_if(.., |(_, at)| Instant::now() >= *at) {
            let has_started = match &role {
                Role::Touch(gpu) => Touch::start(gpu).map(|touch| self.touches.push(touch)).is_ok(),
                Role::Anchor if process.has_ended() => continue,
                Role::Anchor => {
                    let Some(lifeline) = claim.join(ledger) else { continue };
                    let fds = claim.job_fds().into_iter().chain([lifeline.as_fd()]).collect();
                    anchor(fds, process).map(|anchor| self.anchor = anchor).is_ok()
                }
            };
            claim.relabel(|label| label.touch_pids = self.touches.iter().map(|touch| touch.helper.pid).collect());
            died.extend((!has_started).then_some(role));
        }
        self.dead.extend(died.into_iter().map(|role| (role, self.pause.next())));
    }

    pub fn stop(self) {
        touch::close(self.touches);
        self.anchor.iter().for_each(|anchor| anchor.signal(Signal::SIGKILL));
    }
}

/// A process that already runs cannot inherit the locks, so this one holds them for it. A hold then
/// survives the loss of its keeper, as a run does.
fn anchor(locks: Vec<BorrowedFd>, process: &Process) -> Result<Option<Process>> {
    let keep = fork::KeptFds::of(locks.into_iter().chain(process.fd()));
    fork::detach(c"gpulock-anchor", keep, || _ = process.ends_by(None)).map(Process::open)
}
