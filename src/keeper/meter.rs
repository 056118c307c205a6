//! Measures a reservation of whole GPUs while it lasts. It never waits for the driver.
//!
//! The first reading comes after a second, so a shorter job starts no helper and pays nothing.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::helpers::Backoff;
use super::tally::{Interval, ReadingTime, Tally};
use crate::config::Config;
use crate::gpu::{Detail, Driver, MeasuredUse, Reading, Usage, Uuid};
use crate::ledger::{Claim, Kind, LONGEST_READING_PAUSE, Measurements};
use crate::sys;

const FIRST_READING: Duration = Duration::from_secs(1);
/// Between readings, we pause for a quarter of the job's age, but for this long at least.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
/// The same for a job that may be reclaimed within seconds.
const SHORTEST_PAUSE_TO_RECLAIM: Duration = Duration::from_millis(200);
/// A reading may be late by the length of its pause, or by this much. After that, we or the driver were held up.
const MAX_DELAY: Duration = Duration::from_secs(1);

pub struct Meter {
    driver: Driver,
    gpus: Vec<Uuid>,
    detail: Detail,
    tallies: Vec<Tally>,
    began: Duration,
    longest_pause: Duration,
    /// When the last reading was taken, or the GPUs were granted.
    last: ReadingTime,
    pause: Duration,
    next_reading: Instant,
    /// The delay after the driver fails.
    backoff: Backoff,
    /// What the last reading found on each GPU. Empty if it failed for any.
    pub usage: Vec<Usage>,
}

impl Meter {
    /// A short `reclaim_after` needs more readings. For a hold, any needs the GPUs' processes too.
    pub fn new(config: &Config, claim: &Claim, reclaim_after: Option<Duration>) -> Meter {
        let needs_processes = claim.label.kind == Kind::Hold && reclaim_after.is_some();
        let for_limit = |limit: Duration| (limit / 10).clamp(SHORTEST_PAUSE_TO_RECLAIM, LONGEST_READING_PAUSE);
        let began = sys::uptime();
        Meter {
            driver: config.driver(),
            tallies: claim.gpus().into_iter().map(Tally::new).collect(),
            gpus: claim.gpus(),
            detail: if needs_processes { Detail::BusyAndWork } else { Detail::Work },
            began,
            longest_pause: reclaim_after.map_or(LONGEST_READING_PAUSE, for_limit),
            last: ReadingTime { uptime: began, time_of_day: claim.label.since },
            pause: FIRST_READING,
            next_reading: Instant::now() + FIRST_READING,
            backoff: Backoff::default(),
            usage: Vec::new(),
        }
    }

    /// A descriptor that wakes poll when the driver answers. None if no answer is pending.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.driver.pending_answer().map(|(fd, _)| fd)
    }

    pub fn wake_at(&self) -> Instant {
        self.driver.pending_answer().map_or(self.next_reading, |(_, deadline)| deadline)
    }

    /// Makes the next reading due at once.
    pub fn read_now(&mut self) {
        self.next_reading = Instant::now();
    }

    /// Asks the driver if that is due, or takes its answer. Returns whether a reading has ended, or failed.
    pub fn update(&mut self) -> bool {
        if self.driver.pending_answer().is_none() && Instant::now() < self.next_reading {
            return false;
        }
        let Some(reading) = self.driver.poll_reading(&self.gpus, self.detail) else { return false };
        let has_failed = reading.is_err();
        self.add(reading.ok());
        self.pause = ((self.last.uptime - self.began) / 4).max(SHORTEST_PAUSE).min(self.longest_pause);
        self.next_reading = Instant::now() + self.pause;
        if has_failed {
            self.next_reading = self.next_reading.max(self.backoff.next_try());
        } else {
            self.backoff = Backoff::default();
        }
        true
    }

    fn add(&mut self, reading: Option<Reading>) {
        let now = sys::uptime();
        let taken = reading.as_ref().map_or(now, |reading| reading.taken).clamp(self.last.uptime, now);
        let length = taken - self.last.uptime;
        let is_on_time = now <= self.last.uptime + self.pause + self.pause.max(MAX_DELAY);
        let is_first = self.last.uptime == self.began;
        let usage = reading.map(|reading| reading.usage).unwrap_or_default();
        for (at, tally) in self.tallies.iter_mut().enumerate() {
            let usage = usage.get(at).and_then(|usage| usage.as_ref().ok());
            // A reading that does not join up with the last one says nothing sure of the time between them.
            let work = usage.and_then(|usage| usage.work).filter(|work| is_first || (is_on_time && work.follows_last));
            let was_idle = is_on_time && work.is_some_and(|work| work.was_idle);
            tally.add(Interval { from: self.last, length, utilization: work.and_then(|it| it.utilization), was_idle });
            if let Some(usage) = usage {
                tally.add_memory(usage);
            }
        }
        self.usage = usage.into_iter().collect::<Result<_, _>>().unwrap_or_default();
        self.last = ReadingTime { uptime: taken, time_of_day: Timestamp::now() };
    }

    /// When the last reading was taken, as uptime.
    pub fn read_at(&self) -> Duration {
        self.last.uptime
    }

    /// Since when none of the GPUs has worked, as uptime.
    pub fn idle_since(&self) -> Option<Duration> {
        let each: Option<Vec<_>> = self.tallies.iter().map(|tally| Some(tally.idle_since?.uptime)).collect();
        each?.into_iter().max()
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
