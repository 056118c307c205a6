//! The tickets of our own user, as a backlog last read them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use anyhow::Result;

use super::UNPARKED;
use super::line::{Ahead, Likeness, Line, Rank};
use crate::ledger::{BacklogList, HEARTBEAT, Id, Ledger, Place, Ticket, TicketLabel};
use crate::record::Parking;
use crate::sys::fd;
use crate::units::WHOLE;

#[derive(Default)]
pub struct OwnTickets {
    /// In order.
    pub awake: Vec<Ahead>,
    /// Those whose leaving could make a parked job due. They stay open from one reading to the next.
    watched: Vec<Ticket>,
    /// When all were last opened anew. Only that finds a waiter that has been stopped.
    opened: Option<Instant>,
    /// What each ticket's label has said. A job whose request changes gets another place.
    known: BTreeMap<Place, Option<Likeness>>,
    /// The same for the jobs that we have woken, in case the lock folder has no room for their labels.
    woken: HashMap<Id, Likeness>,
}

impl OwnTickets {
    /// Also tells `list` what the classes in `line` want.
    pub fn read(&mut self, ledger: &Ledger, line: &Line, list: &mut BacklogList) -> Result<()> {
        let mut open = self.take_live_tickets();
        let mut known = BTreeMap::new();
        let mut without_labels = HashMap::new();
        let mut described = HashSet::new();
        let spare_fds = fd::limit().saturating_sub(32) / 2;
        self.awake.clear();
        for place in ledger.all_places()?.into_iter().filter(|place| !place.is_placeholder()) {
            let ticket = match open.remove(&place) {
                None if ledger.is_own_ticket(&place) => ledger.ticket(&place)?,
                ticket => ticket,
            };
            let Some(ticket) = ticket.filter(|ticket| ticket.is_awake) else { continue };
            let label = || ledger.ticket_label(ticket.key());
            let from_label = self.known.get(&place).copied().or_else(|| Some(likeness(&label()?)));
            known.extend(from_label.map(|likeness| (place.clone(), likeness)));
            let as_woken = self.woken.get(&place.id).copied().filter(|_| from_label.is_none());
            without_labels.extend(as_woken.map(|likeness| (place.id, likeness)));
            let likeness = from_label.unwrap_or(as_woken);

            let parked_class = likeness.map(|likeness| likeness.class).filter(|class| line.has_class(*class));
            if let Some(class) = parked_class.filter(|class| described.insert(*class))
                && let Some(label) = label()
            {
                list.describe_class(&place, &label, line.has_own_limits(class));
            }
            if (self.awake.len() < UNPARKED || parked_class.is_some()) && self.watched.len() < spare_fds {
                self.watched.push(ticket);
            }
            self.awake.push(Ahead { rank: Rank::of_ticket(&place), likeness });
        }
        self.known = known;
        self.woken = without_labels;
        Ok(())
    }

    /// The watched tickets that need not be opened again.
    fn take_live_tickets(&mut self) -> BTreeMap<Place, Ticket> {
        if self.opened.is_none_or(|opened| opened.elapsed() >= HEARTBEAT / 2) {
            self.opened = Some(Instant::now());
            self.watched.clear();
        }
        let gone = fd::wait_for_which(&self.fds().collect::<Vec<_>>(), Some(Instant::now()));
        let live = self.watched.drain(..).enumerate().filter(|(at, _)| !gone.contains(at));
        live.map(|(_, ticket)| (ticket.place.clone(), ticket)).collect()
    }

    /// Notes that this job, which we have woken, has its place.
    pub fn note_woken(&mut self, id: Id, Parking { class, time_limit, .. }: Parking) {
        self.woken.insert(id, Likeness { class, time_limit, enough: UNPARKED });
    }

    /// Descriptors that wake poll when one of the watched waiters goes.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.watched.iter().map(AsFd::as_fd)
    }

    /// What we have read goes out of date from now on, so it is forgotten.
    pub fn stop_watching(&mut self) {
        *self = OwnTickets::default();
    }
}

fn likeness(label: &TicketLabel) -> Option<Likeness> {
    let fitting: u64 = (0..label.want.gpus.len()).map(|at| label.parts(at).map_or(1, |parts| WHOLE / parts)).sum();
    // Hundreds of small shares could start at once. The later ones are woken as the first ones do.
    let could_start = (fitting / label.want.count.max(1) as u64).min(UNPARKED as u64 - 1) as usize;
    Some(Likeness { class: label.class?, time_limit: label.time_limit(), enough: could_start + 1 })
}
