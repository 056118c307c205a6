//! The wait for GPUs (guarantees 7 to 9).
//!
//! Start at [`WaitLoop::wait`]. Each round of its loop has three steps:
//!
//! 1. **Try** to take the GPUs: `attempt`. A waiter that is not first skips this unless it has a reason to try.
//! 2. If the way is blocked, **give up or stand in the queue**: `handle_blockage`.
//! 3. **Sleep.** Each waiter sleeps on the ticket before its own: `sleep_behind`. The *first waiter* has no awake
//!    ticket of this release before it. It sleeps on the holders instead: `sleep_as_first`.
//!
//! The first waiter plans for everyone, and rings those who have something to do. They then plan for themselves.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::attempt::{Attempt, AttemptEnd, Blockage, Withdrawn};
use super::driver_reader::POLL;
use super::notice::WaitNotice;
use super::obstacles::ObstacleFinder;
use super::ring;
use super::scope::Scope;
use super::waiter::Waiter;
use crate::exit::Stop;
use crate::gpu::{Uuid, touch};
use crate::ledger::{
    Claim, DRIVER_STEP, HEARTBEAT, Id, Place, SHORT_STEP, Stage, StepWait, Ticket, WaitState, compat, is_out_of_room,
};
use crate::plan::planner::Verdict;
use crate::plan::{Observation, Plan};
use crate::sys;
use crate::sys::fd::{self, earliest};

/// The shortest pause between two looks at something that sends no event. [`POLL`] is the longest.
const SHORT_POLL: Duration = Duration::from_millis(20);
/// The shortest pause while another process finishes a quick step. [`SHORT_POLL`] is the longest.
const STEP_POLL: Duration = Duration::from_millis(1);

/// How a wait in one scope ends.
pub enum WaitEnd {
    Won(Box<Claim>),
    /// This GPU turned out to be unusable, and why.
    Faulty(Uuid, String),
    /// The settings, the lock folder, our ticket or our parent has changed. The wait must go on in a new scope.
    Outdated,
}

/// The state of a wait. It lasts from the request's arrival to its grant, through every change of scope.
pub struct WaitLoop<'a> {
    pub waiter: Waiter<'a>,
    pub finder: ObstacleFinder<'a>,
    pub notice: WaitNotice,
    pub withdrawn: Withdrawn,
    /// When an event last woke us. The longer ago that is, the longer we pause between looks.
    last_event: Instant,
    /// The short wait before we tell the user that we are waiting. It begins when we are first blocked.
    before_announcing: Option<StepWait>,
    /// The short wait before we give up. It begins when we are first blocked after our deadline.
    before_refusing: Option<StepWait>,
}

/// What a blocked waiter must do next.
struct NextSteps {
    /// Our ticket or label has changed, so the first waiter must be rung.
    has_news: bool,
    /// When to try again even if nobody rings. None if we can rely on being rung.
    next_try: Option<Instant>,
}

