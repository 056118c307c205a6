//! The keeper: a small detached process that holds a reservation until its job is entirely gone.
//!
//! The command's own copy of the locks is not enough. Commands close inherited descriptors, and the
//! kernel drops a dying process's locks over 100 ms before its GPU memory is free.

mod family;
mod idle;
mod life;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

pub use family::{Attribution, Family, GRACE};
pub use idle::shows_use;

use crate::config::Config;
use crate::ledger::{Id, Kind};
use crate::reserve::Grant;
use crate::sys::process::Process;
use crate::sys::{self, fork};

pub struct Limits {
    pub time: Option<Duration>,
    /// How long the GPUs may go unused: during a hold, or after a command's end.
    pub idle: Option<Duration>,
}

/// Hands the grant to a new keeper. A run's descriptors are also left open for its command.
pub fn start(config: &Config, mut grant: Grant, process: &Process, limits: Limits) -> Result<()> {
    let deadline = limits.time.map(|limit| Instant::now() + limit);
    grant.claim.label.until = limits.time.and_then(|limit| jiff::Timestamp::now().checked_add(limit).ok());
    grant.claim.label.touch_pids = grant.touches.iter().map(|touch| touch.0.pid).collect();
    let anchor = match grant.claim.label.kind {
        Kind::Hold => anchor(&grant, process)?,
        Kind::Run => {
            let left_open = grant.claim.job_fds().into_iter().try_for_each(sys::fd::bequeath);
            left_open.context("cannot pass the locks to the command; raise `ulimit -n`")?;
            None
        }
    };

    let touches = grant.touches.iter().map(|touch| touch.0.as_fd());
    let processes = [process].into_iter().chain(&anchor).filter_map(Process::fd);
    let keep = grant.ledger.fds().into_iter().chain(grant.claim.keeper_fds()).chain(touches).chain(processes);
    let keep = fork::Keep::of(keep);
    let mut grant = Some(grant);
    let started = fork::detach(c"gpulock-keeper", keep, || {
        if let Some(grant) = grant.take() {
            life::keep(config, grant, life::Terms { process, anchor: anchor.as_ref(), deadline, idle: limits.idle });
        }
    });
    if started.is_err() {
        anchor.iter().for_each(|anchor| anchor.signal(Signal::SIGKILL));
    }
    let keeper = started?;
    grant.iter_mut().for_each(|grant| grant.claim.relabel(|label| label.keeper_pid = Some(keeper)));
    Ok(())
}

/// A process that already runs cannot inherit the locks, so this one holds them in its stead. A hold
/// then survives the loss of its keeper, as a run does.
fn anchor(grant: &Grant, process: &Process) -> Result<Option<Process>> {
    let keep = fork::Keep::of(grant.claim.job_fds().into_iter().chain(process.fd()));
    fork::detach(c"gpulock-anchor", keep, || _ = process.ends_by(None)).map(Process::open)
}

/// The time limit of a job that has no GPU, and so no keeper.
pub fn start_timer(id: Id, process: &Process, limit: Duration) -> Result<()> {
    let deadline = Instant::now() + limit;
    let timer = || {
        if !process.ends_by(Some(deadline)) {
            Family::without_reservation(id, process.pid).terminate(process, |_| {});
        }
    };
    fork::detach(c"gpulock-timer", fork::Keep::of(process.fd()), timer).map(drop)
}
