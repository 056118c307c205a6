//! One try at getting the GPUs: observe, plan, ask the driver about the GPUs that matter, and claim.

use std::collections::HashSet;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::OutsideUse;
use super::obstacles::ObstacleFinder;
use super::scope::Scope;
use super::waiter::Waiter;
use crate::gpu::Uuid;
use crate::ledger::{Bid, Claim, ClaimResult, JobKey, LockMode, Place, Portion, ReservationLabel, SHORT_STEP};
use crate::plan::planner::{self, Choice, ObstacleState, Verdict, WaitVerdict};
use crate::plan::{Observation, Plan};
use crate::text;

/// An older answer from the driver, as after Ctrl-Z, no longer shows that a GPU is clear.
const MAX_READING_AGE: Duration = Duration::from_secs(1);
/// How many lifelines of withdrawn claims stay open.
const MAX_WITHDRAWN: usize = 16;
/// How many of the waiters that a job has passed are named in its label.
const MAX_PASSED: usize = 32;

pub enum AttemptEnd {
    Won(Box<Claim>),
    Blocked(Box<Blockage>),
    /// A rival was taking GPUs at the same moment, or what we saw is out of date. Try again in a moment.
    Again,
    /// This GPU turned out to be unusable, and why.
    Faulty(Uuid, String),
    /// The reservation that we are nested in has gone.
    ParentGone,
}

/// Why a request has to wait: what it saw, and what the plan says.
pub struct Blockage {
    pub seen: Observation,
    pub plan: Plan,
    /// Our index among the plan's waiters.
    pub me: usize,
    /// Our verdict.
    pub wait: WaitVerdict,
}

impl Blockage {
    /// Our index in `seen.entries`.
    pub fn my_entry(&self) -> usize {
        self.plan.entries[self.me]
    }
}

/// The lifelines of claims that we have withdrawn, kept open.
///
/// A job keeps its id, so our next claim may have the same name. If we closed the old lifeline, a process that had
/// just looked it up would find it dead, and could then remove the new claim by that name.
#[derive(Default)]
pub struct Withdrawn(Vec<File>);

impl Withdrawn {
    pub fn add(&mut self, lifeline: File) {
        self.0.insert(0, lifeline);
        self.0.truncate(MAX_WITHDRAWN);
    }
}

/// All that one try works with.
pub struct Attempt<'a, 'r> {
    pub scope: &'a Scope,
    pub waiter: &'a mut Waiter<'r>,
    pub finder: &'a mut ObstacleFinder<'r>,
    pub withdrawn: &'a mut Withdrawn,
}

// In this file, `me` is our index among the plan's waiters.
impl Attempt<'_, '_> {
    /// Plans, checks the GPUs that the plan depends on, and plans again until nothing is left to check. Then claims the
    /// GPUs, if it is our turn.
    ///
    /// `on_plan` is called with each plan before the driver is asked, because asking can take long.
    pub fn run(
        &mut self,
        places: &[Place],
        mut on_plan: impl FnMut(&Observation, &Plan) -> Result<()>,
    ) -> Result<AttemptEnd> {
        let scope = self.scope;
        let mut seen = self.observe(places)?;
        self.finder.begin_attempt(scope, &seen);
        loop {
            self.finder.add_findings(scope, &mut seen, self.waiter.place.id);
            let plan = seen.plan();
            on_plan(&seen, &plan)?;
            let me = plan.find(self.waiter.key()).context("lost our own place in the queue")?;

            // The driver is asked before any lock is taken, so that a hang costs others nothing.
            let unasked = self.finder.unasked(&self.gpus_to_ask_about(&seen, &plan, me));
            if !unasked.is_empty() {
                let asked_at = Instant::now();
                if !self.finder.ask_driver(unasked, scope, &seen, self.waiter)? {
                    return Ok(AttemptEnd::Again);
                }
                if let Some((gpu, why)) = self.finder.take_broken_card() {
                    return Ok(AttemptEnd::Faulty(gpu, why));
                }
                if asked_at.elapsed() >= SHORT_STEP {
                    seen = self.observe(&scope.places()?)?;
                }
                continue;
            }

            match plan.verdicts[me].clone() {
                Verdict::Take(chosen) => {
                    if links_could_matter(&seen, &plan, me) && self.finder.learn_links(scope) {
                        continue;
                    }
                    return self.claim(&seen, &plan, me, &chosen);
                }
                Verdict::Wait(wait) => {
                    // Make sure that we could lock these GPUs. Otherwise others would stay idle, or jobs end, in vain.
                    let idle = idle_gpus_we_count_on(self.waiter, &seen, &plan, &wait);
                    if !wait.preempts.is_empty() {
                        for gpu in &idle {
                            if let Err(error) = scope.ledger.check_lockfile(gpu) {
                                return Ok(AttemptEnd::Faulty((*gpu).clone(), text::one_line(&error)));
                            }
                        }
                    }
                    if self.finder.find_locks(scope, &idle) {
                        continue;
                    }
                    return Ok(AttemptEnd::Blocked(Box::new(Blockage { seen, plan, me, wait })));
                }
            }
        }
    }

