//! A *placeholder* is a backlog's ticket for all its jobs of one class, at the place of the first.
//!
//! It matters only when jobs end faster than the backlog wakes them. It then keeps later waiters from passing them. It
//! plans for nobody, and takes no GPU itself.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;

use super::own_ticket::set_heartbeat;
use super::{Id, JobKey, Ledger, Place, TicketLabel, compat, names};
use crate::sys;

pub struct Placeholder {
    ledger: Arc<Ledger>,
    place: Place,
    lifeline: File,
}

impl Placeholder {
    /// `place` must come from `standing_for`. Its id and its shape are filled in here.
    pub fn new(ledger: &Arc<Ledger>, place: Place, mut label: TicketLabel) -> Result<Placeholder> {
        let id = Id::new()?;
        let place = Place { id, shape: label.shape(), ..place };
        label.job.id = Some(id);
        let lifeline = ledger.queue.publish_lifeline(&place.text(), compat::TICKET_MODE)?;
        let placeholder = Placeholder { ledger: ledger.clone(), place, lifeline };
        placeholder.beat();
        ledger.replace_label(&names::ticket_label(id), id, &label)?;
        Ok(placeholder)
    }

    /// Whether it has this arrival, count and request, and both its files. If not, a new one must take its place.
    ///
    /// It is never renamed, because a waiter of 0.2 that sleeps on it would not wake.
    pub fn stands_for(&self, place: &Place, label: &TicketLabel) -> bool {
        (self.place.arrival, &self.place.rest, self.place.shape) == (place.arrival, &place.rest, label.shape())
            && self.ledger.is_own_ticket(&self.place)
            && self.ledger.ticket_label(JobKey::ours(self.place.id)).is_some()
    }

    pub fn beat(&self) {
        set_heartbeat(&self.lifeline, sys::uptime());
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        self.ledger.queue.remove(&self.place.text());
        self.ledger.labels.remove(&names::ticket_label(self.place.id));
    }
}
