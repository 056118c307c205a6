//! A backlog wakes the jobs that are due, one at a time.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::line::Due;
use super::process::Backlog;
use super::waking::{self, WakingOrder};
use crate::config::{self, Config};
use crate::ledger::{HEARTBEAT, Id, Place, Placeholder};
use crate::record::{Parking, Record};
use crate::sys::channel::Channel;
use crate::sys::{self, fd};

/// Jobs are woken one at a time, to keep their order. One that takes this long to find its place is passed.
const WAKING_PATIENCE: Duration = Duration::from_secs(10);
const MAX_WAKINGS: usize = 8;
const MAX_PLACEHOLDERS: usize = 64;
/// The pause before a job that could not be woken is tried again.
const RETRY: Duration = Duration::from_secs(1);

/// A job that has been woken, and has no place yet.
pub(super) struct Woken {
    pub id: Id,
    parking: Option<Parking>,
    pub channel: Channel,
    since: Instant,
}

impl Backlog<'_> {
    /// Reads our user's tickets, and finds the first job that is due.
    pub fn review(&mut self) -> Result<Due> {
        let ledger = self.ledger()?;
        self.tickets.read(&ledger, &self.line, &mut self.list)?;
        Ok(self.line.first_due(&self.tickets.awake, sys::uptime()))
    }

    /// When a job may next be woken. None while too many have not found their places.
    pub fn next_waking(&self) -> Option<Instant> {
        let after_the_last = self.woken.last().map(|woken| woken.since + WAKING_PATIENCE);
        after_the_last.max(Some(self.next_review)).filter(|_| self.woken.len() < MAX_WAKINGS)
    }

    pub fn wake_a_job_if_due(&mut self) {
        // Followers that are let go together must all be in the line first, as the last may be the one to go first.
        if self.line.is_empty()
            || self.followers.has_undecided()
            || self.next_waking().is_none_or(|at| Instant::now() < at)
        {
            return;
        }
        let due = self.review();
        self.move_placeholders();
        let pause = match due {
            Ok(Due::Now(id)) if self.wake(id).is_ok() => Duration::ZERO,
            // No event comes when a waiter is stopped.
            Ok(Due::Later(at)) => at.map_or(HEARTBEAT, |at| at.saturating_sub(sys::uptime()).min(HEARTBEAT)),
            Ok(Due::Now(_)) | Err(_) => {
                // Our jobs must hold nobody up while they cannot start.
                self.placeholders.clear();
                self.tickets.stop_watching();
                RETRY
            }
        };
        self.next_review = Instant::now() + pause;
    }

    /// Puts a placeholder just behind the place of each class's first job. So that job goes first once it is woken.
    fn move_placeholders(&mut self) {
        // The old ones go last, so that there is no gap.
        let mut old = std::mem::take(&mut self.placeholders);
        let Ok(ledger) = self.ledger() else { return };
        for (class, id) in self.line.fronts(sys::uptime()).take(MAX_PLACEHOLDERS.min(fd::limit() / 8)) {
            let Some((first, label)) = self.list.ticket_of(id) else { continue };
            let place = Place { arrival: first.arrival + 1, ..first }.standing_for(self.line.count_of(class));
            let is_in_place = old.get(&class).is_some_and(|it| it.stands_for(&place, &label));
            let placeholder =
                if is_in_place { old.remove(&class) } else { Placeholder::new(&ledger, place, label).ok() };
            self.placeholders.extend(placeholder.inspect(Placeholder::beat).map(|it| (class, it)));
        }
    }

    /// After an error, the job is still parked.
    fn wake(&mut self, id: Id) -> Result<()> {
        let (record, own) = match self.take_over(id) {
            Ok(both) => both,
            Err(error) if sys::is_shortage(&error) => return Err(error),
            Err(_) => {
                self.forget(id);
                return Ok(());
            }
        };
        // A waiter outlasts a broken settings file. So must the thousands of jobs behind it.
        if self.can_check_settings
            && let Err(error) = Config::load(self.config.flags.clone())
            && has_our_settings(&record)
        {
            return Err(error);
        }
        let arrival = self.line.arrival_of(id).unwrap_or_else(sys::uptime);
        // The job must not look parked when it ends, or comes back for a retry.
        self.lifeline.unpark(id);
        match waking::wake(&record, &own.inbox, &WakingOrder { arrival, signals: self.for_jobs.clone() }) {
            Ok(channel) => self.woken.push(Woken { id, parking: record.spec.parking, channel, since: Instant::now() }),
            Err(error) if sys::is_shortage(&error) && self.lifeline.park(id).is_ok() => return Err(error),
            Err(_) => {}
        }
        self.forget(id);
        Ok(())
    }

    /// Takes note of the woken jobs that have found their places, or have ended.
    pub fn note_placed_jobs(&mut self) {
        for woken in self.woken.extract_if(.., |woken| fd::is_ready(&woken.channel)) {
            self.list.remove(woken.id);
            if let Some(parking) = woken.parking {
                self.tickets.note_woken(woken.id, parking);
            }
            self.next_review = Instant::now();
        }
    }
}

/// Whether the job would read the same settings files as this process.
fn has_our_settings(job: &Record) -> bool {
    let Ok(variables) = job.environment() else { return false };
    let value = |wanted: &str| variables.iter().find(|(name, _)| name.0 == wanted).map(|(_, value)| value.0.clone());
    config::FILE_VARIABLES.into_iter().all(|name| value(name) == std::env::var_os(name))
}
