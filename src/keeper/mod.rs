//! The keeper: a small detached process that holds a reservation until its job is entirely gone.
//!
//! The command's own copy of the locks is not enough. Commands close inherited descriptors, and the
//! kernel drops a dying process's locks over 100 ms before its GPU memory is free.

mod ending;
mod helpers;
mod history_writer;
mod idle;
mod life;
mod messages;
mod meter;
mod poller;
mod preemption;
mod reclaim;
mod stand_in;
mod tally;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub use ending::{OUTER_JOB_ENDS, who_must_end};
pub use messages::{CommandEnd, KeeperNews};
pub use stand_in::StandIn;

use crate::config::Config;
use crate::job::JobTracker;
use crate::ledger::{Cause, Id, JobEvent, Kind};
use crate::reserve::Grant;
use crate::sys::channel::Channel;
use crate::sys::process::{Process, ProcessId};
use crate::sys::{self, fork};
use helpers::Helpers;

const NAME: &std::ffi::CStr = c"gpulock-keeper";

/// Starts a keeper and hands the grant to it. For a run, also leaves the job's descriptors open for the command.
///
/// `idle_limit` is how long the GPUs may go unused: during a hold, or after a command's end.
pub fn start(config: &Config, mut grant: Grant, process: &Process, idle_limit: Option<Duration>) -> Result<()> {
    let kind = grant.claim.label.kind;
    let tracker = JobTracker::new(grant.claim.id, kind, grant.claim.label.job.process(), grant.claim.job_lifeline_id());
    grant.claim.begin(grant.time_limit);
    // Computed after `begin`, so that the job is never ended before the end time that other processes read.
    let deadline = grant.time_limit.map(|limit| Instant::now() + limit);
    let label = &mut grant.claim.label;
    label.touch_pids = grant.touches.iter().map(|touch| touch.helper.pid).collect();
    label.since_ticks = Some(tracker.since_ticks());
    if kind == Kind::Run {
        for fd in grant.claim.job_fds() {
            sys::fd::keep_across_exec(fd).context("cannot pass the locks to the command; raise `ulimit -n`")?;
        }
    }
    let helpers = Helpers::start(std::mem::take(&mut grant.touches), &grant.claim, process)?;

    let keep = grant.ledger.fds().into_iter().chain(grant.claim.keeper_fds()).chain(helpers.fds()).chain(process.fd());
    let keep = fork::KeptFds::of(keep.chain(grant.to_supervisor.as_ref().map(AsFd::as_fd)));
    // The closure runs only in the keeper, on a copy of our memory. So in this process, `owned` stays `Some`.
    let mut owned = Some((grant, helpers));
    let started = fork::detach(NAME, keep, || {
        if let Some((grant, helpers)) = owned.take() {
            life::Keeper::new(config, grant, process, tracker, helpers, idle_limit, deadline).run();
        }
    });
    match (owned, started) {
        (Some((mut grant, _)), Ok(keeper)) => grant.claim.relabel(|label| label.keeper_pid = Some(keeper)),
        (Some((_, helpers)), Err(error)) => {
            helpers.stop();
            return Err(error);
        }
        (None, _) => {}
    }
    Ok(())
}

/// Starts a keeper for a job that has no GPU. This keeper only enforces the time limit.
///
/// A submitted job's next try has the same id. So it must not start until the keeper has closed `to_supervisor`.
pub fn start_without_gpus(
    id: Id,
    process: &Process,
    limit: Duration,
    grace: Duration,
    to_supervisor: Option<&Channel>,
) -> Result<()> {
    let deadline = Instant::now() + limit;
    let mut tracker = JobTracker::new(id, Kind::Run, ProcessId::of(process.pid), None);
    let keep = fork::KeptFds::of(process.fd().into_iter().chain(to_supervisor.map(AsFd::as_fd)));
    fork::detach(NAME, keep, || {
        if process.ends_by(Some(deadline)) {
            if let Some(supervisor) = to_supervisor {
                tracker.forget_id();
                supervisor.close();
            }
            if leftovers_end_by(&mut tracker, deadline) {
                return;
            }
        } else if let Some(supervisor) = to_supervisor.filter(|_| !process.is_exiting()) {
            supervisor.send(&JobEvent::Ended(Cause::TimeLimit));
        }
        end_without_gpus(&mut tracker, Some(process), Cause::TimeLimit, grace);
    })?;
    Ok(())
}

/// Waits for the processes that a command has left. Returns false if the deadline comes first.
fn leftovers_end_by(tracker: &mut JobTracker, deadline: Instant) -> bool {
    while let Some(oldest) = tracker.processes().first() {
        if oldest.open().is_some_and(|oldest| !oldest.ends_by(Some(deadline))) {
            return false;
        }
    }
    true
}

/// Ends a job that has no GPU, and returns once the job has gone.
pub fn end_without_gpus(tracker: &mut JobTracker, command: Option<&Process>, cause: Cause, grace: Duration) {
    ending::Ending::new(cause, Vec::new(), grace).run_to_end(tracker, command, Vec::new);
}
