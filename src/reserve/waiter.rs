//! Our own place in the queue, from arrival to grant: our ticket, its label and its heartbeat.

use std::cmp::Reverse;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::scope::Scope;
use super::{Request, Requester, environment};
use crate::exit::Stop;
use crate::gpu::Uuid;
use crate::ledger::{
    Cause, JobEvent, JobKey, Kind, OwnTicket, Place, QueueEntry, Terms, TicketLabel, WaitState, Want, compat,
};
use crate::sys;
use crate::sys::fd::{self, earliest};
use crate::sys::signals::{CANCELLING, SignalCatcher};

/// How often we try again, without being rung, to write a label that found no room. This is seldom, so that any room
/// goes to the waiters that are next.
const LABEL_RETRY: Duration = Duration::from_secs(10);

/// Our own request as a waiter. It has a place from its arrival, but a ticket only once it has to wait.
pub struct Waiter<'a> {
    pub request: &'a Request,
    pub requester: &'a Requester<'a>,
    pub place: Place,
    pub label: TicketLabel,
    /// When to give up. None is never.
    pub deadline: Option<Instant>,
    /// None until we have to wait. Signals are caught only so that we can remove the ticket before we exit.
    queued: Option<(OwnTicket, SignalCatcher)>,
    label_retried: Instant,
}

