//! Decides when a job that gives way must end for a waiter, or for a drain.
//!
//! Anyone can ring the job's keeper, so the keeper does not trust a ring, and runs the planner itself. It does that on
//! a thread, because a lock folder that is flooded with claims must not delay a time limit or an order.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config::Config;
use crate::ledger::{JobKey, Ledger, Reservation, SHORT_STEP, compat};
use crate::plan::Observation;
use crate::plan::planner::Verdict;
use crate::sys;
use crate::sys::process::ProcessId;

/// How soon to plan again while a waiter needs our GPUs. Nobody may ring us once it or another keeper has checked.
const PLAN_AGAIN_IN: Duration = Duration::from_millis(250);

/// Why a job is to give way.
#[derive(Clone, Copy)]
pub enum Need {
    Waiter(Demand),
    /// A drain has begun on one of its GPUs. That ends only a preemptible job.
    Drain,
}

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
    /// Where the result of `find_need` will arrive. None unless a plan is being made.
    answer: Option<Receiver<Option<Need>>>,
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

    /// A drain, or a waiter that is ready, if any. Starts a plan if one is due, and waits for it only briefly.
    pub fn need(&mut self, config: &Config, ledger: &Arc<Ledger>, job: JobKey) -> Option<Need> {
        if self.answer.is_none() && Instant::now() >= self.next_plan {
            self.next_plan = Instant::now() + compat::PLAN_UNRUNG_EVERY;
            self.answer = Some(start_planning(config.clone(), ledger.clone(), job));
        }
        let answer = self.answer.as_ref()?.recv_timeout(SHORT_STEP);
        if !matches!(answer, Err(RecvTimeoutError::Timeout)) {
            self.answer = None;
        }
        let need = answer.ok()??;
        self.next_plan = self.next_plan.min(Instant::now() + PLAN_AGAIN_IN);
        Some(need).filter(|need| !matches!(need, Need::Waiter(demand) if !demand.is_ready))
    }
}

/// Runs `find_need` on a thread. An error counts as no preemption.
fn start_planning(config: Config, ledger: Arc<Ledger>, job: JobKey) -> Receiver<Option<Need>> {
    let (sender, answer) = mpsc::channel();
    let plan = move || {
        let _ = sender.send(find_need(&config, &ledger, job).unwrap_or_default());
    };
    // At the limit on processes no thread can start, but the job must still be preempted.
    if std::thread::Builder::new().spawn(plan.clone()).is_err() {
        plan();
    }
    answer
}

/// Makes the plan, and returns what our job must end for, if anything.
///
/// A plan alone is not enough to end a job. Only the waiter knows whether its other GPUs are locked or busy. So the
/// waiter checks them first, and then says in its label that it is ready.
fn find_need(config: &Config, ledger: &Ledger, job: JobKey) -> Result<Option<Need>> {
    let planned_at = sys::uptime();
    let holders = ledger.holders()?;
    let parent_key = holders.iter().find(|holder| holder.key() == job).and_then(|holder| holder.parent_key());
    let parent = holders.iter().find(|holder| Some(holder.key()) == parent_key);
    // The rules decide which bookings count, and we must agree on that with the waiters.
    let changed = config.if_changed();
    let seen =
        Observation::read(changed.as_ref().unwrap_or(config), ledger, parent, &ledger.places(parent_key)?, None)?;
    let ours = seen.reservations.iter().find(|it| it.holder.key() == job && it.is_preemptible());
    if ours.is_some_and(|ours| seen.calendar.drains_in_force(seen.clock).any(|drain| drain.covers_job(ours))) {
        return Ok(Some(Need::Drain));
    }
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
    Ok(Some(Need::Waiter(Demand {
        user: waiter.owner,
        waiter: label.filter(|_| waiter.owner == job.owner).and_then(|label| label.job.process()),
        is_ready,
        planned_at,
        others_read_at: others.map(|measured| measured.read_at).min(),
    })))
}