// In each method, `queue_length` need not be exact. It only limits the work that is done for messages.
impl<'a> WaitLoop<'a> {
    pub fn new(waiter: Waiter<'a>, finder: ObstacleFinder<'a>, notice: WaitNotice) -> WaitLoop<'a> {
        WaitLoop {
            waiter,
            finder,
            notice,
            withdrawn: Withdrawn::default(),
            last_event: Instant::now(),
            before_announcing: None,
            before_refusing: None,
        }
    }

    /// Waits in one scope. A lock folder that is damaged or full does not end the wait with an error.
    pub fn run(&mut self, scope: &Scope) -> Result<WaitEnd> {
        let outcome = match self.wait(scope) {
            // A cleaner of temporary files has removed one of the folders while it was empty.
            Err(error) if !error.is::<Stop>() && !scope.ledger.is_intact() => Ok(WaitEnd::Outdated),
            Err(error) if is_out_of_room(&error) => self.wait_for_room(&error).map(|()| WaitEnd::Outdated),
            outcome => outcome,
        };
        self.notice.clear();
        outcome
    }

    /// Pauses because the lock folder is full. A ticket or a claim needs no space, but it does need an inode.
    fn wait_for_room(&mut self, error: &anyhow::Error) -> Result<()> {
        if self.waiter.is_overdue() {
            bail!(Stop::With(self.waiter.request.refusal_status, error.to_string()));
        }
        (self.waiter.requester.before_waiting)()?;
        self.notice.announce_no_room(error);
        self.waiter.requester.note_queued();
        // Leave the queue, because the tickets themselves may use the last inodes. We keep our time of arrival, so we
        // come back to the same place.
        self.waiter.check()?;
        self.waiter.leave();
        self.waiter.pause(POLL)
    }

    fn wait(&mut self, scope: &Scope) -> Result<WaitEnd> {
        self.waiter.describe(scope, self.finder.rule_id(scope), &self.finder.preferred)?;
        let ledger = &scope.ledger;
        let mut must_try = true;
        let mut has_news = self.waiter.is_queued();
        loop {
            self.waiter.check()?;
            let has_been_blocked = self.before_announcing.is_some();
            if has_been_blocked && (!self.waiter.is_intact() || scope.is_outdated()) {
                return Ok(WaitEnd::Outdated);
            }
            must_try |= self.waiter.was_rung() || self.waiter.is_overdue();
            let places = scope.places()?;
            let ahead = self.waiter.places_ahead(&places);
            let previous = if self.waiter.is_queued() { ledger.first_awake_ticket(ahead.iter().rev())? } else { None };
            if std::mem::take(&mut has_news) {
                ledger.ring_first_waiter(ahead)?;
            }
            if !must_try && let Some(previous) = &previous {
                self.sleep_behind(scope, previous, places.len())?;
                continue;
            }

            let is_first = self.waiter.is_queued() && previous.is_none();
            let blockage = match self.attempt(scope, &places, is_first)? {
                AttemptEnd::Won(claim) => {
                    self.leave_as_served(scope, &places, is_first);
                    return Ok(WaitEnd::Won(claim));
                }
                AttemptEnd::Blocked(blockage) => blockage,
                AttemptEnd::Faulty(gpu, why) => return Ok(WaitEnd::Faulty(gpu, why)),
                AttemptEnd::ParentGone => {
                    pause_at_random()?;
                    return Ok(WaitEnd::Outdated);
                }
                AttemptEnd::Again => {
                    pause_at_random()?;
                    must_try = true;
                    continue;
                }
            };

            let was_queued = self.waiter.is_queued();
            let others = places.len().saturating_sub(usize::from(was_queued));
            let next = self.handle_blockage(scope, &blockage, others)?;
            let has_just_joined = !was_queued && self.waiter.is_queued();
            has_news = next.has_news;
            must_try = next.next_try.is_some();
            if is_first {
                self.sleep_as_first(scope, &blockage, next.next_try)?;
            } else if must_try && !has_just_joined && !has_news {
                let until = earliest([next.next_try, previous.as_ref().map(stale_at)]);
                self.sleep(scope, previous.as_ref().map(AsFd::as_fd).as_slice(), until, places.len())?;
            }
        }
    }

    /// Tries once to take the GPUs. On the way, the first waiter rings each process that has something to do.
    fn attempt(&mut self, scope: &Scope, places: &[Place], is_first: bool) -> Result<AttemptEnd> {
        let mut rung = HashSet::from([self.waiter.key()]);
        let on_plan = |seen: &Observation, plan: &Plan| {
            if is_first { ring::those_due(&scope.ledger, seen, plan, &mut rung) } else { Ok(()) }
        };
        Attempt { scope, waiter: &mut self.waiter, finder: &mut self.finder, withdrawn: &mut self.withdrawn }
            .run(places, on_plan)
    }

    /// Leaves the queue after we have won our GPUs.
    fn leave_as_served(&mut self, scope: &Scope, places: &[Place], is_first: bool) {
        if scope.parent.is_none() && !self.waiter.request.is_preemptible {
            scope.ledger.note_served();
        }
        if scope.parent.is_none() && self.waiter.label.next_since().is_some() {
            scope.ledger.note_borrowed_turn(&self.waiter.place, places);
        }
        self.waiter.leave();
        // The first waiter must learn of the new holder. If we were first, our leaving wakes the next waiter, and only
        // one of an older release can be ahead.
        let _ = scope.ledger.ring_first_waiter(if is_first { self.waiter.places_ahead(places) } else { places });
    }

    /// Gives up if our time is over. Otherwise joins the queue, or brings our label up to date, and tells the user.
    fn handle_blockage(&mut self, scope: &Scope, blockage: &Blockage, queue_length: usize) -> Result<NextSteps> {
        let is_overdue = self.waiter.is_overdue();
        let patience =
            if is_overdue || !self.notice.has_announced() { self.patience(blockage) } else { Duration::ZERO };
        let begin = || StepWait::since(Instant::now());
        let stays_quiet = self.before_announcing.get_or_insert_with(begin).lasts_for(patience);
        if is_overdue {
            if !self.before_refusing.get_or_insert_with(begin).lasts_for(patience) {
                let message = self.notice.refusal(scope, &self.waiter, blockage, queue_length)?;
                bail!(Stop::With(self.waiter.request.refusal_status, message));
            }
            return Ok(NextSteps { has_news: false, next_try: Some(self.after_a_pause(STEP_POLL, SHORT_POLL)) });
        }

        let has_new_lock = self.finder.has_new_lock();
        let state = self.state_to_publish(blockage);
        let has_obstacles_to_poll = state.found_obstacles().next().is_some();
        // Nobody tells us if an idle job's keeper is stopped, so that it no longer gives way.
        let counts_on_an_end = state.ready_to_preempt.is_some();
        let barred = blockage.plan.barred_gpus(blockage.me);
        let blocked = blockage.seen.lastingly_blocked(&self.waiter.label, &blockage.wait, &barred);
        let mut has_news = self.waiter.publish(state, blocked);
        if !self.waiter.is_queued() {
            self.waiter.join(scope)?;
            has_news = true;
        }
        if !self.notice.has_announced() && !stays_quiet {
            self.announce(scope, blockage, queue_length)?;
        }
        let next_try = if has_new_lock {
            Some(self.after_a_pause(STEP_POLL, SHORT_POLL))
        } else if has_obstacles_to_poll || !self.notice.has_announced() {
            Some(self.after_a_pause(SHORT_POLL, POLL))
        } else if !blockage.wait.keeps.is_empty() || counts_on_an_end {
            Some(Instant::now() + HEARTBEAT)
        } else {
            None
        };
        Ok(NextSteps { has_news, next_try })
    }

    /// What our label should now tell the other waiters and the keepers.
    fn state_to_publish(&mut self, blockage: &Blockage) -> WaitState {
        let obstacles = self.finder.select_to_publish(&blockage.seen, &self.waiter);
        let old = &self.waiter.label.state;
        let has_kept_gpus = !blockage.wait.keeps.is_empty();
        let must_end_a_job = blockage.wait.preempts.iter().any(|at| !blockage.plan.world.holders[*at].is_leaving);
        let mut state = WaitState {
            obstacles,
            kept_since: old.kept_since.or(has_kept_gpus.then_some(blockage.seen.now)),
            watches_kept_gpus: has_kept_gpus,
            has_driver_trouble: false,
            ready_to_preempt: (must_end_a_job && self.waiter.is_queued()).then(|| old.renewed_readiness()),
        };
        compat::list_set_aside(&mut state, &blockage.plan.set_aside_gpus(&blockage.seen, blockage.me));
        state
    }

    /// Tells the user that we wait. If a touch could never work, this fails now, and not after the wait.
    fn announce(&mut self, scope: &Scope, blockage: &Blockage, queue_length: usize) -> Result<()> {
        if self.waiter.request.touch.is_some() && !scope.settings.source.is_simulated() {
            touch::check_possible(scope.settings.driver_timeout)?;
        }
        self.notice.announce(scope, &self.waiter, blockage, queue_length)?;
        self.waiter.requester.note_queued();
        Ok(())
    }

    /// How long to wait, even with `--nonblock`, for another process to finish a step that blocks us, such as a
    /// release. Zero if there is no such step, or if we could not start after it anyway.
    fn patience(&self, blockage: &Blockage) -> Duration {
        let is_any_step_under_way =
            self.finder.has_new_lock() || blockage.seen.reservations.iter().any(|r| !r.stage.patience().is_zero());
        if !is_any_step_under_way {
            return Duration::ZERO;
        }
        let would_start_after = |patience: &Duration| {
            let plan = blockage.seen.plan_after(*patience);
            plan.find(self.waiter.key()).is_some_and(|me| matches!(plan.verdicts[me], Verdict::Take(_)))
        };
        [SHORT_STEP, DRIVER_STEP].into_iter().find(would_start_after).unwrap_or_default()
    }

    /// The end of a pause that is half the time since the last event, within these bounds.
    fn after_a_pause(&self, shortest: Duration, longest: Duration) -> Instant {
        Instant::now() + (self.last_event.elapsed() / 2).clamp(shortest, longest)
    }

    /// Sleeps until we are rung, or the previous waiter has gone or stopped. The cost does not grow with the queue.
    fn sleep_behind(&mut self, scope: &Scope, previous: &Ticket, queue_length: usize) -> Result<()> {
        self.finder.reader.rest();
        let mut settings_read_at = Instant::now();
        while let Some(stale_at) = previous.fresh_until() {
            let was_woken = self.sleep(scope, &[previous.as_fd()], Some(stale_at), queue_length)?;
            // An excluded GPU is not in our label, so nobody rings us when the settings allow it again.
            let must_read_settings = settings_read_at.elapsed() > HEARTBEAT;
            if must_read_settings {
                settings_read_at = Instant::now();
            }
            if was_woken
                || self.waiter.is_overdue()
                || !self.waiter.is_intact()
                || (must_read_settings && scope.has_changed_unannounced())
            {
                break;
            }
        }
        Ok(())
    }

    /// The first waiter's sleep. It ends when a holder goes, a watched waiter goes or stops, or a booking begins or
    /// ends. It also ends at each heartbeat, which is how a step of the clock or a suspend is found.
    fn sleep_as_first(&mut self, scope: &Scope, blockage: &Blockage, next_try: Option<Instant>) -> Result<()> {
        let seen = &blockage.seen;
        if seen.calendar.drains_in_force(seen.clock).next().is_some() {
            // An open driver cannot be unloaded, nor a card reset.
            self.finder.reader.rest();
        } else {
            // We are likely to be next, and will need the driver. If not, one open driver lets others start quickly.
            let _ = self.finder.reader.driver.start_helper();
        }
        let spare_fds = fd::limit().saturating_sub(64).min(1000);

        // If a waiter or a holder has gone already, the plan is out of date, and we do not sleep.
        let tickets = waiters_to_watch(blockage).take(spare_fds / 4).map(|place| scope.ledger.ticket(place));
        let Some(tickets) = tickets.collect::<Result<Option<Vec<Ticket>>>>()? else { return Ok(()) };
        let holders = seen.reservations.iter().take(spare_fds / 2).map(|r| scope.ledger.watch(&r.holder));
        let Some(holders) = holders.collect::<Result<Option<Vec<File>>>>()? else { return Ok(()) };

        let must_poll = holders.len() < seen.reservations.len() || may_change_without_event(blockage);
        let next_poll = must_poll.then(|| self.after_a_pause(SHORT_POLL, POLL));
        let first_stale_at = tickets.iter().map(stale_at).min();
        let fds: Vec<_> = holders.iter().map(AsFd::as_fd).chain(tickets.iter().map(AsFd::as_fd)).collect();
        let passed = sys::uptime().saturating_sub(seen.now);
        let next_booking =
            seen.calendar.next_change_in(seen.clock).map(|time| Instant::now() + time.saturating_sub(passed));
        self.sleep(scope, &fds, earliest([first_stale_at, next_try, next_poll, next_booking]), seen.entries.len())?;
        Ok(())
    }

    /// Updates the live line, and sleeps. Returns true if an event woke us, and false if only time has passed.
    fn sleep(&mut self, scope: &Scope, on: &[BorrowedFd], until: Option<Instant>, queue_length: usize) -> Result<bool> {
        let next_redraw = self.notice.redraw(scope, &self.waiter, queue_length)?;
        let deadline = self.waiter.deadline.filter(|_| self.before_refusing.is_none());
        let was_woken = self.waiter.sleep(on, earliest([until, next_redraw, deadline]));
        if was_woken {
            self.last_event = Instant::now();
        }
        Ok(was_woken)
    }
}

