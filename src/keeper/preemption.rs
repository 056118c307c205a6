//! Decides when a job that gives way must end for a waiter.
//!
//! Anyone can ring the job's keeper, so the keeper does not trust a ring, and runs the planner itself. It does that on
//! a thread, because a lock folder that is flooded with claims must not delay a time limit or an order.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::ledger::{JobKey, Ledger, Reservation, SHORT_STEP, compat};
use crate::plan::Observation;
use crate::plan::planner::Verdict;
use crate::sys;
use crate::sys::process::ProcessId;

/// How soon to plan again while a waiter needs our GPUs. Nobody may ring us once it or another keeper has checked.
const PLAN_AGAIN_IN: Duration = Duration::from_millis(250);

/// A waiter's need for our GPUs, as one plan found it. Times are uptime.
#[derive(Clone, Copy)]
pub struct Demand {
    pub user: u32,
    pub waiter: Option<ProcessId>,
    /// The waiter has checked its other GPUs.
    is_ready: bool,
    pub planned_at: Duration,
    /// The oldest reading of the other idle jobs that must end for this waiter, if there are any.
    pub others_read_at: Option<Duration>,
}

pub struct PreemptionWatch {
    next_plan: Instant,
    /// Where the result of `find_demand` will arrive. None unless a plan is being made.
    answer: Option<Receiver<Option<Demand>>>,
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

    /// The demand of a waiter that is ready, if any. Starts a plan if one is due, and waits for it only briefly.
    pub fn demand(&mut self, ledger: &Arc<Ledger>, job: JobKey) -> Option<Demand> {
        if self.answer.is_none() && Instant::now() >= self.next_plan {
            self.next_plan = Instant::now() + compat::PLAN_UNRUNG_EVERY;
            self.answer = Some(start_planning(ledger.clone(), job));
        }
        let answer = self.answer.as_ref()?.recv_timeout(SHORT_STEP);
        if !matches!(answer, Err(RecvTimeoutError::Timeout)) {
            self.answer = None;
        }
        let demand = answer.ok()??;
        self.next_plan = self.next_plan.min(Instant::now() + PLAN_AGAIN_IN);
        Some(demand).filter(|demand| demand.is_ready)
    }
}

/// Runs `find_demand` on a thread. An error counts as no preemption.
fn start_planning(ledger: Arc<Ledger>, job: JobKey) -> Receiver<Option<Demand>> {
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

/// Makes the plan, and returns the demand of the waiter that it ends our job for, if any.
///
/// A plan alone is not enough to end a job. Only the waiter knows whether its other GPUs are locked or busy. So the
/// waiter checks them first, and then says in its label that it is ready.
fn find_demand(ledger: &Ledger, job: JobKey) -> Result<Option<Demand>> {
    let planned_at = sys::uptime();
    let holders = ledger.holders()?;
    let parent_key = holders.iter().find(|holder| holder.key() == job).and_then(|holder| holder.parent_key());
    let parent = holders.iter().find(|holder| Some(holder.key()) == parent_key);
    let seen = Observation::read(ledger, parent, &ledger.places(parent_key)?, None)?;
    let plan = seen.plan();
    let victims_with_ours = |(at, verdict): (usize, &Verdict)| {
        let Verdict::Wait(wait) = verdict else { return None };
        let victims: Vec<_> = wait.preempts.iter().map(|at| &plan.world.holders[*at]).collect();
        victims.iter().any(|victim| victim.key() == job).then_some((at, victims))
    };
    let Some((at, victims)) = plan.verdicts.iter().enumerate().find_map(victims_with_ours) else { return Ok(None) };

    let waiter = &seen.entries[plan.entries[at]];
    let label = waiter.label.as_ref();
    let is_ready =
        label.is_some_and(|label| label.state.is_ready_to_preempt() || compat::never_says_it_is_ready(label));
    if !is_ready {
        // Ask the waiter to check its GPUs.
        ledger.ring_waiter(&waiter.place)?;
    }
    let is_other_idle_victim = |other: &&Reservation| {
        let key = other.holder.key();
        key != job && victims.iter().any(|it| it.key() == key && !it.is_leaving && !it.is_preemptible)
    };
    let others = seen.reservations.iter().filter(is_other_idle_victim).filter_map(Reservation::measurements);
    Ok(Some(Demand {
        user: waiter.owner,
        waiter: label.filter(|_| waiter.owner == job.owner).and_then(|label| label.job.process()),
        is_ready,
        planned_at,
        others_read_at: others.map(|measured| measured.read_at).min(),
    }))
}
