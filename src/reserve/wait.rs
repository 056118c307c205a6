//! The wait for GPUs (guarantees 7 to 9).
//!
//! Each waiter sleeps on the ticket before its own. The one with none before it is the *planner*: it sleeps on
//! the holders, plans for everyone, and rings those who have something to do. They then plan for themselves.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::attempt::{Attempt, Blockage, Withdrawn, attempt};
use super::notice::WaitNotice;
use super::obstacles::{ObstacleFinder, POLL};
use super::ring;
use super::scope::Scope;
use super::waiter::Waiter;
use crate::exit::Stop;
use crate::gpu::{Uuid, touch};
use crate::ledger::{
    Claim, DRIVER_STEP, HEARTBEAT, Id, JobKey, SHORT_STEP, Stage, StepWait, Ticket, WaitState, compat, is_out_of_room,
};
use crate::plan::planner::Verdict;
use crate::plan::{Observation, Plan};
use crate::sys::fd::{self, earliest};

/// The shortest pause between two looks at something that sends no event.
const HITCH: Duration = Duration::from_millis(20);

/// How a wait in one scope ends.
pub enum WaitEnd {
    Won(Box<Claim>),
    /// This GPU turned out to be unusable, and why.
    Faulty(Uuid, String),
    /// The settings, the folder, our ticket or the parent has changed. Make a new scope, and wait on.
    Outdated,
}

/// All that lasts from a request's arrival to its grant.
pub struct WaitLoop<'a> {
    pub waiter: Waiter<'a>,
    pub finder: ObstacleFinder<'a>,
    pub notice: WaitNotice,
    pub withdrawn: Withdrawn,
    /// When something last happened. Pauses grow from there.
    changed: Instant,
    /// Begins when we first find the way blocked.
    before_announcing: Option<StepWait>,
    /// Begins when we first do so with no time left.
    before_refusing: Option<StepWait>,
}

