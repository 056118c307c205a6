//! Decides when a job that gives way must end for a waiter.
//!
//! Anyone can ring the job's keeper, so the keeper does not trust a ring, and runs the planner itself. It does that on
//! a thread, because a lock folder that is flooded with claims must not delay a time limit or an order.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::ledger::{JobKey, Ledger, SHORT_STEP, TicketLabel, compat};
use crate::plan::Observation;
use crate::plan::planner::Verdict;

/// How soon to plan again after a waiter was asked to check its GPUs. A first waiter of 0.2 may not ring us.
const WAITER_CHECKS_IN: Duration = Duration::from_millis(250);

/// What a plan says about our job.
#[derive(Clone, Copy, Default, PartialEq)]
enum Demand {
    #[default]
    None,
    /// A waiter needs our GPUs, but has yet to check its others.
    Unchecked,
    /// A waiter of this user is ready to take them.
    By(u32),
}

pub struct PreemptionWatch {
    next_plan: Instant,
    /// Where the result of `find_demand` will arrive. None unless a plan is being made.
    answer: Option<Receiver<Demand>>,
}

impl PreemptionWatch {
    pub fn new() -> PreemptionWatch {
        PreemptionWatch { next_plan: Instant::now(), answer: None }
    }

    /// The keeper was rung, so the next plan is due now.
    pub fn note_ring(&mut self) {
        self.next_plan = Instant::now();
    }

    pub fn wake_at(&self) -> Instant {
        if self.answer.is_some() { Instant::now() } else { self.next_plan }
    }

    /// The user whose waiter preempts our job now, if any. Starts a plan if one is due, and waits for it only briefly.
    pub fn preempting_user(&mut self, ledger: &Arc<Ledger>, job: JobKey) -> Option<u32> {
        if self.answer.is_none() && Instant::now() >= self.next_plan {
            self.next_plan = Instant::now() + compat::PLAN_UNRUNG_EVERY;
            self.answer = Some(start_planning(ledger.clone(), job));
        }
        let answer = self.answer.as_ref()?.recv_timeout(SHORT_STEP);
        if answer != Err(RecvTimeoutError::Timeout) {
            self.answer = None;
        }
        match answer.unwrap_or_default() {
            Demand::By(user) => return Some(user),
            Demand::Unchecked => self.next_plan = self.next_plan.min(Instant::now() + WAITER_CHECKS_IN),
            Demand::None => {}
        }
        None
    }
}

/// Runs `find_demand` on a thread. An error counts as no preemption.
fn start_planning(ledger: Arc<Ledger>, job: JobKey) -> Receiver<Demand> {
    let (sender, answer) = mpsc::channel();
    let plan = move || {
        let _ = sender.send(find_demand(&ledger, job).unwrap_or_default());
    };
    // At the limit on processes no thread can start, but the job must still be preempted.
    if std::thread::Builder::new().spawn(plan.clone()).is_err() {
        plan();
    }
    answer
}

/// Makes the plan, and returns whether a waiter preempts our job now.
///
/// A plan alone is not enough to end a job. Only the waiter knows whether its other GPUs are locked or busy. So the
/// waiter checks them first, and then says in its label that it is ready.
fn find_demand(ledger: &Ledger, job: JobKey) -> Result<Demand> {
    let holders = ledger.holders()?;
    let parent_key = holders.iter().find(|holder| holder.key() == job).and_then(|holder| holder.parent_key());
    let parent = holders.iter().find(|holder| Some(holder.key()) == parent_key);
    let seen = Observation::read(ledger, parent, &ledger.places(parent_key)?, None)?;
    let plan = seen.plan();
    let preempts_our_job = |verdict: &Verdict| match verdict {
        Verdict::Wait(wait) => wait.preempts.iter().any(|at| plan.world.holders[*at].key() == job),
        Verdict::Take(_) => false,
    };
    let Some(at) = plan.verdicts.iter().position(preempts_our_job) else { return Ok(Demand::None) };
    let waiter = &seen.entries[plan.entries[at]];
    let is_ready = |label: &TicketLabel| label.state.is_ready_to_preempt() || compat::never_says_it_is_ready(label);
    if waiter.label.as_ref().is_some_and(is_ready) {
        return Ok(Demand::By(waiter.owner));
    }
    // Ask the waiter to check its GPUs. Once it has, the first waiter rings us again.
    ledger.ring_waiter(&waiter.place)?;
    Ok(Demand::Unchecked)
}
