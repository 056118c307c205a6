//! Reads GPU use for a waiter, which must keep its turn through a driver that fails or is slow.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::waiter::Waiter;
use crate::config::Config;
use crate::exit::Stop;
use crate::gpu::{Detail, Driver, DriverError, Reading, Uuid};
use crate::ledger::STALE;
use crate::plan::reason::DRIVER_TROUBLE;

/// The longest pause between two looks at something that sends no event.
pub const POLL: Duration = Duration::from_millis(400);

pub struct DriverReader<'a> {
    config: &'a Config,
    pub driver: Driver,
    failing_since: Option<Instant>,
    /// The driver has once taken so long that our ticket nearly went stale.
    is_slow: bool,
}

impl<'a> DriverReader<'a> {
    pub fn new(config: &'a Config, driver: Driver) -> DriverReader<'a> {
        DriverReader { config, driver, failing_since: None, is_slow: false }
    }

    /// Reads from the driver. Returns None, after a pause, if the driver failed or was very slow.
    ///
    /// A waiter keeps its turn while the driver fails for less than `driver_timeout`. But it gives no heartbeat while a
    /// call hangs. So if only this waiter has the trouble, the others soon pass it.
    pub fn read(&mut self, gpus: &[Uuid], waiter: &mut Waiter) -> Result<Option<Reading>> {
        if !waiter.is_queued() {
            return self.driver.read(gpus, Detail::Busy, &mut || waiter.check()).map(Some);
        }
        let config = self.config;
        let start = Instant::now();
        let is_late = || start.elapsed() >= STALE - Duration::from_secs(1);
        waiter.beat();
        let mut while_waiting = || if is_late() { check_in_driver_trouble(config, waiter) } else { waiter.check() };
        let reading = self.driver.read(gpus, Detail::Busy, &mut while_waiting);
        waiter.beat();
        let failing_since = self.failing_since.take().unwrap_or(start);
        match reading {
            Err(error) if error.is::<DriverError>() && failing_since.elapsed() < config.driver_timeout => {
                self.failing_since = Some(failing_since);
                check_in_driver_trouble(config, waiter)?;
                waiter.pause(POLL)?;
                Ok(None)
            }
            // The waiters ahead of us may have hung too, and need a moment to come back. We pause for them only once,
            // because our driver may always be slow.
            Ok(_) if is_late() && !self.is_slow => {
                self.is_slow = true;
                waiter.note_driver_trouble(false);
                waiter.pause(POLL)?;
                Ok(None)
            }
            reading => reading.map(Some),
        }
    }

    /// Stops the driver's helper while we have nothing to ask. A slow driver stays open, or we would miss our next
    /// turn too.
    pub fn rest(&mut self) {
        if !self.is_slow {
            self.driver.stop_helper();
        }
    }
}

/// Says in our label that the driver does not answer. Fails if our time is over, or as [`Waiter::check`] does.
fn check_in_driver_trouble(config: &Config, waiter: &mut Waiter) -> Result<()> {
    waiter.note_driver_trouble(true);
    if waiter.is_overdue() {
        let why = if config.flags.quiet { String::new() } else { format!("gave up waiting: {DRIVER_TROUBLE}") };
        return Err(Stop::With(waiter.request.refusal_status, why).into());
    }
    waiter.check()
}