impl<'a> WaitLoop<'a> {
    pub fn new(waiter: Waiter<'a>, finder: ObstacleFinder<'a>, notice: WaitNotice) -> WaitLoop<'a> {
        WaitLoop {
            waiter,
            finder,
            notice,
            withdrawn: Withdrawn::default(),
            changed: Instant::now(),
            before_announcing: None,
            before_refusing: None,
        }
    }

    pub fn run(&mut self, scope: &Scope) -> Result<WaitEnd> {
        let outcome = match self.wait(scope) {
            // A cleaner took an empty folder from under us.
            Err(error) if !error.is::<Stop>() && !scope.ledger.is_intact() => Ok(WaitEnd::Outdated),
            Err(error) if is_out_of_room(&error) => self.wait_for_room(&error).map(|()| WaitEnd::Outdated),
            outcome => outcome,
        };
        self.notice.clear();
        outcome
    }

    /// A ticket or a claim needs no space, but it does need an inode.
    fn wait_for_room(&mut self, error: &anyhow::Error) -> Result<()> {
        if self.waiter.is_overdue() {
            bail!(Stop::With(self.waiter.request.refusal_status, error.to_string()));
        }
        (self.waiter.requester.before_waiting)()?;
        self.notice.announce_no_room(error);
        self.waiter.requester.submitted.iter().for_each(|submitted| (submitted.once_queued)());
        // The queue itself may have the last inodes. We keep our time of arrival, and so come back to the same place.
        self.waiter.check()?;
        self.waiter.leave();
        self.waiter.pause(POLL)
    }

    fn wait(&mut self, scope: &Scope) -> Result<WaitEnd> {
        self.waiter.describe(scope, self.finder.rule(scope), &self.finder.preferred)?;
        let (ledger, mut must_look, mut has_news) = (&scope.ledger, true, self.waiter.is_queued());
        loop {
            self.waiter.check()?;
            if self.before_announcing.is_some() && (!self.waiter.is_intact() || scope.is_outdated()) {
                return Ok(WaitEnd::Outdated);
            }
            must_look |= self.waiter.was_rung() || self.waiter.is_overdue();
            let places = scope.places()?;
            let ahead = &places[..places.partition_point(|place| *place < self.waiter.place)];
            let before = if self.waiter.is_queued() { ledger.first_awake_ticket(ahead.iter().rev())? } else { None };
            if std::mem::take(&mut has_news) {
                ring::first_waiter(ledger, ahead)?;
            }
            if let Some(before) = before.as_ref().filter(|_| !must_look) {
                self.follow(scope, before, places.len())?;
                continue;
            }

            let (is_first, me) = (self.waiter.is_queued() && before.is_none(), JobKey::ours(self.waiter.place.id));
            let mut rung = HashSet::from([me]);
            let ring = |seen: &Observation, plan: &Plan| {
                if is_first { ring::those_due(ledger, seen, plan, &mut rung) } else { Ok(()) }
            };
            let blockage = match attempt(scope, &places, &mut self.waiter, &mut self.finder, &mut self.withdrawn, ring)?
            {
                Attempt::Won(claim) => {
                    (scope.parent.is_none() && !self.waiter.request.is_preemptible).then(|| ledger.note_served());
                    self.waiter.leave();
                    // It must learn of the new holder. If we were the planner, our leaving wakes the next.
                    let _ = (!is_first).then(|| ring::first_waiter(ledger, &places));
                    return Ok(WaitEnd::Won(claim));
                }
                Attempt::Blocked(blockage) => blockage,
                Attempt::Faulty(gpu, why) => return Ok(WaitEnd::Faulty(gpu, why)),
                Attempt::Displaced => return pause_at_random().map(|()| WaitEnd::Outdated),
                Attempt::Again => {
                    pause_at_random()?;
                    must_look = true;
                    continue;
                }
            };

            if !is_first && blockage.wait.is_behind_own_request {
                compat::ring_for_planner_of_0_2(ledger, blockage.plan.places_served(&blockage.seen))?;
            }
            let was_queued = self.waiter.is_queued();
            let (is_news, next_look) = self.stand_in_line(scope, &blockage, places.len())?;
            (has_news, must_look) = (is_news, next_look.is_some());
            if is_first {
                self.watch_for_everyone(scope, &blockage, next_look)?;
            } else if next_look.is_some() && (was_queued || !self.waiter.is_queued()) && !has_news {
                let stale_at = before.as_ref().map(|before| before.fresh_until().unwrap_or_else(Instant::now));
                self.sleep(
                    scope,
                    before.as_ref().map(AsFd::as_fd).as_slice(),
                    earliest([next_look, stale_at]),
                    places.len(),
                )?;
            }
        }
    }

    /// Gives up, or joins the queue, or brings our label up to date. Returns whether the planner should hear of it,
    /// and when to look again without being rung.
    fn stand_in_line(&mut self, scope: &Scope, blockage: &Blockage, length: usize) -> Result<(bool, Option<Instant>)> {
        let is_overdue = self.waiter.is_overdue();
        let step = if is_overdue || !self.notice.has_announced() { self.patience(blockage) } else { Duration::ZERO };
        let begin = || StepWait::since(Instant::now());
        let stays_quiet = self.before_announcing.get_or_insert_with(begin).lasts_for(step);
        if is_overdue {
            if !self.before_refusing.get_or_insert_with(begin).lasts_for(step) {
                bail!(Stop::With(
                    self.waiter.request.refusal_status,
                    self.notice.refusal(scope, &self.waiter, blockage, length)?
                ));
            }
            return Ok((false, Some(self.after_a_pause(Duration::from_millis(1), HITCH))));
        }

        let has_new_lock = self.finder.has_new_lock();
        let (obstacles, keeps) =
            (self.finder.select_to_publish(&blockage.seen, &self.waiter), !blockage.wait.keeps.is_empty());
        let is_polling = !obstacles.is_empty();
        let kept_since = self.waiter.label.watch.kept_since.or(keeps.then_some(blockage.seen.now));
        let must_end_a_job = blockage.wait.preempts.iter().any(|at| !blockage.plan.world.holders[*at].is_leaving);
        let ready_to_preempt =
            (must_end_a_job && self.waiter.is_queued()).then(|| self.waiter.label.watch.renewed_readiness());
        let watch =
            WaitState { obstacles, kept_since, minds_kept_gpus: keeps, has_driver_trouble: false, ready_to_preempt };
        let mut is_news =
            self.waiter.publish(watch, blockage.seen.lastingly_blocked(&self.waiter.label, &blockage.wait));
        if !self.waiter.is_queued() {
            self.waiter.join(scope)?;
            is_news = true;
        }
        if !self.notice.has_announced() && !stays_quiet {
            if self.waiter.request.touch.is_some() && !scope.settings.source.is_simulated() {
                touch::check_possible(scope.settings.driver_timeout)?;
            }
            self.notice.announce(scope, &self.waiter, blockage, length)?;
            self.waiter.requester.submitted.iter().for_each(|submitted| (submitted.once_queued)());
        }
        let next_look = match () {
            () if has_new_lock => Some(self.after_a_pause(Duration::from_millis(1), HITCH)),
            () if is_polling || !self.notice.has_announced() => Some(self.after_a_pause(HITCH, POLL)),
            () => keeps.then(|| Instant::now() + HEARTBEAT),
        };
        Ok((is_news, next_look))
    }

    /// How long it is worth waiting, even with `--nonblock`, for what is in the way to go by itself.
    fn patience(&self, blockage: &Blockage) -> Duration {
        let would_start = |patience: &Duration| {
            let plan = blockage.seen.plan_after(*patience);
            plan.find(JobKey::ours(self.waiter.place.id))
                .is_some_and(|me| matches!(plan.verdicts[me], Verdict::Take(_)))
        };
        let has_passing =
            self.finder.has_new_lock() || blockage.seen.reservations.iter().any(|r| !r.stage.patience().is_zero());
        [SHORT_STEP, DRIVER_STEP].into_iter().filter(|_| has_passing).find(would_start).unwrap_or_default()
    }

    fn after_a_pause(&self, shortest: Duration, longest: Duration) -> Instant {
        Instant::now() + (self.changed.elapsed() / 2).clamp(shortest, longest)
    }

    /// Sleeps until we are rung, or the waiter before us has gone or stopped. It costs the same at any depth.
    fn follow(&mut self, scope: &Scope, before: &Ticket, length: usize) -> Result<()> {
        self.finder.rest();
        let mut settings_read = Instant::now();
        while let Some(stale_at) = before.fresh_until() {
            let was_woken = self.sleep(scope, &[before.as_fd()], Some(stale_at), length)?;
            // Nobody rings for a GPU that is not in our label, so we must notice for ourselves when one comes back.
            let is_due = settings_read.elapsed() > HEARTBEAT;
            settings_read = if is_due { Instant::now() } else { settings_read };
            let has_new_settings = || is_due && scope.changed_settings().is_some();
            if was_woken || self.waiter.is_overdue() || !self.waiter.is_intact() || has_new_settings() {
                break;
            }
        }
        Ok(())
    }

    /// The planner's sleep: until a holder goes, or a waiter that GPUs are set aside for.
    fn watch_for_everyone(&mut self, scope: &Scope, blockage: &Blockage, next_look: Option<Instant>) -> Result<()> {
        // We are likely to be next. If not, one open driver makes the others' start quick.
        let _ = self.finder.driver.start_helper();
        let (seen, plan) = (&blockage.seen, &blockage.plan);
        let budget = fd::limit().saturating_sub(64).min(1000);
        let matters = |(at, verdict): &(&usize, &Verdict)| {
            let has_reports = seen.entries[**at].label.as_ref().is_some_and(|label| !label.watch.obstacles.is_empty());
            **at != blockage.me && (has_reports || !matches!(verdict, Verdict::Wait(wait) if wait.keeps.is_empty()))
        };
        let waiters = plan.entries.iter().zip(&plan.verdicts).filter(matters).take(budget / 4);
        let tickets = waiters.map(|(at, _)| scope.ledger.ticket(&seen.entries[*at].place));
        let Some(tickets) = tickets.collect::<Result<Option<Vec<Ticket>>>>()? else { return Ok(()) };
        let holders = seen.reservations.iter().take(budget / 2).map(|r| scope.ledger.watch(&r.holder));
        let Some(holders) = holders.collect::<Result<Option<Vec<File>>>>()? else { return Ok(()) };

        // These can change with no event: a claim may be withdrawn, and a waiter that is served may not ring.
        let is_unsettled = holders.len() < seen.reservations.len()
            || seen.reservations.iter().any(|r| r.stage == Stage::Unsettled)
            || seen.entries.iter().any(|entry| {
                entry.is_awake && entry.label.is_none() && !entry.place.is_bare() && !compat::is_0_1(&entry.place)
            })
            || plan.verdicts.iter().any(|verdict| matches!(verdict, Verdict::Take(_)));
        let stale_at = tickets.iter().map(|ticket| ticket.fresh_until().or(Some(Instant::now())));
        let until = earliest(stale_at.chain([next_look, is_unsettled.then(|| self.after_a_pause(HITCH, POLL))]));
        let fds: Vec<_> = holders.iter().map(AsFd::as_fd).chain(tickets.iter().map(AsFd::as_fd)).collect();
        self.sleep(scope, &fds, until, seen.entries.len()).map(drop)
    }

    /// Returns whether something happened, as opposed to time passing. `length` is roughly that of the queue.
    fn sleep(
        &mut self,
        scope: &Scope,
        on: &[std::os::fd::BorrowedFd],
        until: Option<Instant>,
        length: usize,
    ) -> Result<bool> {
        let redraw = self.notice.redraw(scope, &self.waiter, length)?;
        let deadline = self.waiter.deadline.filter(|_| self.before_refusing.is_none());
        let was_woken = self.waiter.sleep(on, earliest([until, redraw, deadline]));
        if was_woken {
            self.changed = Instant::now();
        }
        Ok(was_woken)
    }
}

/// For up to 2 ms, to break a tie.
fn pause_at_random() -> Result<()> {
    Id::new().map(|random| std::thread::sleep(random.jitter()))
}
