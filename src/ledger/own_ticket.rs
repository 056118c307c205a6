//! Our own ticket, and its label.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::stat::futimens;

use super::orders::Inbox;
use super::ownership::under_a_free_name;
use super::{Cause, HEARTBEAT, Ledger, Place, TicketLabel, compat, lifeline, names};
use crate::sys;

/// Dropping it only tidies: a killed waiter's ticket is dead all the same.
pub struct OwnTicket {
    ledger: Arc<Ledger>,
    place: Place,
    lifeline: File,
    /// With its state when we wrote it. None while it cannot be written, and the ticket's name then says so.
    label: Option<(File, Metadata)>,
    inbox: Inbox,
    pub next_beat: Instant,
}

impl OwnTicket {
    pub fn new(ledger: &Arc<Ledger>, place: &Place, label: &TicketLabel) -> Result<OwnTicket> {
        let lifeline = ledger.queue.publish_lifeline(&place.text(), lifeline::MODE)?;
        let mut ticket = OwnTicket {
            ledger: ledger.clone(),
            place: place.clone(),
            lifeline,
            label: None,
            inbox: Inbox::default(),
            next_beat: Instant::now(),
        };
        ticket.beat();
        ticket.relabel(label);
        Ok(ticket)
    }

    /// Follows a change in what is wanted, and puts back whatever has been deleted or damaged.
    pub fn renew(&mut self, ledger: &Arc<Ledger>, place: &Place, label: &TicketLabel) -> Result<()> {
        self.ledger = ledger.clone();
        self.rename(place, "")?;
        self.relabel(label);
        Ok(())
    }

    fn rename(&mut self, place: &Place, mark: &str) -> Result<()> {
        self.place = under_a_free_name(|tag| {
            let (queue, place) =
                (&self.ledger.queue, Place { rest: format!("{mark}{}", names::tag_field(tag)), ..place.clone() });
            if !self.has_name() || queue.rename(&self.place.text(), &place.text()).is_err() {
                self.lifeline = queue.publish_lifeline(&place.text(), lifeline::MODE)?;
            }
            Ok(place)
        })?;
        self.beat();
        Ok(())
    }

    fn has_name(&self) -> bool {
        self.lifeline.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    pub fn is_bare(&self) -> bool {
        self.label.is_none()
    }

    pub fn is_intact(&self) -> bool {
        let state = |metadata: &Metadata| (metadata.nlink(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        let is_unchanged = |(file, then): &(File, Metadata)| {
            let named = self.ledger.labels.stat(&names::ticket_label(self.place.id));
            named.is_ok_and(|named| named.st_ino == then.ino())
                && file.metadata().is_ok_and(|now| state(&now) == state(then))
        };
        self.has_name() && self.label.as_ref().is_none_or(is_unchanged)
    }

    pub fn beat(&mut self) {
        let now = sys::uptime();
        // On the half second, because waking many waiters together costs far less than waking each alone.
        self.next_beat = Instant::now() + HEARTBEAT - Duration::from_nanos(u64::from(now.subsec_nanos() % 500_000_000));
        let _ = futimens(&self.lifeline, &now.into(), &compat::TICKET_MTIME);
    }

    /// Wakes poll when someone rings.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }

    pub fn was_rung(&mut self) -> bool {
        self.inbox.read(&self.lifeline)
    }

    pub fn cancellation(&mut self) -> Option<Cause> {
        self.inbox.cancellation(&self.lifeline)
    }

    /// Returns whether the label was written. If it was not, the ticket is bare.
    pub fn relabel(&mut self, label: &TicketLabel) -> bool {
        let (ledger, name) = (self.ledger.clone(), names::ticket_label(self.place.id));
        let write = || ledger.replace_label(&name, self.place.id, label).ok();
        let mut written = write();
        if written.is_none() && !self.place.is_bare() {
            // Our outdated label, or those of dead waiters, may have the space.
            ledger.labels.remove(&name);
            self.label = None;
            ledger.all_places().unwrap_or_default().iter().for_each(|place| drop(ledger.ticket(place)));
            written = write();
        }
        self.label = written.and_then(|file| file.metadata().ok().map(|state| (file, state)));
        if self.is_bare() != self.place.is_bare() {
            let _ = self.rename(&self.place.clone(), if self.is_bare() { names::BARE } else { "" });
        }
        !self.is_bare()
    }
}

impl Drop for OwnTicket {
    fn drop(&mut self) {
        self.ledger.labels.remove(&names::ticket_label(self.place.id));
        self.ledger.queue.remove(&self.place.text());
    }
}
