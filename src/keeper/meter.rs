//! Measures a reservation of whole GPUs while it lasts.
//!
//! The first reading comes after a second, so a shorter job starts no helper and pays nothing.

use std::time::Duration;

use jiff::Timestamp;

use super::poller::{DriverPoller, Polled};
use super::tally::{Interval, ReadingTime, Tally};
use crate::config::Config;
use crate::gpu::{Detail, MeasuredUse, Usage};
use crate::ledger::{Claim, LONGEST_READING_PAUSE, Measurements};
use crate::sys;

const FIRST_READING: Duration = Duration::from_secs(1);
/// Between readings, we pause for a quarter of the job's age, but for this long at least.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// The same for a job that may be reclaimed within seconds.
const SHORTEST_PAUSE_TO_RECLAIM: Duration = Duration::from_millis(200);
/// A reading may be late by the length of its pause, or by this much. After that, we or the driver were held up.
const MAX_DELAY: Duration = Duration::from_secs(1);

pub struct Meter {
    pub poller: DriverPoller,
    /// What the last reading found on each GPU. Empty if it failed.
    pub usage: Vec<Usage>,
    tallies: Vec<Tally>,
    began: Duration,
    longest_pause: Duration,
    /// When the last reading was taken, or the GPUs were granted.
    last: ReadingTime,
    pause: Duration,
}

impl Meter {
    /// A short `reclaim_after` needs more readings.
    pub fn new(config: &Config, claim: &Claim, reclaim_after: Option<Duration>) -> Meter {
        let for_limit = |limit: Duration| (limit / 10).clamp(SHORTEST_PAUSE_TO_RECLAIM, LONGEST_READING_PAUSE);
        let began = sys::uptime();
        Meter {
            poller: DriverPoller::new(config.driver(), FIRST_READING),
            usage: Vec::new(),
            tallies: claim.gpus().into_iter().map(Tally::new).collect(),
            began,
            longest_pause: reclaim_after.map_or(LONGEST_READING_PAUSE, for_limit),
            last: ReadingTime { uptime: began, time_of_day: claim.label.since },
            pause: FIRST_READING,
        }
    }

    /// Asks the driver if that is due, or takes its answer. Returns whether a reading has ended, or failed.
    pub fn update(&mut self, detail: Detail) -> bool {
        let gpus: Vec<_> = self.tallies.iter().map(|tally| tally.gpu.clone()).collect();
        match self.poller.poll(&gpus, detail) {
            Polled::Nothing => return false,
            Polled::Failed => self.add(Vec::new(), sys::uptime()),
            Polled::Read(usage, taken) => {
                self.add(usage, taken.max(self.last.uptime));
                self.pause = ((self.last.uptime - self.began) / 4).max(SHORTEST_PAUSE).min(self.longest_pause);
                self.poller.ask_in(self.pause);
            }
        }
        true
    }

    fn add(&mut self, usage: Vec<Usage>, taken: Duration) {
        let length = taken.saturating_sub(self.last.uptime);
        let is_on_time = sys::uptime() <= self.last.uptime + self.pause + self.pause.max(MAX_DELAY);
        let is_first = self.last.uptime == self.began;
        for (at, tally) in self.tallies.iter_mut().enumerate() {
            let usage = usage.get(at);
            // A reading that does not join up with the last one says nothing sure of the time between them.
            let work = usage.and_then(|usage| usage.work).filter(|work| is_first || (is_on_time && work.follows_last));
            let was_idle = is_on_time && work.is_some_and(|work| work.was_idle);
            tally.add(Interval { from: self.last, length, utilization: work.and_then(|it| it.utilization), was_idle });
            if let Some(usage) = usage {
                tally.add_memory(usage);
            }
        }
        self.usage = usage;
        self.last = ReadingTime { uptime: taken, time_of_day: Timestamp::now() };
    }

    /// When the last reading began, as uptime.
    pub fn read_at(&self) -> Duration {
        self.last.uptime
    }

    /// For how long none of the GPUs had worked at the last reading.
    pub fn idle_for(&self) -> Option<Duration> {
        let each: Option<Vec<_>> = self.tallies.iter().map(|tally| Some(tally.idle_since?.uptime)).collect();
        Some(self.last.uptime.saturating_sub(each?.into_iter().max()?))
    }

    /// The figures so far. None until anything is known.
    pub fn figures(&self) -> Option<Vec<MeasuredUse>> {
        let figures: Vec<_> = self.tallies.iter().map(Tally::figures).collect();
        figures.iter().any(|gpu| gpu.utilization.is_some() || gpu.peak_memory_mib.is_some()).then_some(figures)
    }

    /// What the label should say.
    pub fn measurements(&self, gives_way_since: Option<Duration>) -> Option<Measurements> {
        Some(Measurements {
            read_at: self.last.uptime,
            gpus: self.figures()?,
            idle_since: self.tallies.iter().map(|tally| Some(tally.idle_since?.time_of_day)).collect(),
            gives_way_since,
        })
    }
}
