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
use super::{Cause, HEARTBEAT, Ledger, Place, TicketLabel, compat, names};
use crate::sys;

/// Our place in the queue. Dropping it removes its files. That is only tidying: a killed waiter's ticket is dead too.
pub struct OwnTicket {
    ledger: Arc<Ledger>,
    place: Place,
    lifeline: File,
    /// The label's file, and its metadata from when we wrote it. None while the label cannot be written, and the
    /// ticket's name then says so.
    label: Option<(File, Metadata)>,
    inbox: Inbox,
    /// When `beat` is next due.
    pub next_beat: Instant,
}

impl OwnTicket {
    pub fn new(ledger: &Arc<Ledger>, place: &Place, label: &TicketLabel) -> Result<OwnTicket> {
        let (place, lifeline) = under_a_free_name(|tag| {
            let place = Place { rest: names::tag_field(tag), ..place.clone() };
            ledger.queue.publish_lifeline(&place.text(), compat::TICKET_MODE).map(|lifeline| (place, lifeline))
        })?;
        let mut ticket = OwnTicket {
            ledger: ledger.clone(),
            place,
            lifeline,
            label: None,
            inbox: Inbox::default(),
            next_beat: Instant::now(),
        };
        ticket.beat();
        ticket.relabel(label);
        Ok(ticket)
    }

    /// Updates the ticket and the label after a change in the request. Puts back whatever has been deleted or damaged.
    pub fn renew(&mut self, ledger: &Arc<Ledger>, place: &Place, label: &TicketLabel) -> Result<()> {
        self.ledger = ledger.clone();
        self.rename(place, "")?;
        self.relabel(label);
        Ok(())
    }

    /// Renames the ticket to `place`, followed by `suffix`. Makes a new lifeline if the old one cannot be renamed.
    fn rename(&mut self, place: &Place, suffix: &str) -> Result<()> {
        self.place = under_a_free_name(|tag| {
            let queue = &self.ledger.queue;
            let place = Place { rest: format!("{suffix}{}", names::tag_field(tag)), ..place.clone() };
            if !self.has_name() || queue.rename(&self.place.text(), &place.text()).is_err() {
                self.lifeline = queue.publish_lifeline(&place.text(), compat::TICKET_MODE)?;
            }
            Ok(place)
        })?;
        self.beat();
        Ok(())
    }

    fn has_name(&self) -> bool {
        self.lifeline.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    /// Whether the ticket has no label.
    pub fn is_bare(&self) -> bool {
        self.label.is_none()
    }

    /// Whether the ticket still has its name, and its label is as we wrote it.
    pub fn is_intact(&self) -> bool {
        self.has_name() && self.is_label_unchanged()
    }

    fn is_label_unchanged(&self) -> bool {
        let Some((file, written)) = &self.label else { return true };
        let state = |metadata: &Metadata| (metadata.nlink(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        let named = self.ledger.labels.stat(&names::ticket_label(self.place.id));
        named.is_ok_and(|named| named.st_ino == written.ino())
            && file.metadata().is_ok_and(|now| state(&now) == state(written))
    }

    /// Shows that the waiter is awake.
    pub fn beat(&mut self) {
        let now = sys::uptime();
        // Round down to a half second, because waking many waiters together costs far less than waking each alone.
        self.next_beat = Instant::now() + HEARTBEAT - Duration::from_nanos(u64::from(now.subsec_nanos() % 500_000_000));
        set_heartbeat(&self.lifeline, now);
    }

    /// A descriptor that wakes poll when someone rings.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }

    /// Whether anyone has rung since the lifeline was last read.
    pub fn was_rung(&mut self) -> bool {
        self.inbox.read(&self.lifeline)
    }

    /// Why the waiter was cancelled, if it was.
    pub fn cancellation(&mut self) -> Option<Cause> {
        self.inbox.cancellation(&self.lifeline)
    }

    /// Writes the label, and returns whether that worked. If it did not, the ticket is now bare.
    pub fn relabel(&mut self, label: &TicketLabel) -> bool {
        let ledger = self.ledger.clone();
        let name = names::ticket_label(self.place.id);
        let write = || ledger.replace_label(&name, self.place.id, label).ok();
        let mut written = write();
        if written.is_none() && !self.place.is_bare() {
            // Free some space: remove our outdated label, and the labels of dead waiters.
            ledger.labels.remove(&name);
            self.label = None;
            for place in ledger.all_places().unwrap_or_default() {
                // Looking up a dead waiter's ticket removes its files.
                let _ = ledger.ticket(&place);
            }
            written = write();
        }
        self.label = written.and_then(|file| file.metadata().ok().map(|metadata| (file, metadata)));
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

/// A ticket's heartbeat is its access time, as uptime.
pub(super) fn set_heartbeat(lifeline: &File, now: Duration) {
    let _ = futimens(lifeline, &now.into(), &compat::TICKET_MTIME);
}
