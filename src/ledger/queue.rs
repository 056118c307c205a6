//! The queue: one lifeline for each waiter, whose name gives its place.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::sys::time::TimeSpec;

use super::lifeline::Probe;
use super::{Id, Ledger, TicketLabel};

/// How often a waiter refreshes its ticket's time.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// A ticket this old belongs to a stopped or frozen waiter, and is passed over (invariant 8).
const STALE: Duration = Duration::from_secs(4);

/// A place in the queue. The fields are in the order that decides who is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub priority: std::cmp::Reverse<i32>,
    /// Nanoseconds of uptime.
    pub arrival: u64,
    pub id: Id,
    /// Nested waiters queue among themselves.
    pub parent: Option<Id>,
    /// Equal for waiters that want the same thing. Only the first of those has anything to do.
    pub shape: u64,
}

impl Place {
    fn name(&self) -> String {
        let parent = self.parent.map_or("top".to_owned(), String::from);
        format!("{}.{:x}.{}.{parent}.{:x}", self.priority.0, self.arrival, self.id, self.shape)
    }

    fn parse(name: &str) -> Option<Place> {
        let mut fields = name.split('.');
        Some(Place {
            priority: std::cmp::Reverse(fields.next()?.parse().ok()?),
            arrival: u64::from_str_radix(fields.next()?, 16).ok()?,
            id: Id::from_name(fields.next()?)?,
            parent: match fields.next()? {
                "top" => None,
                id => Some(Id::from_name(id)?),
            },
            shape: u64::from_str_radix(fields.next()?, 16).ok().filter(|_| fields.next().is_none())?,
        })
    }

    fn label_name(&self) -> String {
        format!("{}.wait", self.id)
    }

    fn draft_name(&self) -> String {
        format!("{}.next", self.id)
    }
}

/// Someone else's live ticket. Its descriptor wakes poll when that waiter is served, leaves or dies.
pub struct Waiter {
    pub place: Place,
    pub owner: u32,
    lifeline: File,
}

impl Waiter {
    /// When it will be stale unless it is refreshed. None if it is stale now.
    pub fn fresh_until(&self) -> Option<Instant> {
        let refreshed = self.lifeline.metadata().ok()?.modified().ok()?;
        // A time far in the future is no fresher than one far in the past.
        let age = SystemTime::now().duration_since(refreshed).unwrap_or_else(|ahead| ahead.duration());
        Some(Instant::now() + STALE.checked_sub(age)?)
    }
}

impl AsFd for Waiter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }
}

impl Ledger {
    /// Every ticket, live or not, in serving order.
    pub fn places(&self) -> Result<Vec<Place>> {
        let mut places = self.unsorted_places()?;
        places.sort_unstable();
        Ok(places)
    }

    pub fn places_ahead_of(&self, mine: &Place) -> Result<Vec<Place>> {
        let (mut ahead, others): (Vec<_>, Vec<_>) =
            self.unsorted_places()?.into_iter().partition(|place| place.parent == mine.parent && place < mine);
        // A dead ticket that is ahead of nobody would stay for good. A live one will sweep in its turn.
        for place in others.into_iter().filter(|place| place != mine) {
            if self.waiter(place)?.is_some() {
                break;
            }
        }
        ahead.sort_unstable();
        Ok(ahead)
    }

    fn unsorted_places(&self) -> Result<Vec<Place>> {
        Ok(self.queue.entries()?.iter().filter_map(|name| Place::parse(name)).collect())
    }

    /// None if that waiter has gone. What a dead one left is removed.
    pub fn waiter(&self, place: Place) -> Result<Option<Waiter>> {
        match self.queue.probe(&place.name())? {
            Probe::Alive(lifeline, metadata) => return Ok(Some(Waiter { place, owner: metadata.uid(), lifeline })),
            Probe::Dead(owner) => {
                self.labels.remove_if_owned(&place.draft_name(), owner);
                self.labels.remove_if_owned(&place.label_name(), owner);
                self.queue.remove(&place.name());
            }
            Probe::Missing => {}
        }
        Ok(None)
    }

    pub fn ticket_label(&self, waiter: &Waiter) -> Option<TicketLabel> {
        self.read_label(&waiter.place.label_name(), waiter.owner)
    }

    fn active_waiter(&self, place: Place) -> Result<Option<Waiter>> {
        Ok(self.waiter(place)?.filter(|waiter| waiter.fresh_until().is_some()))
    }

    /// The last active waiter of one shape among `ahead`.
    pub fn last_alike(&self, ahead: &[Place], shape: u64) -> Result<Option<Waiter>> {
        let alike = ahead.iter().rev().filter(|place| place.shape == shape);
        alike.filter_map(|place| self.active_waiter(*place).transpose()).next().transpose()
    }

    /// The first active waiter of each shape among `ahead`.
    pub fn leaders(&self, ahead: &[Place]) -> Result<Vec<(Waiter, TicketLabel)>> {
        let (mut leaders, mut shapes) = (Vec::new(), HashSet::new());
        for place in ahead {
            if !shapes.contains(&place.shape)
                && let Some(waiter) = self.active_waiter(*place)?
                && let Some(label) = self.ticket_label(&waiter)
            {
                shapes.insert(place.shape);
                leaders.push((waiter, label));
            }
        }
        Ok(leaders)
    }

    pub fn enqueue(&self, place: Place, label: &TicketLabel) -> Result<Ticket<'_>> {
        let lifeline = self.queue.publish_lifeline(&place.name())?;
        let ticket = Ticket { ledger: self, place, lifeline, next_beat: next_beat() };
        self.write_label(&place.label_name(), label)?;
        Ok(ticket)
    }
}

/// Beats fall on the half second, because waking many waiters together costs far less than waking each alone.
fn next_beat() -> Instant {
    Instant::now() + HEARTBEAT - Duration::from_nanos(u64::from(crate::sys::uptime().subsec_nanos() % 500_000_000))
}

/// Our own place in the queue. Dropping it only tidies: a killed waiter's ticket is dead all the same.
pub struct Ticket<'a> {
    ledger: &'a Ledger,
    place: Place,
    lifeline: File,
    pub next_beat: Instant,
}

impl Ticket<'_> {
    /// Shows that we are awake, if that is due. Returns false if someone has deleted the ticket.
    pub fn beat(&mut self) -> bool {
        if Instant::now() >= self.next_beat {
            self.next_beat = next_beat();
            let _ = nix::sys::stat::futimens(&self.lifeline, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW);
        }
        self.lifeline.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    /// On a full disk, the older label stands.
    pub fn relabel(&self, label: &TicketLabel) {
        let (labels, draft) = (&self.ledger.labels, self.place.draft_name());
        if self.ledger.write_label(&draft, label).is_err() || labels.rename(&draft, &self.place.label_name()).is_err() {
            labels.remove(&draft);
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.ledger.labels.remove(&self.place.label_name());
        self.ledger.queue.remove(&self.place.name());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::units::seeded())]

        #[test]
        fn a_fuzzed_name_is_ignored_or_reads_back(
            name in r"-?[0-9]{0,11}\.[0-9a-f]{0,17}\.[0-9a-f]{12}\.(top|[0-9a-f]{12}|\PC)\.[0-9a-g.]{0,9}",
        ) {
            if let Some(place) = Place::parse(&name) {
                prop_assert_eq!(Place::parse(&place.name()), Some(place));
            }
        }
    }
}