    fn observe(&self, places: &[Place]) -> Result<Observation> {
        let entry = self.waiter.entry_without_obstacles();
        Observation::read(&self.scope.settings, &self.scope.ledger, self.scope.parent.as_ref(), places, Some(&entry))
    }

    /// The GPUs whose use could change our verdict.
    fn gpus_to_ask_about<'p>(&'p self, seen: &Observation, plan: &'p Plan, me: usize) -> Vec<&'p Uuid> {
        let could_matter = |gpu: &&Uuid| self.finder.could_matter(self.scope, seen, gpu);
        // A drained GPU may be under repair.
        let drained = plan.drained_gpus(me);
        let wanted = self.waiter.label.want.gpus.iter().filter(|gpu| !drained.contains(gpu));
        let taken_by = |at: usize| match &plan.verdicts[at] {
            Verdict::Take(chosen) => chosen.iter().map(|choice| &plan.gpus[choice.gpu]).collect(),
            Verdict::Wait(_) => Vec::new(),
        };
        match &plan.verdicts[me] {
            Verdict::Take(_) if self.finder.must_compare_all() => {
                wanted.filter(could_matter).chain(taken_by(me)).collect()
            }
            // If the GPU that is meant for another waiter is busy, that waiter may have a right to ours.
            Verdict::Take(_) => {
                (0..plan.verdicts.len()).flat_map(taken_by).filter(could_matter).chain(taken_by(me)).collect()
            }
            // We must be able to say why we wait, and must keep no GPU idle in vain.
            Verdict::Wait(wait) if !self.waiter.is_queued() || !wait.keeps.is_empty() || !wait.preempts.is_empty() => {
                wanted.filter(could_matter).collect()
            }
            Verdict::Wait(_) => Vec::new(),
        }
    }

    /// Locks the chosen GPUs, and publishes our claim.
    fn claim(&mut self, seen: &Observation, plan: &Plan, me: usize, chosen: &[Choice]) -> Result<AttemptEnd> {
        let scope = self.scope;
        let bid = |choice: &Choice| {
            let gpu = plan.gpus[choice.gpu].clone();
            let lock = LockMode::for_parts_taken(seen.taken(&gpu));
            let portion = Portion { parts: choice.parts, shared: self.waiter.request.share.is_some() };
            Bid { gpu, portion, excess: choice.excess, lock }
        };
        let bids = chosen.iter().map(bid).collect();
        let label = reservation_label(self.waiter, passed_waiters(plan, me, chosen));
        match scope.ledger.claim(self.waiter.place.id, scope.parent.as_ref(), bids, label)? {
            ClaimResult::Won(claim) => self.keep_or_withdraw(claim, || {
                Ok(scope.parent.is_none() && plan.is_barred_by_now(&scope.settings, seen, me, chosen)?)
            }),
            ClaimResult::Crowded(lifeline) => {
                self.withdrawn.add(lifeline);
                let is_parent_gone = scope.parent.as_ref().is_some_and(|parent| !parent.has_keeper);
                Ok(if is_parent_gone { AttemptEnd::ParentGone } else { AttemptEnd::Again })
            }
            ClaimResult::Unlockable(gpu, why) => Ok(AttemptEnd::Faulty(gpu, why)),
            // The rival may be the first share on this GPU, which we should join. Or it may have been served from the
            // queue. Either way, its claim will show in a moment.
            ClaimResult::Locked(gpu) => {
                self.finder.note_locked(&gpu);
                Ok(AttemptEnd::Again)
            }
        }
    }

    /// Withdraws a new claim if we are cancelled, the driver's answer is too old, our user is now over the cap, or a
    /// booking now bars us.
    fn keep_or_withdraw(&mut self, claim: Box<Claim>, is_barred: impl Fn() -> Result<bool>) -> Result<AttemptEnd> {
        let is_fresh = self.finder.age_of_answers(claim.bids.iter().map(|bid| &bid.gpu)) < MAX_READING_AGE;
        // `cancel` marks us and then looks for our claim. We claim and then look for the mark. So one sees the other.
        let may_keep = self.waiter.check().and_then(|()| Ok(is_fresh && is_within_cap(self.scope)? && !is_barred()?));
        if let Ok(true) = may_keep {
            return Ok(AttemptEnd::Won(claim));
        }
        self.withdrawn.add(claim.release(&self.scope.ledger));
        may_keep?;
        Ok(AttemptEnd::Again)
    }
}

