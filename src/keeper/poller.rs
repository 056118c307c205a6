//! Asks the driver from time to time, and never waits for it. So a driver that hangs cannot make a keeper miss its
//! job's end.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::helpers::Backoff;
use crate::gpu::{Detail, Driver, Usage, Uuid};

pub struct DriverPoller {
    driver: Driver,
    due: Instant,
    /// The delay after the driver fails.
    backoff: Backoff,
}

pub enum Polled {
    /// No reading is due, or its answer has not come.
    Nothing,
    /// The driver or one of the cards has failed. The next try is arranged.
    Failed,
    /// Each GPU's usage, and the uptime of the reading. The caller must say when the next is due.
    Read(Vec<Usage>, Duration),
}

impl DriverPoller {
    pub fn new(driver: Driver, first_in: Duration) -> DriverPoller {
        DriverPoller { driver, due: Instant::now() + first_in, backoff: Backoff::default() }
    }

    /// A descriptor that wakes poll when the driver answers. None if no answer is pending.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.driver.pending_answer().map(|(fd, _)| fd)
    }

    pub fn wake_at(&self) -> Instant {
        self.driver.pending_answer().map_or(self.due, |(_, deadline)| deadline)
    }

    pub fn ask_in(&mut self, pause: Duration) {
        self.due = Instant::now() + pause;
    }

    /// Asks the driver if that is due, or takes its answer.
    pub fn poll(&mut self, gpus: &[Uuid], detail: Detail) -> Polled {
        if self.driver.pending_answer().is_none() && Instant::now() < self.due {
            return Polled::Nothing;
        }
        let Some(reading) = self.driver.poll_reading(gpus, detail) else { return Polled::Nothing };
        if let Ok(reading) = reading
            && let Ok(usage) = reading.usage.into_iter().collect()
        {
            self.backoff = Backoff::default();
            return Polled::Read(usage, reading.taken);
        }
        // A new helper starts the driver's library afresh, which may fix the error.
        self.driver.stop_helper();
        self.due = self.backoff.next_try();
        Polled::Failed
    }
}
