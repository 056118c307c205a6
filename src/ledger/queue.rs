//! The queue: a lifeline and a label for each waiter, and the time at which each user was last served.
//!
//! Times here are the host's uptime, which does not change when the clock is set. They are kept in the time stamps of
//! files, which only the owner can set.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::fcntl::OFlag;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;

use super::lifeline::Probe;
use super::timing::as_uptime;
use super::{Cause, JobKey, Ledger, Order, Place, QueueEntry, STALE, compat, names, orders};
use crate::sys;

/// A live ticket. Its descriptor wakes poll when that waiter is served, leaves or dies.
pub struct Ticket {
    pub place: Place,
    pub owner: u32,
    lifeline: File,
    /// Whether the waiter's heartbeat was fresh when the ticket was opened.
    pub is_awake: bool,
    /// False for a waiter of an older release, which cannot plan for newer ones.
    pub knows_bookings: bool,
}

impl Ticket {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.place.id, owner: self.owner }
    }

    /// When the ticket will be stale, unless it is refreshed. None if it is stale now.
    pub fn fresh_until(&self) -> Option<Instant> {
        fresh_until(&self.place, &self.lifeline.metadata().ok()?)
    }

    /// Makes the waiter look at the folder again.
    pub fn ring(&self) {
        orders::ring(&self.lifeline);
    }

    /// Cancels the waiter. From now on others pass over it, even if it is stopped and cannot leave.
    pub fn cancel(&self, cause: Cause) -> Result<()> {
        orders::send(&self.lifeline, Order::Force(cause))?;
        compat::signal_waiter_of_0_1(&self.place, self.owner, &self.lifeline)
    }
}

fn fresh_until(place: &Place, lifeline: &Metadata) -> Option<Instant> {
    // A time far in the future is no fresher than one far in the past.
    let age = match compat::ticket_age(place, lifeline) {
        Some(age) => age,
        None => sys::uptime().abs_diff(as_uptime(lifeline.atime(), lifeline.atime_nsec())?),
    };
    Some(Instant::now() + STALE.checked_sub(age)?)
}

impl Place {
    /// Whether this waiter puts a lost label back once it is rung.
    pub fn restores_its_label(&self) -> bool {
        !self.is_bare() && !self.is_placeholder() && !compat::is_0_1(self)
    }
}

impl AsFd for Ticket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }
}

impl Ledger {
    /// Every ticket's place, live or not, in order.
    pub fn all_places(&self) -> Result<Vec<Place>> {
        let names = self.queue.list_and_sweep()?;
        // Looking up a dead backlog removes its files.
        self.backlogs_among(&names)?;
        let mut places: Vec<_> = names.iter().filter_map(|name| Place::parse(name)).collect();
        places.sort_unstable();
        Ok(places)
    }

    /// Whether the ticket at this place, live or not, is our own user's.
    pub fn is_own_ticket(&self, place: &Place) -> bool {
        self.queue.owned_by(sys::uid()).stat_lifeline(&place.text()).is_some()
    }

    /// The places in one queue: that of the runs nested in `parent`, or with None the host's queue.
    pub fn places(&self, parent: Option<JobKey>) -> Result<Vec<Place>> {
        let is_in_queue = |place: &Place| match parent {
            None => place.parent.is_none(),
            Some(job) => {
                place.parent == Some(job.id) && self.queue.owned_by(job.owner).stat_lifeline(&place.text()).is_some()
            }
        };
        let (ours, others): (Vec<_>, Vec<_>) = self.all_places()?.into_iter().partition(is_in_queue);
        self.sweep_queues(&others)?;
        Ok(ours)
    }

    /// Removes the dead tickets at the front of each queue. If all of a queue's waiters are dead, nobody else does.
    fn sweep_queues(&self, places: &[Place]) -> Result<()> {
        let mut live_queues = Vec::new();
        for place in places {
            // Looking up a dead waiter's ticket removes its files.
            if !live_queues.contains(&place.parent) && self.ticket(place)?.is_some() {
                live_queues.push(place.parent);
            }
        }
        Ok(())
    }

