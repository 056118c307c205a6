//! The times that all processes of a lock folder agree on.

use std::time::{Duration, Instant};

/// How often a waiter shows that it is awake.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// A waiter with no heartbeat for this long is passed over (guarantee 8).
pub const STALE: Duration = Duration::from_secs(4);

/// How long to wait for another process to finish a step that takes it microseconds.
pub const SHORT_STEP: Duration = Duration::from_millis(100);
/// How long to wait for another process to finish a step that involves the driver.
pub const DRIVER_STEP: Duration = Duration::from_millis(2500);
/// How long to wait for an answer that we can do without.
pub const BRIEF_WAIT: Duration = SHORT_STEP.saturating_mul(5);

/// Reads a file's time stamp as uptime. None if it is a time of day, as on a new or touched file.
pub(super) fn as_uptime(seconds: i64, nanos: i64) -> Option<Duration> {
    let time = Duration::new(seconds.try_into().ok()?, nanos.try_into().ok()?);
    (time <= crate::sys::uptime() + crate::units::LONGEST).then_some(time)
}

/// A short wait for another process to finish what it is doing.
///
/// A quick step can follow a slow one: a keeper waits for the driver, and then removes its label just before its claim.
/// So the whole wait may last as long as its longest step.
pub struct StepWait {
    since: Instant,
    longest_step: Duration,
}

impl StepWait {
    pub fn since(since: Instant) -> StepWait {
        StepWait { since, longest_step: Duration::ZERO }
    }

    /// Whether to go on waiting. `step` is how long the present step may take, or zero if no step is left.
    pub fn lasts_for(&mut self, step: Duration) -> bool {
        self.longest_step = self.longest_step.max(step);
        !step.is_zero() && self.since.elapsed() < self.longest_step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_millis(100);
    const SLOW: Duration = Duration::from_secs(3600);

    fn after_a_second() -> StepWait {
        StepWait::since(Instant::now() - Duration::from_secs(1))
    }

    #[test]
    fn a_quick_step_is_waited_for_after_a_slow_one() {
        let mut patience = after_a_second();
        assert!(patience.lasts_for(SLOW));
        assert!(patience.lasts_for(QUICK));
    }

    #[test]
    fn a_step_that_has_had_its_time_is_not_waited_for() {
        assert!(!after_a_second().lasts_for(QUICK));
    }

    #[test]
    fn the_wait_ends_when_no_step_is_left() {
        let mut patience = after_a_second();
        assert!(patience.lasts_for(SLOW));
        assert!(!patience.lasts_for(Duration::ZERO));
    }
}
