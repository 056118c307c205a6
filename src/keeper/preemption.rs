//! When a preemptible job must give way. Anyone can ring its keeper, so that makes the plan for itself.
//!
//! A thread makes it, because a folder that is flooded with claims must not put off a limit or an order.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use crate::ledger::{HEARTBEAT, JobKey, Ledger, SHORT_STEP};
use crate::reserve::preemption;

pub struct PreemptionWatch {
    /// Version 0.1 does not ring, so we also look unasked.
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
            self.next_plan = Instant::now() + HEARTBEAT;
            let (ledger, (sender, answer)) = (ledger.clone(), mpsc::channel());
            let plan = move || _ = sender.send(preemption::preempting_user(&ledger, job).unwrap_or_default());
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
