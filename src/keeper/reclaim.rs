//! Decides when an idle job gives way. Only the job's own keeper does, from its own readings.
//!
//! 1. At half the limit, the job is warned.
//! 2. At the limit, its label offers it to the planner, as a preemptible job's does.
//! 3. When a plan wants it ended, the GPUs are read once more. The job ends only if a plan after that wants it too.
//!
//! Any work, and any doubt, goes back to the start.

use std::time::Duration;

use super::meter::Meter;
use crate::sys;
use crate::units::{show_duration, show_exact_duration};

/// The time from asking for the last check to the job's end. If that takes longer, the job is checked again.
const CHECK_LASTS: Duration = Duration::from_secs(1);

/// Times are uptime.
#[derive(Clone, Copy)]
pub struct Reclaim {
    limit: Duration,
    warned_at: Option<Duration>,
    offered_at: Option<Duration>,
    /// When a plan last made us ask for a reading.
    check_asked_at: Option<Duration>,
}

impl Reclaim {
    pub fn after(limit: Duration) -> Reclaim {
        Reclaim { limit, warned_at: None, offered_at: None, check_asked_at: None }
    }

    /// Since when the job has been ready to give way, if it is.
    pub fn offered_at(&self) -> Option<Duration> {
        self.offered_at
    }

    /// Takes in a new reading. Returns a warning for the job, if that is due. `may_end` is asked only past the limit.
    pub fn update(&mut self, meter: &Meter, may_end: impl FnOnce() -> bool) -> Option<String> {
        let now = meter.read_at();
        let Some(idle) = meter.idle_since().map(|since| now - since) else {
            *self = Reclaim::after(self.limit);
            return None;
        };
        let is_due = idle >= self.limit && self.warned_at.is_some();
        self.offered_at = (is_due && may_end()).then(|| self.offered_at.unwrap_or(now));
        if idle < self.limit / 2 || self.warned_at.is_some() {
            return None;
        }
        self.warned_at = Some(now);
        Some(format!(
            "its GPUs have done no work for {}; from {} on, it gives way to a job that waits for them",
            show_duration(idle),
            show_exact_duration(self.limit)
        ))
    }

    /// A plan wants the job ended. Returns whether a check has just found it still idle. If not, this asks for one.
    pub fn is_confirmed(&mut self, meter: &mut Meter) -> bool {
        let now = sys::uptime();
        let asked_at = self.check_asked_at.filter(|at| now - *at <= CHECK_LASTS).unwrap_or(now);
        self.check_asked_at = Some(asked_at);
        let is_checked = meter.read_at() > asked_at;
        if !is_checked {
            meter.read_now();
        }
        is_checked && self.offered_at.is_some()
    }
}
