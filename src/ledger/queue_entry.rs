//! A live waiter as plain data: what its ticket and its label say.

use super::{JobKey, Place, TicketLabel};

#[derive(Clone)]
pub struct QueueEntry {
    pub place: Place,
    pub owner: u32,
    pub is_awake: bool,
    pub knows_bookings: bool,
    /// None while the label is being written, or if it has been lost.
    pub label: Option<TicketLabel>,
}

impl QueueEntry {
    /// A waiter that is awake, and whose ticket need not be read.
    pub fn of_this_release(place: Place, owner: u32, label: TicketLabel) -> QueueEntry {
        QueueEntry { place, owner, is_awake: true, knows_bookings: true, label: Some(label) }
    }

    pub fn key(&self) -> JobKey {
        JobKey { id: self.place.id, owner: self.owner }
    }

    /// Whether the waiter has no process and no ticket yet. See `backlogs`.
    pub fn is_parked(&self) -> bool {
        self.label.as_ref().is_some_and(|label| label.job.pid == 0)
    }

    /// The priority that the user gave. A preemptible waiter has that in its label, and not in its ticket's name.
    pub fn priority(&self) -> i32 {
        self.label.as_ref().and_then(TicketLabel::priority_if_preemptible).unwrap_or(self.place.priority.0)
    }
}
