//! The tickets of our own user, as a backlog last read them.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;

use super::UNPARKED;
use super::line::{Ahead, Likeness, Line};
use crate::ledger::{BacklogList, Id, Ledger, Ticket, TicketLabel};
use crate::record::Parking;
use crate::sys::fd;
use crate::units::WHOLE;

#[derive(Default)]
pub struct OwnTickets {
    /// In order.
    pub awake: Vec<Ahead>,
    /// Those whose leaving could make a parked job due.
    watched: Vec<Ticket>,
    /// What each job's label has said. It is read only once.
    known: HashMap<Id, Option<Likeness>>,
    /// The same for the jobs that we have woken, in case the lock folder has no room for their labels.
    woken: HashMap<Id, Likeness>,
}

impl OwnTickets {
    /// Also tells `list` what the classes in `line` want.
    pub fn read(&mut self, ledger: &Ledger, line: &Line, list: &mut BacklogList) -> Result<()> {
        self.awake.clear();
        self.watched.clear();
        let mut known = HashMap::new();
        let mut counts: HashMap<u64, usize> = HashMap::new();
        let spare_fds = fd::limit() / 2;
        for place in ledger.own_places()? {
            let Some(ticket) = ledger.ticket(&place)?.filter(|ticket| ticket.is_awake) else { continue };
            let label = || ledger.ticket_label(ticket.key());
            let from_label = self.known.get(&place.id).copied().or_else(|| Some(likeness(&label()?)));
            known.extend(from_label.map(|likeness| (place.id, likeness)));
            let likeness = from_label.unwrap_or_else(|| self.woken.get(&place.id).copied());

            let mut matters = self.awake.len() < UNPARKED;
            if let Some(likeness) = likeness.filter(|likeness| line.has_class(likeness.class)) {
                let count = counts.entry(likeness.class).or_default();
                *count += 1;
                matters = true;
                if let Some(label) = (*count == 1).then(label).flatten() {
                    list.describe_class(&place, &label);
                }
            }
            self.awake.push(Ahead { rank: (place.priority, place.turn().1, place.id), likeness });
            if matters && self.watched.len() < spare_fds {
                self.watched.push(ticket);
            }
        }
        self.known = known;
        let awake = &self.awake;
        self.woken.retain(|id, _| !self.known.contains_key(id) && awake.iter().any(|ticket| ticket.rank.2 == *id));
        Ok(())
    }

    /// Notes that this job, which we have woken, has its place.
    pub fn note_woken(&mut self, id: Id, Parking { class, time_limit, .. }: Parking) {
        self.known.remove(&id);
        self.woken.insert(id, Likeness { class, time_limit, enough: UNPARKED });
    }

    /// Descriptors that wake poll when one of those waiters goes.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.watched.iter().map(AsFd::as_fd)
    }

    pub fn stop_watching(&mut self) {
        self.watched.clear();
    }
}

fn likeness(label: &TicketLabel) -> Option<Likeness> {
    let fitting: u64 = (0..label.want.gpus.len()).map(|at| label.parts(at).map_or(1, |parts| WHOLE / parts)).sum();
    // Hundreds of small shares could start at once. The later ones are woken as the first ones do.
    let could_start = (fitting / label.want.count.max(1) as u64).min(UNPARKED as u64 - 1) as usize;
    Some(Likeness { class: label.class?, time_limit: label.time_limit(), enough: could_start + 1 })
}
