//! The queue: a lifeline and a label for each waiter, and the time at which each user was last served.
//!
//! Times here are the host's uptime, which no step of the clock changes. They are kept in files' time
//! stamps, which only the owner can set.

use std::fs::{File, Metadata};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::signal::Signal;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;

use super::lifeline::Probe;
use super::orders::{self, Inbox};
use super::{Cause, Id, Ledger, Order, Place, TicketLabel, names, unusable};
use crate::sys::process::Process;
use crate::sys::{self, procfs};

/// How often a waiter shows that it is awake.
pub const HEARTBEAT: Duration = Duration::from_secs(2);
/// A waiter that has not done so for this long is passed over (guarantee 8).
pub const STALE: Duration = Duration::from_secs(4);

/// A live ticket. Its descriptor wakes poll when that waiter is served, leaves or dies.
pub struct Ticket {
    pub place: Place,
    pub owner: u32,
    lifeline: File,
    /// As it was when it was opened.
    pub is_awake: bool,
}

impl Ticket {
    /// When it will be stale unless it is refreshed. None if it is stale now.
    pub fn fresh_until(&self) -> Option<Instant> {
        fresh_until(&self.place, &self.lifeline.metadata().ok()?)
    }

    /// Makes its waiter look at the folder again.
    pub fn ring(&self) {
        orders::ring(&self.lifeline);
    }

    /// From now on others pass it over, even if it is stopped and cannot leave.
    pub fn cancel(&self, cause: Cause) -> Result<()> {
        orders::send(&self.lifeline, Order::Force(cause))?;
        if !self.place.plans() {
            // Version 0.1 takes no orders. Its process is the one that keeps this very ticket alive.
            let ticket = procfs::file_id(&self.lifeline.metadata()?);
            let has_it = |pid: &i32| procfs::files_open_for_reading(*pid, &self.place.id.to_string()).contains(&ticket);
            let owners = procfs::pids().into_iter().filter(|pid| procfs::owner(*pid) == Some(self.owner));
            let found = owners.filter(has_it).filter_map(Process::open).find(|process| has_it(&process.pid));
            found.iter().for_each(|process| process.signal(Signal::SIGTERM));
        }
        Ok(())
    }
}

fn fresh_until(place: &Place, lifeline: &Metadata) -> Option<Instant> {
    // A time far in the future is no fresher than one far in the past.
    let age = match place.plans() {
        true => sys::uptime().abs_diff(as_uptime(lifeline.atime(), lifeline.atime_nsec())?),
        false => SystemTime::now().duration_since(lifeline.modified().ok()?).unwrap_or_else(|ahead| ahead.duration()),
    };
    Some(Instant::now() + STALE.checked_sub(age)?)
}

fn as_uptime(seconds: i64, nanos: i64) -> Option<Duration> {
    Some(Duration::new(seconds.try_into().ok()?, nanos.try_into().ok()?))
}

impl AsFd for Ticket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }
}

impl Ledger {
    /// Every ticket's place, live or not, in order.
    pub fn all_places(&self) -> Result<Vec<Place>> {
        let mut places: Vec<_> = self.queue.entries()?.iter().filter_map(|name| Place::parse(name)).collect();
        places.sort_unstable();
        Ok(places)
    }

    /// Those of one queue: the host's, or that of the runs nested in a reservation.
    pub fn places(&self, parent: Option<Id>) -> Result<Vec<Place>> {
        let (ours, others): (Vec<_>, Vec<_>) = self.all_places()?.into_iter().partition(|place| place.parent == parent);
        // A queue whose waiters are all dead has nobody of its own to sweep it.
        let mut has_waiter = Vec::new();
        for place in others {
            if !has_waiter.contains(&place.parent) && self.ticket(&place)?.is_some() {
                has_waiter.push(place.parent);
            }
        }
        Ok(ours)
    }

    /// None if that waiter has gone, or is cancelled. What a dead one left is removed, as far as we may.
    pub fn ticket(&self, place: &Place) -> Result<Option<Ticket>> {
        let name = place.text();
        match self.queue.probe(&name)? {
            Probe::Alive(_, metadata) if orders::is_forced(&metadata) => {}
            Probe::Alive(lifeline, metadata) => {
                let is_awake = fresh_until(place, &metadata).is_some();
                return Ok(Some(Ticket { place: place.clone(), owner: metadata.uid(), lifeline, is_awake }));
            }
            Probe::Dead(owner) => {
                self.labels.remove_if_owned(&names::draft_label(place.id), owner);
                self.labels.remove_if_owned(&names::ticket_label(place.id), owner);
                self.queue.remove(&name);
            }
            Probe::Missing => {}
        }
        Ok(None)
    }

