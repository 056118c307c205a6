//! One try at getting the GPUs: observe, plan, ask the driver about those that matter, and claim.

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
use crate::ledger::{Bid, Claim, Claimed, JobKey, LockMode, Place, Portion, ReservationLabel, SHORT_STEP};
use crate::plan::planner::{self, Choice, Outside, Verdict, WaitVerdict};
use crate::plan::{Observation, Plan};
use crate::text;

/// An answer this old, as after Ctrl-Z, no longer shows that a GPU is clear.
const MAX_READING_AGE: Duration = Duration::from_secs(1);

pub enum Attempt {
    Won(Box<Claim>),
    Blocked(Box<Blockage>),
    /// We ran into a rival in mid-step, or what we saw is out of date. Try again in a moment.
    Again,
    /// This GPU turned out to be unusable, and why.
    Faulty(Uuid, String),
    /// The parent has gone.
    Displaced,
}

/// How things stand for a request that has to wait.
pub struct Blockage {
    pub seen: Observation,
    pub plan: Plan,
    /// Our index among the entries.
    pub me: usize,
    pub wait: WaitVerdict,
}

/// The lifelines of claims that we have withdrawn. A job keeps its id, so the next claim may have the same name.
/// If these were closed, someone who had just looked one up could take the new claim for dead, and sweep it away.
#[derive(Default)]
pub struct Withdrawn(Vec<File>);

impl Withdrawn {
    pub fn add(&mut self, lifeline: File) {
        self.0.insert(0, lifeline);
        self.0.truncate(16);
    }
}

/// `on_plan` is shown each plan before the driver is asked, which can take long.
pub fn attempt(
    scope: &Scope,
    places: &[Place],
    waiter: &mut Waiter,
    finder: &mut ObstacleFinder,
    withdrawn: &mut Withdrawn,
    mut on_plan: impl FnMut(&Observation, &Plan) -> Result<()>,
) -> Result<Attempt> {
    let observe = |places: &[Place], waiter: &Waiter| {
        Observation::read(&scope.ledger, scope.parent.as_ref(), places, Some(&waiter.entry()))
    };
    let mut seen = observe(places, waiter)?;
    finder.begin(scope, &seen);
    loop {
        finder.correct(scope, &mut seen, waiter.place.id);
        let plan = seen.plan();
        on_plan(&seen, &plan)?;
        let me = plan.find(JobKey::ours(waiter.place.id)).context("lost our own place in the queue")?;

        // The driver is asked before any lock is taken, so that a hang costs others nothing.
        let unasked = finder.unasked(worth_asking(scope, &seen, &plan, me, waiter, finder).into_iter());
        if !unasked.is_empty() {
            let asked = Instant::now();
            if !finder.ask(unasked, scope, &seen, waiter)? {
                return Ok(Attempt::Again);
            }
            if let Some((gpu, why)) = finder.take_broken_card() {
                return Ok(Attempt::Faulty(gpu, why));
            }
            if asked.elapsed() >= SHORT_STEP {
                seen = observe(&scope.places()?, waiter)?;
            }
            continue;
        }

        let chosen = match plan.verdicts[me].clone() {
            Verdict::Take(chosen) => chosen,
            Verdict::Wait(wait) => {
                // No GPU is to be kept idle, and no job ended, for the sake of one that we could not lock.
                let mut idle: Vec<_> = match wait.preempts.is_empty() {
                    true => wait.keeps.iter().map(|gpu| &plan.gpus[*gpu]).collect(),
                    false => waiter.label.want.gpus.iter().collect(),
                };
                idle.retain(|gpu| waiter.is_queued() && seen.taken(gpu) == 0);
                for gpu in idle.iter().filter(|_| !wait.preempts.is_empty()) {
                    if let Err(error) = scope.ledger.check_lockfile(gpu) {
                        return Ok(Attempt::Faulty((*gpu).clone(), text::one_line(&error)));
                    }
                }
                if finder.find_locks(scope, idle.into_iter()) {
                    continue;
                }
                return Ok(Attempt::Blocked(Box::new(Blockage { seen, me: plan.entries[me], plan, wait })));
            }
        };
        if has_a_choice(&seen, &plan, me) && finder.learn_links(scope) {
            continue;
        }
        let bid = |choice: &Choice| {
            let (gpu, shared) = (plan.gpus[choice.gpu].clone(), waiter.request.share.is_some());
            Bid {
                lock: LockMode::beside(seen.taken(&gpu)),
                excess: choice.excess,
                gpu,
                portion: Portion { parts: choice.parts, shared },
            }
        };
        let bids = chosen.iter().map(bid).collect();
        match scope.ledger.claim(
            waiter.place.id,
            scope.parent.as_ref(),
            bids,
            label(waiter, passed(&plan, me, &chosen)),
        )? {
            Claimed::Won(claim) => {
                let is_fresh = finder.age_of_answers(claim.bids.iter().map(|bid| &bid.gpu)) < MAX_READING_AGE;
                // `cancel` marks us and then looks for our claim, so one of us sees the other.
                let may_keep = waiter.check().and_then(|()| Ok(is_fresh && is_within_cap(scope)?));
                if let Ok(true) = may_keep {
                    return Ok(Attempt::Won(claim));
                }
                withdrawn.add(claim.release(&scope.ledger));
                may_keep?;
            }
            Claimed::Crowded(lifeline) => {
                withdrawn.add(lifeline);
                if scope.parent.as_ref().is_some_and(|parent| !parent.has_keeper) {
                    return Ok(Attempt::Displaced);
                }
            }
            Claimed::Unlockable(gpu, why) => return Ok(Attempt::Faulty(gpu, why)),
            // The rival may be a first share, which is better joined than left alone, or may have been served from
            // the queue. Either way, its claim will show in a moment.
            Claimed::Locked(gpu) => finder.note_locked(&gpu),
        }
        return Ok(Attempt::Again);
    }
}

