//! No job is ended on a plan alone. Only the waiter knows whether its other GPUs are locked or busy, so it looks
//! first, and says in its label that it is ready.

use std::time::Duration;

use anyhow::Result;

use super::attempt::Blockage;
use super::observe::{Observation, QueueEntry};
use crate::ledger::{HEARTBEAT, JobKey, Ledger, Ticket};
use crate::schedule::Verdict;
use crate::sys;

/// How long a waiter's word lasts.
const VALID_FOR: Duration = HEARTBEAT;

/// For a keeper: the user for whose job ours is to end now, if any.
pub fn preempting_user(ledger: &Ledger, job: JobKey) -> Result<Option<u32>> {
    let holders = ledger.holders()?;
    let parent_key = holders.iter().find(|holder| holder.key() == job).and_then(|holder| holder.parent_key());
    let parent = holders.iter().find(|holder| Some(holder.key()) == parent_key);
    let seen = Observation::read(ledger, parent, &ledger.places(parent_key)?, None)?;
    let plan = seen.plan();
    let ends_ours = |verdict: &Verdict| match verdict {
        Verdict::Wait(wait) => wait.preempts.iter().any(|at| plan.world.holders[*at].key() == job),
        Verdict::Take(_) => false,
    };
    let Some(at) = plan.verdicts.iter().position(ends_ours) else { return Ok(None) };
    let waiter = &seen.entries[plan.entries[at]];
    if is_ready(waiter) {
        return Ok(Some(waiter.owner));
    }
    // Once it has looked, the planner rings us again.
    ledger.ticket(&waiter.place)?.iter().for_each(Ticket::ring);
    Ok(None)
}

fn is_ready(waiter: &QueueEntry) -> bool {
    let Some(label) = &waiter.label else { return false };
    let is_of_older_version = label.job.id.is_none();
    is_of_older_version || label.watch.ready_to_preempt.is_some_and(|at| sys::uptime().abs_diff(at) < VALID_FOR)
}

/// For a queued waiter that has just looked: what its label is to say. `before` is what it says now, which is kept
/// while it is fresh, as each change wakes the planner.
pub(super) fn readiness(blockage: &Blockage, before: Option<Duration>) -> Option<Duration> {
    let needs_an_end = blockage.wait.preempts.iter().any(|at| !blockage.plan.world.holders[*at].is_leaving);
    let now = sys::uptime();
    needs_an_end.then(|| before.filter(|at| now.saturating_sub(*at) < VALID_FOR / 2).unwrap_or(now))
}