    /// The ticket at a place. None if its waiter has gone or is cancelled.
    ///
    /// Removes the files that a dead waiter left, where we are allowed to.
    pub fn ticket(&self, place: &Place) -> Result<Option<Ticket>> {
        let name = place.text();
        match self.queue.probe(&name)? {
            Probe::Alive(_, metadata) if orders::is_forced(&metadata) => {}
            Probe::Alive(lifeline, metadata) => {
                return Ok(Some(Ticket {
                    place: place.clone(),
                    owner: metadata.uid(),
                    lifeline,
                    is_awake: fresh_until(place, &metadata).is_some(),
                    knows_bookings: compat::knows_bookings(&metadata),
                }));
            }
            Probe::Dead(owner) => {
                self.labels.owned_by(owner).remove(&names::draft_label(place.id));
                self.labels.owned_by(owner).remove(&names::ticket_label(place.id));
                self.queue.remove(&name);
            }
            Probe::Missing => {}
        }
        Ok(None)
    }

    /// The waiter at a place, with its label. None if it has gone or is cancelled.
    pub fn queue_entry(&self, place: &Place) -> Result<Option<QueueEntry>> {
        let Some(ticket) = self.ticket(place)? else { return Ok(None) };
        let label = self.ticket_label(ticket.key());
        let Ticket { place, owner, is_awake, knows_bookings, .. } = ticket;
        Ok(Some(QueueEntry { place, owner, is_awake, knows_bookings, label }))
    }

    /// The live waiters at these places, in the same order. Placeholders are left out.
    pub fn queue_entries(&self, places: &[Place]) -> Result<Vec<QueueEntry>> {
        places
            .iter()
            .filter(|place| !place.is_placeholder())
            .filter_map(|place| self.queue_entry(place).transpose())
            .collect()
    }

    /// Makes the waiter at this place look at the folder again. Does nothing if it has gone.
    pub fn ring_waiter(&self, place: &Place) -> Result<()> {
        if let Some(ticket) = self.ticket(place)? {
            ticket.ring();
        }
        Ok(())
    }

    /// Rings the first waiter among these places, which plans for everyone. If one of an older release is ahead of it,
    /// that one plans too, and is rung too.
    pub fn ring_first_waiter(&self, places: &[Place]) -> Result<()> {
        let Some(first) = self.first_awake(places.iter(), |_| true)? else { return Ok(()) };
        first.ring();
        if !first.knows_bookings
            && let Some(ticket) = self.first_awake_ticket(places.iter())?
        {
            ticket.ring();
        }
        Ok(())
    }

    /// Tells the host's queue that the plan may have changed. If that fails, the next heartbeat finds it.
    pub fn ring_host_queue(&self) {
        let _ = self.places(None).and_then(|places| self.ring_first_waiter(&places));
    }

    /// The first ticket at these places whose waiter is awake and can plan for us.
    pub fn first_awake_ticket<'a>(&self, places: impl Iterator<Item = &'a Place>) -> Result<Option<Ticket>> {
        self.first_awake(places, |ticket| ticket.knows_bookings)
    }

    fn first_awake<'a>(
        &self,
        places: impl Iterator<Item = &'a Place>,
        counts: fn(&Ticket) -> bool,
    ) -> Result<Option<Ticket>> {
        for place in places.filter(|place| compat::can_be_first(place)) {
            if let Some(ticket) = self.ticket(place)?.filter(|ticket| ticket.is_awake && counts(ticket)) {
                return Ok(Some(ticket));
            }
        }
        Ok(None)
    }

    /// A job's live ticket, if it has one.
    pub fn ticket_of(&self, job: JobKey) -> Result<Option<Ticket>> {
        for place in self.all_places()?.iter().filter(|place| place.id == job.id) {
            if let Some(ticket) = self.ticket(place)?.filter(|ticket| ticket.owner == job.owner) {
                return Ok(Some(ticket));
            }
        }
        Ok(None)
    }

    /// When this user was last given GPUs.
    pub fn last_served(&self, user: u32) -> Option<Duration> {
        let stat = self.format.owned_by(user).stat_file(&names::served(user))?;
        // A later time is from before a reboot.
        as_uptime(stat.st_mtime, stat.st_mtime_nsec).filter(|time| *time <= sys::uptime())
    }

    /// Records that this user has been given GPUs now. A failure affects only this user's place in the order.
    pub fn note_served(&self) {
        let name = names::served(sys::uid());
        let file = self.format.owned_by(sys::uid()).open_file(&name);
        let file = file.or_else(|| self.format.create(&name, OFlag::O_RDONLY, 0o1644).ok());
        if let Some(file) = file.filter(|file| file.metadata().is_ok_and(|metadata| metadata.nlink() == 1)) {
            let _ = futimens(&file, &TimeSpec::UTIME_NOW, &sys::uptime().into());
        }
    }
}
