//! The wait for GPUs (invariants 7 to 9).
//!
//! A waiter behind another that wants the same thing sleeps on that one's ticket. The others are
//! heads: they sleep on the holders and on the heads before them, and only they ask the driver.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::notice::{self, Notice};
use super::placement::Slot;
use super::pool::Pool;
use super::search::{Found, Obstacles, Search, fingerprint};
use super::{Errand, Outcome};
use crate::exit::{self, Stop};
use crate::gpu::{Driver, Uuid};
use crate::ledger::{HEARTBEAT, Holder, Kind, Ledger, Place, Ticket, TicketLabel, Waiter, Want};
use crate::sys::fd::{self, earliest};
use crate::sys::signals::{CANCELLING, Catcher};

/// The longest pause between two looks at outside use, the one thing that sends no event.
const POLL: Duration = Duration::from_millis(400);
/// Use this soon after a job's end is taken for its memory being freed late, and costs a waiter no rights.
const DRAINING: Duration = Duration::from_secs(2);
/// A hitch shorter than this is not worth a ticket.
const HITCH: Duration = Duration::from_millis(20);
/// Holders past this many are looked at on each heartbeat, to stay within 1,024 descriptors.
const MAX_WATCHED: usize = 400;

pub(super) fn wait(
    errand: &Errand,
    ledger: &Ledger,
    pool: &Pool,
    parent: Option<&Holder>,
    driver: &mut Driver,
    notice: &mut Notice,
) -> Result<Outcome> {
    let search = Search::new(errand, ledger, pool, parent, driver)?;
    let mut gpus: Vec<_> = pool.candidates.iter().map(|candidate| candidate.uuid.clone()).collect();
    gpus.sort();
    let want = Want { gpus, count: pool.count, rule: search.rule(), busy: Vec::new(), locked: Vec::new() };
    let place = Place {
        priority: Reverse(errand.request.priority),
        arrival: errand.arrival.as_nanos() as u64,
        id: search.id,
        parent: parent.map(|parent| parent.id),
        shape: fingerprint((&want.gpus, want.count, want.rule)),
    };
    let label = TicketLabel { job: errand.applicant.job.clone(), want, share: pool.share() };
    let standing = Standing { errand, ledger, place, label, queued: None, displaced: false };
    let outcome = Wait { standing, search, pool, notice, since: Instant::now(), freed: BTreeMap::new() }.run();
    notice.clear();
    outcome
}

/// Our standing in the queue, which must be kept up whatever else we wait for.
struct Standing<'a> {
    errand: &'a Errand<'a>,
    ledger: &'a Ledger,
    place: Place,
    label: TicketLabel,
    /// Signals are caught only so that the ticket does not stay behind as litter.
    queued: Option<(Ticket<'a>, Catcher)>,
    displaced: bool,
}

impl Standing<'_> {
    fn enqueue(&mut self) -> Result<()> {
        if self.queued.is_none() {
            self.errand.rehearse()?;
            let signals = Catcher::new(&CANCELLING)?;
            self.queued = Some((self.ledger.enqueue(self.place, &self.label)?, signals));
        }
        Ok(())
    }

    fn report(&mut self, busy: Vec<Uuid>, locked: Vec<Uuid>) {
        let want = &mut self.label.want;
        if (&busy, &locked) != (&want.busy, &want.locked) {
            (want.busy, want.locked) = (busy, locked);
            self.queued.iter().for_each(|(ticket, _)| ticket.relabel(&self.label));
        }
    }

    fn beat(&mut self) {
        self.displaced |= self.queued.as_mut().is_some_and(|(ticket, _)| !ticket.beat());
    }

    fn keep_up(&mut self) -> Result<()> {
        self.beat();
        if let Some(signal) = self.queued.as_ref().and_then(|(_, signals)| signals.caught()) {
            bail!(Stop::Signal(signal));
        }
        let applicant = self.errand.applicant;
        ensure!(
            applicant.kind == Kind::Run || !applicant.process.has_ended(),
            "process {} ended before a GPU was free, so nothing is held",
            applicant.process.pid
        );
        Ok(())
    }

    /// Returns whether something happened, as opposed to time passing.
    fn sleep(&mut self, on: &[BorrowedFd], until: Option<Instant>) -> bool {
        let (ticket, signals) = self.queued.as_ref().map(|(ticket, signals)| (ticket, signals.as_fd())).unzip();
        let fds: Vec<_> = on.iter().copied().chain(signals).chain(self.errand.applicant.process.fd()).collect();
        let woken = fd::wait(&fds, earliest([until, ticket.map(|ticket| ticket.next_beat)]));
        self.beat();
        woken
    }
}

struct Wait<'a> {
    standing: Standing<'a>,
    search: Search<'a>,
    pool: &'a Pool,
    notice: &'a mut Notice,
    /// When the obstacles last changed. Pauses grow from there.
    since: Instant,
    /// When each GPU lost its last claim; None while it has one.
    freed: BTreeMap<Uuid, Option<Instant>>,
}