impl<'a> Waiter<'a> {
    /// The label asks for no GPU until `describe` is called.
    pub fn new(request: &'a Request, requester: &'a Requester) -> Waiter<'a> {
        let now = sys::uptime();
        let arrival = requester.submitted.map_or(now, |submitted| submitted.arrival);
        let waited = now.saturating_sub(arrival);
        Waiter {
            request,
            requester,
            place: Place {
                priority: Reverse(request.ticket_priority()),
                arrival: arrival.as_nanos() as u64,
                id: requester.id,
                parent: None,
                shape: 0,
                rest: String::new(),
            },
            label: TicketLabel {
                job: requester.job.clone(),
                want: Want::default(),
                share: None,
                terms: None,
                class: requester.submitted.and_then(|submitted| submitted.class),
                state: WaitState::default(),
            },
            deadline: request.timeout.map(|timeout| Instant::now() + timeout.saturating_sub(waited)),
            queued: None,
            label_retried: Instant::now(),
        }
    }

    /// Fills in our label with all that the planner needs. If we wait already, we keep our id and our place.
    pub fn describe(&mut self, scope: &Scope, rule: u64, preferred: &[Uuid]) -> Result<()> {
        let pool = &scope.pool;
        let is_share = self.request.share.is_some();
        let want = Want { gpus: pool.uuids(), count: pool.count, rule, ..Want::default() };
        let terms = Terms {
            parts: pool.candidates.iter().filter(|_| is_share).map(|candidate| candidate.portion.parts).collect(),
            preferred: preferred.to_vec(),
            is_in_order: !self.request.devices.is_empty(),
            time_limit: scope.time_limit(self.request),
            asked_by: environment::inherited_ids(),
            order: scope.settings.rules.order,
            short_job: scope.settings.rules.short_job,
            max_parts: scope.max_parts,
            priority_if_preemptible: self.request.is_preemptible.then_some(self.request.priority),
            next_since: self.next_since(),
            knows_next: true,
        };
        self.place.parent = scope.parent_id();
        self.label.want = want;
        self.label.terms = Some(terms);
        self.label.share = pool.share();
        self.place.shape = self.label.shape();
        if let Some((ticket, _)) = &mut self.queued {
            ticket.renew(&scope.ledger, &self.place, &self.label)?;
        }
        Ok(())
    }

    fn next_since(&self) -> Option<Duration> {
        let moved_at = self.requester.submitted.and_then(|submitted| (submitted.moved_at)());
        moved_at.max(self.request.is_next.then_some(Duration::from_nanos(self.place.arrival)))
    }

    pub fn key(&self) -> JobKey {
        JobKey::ours(self.place.id)
    }

    /// Those of the places, which are in order, that come before ours.
    pub fn places_ahead<'p>(&self, places: &'p [Place]) -> &'p [Place] {
        &places[..places.partition_point(|place| *place < self.place)]
    }

    /// Our entry as others read it.
    pub fn published_entry(&self) -> QueueEntry {
        QueueEntry::of_this_release(self.place.clone(), sys::uid(), self.label.clone())
    }

    /// Our entry without the obstacles that we have found, for a caller that has fresher ones.
    pub fn entry_without_obstacles(&self) -> QueueEntry {
        let mut entry = self.published_entry();
        if let Some(label) = &mut entry.label {
            label.state.obstacles.retain(compat::is_set_aside);
        }
        entry
    }

    pub fn is_queued(&self) -> bool {
        self.queued.is_some()
    }

    pub fn is_overdue(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// False if someone has deleted or damaged our ticket or its label, or has moved our job since we described it.
    pub fn is_intact(&self) -> bool {
        self.queued.as_ref().is_none_or(|(ticket, _)| ticket.is_intact())
            && self.label.next_since() == self.next_since()
    }

    pub fn was_rung(&mut self) -> bool {
        self.queued.as_mut().is_some_and(|(ticket, _)| ticket.was_rung())
    }

    /// Joins the queue by publishing our ticket.
    pub fn join(&mut self, scope: &Scope) -> Result<()> {
        (self.requester.before_waiting)()?;
        let signals = SignalCatcher::new(&CANCELLING)?;
        self.queued = Some((OwnTicket::new(&scope.ledger, &self.place, &self.label)?, signals));
        Ok(())
    }

    /// Leaves the queue, which removes our ticket.
    pub fn leave(&mut self) {
        self.queued = None;
    }

    /// Updates our label, and returns whether it was written. `blocked` are the GPUs that we have no hope of for now.
    pub fn publish(&mut self, state: WaitState, blocked: Vec<Uuid>) -> bool {
        let has_changed = compat::list_blocked(&mut self.label, blocked) || state != self.label.state;
        self.label.state = state;
        self.write_label(has_changed)
    }

    /// Writes the label if it has changed, or if it found no room before. Returns whether it was written.
    fn write_label(&mut self, has_changed: bool) -> bool {
        self.queued.as_mut().is_some_and(|(ticket, _)| (has_changed || ticket.is_bare()) && ticket.relabel(&self.label))
    }

    pub fn note_driver_trouble(&mut self, has_driver_trouble: bool) {
        let has_changed = self.label.state.has_driver_trouble != has_driver_trouble;
        self.label.state.has_driver_trouble = has_driver_trouble;
        self.write_label(has_changed);
    }

    /// Refreshes our ticket, to show that we are awake.
    pub fn beat(&mut self) {
        if let Some((ticket, _)) = &mut self.queued {
            ticket.beat();
        }
    }

    /// Fails if the wait must end: we are cancelled, a signal has come, or the process that a hold is for has ended.
    pub fn check(&mut self) -> Result<()> {
        let submission_cancelled =
            || self.requester.submitted.filter(|it| (it.is_cancelled)()).map(|_| Cause::Cancelled { by: None });
        if let Some(cause) =
            self.queued.as_mut().and_then(|(ticket, _)| ticket.cancellation()).or_else(submission_cancelled)
        {
            if let Some(submitted) = self.requester.submitted {
                submitted.to_supervisor.send(&JobEvent::Ended(cause));
            }
            bail!(Stop::Cancelled(format!("job {} has left the queue: {cause}", self.place.id)));
        }
        if let Some(signal) = self.queued.as_ref().and_then(|(_, signals)| signals.caught()) {
            bail!(Stop::Signal(signal));
        }
        ensure!(
            self.requester.kind == Kind::Run || !self.requester.process.has_ended(),
            "process {} ended before a GPU was free, so nothing is held",
            self.requester.process.pid
        );
        Ok(())
    }

    /// Sleeps, at most until the next heartbeat. Returns true if an event woke us, and false if only time has passed.
    pub fn sleep(&mut self, on: &[BorrowedFd], until: Option<Instant>) -> bool {
        let own = self.queued.iter().flat_map(|(ticket, signals)| [ticket.bell(), signals.as_fd()]);
        let fds: Vec<_> = on.iter().copied().chain(own).chain(self.requester.process.fd()).collect();
        let next_beat = self.queued.as_ref().map(|(ticket, _)| ticket.next_beat);
        let was_woken = fd::wait(&fds, earliest([until, next_beat]));
        if next_beat.is_some_and(|next_beat| Instant::now() >= next_beat) {
            self.beat();
            self.retry_label();
        }
        was_woken
    }

    fn retry_label(&mut self) {
        if let Some((ticket, _)) = &mut self.queued
            && ticket.is_bare()
            && self.label_retried.elapsed() >= LABEL_RETRY
        {
            ticket.relabel(&self.label);
            self.label_retried = Instant::now();
        }
    }

    /// Sleeps with no heartbeat. Only a signal ends the sleep early.
    pub fn pause(&mut self, time: Duration) -> Result<()> {
        let signals = self.queued.as_ref().map(|(_, signals)| signals.as_fd());
        fd::wait(signals.as_slice(), Some(Instant::now() + time));
        self.check()
    }
}