/// Whether the links could change which GPUs we take. One GPU can spare a pair only among three or more.
fn has_a_choice(seen: &Observation, plan: &Plan, me: usize) -> bool {
    let wanted = &plan.world.waiters[me];
    let is_open = |it: &&Choice| {
        it.outside == Outside::Clear && seen.taken(&plan.gpus[it.gpu]) + it.parts <= plan.world.capacities[it.gpu]
    };
    wanted.choices.iter().filter(is_open).count() > wanted.count.max(2)
}

fn worth_asking<'a>(
    scope: &Scope,
    seen: &Observation,
    plan: &'a Plan,
    me: usize,
    waiter: &'a Waiter,
    finder: &ObstacleFinder,
) -> Vec<&'a Uuid> {
    let could_matter = |gpu: &&Uuid| finder.could_matter(scope, seen, gpu);
    let taken_by = |at: usize| match &plan.verdicts[at] {
        Verdict::Take(chosen) => chosen.iter().map(|choice| &plan.gpus[choice.gpu]).collect(),
        Verdict::Wait(_) => Vec::new(),
    };
    match &plan.verdicts[me] {
        Verdict::Take(_) if finder.compares_all() => {
            waiter.label.want.gpus.iter().filter(could_matter).chain(taken_by(me)).collect()
        }
        // If another's GPU is busy, ours may be due to that one.
        Verdict::Take(_) => {
            (0..plan.verdicts.len()).flat_map(taken_by).filter(could_matter).chain(taken_by(me)).collect()
        }
        // To say why we wait, and to keep no GPU idle in vain.
        Verdict::Wait(wait) if !waiter.is_queued() || !wait.keeps.is_empty() || !wait.preempts.is_empty() => {
            waiter.label.want.gpus.iter().filter(could_matter).collect()
        }
        Verdict::Wait(_) => Vec::new(),
    }
}

/// The waiters that we go ahead of, on GPUs or a part of the cap that they keep.
fn passed(plan: &Plan, me: usize, chosen: &[Choice]) -> Vec<JobKey> {
    let (world, waiters) = (&plan.world, &plan.world.waiters);
    // Of a sweep that waits for the cap, the first request speaks for the rest.
    let mut amounts = HashSet::new();
    let is_passed = |at: &usize| {
        let Verdict::Wait(wait) = &plan.verdicts[*at] else { return false };
        let wants_ours = waiters[*at].choices.iter().any(|it| chosen.iter().any(|ours| ours.gpu == it.gpu));
        (wants_ours && !wait.is_over_cap)
            || (planner::takes_cap_from(world, &waiters[me], &waiters[*at]) && amounts.insert(waiters[*at].amount()))
    };
    let may_pass = waiters[me].time_limit.is_some() && !waiters[me].is_preemptible;
    let order = if may_pass { planner::serving_order(world) } else { Vec::new() };
    let ahead = order.into_iter().take_while(|at| *at != me).filter(is_passed);
    ahead.take(32).map(|at| JobKey { id: waiters[at].id, owner: waiters[at].owner }).collect()
}

/// Looks again with our claim published. Of two requests that race for a user's last GPU, at least one sees the other.
fn is_within_cap(scope: &Scope) -> Result<bool> {
    let Some(most) = scope.max_parts else { return Ok(true) };
    Ok(scope.ledger.reservations()?.iter().map(|r| r.counted_for(crate::sys::uid())).sum::<u64>() <= most)
}

fn label(waiter: &Waiter, ahead_of: Vec<JobKey>) -> ReservationLabel {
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
        out_of_reach: Vec::new(),
        ahead_of: ahead_of.iter().map(|job| job.id).collect(),
        ahead_of_owners: ahead_of.iter().map(|job| job.owner).collect(),
        before: requester.before.clone(),
    };
    label.start_time_limit(waiter.label.terms.as_ref().and_then(|terms| terms.time_limit));
    label
}