impl Wait<'_> {
    fn run(mut self) -> Result<Outcome> {
        let (errand, ledger, place) = (self.standing.errand, self.standing.ledger, self.standing.place);
        // When we first found the way blocked, and first did so with no time left.
        let (mut blocked_at, mut overdue_at) = (None, None);
        loop {
            self.standing.keep_up()?;
            if self.standing.displaced || place.parent.is_some_and(|parent| !ledger.takes_nested_runs(parent)) {
                return Ok(Outcome::Displaced);
            }
            let overdue = self.is_overdue();
            let ahead = ledger.places_ahead_of(&place)?;
            if !overdue && let Some(alike) = ledger.last_alike(&ahead, place.shape)? {
                self.follow(&alike, ahead.len())?;
                continue;
            }

            let leaders = ledger.leaders(&ahead)?;
            let wants: Vec<_> = leaders.iter().map(|(_, label)| &label.want).collect();
            let obstacles = match self.search.attempt(&wants, &mut || self.standing.keep_up())? {
                Found::Done(outcome) => return Ok(outcome),
                Found::Blocked(obstacles) => obstacles,
                Found::Collided => {
                    std::thread::sleep(self.search.id.jitter());
                    continue;
                }
            };
            self.note_outside_use(&obstacles.slots);
            let blocked_for = blocked_at.get_or_insert_with(Instant::now).elapsed();
            let passing = !obstacles.patience.is_zero();
            if overdue {
                if overdue_at.get_or_insert_with(Instant::now).elapsed() >= obstacles.patience {
                    let why = notice::explain(ledger, self.pool, &obstacles.slots, &obstacles.reservations, &place)?;
                    let status = errand.request.conflict_exit_code.unwrap_or(exit::NO_GPU);
                    bail!(Stop::With(status, self.notice.refusal(errand.request, self.pool, &why)));
                }
            } else if !passing || blocked_for >= HITCH {
                self.standing.enqueue()?;
                if !passing || blocked_for >= obstacles.patience {
                    self.notice.announce(self.pool, || {
                        notice::explain(ledger, self.pool, &obstacles.slots, &obstacles.reservations, &place)
                    })?;
                }
                self.search.driver().wake()?;
            }
            let leaders: Vec<_> = leaders.into_iter().map(|(waiter, _)| waiter).collect();
            self.watch(&obstacles, &leaders, overdue)?;
        }
    }

    fn is_overdue(&self) -> bool {
        self.standing.errand.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Sleeps until the waiter before us has gone or stopped. It costs the same at any depth.
    fn follow(&mut self, alike: &Waiter, ahead: usize) -> Result<()> {
        let (ledger, place) = (self.standing.ledger, self.standing.place);
        self.standing.enqueue()?;
        self.search.rest();
        self.notice.announce(self.pool, || {
            let holders = ledger.holders()?;
            notice::explain(ledger, self.pool, &self.search.slots(&holders), &self.search.rivals(holders)?, &place)
        })?;
        while let Some(fresh_until) = alike.fresh_until() {
            let redraw = self.notice.redraw(ahead, || notice::count_ahead(ledger, &place))?;
            if self
                .standing
                .sleep(&[alike.as_fd()], earliest([Some(fresh_until), redraw, self.standing.errand.deadline]))
                || self.standing.displaced
                || self.is_overdue()
            {
                break;
            }
        }
        self.since = Instant::now();
        Ok(())
    }

    /// Sleeps until anything in our way may have changed.
    fn watch(&mut self, obstacles: &Obstacles, leaders: &[Waiter], overdue: bool) -> Result<()> {
        let (ledger, place) = (self.standing.ledger, self.standing.place);
        let lifelines = obstacles.reservations.iter().take(MAX_WATCHED).map(|r| ledger.watch(&r.holder));
        let Some(lifelines) = lifelines.collect::<Result<Option<Vec<_>>>>()? else { return Ok(()) };
        let fds = lifelines
            .iter()
            .map(AsFd::as_fd)
            .chain(leaders.iter().map(AsFd::as_fd))
            .chain(self.search.sentries().map(AsFd::as_fd));

        // Outside use ends with no event, and so does a leader's hope of a GPU that we could take.
        let polled = obstacles.slots.iter().any(|slot| slot.is_busy() || (slot.has_room() && !leaders.is_empty()));
        let pause = match () {
            () if overdue || self.search.is_puzzled() => {
                (self.since.elapsed() / 2).clamp(Duration::from_millis(1), HITCH)
            }
            () if polled || !obstacles.patience.is_zero() => (self.since.elapsed() / 2).clamp(HITCH, POLL),
            () => HEARTBEAT,
        };
        let stale = leaders.iter().map(|leader| leader.fresh_until().or(Some(Instant::now())));
        let redraw = self.notice.redraw(0, || notice::count_ahead(ledger, &place))?;
        let deadline = self.standing.errand.deadline.filter(|_| !overdue);
        if self
            .standing
            .sleep(&fds.collect::<Vec<_>>(), earliest(stale.chain([Some(Instant::now() + pause), redraw, deadline])))
        {
            self.since = Instant::now();
        }
        Ok(())
    }

    /// Tells those behind us which GPUs we cannot use.
    fn note_outside_use(&mut self, slots: &[Slot]) {
        let mut busy = Vec::new();
        for slot in slots {
            if slot.taken > 0 {
                self.freed.insert(slot.gpu.clone(), None);
            } else {
                let freed = self.freed.get_mut(&slot.gpu).map(|freed| *freed.get_or_insert_with(Instant::now));
                busy.extend(
                    (slot.is_busy() && freed.is_none_or(|freed| freed.elapsed() >= DRAINING)).then(|| slot.gpu.clone()),
                );
            }
        }
        self.standing.report(busy, self.search.locked_outside());
    }
}
