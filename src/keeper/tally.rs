//! Adds up the readings of one GPU. Whatever is in doubt counts as work.

use std::time::Duration;

use jiff::Timestamp;

use crate::gpu::{MeasuredUse, Usage, Uuid};
use crate::units::MIB;

/// A moment on both clocks. The uptime decides, and the time of day is shown.
#[derive(Clone, Copy)]
pub struct ReadingTime {
    pub uptime: Duration,
    pub time_of_day: Timestamp,
}

/// What is known of a GPU from one reading to the next.
#[derive(Clone, Copy)]
pub struct Interval {
    pub from: ReadingTime,
    pub length: Duration,
    pub utilization: Option<f64>,
    pub was_idle: bool,
}

pub struct Tally {
    pub gpu: Uuid,
    /// The time whose utilisation is known, and the sum of utilisation × seconds over it.
    measured: Duration,
    percent_seconds: f64,
    peak_memory: Option<u64>,
    idle: Duration,
    /// None if the GPU worked in the last interval, or may have.
    pub idle_since: Option<ReadingTime>,
}

impl Tally {
    pub fn new(gpu: Uuid) -> Tally {
        Tally {
            gpu,
            measured: Duration::ZERO,
            percent_seconds: 0.0,
            peak_memory: None,
            idle: Duration::ZERO,
            idle_since: None,
        }
    }

    pub fn add(&mut self, interval: Interval) {
        if let Some(percent) = interval.utilization {
            self.measured += interval.length;
            self.percent_seconds += percent * interval.length.as_secs_f64();
        }
        if interval.was_idle {
            self.idle += interval.length;
            self.idle_since.get_or_insert(interval.from);
        } else {
            self.idle_since = None;
        }
    }

    pub fn add_memory(&mut self, usage: &Usage) {
        // A GB10 has no memory figure of its own, but gives that of each process.
        let of_processes = || usage.processes.iter().map(|client| client.memory).sum::<Option<u64>>();
        let used = usage.live_memory().or_else(|| of_processes().filter(|_| !usage.may_hide_processes));
        self.peak_memory = self.peak_memory.max(used);
    }

    pub fn figures(&self) -> MeasuredUse {
        let tenths = |number: f64| (number * 10.0).round() / 10.0;
        let mean = (!self.measured.is_zero()).then(|| self.percent_seconds / self.measured.as_secs_f64());
        MeasuredUse {
            gpu: self.gpu.clone(),
            utilization: mean.map(tenths),
            peak_memory_mib: self.peak_memory.map(|bytes| bytes.div_ceil(MIB)),
            idle_seconds: tenths(self.idle.as_secs_f64()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mean_is_over_the_time_that_is_known_and_doubt_is_not_idle() {
        let mut tally = Tally::new("GPU-1".to_owned().try_into().unwrap());
        let mut uptime = Duration::ZERO;
        let intervals = [(1, Some(90.0), false), (2, Some(0.0), true), (9, None, false), (3, Some(0.0), true)];
        for (seconds, utilization, was_idle) in intervals.into_iter().chain([(4, Some(0.0), true)]) {
            let (from, length) = (ReadingTime { uptime, time_of_day: Timestamp::MIN }, Duration::from_secs(seconds));
            tally.add(Interval { from, length, utilization, was_idle });
            uptime += length;
        }
        let figures = tally.figures();
        assert_eq!((figures.utilization, figures.idle_seconds, figures.peak_memory_mib), (Some(9.0), 9.0, None));
        assert_eq!(tally.idle_since.unwrap().uptime.as_secs(), 12);
    }
}
