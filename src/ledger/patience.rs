//! A short wait for another process to finish what it is doing.

use std::time::{Duration, Instant};

/// A slow step can end with a quick one: a keeper waits for the driver, and then removes its label just before its
/// claim. So the whole wait gets the time of its longest step.
pub struct StepWait {
    since: Instant,
    longest_step: Duration,
}

impl StepWait {
    pub fn since(since: Instant) -> StepWait {
        StepWait { since, longest_step: Duration::ZERO }
    }

    /// Whether to wait on. `step` is how long the present step may take, or zero if there is none.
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
