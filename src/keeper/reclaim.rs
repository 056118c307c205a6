//! Decides when an idle job gives way. Only the job's own keeper does, from its own readings.
//!
//! 1. At half the limit, the job is warned.
//! 2. At the limit, its label offers it to the planner, as a preemptible job's does.
//! 3. When a plan wants it ended, its GPUs are read once more. That is the *check*.
//! 4. It ends if a plan after the check still wants that, and the other idle jobs in that plan have been read too.
//!
//! Any work, and any doubt, goes back to the start.

use std::time::Duration;

use super::meter::Meter;
use super::preemption::Demand;
use crate::sys;
use crate::sys::process::ProcessId;
use crate::units::{show_duration, show_exact_duration};

/// The longest time from a check's answer to the job's end. After that, the job is checked again.
const CHECK_LASTS: Duration = Duration::from_secs(1);

/// Times are uptime.
#[derive(Clone, Copy)]
pub struct Reclaim {
    limit: Duration,
    is_warned: bool,
    /// Since when the job has been ready to give way, if it is.
    pub offered_at: Option<Duration>,
    check: Check,
    /// A process of the job that has waited for GPUs. It would end with the job, so the job cannot make room for it.
    pub own_waiter: Option<ProcessId>,
}

#[derive(Clone, Copy)]
enum Check {
    None,
    Asked(Duration),
    Passed { asked: Duration, answered: Duration },
}

impl Reclaim {
    pub fn after(limit: Duration) -> Reclaim {
        Reclaim { limit, is_warned: false, offered_at: None, check: Check::None, own_waiter: None }
    }

    /// Whether the job is near its limit, or past it.
    pub fn is_warned(&self) -> bool {
        self.is_warned
    }

    /// Takes in a new reading. Returns a warning for the job, if that is due. `may_end` is asked only past the limit.
    pub fn update(&mut self, meter: &Meter, may_end: impl FnOnce() -> bool) -> Option<String> {
        let Some(idle) = meter.idle_for() else {
            *self = Reclaim::after(self.limit);
            return None;
        };
        let waits_itself = || self.own_waiter.is_some_and(ProcessId::is_alive);
        let is_offered = idle >= self.limit && self.is_warned && !waits_itself() && may_end();
        self.offered_at = is_offered.then(|| self.offered_at.unwrap_or(meter.read_at()));
        self.check = match self.check {
            _ if !is_offered => Check::None,
            Check::Asked(asked) if meter.read_at() > asked => Check::Passed { asked, answered: sys::uptime() },
            check => check,
        };
        if idle < self.limit / 2 || self.is_warned {
            return None;
        }
        self.is_warned = true;
        Some(format!(
            "its GPUs have done no work for {}; from {} on, it gives way to a job that waits for them",
            show_duration(idle),
            show_exact_duration(self.limit)
        ))
    }

    /// A plan wants the job ended. Returns whether it may be. Otherwise this asks for a check, if that is needed.
    pub fn is_confirmed(&mut self, demand: &Demand, meter: &mut Meter) -> bool {
        let now = sys::uptime();
        match self.check {
            Check::Passed { asked, answered } if now - answered <= CHECK_LASTS => {
                return demand.planned_at >= answered && demand.others_read_at.is_none_or(|read_at| read_at >= asked);
            }
            Check::Asked(_) => {}
            Check::None | Check::Passed { .. } => self.check = Check::Asked(now),
        }
        meter.poller.ask_in(Duration::ZERO);
        false
    }
}