    /// The first among these that is awake and can plan.
    pub fn first_planner<'a>(&self, places: impl Iterator<Item = &'a Place>) -> Result<Option<Ticket>> {
        let mut tickets = places.filter(|place| place.plans()).filter_map(|place| self.ticket(place).transpose());
        tickets.find(|ticket| !ticket.as_ref().is_ok_and(|ticket| !ticket.is_awake)).transpose()
    }

    pub fn ticket_label(&self, ticket: &Ticket) -> Option<TicketLabel> {
        self.read_label(&names::ticket_label(ticket.place.id), ticket.owner)
    }

    pub fn last_served(&self, user: u32) -> Option<Duration> {
        let stat = self.format.stat(&names::served(user)).ok().filter(|stat| stat.st_uid == user)?;
        // A later time is from before a reboot.
        as_uptime(stat.st_mtime, stat.st_mtime_nsec).filter(|time| *time <= sys::uptime())
    }

    /// A failure costs only this user's place in the order.
    pub fn note_served(&self) {
        let name = names::served(sys::uid());
        let file =
            self.format.open(&name, OFlag::O_RDONLY).or_else(|_| self.format.create(&name, OFlag::O_RDONLY, 0o1644));
        if let Some(file) = file.ok().filter(|file| file.metadata().is_ok_and(|it| it.is_file() && it.nlink() == 1)) {
            let _ = futimens(&file, &TimeSpec::UTIME_NOW, &sys::uptime().into());
        }
    }
}

/// Our own ticket. Dropping it only tidies: a killed waiter's ticket is dead all the same.
pub struct OwnTicket {
    ledger: Rc<Ledger>,
    place: Place,
    lifeline: File,
    /// With its state when we wrote it.
    label: Option<(File, Metadata)>,
    inbox: Inbox,
    pub next_beat: Instant,
}

impl OwnTicket {
    pub fn new(ledger: &Rc<Ledger>, place: &Place, label: &TicketLabel) -> Result<OwnTicket> {
        let lifeline = ledger.queue.publish_lifeline(&place.text())?;
        let mut ticket = OwnTicket {
            ledger: ledger.clone(),
            place: place.clone(),
            lifeline,
            label: None,
            inbox: Inbox::default(),
            next_beat: Instant::now(),
        };
        ticket.beat();
        ticket.relabel(label).map(|()| ticket)
    }

    /// Follows a change in what is wanted, and puts back whatever has been deleted or damaged.
    pub fn renew(&mut self, ledger: &Rc<Ledger>, place: &Place, label: &TicketLabel) -> Result<()> {
        if ledger.queue.rename(&self.place.text(), &place.text()).is_err() || !self.has_name() {
            self.lifeline = ledger.queue.publish_lifeline(&place.text())?;
        }
        (self.ledger, self.place) = (ledger.clone(), place.clone());
        self.beat();
        self.relabel(label)
    }

    fn has_name(&self) -> bool {
        self.lifeline.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    pub fn is_intact(&self) -> bool {
        let state = |metadata: &Metadata| (metadata.nlink(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        let is_unchanged =
            |(file, then): &(File, Metadata)| file.metadata().is_ok_and(|now| state(&now) == state(then));
        self.has_name() && self.label.as_ref().is_some_and(is_unchanged)
    }

    pub fn beat(&mut self) {
        let now = sys::uptime();
        // On the half second, because waking many waiters together costs far less than waking each alone.
        self.next_beat = Instant::now() + HEARTBEAT - Duration::from_nanos(u64::from(now.subsec_nanos() % 500_000_000));
        // Version 0.1 reads the second of these.
        let _ = futimens(&self.lifeline, &now.into(), &TimeSpec::UTIME_NOW);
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

    /// If this fails, the older label stands.
    pub fn relabel(&mut self, label: &TicketLabel) -> Result<()> {
        let (labels, draft) = (&self.ledger.labels, names::draft_label(self.place.id));
        let write = || {
            labels.remove(&draft);
            let file = self.ledger.create_label(&draft)?;
            super::label::append(&file, label)?;
            labels.rename(&draft, &names::ticket_label(self.place.id))?;
            file.metadata().map(|metadata| (file, metadata))
        };
        let mut written = write();
        if written.as_ref().is_err_and(|error| error.raw_os_error() == Some(Errno::ENOSPC as i32)) {
            // Dead waiters' labels may have the space.
            self.ledger.all_places()?.iter().try_for_each(|place| self.ledger.ticket(place).map(drop))?;
            written = write();
        }
        let written = written.inspect_err(|_| labels.remove(&draft));
        self.label = Some(written.map_err(|error| unusable("write in", &labels.path_of(""), error))?);
        Ok(())
    }
}

impl Drop for OwnTicket {
    fn drop(&mut self) {
        self.ledger.labels.remove(&names::ticket_label(self.place.id));
        self.ledger.queue.remove(&self.place.text());
    }
}