/// The unclaimed GPUs that are kept for us. If jobs are to end for us, all unclaimed GPUs that we could use.
fn idle_gpus_we_count_on<'a>(
    waiter: &'a Waiter,
    seen: &Observation,
    plan: &'a Plan,
    wait: &WaitVerdict,
) -> Vec<&'a Uuid> {
    if !waiter.is_queued() {
        return Vec::new();
    }
    let mut gpus: Vec<_> = if wait.preempts.is_empty() {
        wait.keeps.iter().map(|gpu| &plan.gpus[*gpu]).collect()
    } else {
        waiter.label.want.gpus.iter().collect()
    };
    gpus.retain(|gpu| seen.taken(gpu) == 0);
    gpus
}

/// Whether the links between GPUs could change which ones we take. A request for one GPU avoids splitting a linked
/// pair, but that needs three or more to choose from.
fn links_could_matter(seen: &Observation, plan: &Plan, me: usize) -> bool {
    let waiter = &plan.world.waiters[me];
    let is_open = |choice: &&Choice| {
        choice.obstacle == ObstacleState::Clear
            && seen.taken(&plan.gpus[choice.gpu]) + choice.parts <= plan.world.capacities[choice.gpu]
    };
    waiter.choices.iter().filter(is_open).count() > waiter.count.max(2)
}

/// The earlier waiters that we pass thanks to our time limit. We use GPUs, or a part of the cap, that is kept for them.
fn passed_waiters(plan: &Plan, me: usize, chosen: &[Choice]) -> Vec<JobKey> {
    let world = &plan.world;
    let ours = &world.waiters[me];
    if ours.time_limit.is_none() || ours.is_preemptible {
        return Vec::new();
    }
    // Many requests of one size may wait for the cap, as in a sweep. The first of them stands for the rest.
    let mut amounts = HashSet::new();
    let is_passed = |at: &usize| {
        let Verdict::Wait(wait) = &plan.verdicts[*at] else { return false };
        let other = &world.waiters[*at];
        let wanted: Vec<_> =
            other.choices.iter().map(|it| it.gpu).filter(|gpu| world.bar(other, *gpu).is_none()).collect();
        // Nothing is kept for a waiter that bookings leave too few GPUs.
        if wanted.len() < other.count {
            return false;
        }
        let wants_our_gpu = chosen.iter().any(|taken| wanted.contains(&taken.gpu));
        (wants_our_gpu && !wait.is_over_cap)
            || (planner::takes_cap_from(world, ours, other) && amounts.insert(other.amount()))
    };
    let ahead = planner::serving_order(world).into_iter().take_while(|at| *at != me);
    ahead.filter(is_passed).take(MAX_PASSED).map(|at| world.waiters[at].key()).collect()
}

/// Whether our user is within max_gpus_per_user, now that our claim is published.
///
/// Of two requests that race for a user's last GPU, at least one sees the other here.
fn is_within_cap(scope: &Scope) -> Result<bool> {
    let Some(most) = scope.max_parts else { return Ok(true) };
    Ok(scope.ledger.reservations()?.iter().map(|r| r.parts_towards_cap(crate::sys::uid())).sum::<u64>() <= most)
}

fn reservation_label(waiter: &Waiter, ahead_of: Vec<JobKey>) -> ReservationLabel {
    let requester = waiter.requester;
    let mut label = ReservationLabel {
        job: requester.job.clone(),
        kind: requester.kind,
        since: Timestamp::now(),
        since_ticks: None,
        until: None,
        until_uptime: None,
        keeper_pid: None,
        touch_pids: Vec::new(),
        lingering: false,
        waits_for_kept_by: false,
        kept_by: Vec::new(),
        kept_by_ticks: None,
        accepts_outsiders: Some(waiter.request.outside_use != OutsideUse::Avoided),
        is_preemptible: waiter.request.is_preemptible,
        is_leaving: false,
        killed_at: None,
        out_of_reach: Vec::new(),
        ahead_of: ahead_of.iter().map(|job| job.id).collect(),
        ahead_of_owners: ahead_of.iter().map(|job| job.owner).collect(),
        before: requester.before.clone(),
        measured: None,
    };
    label.start_time_limit(waiter.label.terms.as_ref().and_then(|terms| terms.time_limit));
    label
}