/// The other waiters whose leaving would change the plan: those that poll an obstacle, or have GPUs set aside for them.
fn waiters_to_watch(blockage: &Blockage) -> impl Iterator<Item = &Place> {
    let Blockage { seen, plan, .. } = blockage;
    plan.entries.iter().zip(&plan.verdicts).filter_map(|(at, verdict)| {
        let entry = &seen.entries[*at];
        let has_obstacles = entry.label.as_ref().is_some_and(|label| label.state.found_obstacles().next().is_some());
        let has_gpus_set_aside = match verdict {
            Verdict::Take(_) => true,
            Verdict::Wait(wait) => !wait.keeps.is_empty(),
        };
        (*at != blockage.my_entry() && (has_obstacles || has_gpus_set_aside)).then_some(&entry.place)
    })
}

/// Whether the plan could change with no event to wake us. A claim may be withdrawn, a lost label may come back, and a
/// waiter that is served may fail to ring.
fn may_change_without_event(blockage: &Blockage) -> bool {
    let Blockage { seen, plan, .. } = blockage;
    seen.reservations.iter().any(|r| r.stage == Stage::Unsettled)
        || seen.entries.iter().any(|entry| entry.is_awake && entry.label.is_none() && entry.place.restores_its_label())
        || plan.verdicts.iter().any(|verdict| matches!(verdict, Verdict::Take(_)))
}

/// When a ticket will be stale unless it is refreshed. That is now if it is stale already.
fn stale_at(ticket: &Ticket) -> Instant {
    ticket.fresh_until().unwrap_or_else(Instant::now)
}

/// Sleeps for up to 2 ms, so that two rivals do not collide again.
fn pause_at_random() -> Result<()> {
    std::thread::sleep(Id::new()?.jitter());
    Ok(())
}
