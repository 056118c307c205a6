//! When a preemptible job must give way. Anyone can ring its keeper, so that makes the plan for itself.
//!
//! A thread makes it, because a folder that is flooded with claims must not put off a limit or an order.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::Result;

use crate::ledger::{JobKey, Ledger, SHORT_STEP, TicketLabel, compat};
use crate::plan::Observation;
use crate::plan::planner::Verdict;

pub struct PreemptionWatch {
    next_plan: Instant,
    /// Some while a plan is being made.
    answer: Option<Receiver<Option<u32>>>,
}

impl PreemptionWatch {
    pub fn new() -> PreemptionWatch {
        PreemptionWatch { next_plan: Instant::now(), answer: None }
    }

    pub fn note_ring(&mut self) {
        self.next_plan = Instant::now();
    }

    pub fn wake_at(&self) -> Instant {
        if self.answer.is_some() { Instant::now() } else { self.next_plan }
    }

    /// The user for whose job ours is to end now, if that is known within a moment.
    pub fn preempting_user(&mut self, ledger: &Arc<Ledger>, job: JobKey) -> Option<u32> {
        if self.answer.is_none() && Instant::now() >= self.next_plan {
            self.next_plan = Instant::now() + compat::PLAN_UNRUNG_EVERY;
            let (ledger, (sender, answer)) = (ledger.clone(), mpsc::channel());
            let plan = move || _ = sender.send(find_preempting_user(&ledger, job).unwrap_or_default());
            // At the limit on processes, the job must still give way.
            if std::thread::Builder::new().spawn(plan.clone()).is_err() {
                plan();
            }
            self.answer = Some(answer);
        }
        let answer = self.answer.as_ref()?.recv_timeout(SHORT_STEP);
        self.answer.take_if(|_| answer != Err(RecvTimeoutError::Timeout));
        answer.unwrap_or_default()
    }
}

/// Makes the plan, and returns the user for whose job ours is to end now, if any.
///
/// No job is ended on a plan alone. Only the waiter knows whether its other GPUs are locked or busy, so it looks
/// first, and says in its label that it is ready.
fn find_preempting_user(ledger: &Ledger, job: JobKey) -> Result<Option<u32>> {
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
    let is_ready = |label: &TicketLabel| label.watch.is_ready_to_preempt() || compat::never_says_it_is_ready(label);
    if waiter.label.as_ref().is_some_and(is_ready) {
        return Ok(Some(waiter.owner));
    }
    // Once it has looked, the first waiter rings us again.
    ledger.ring_waiter(&waiter.place)?;
    Ok(None)
}
