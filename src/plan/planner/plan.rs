//! The decision. Each waiter in turn takes its GPUs if it can. If not, the GPUs that it could use are kept for it, and
//! later waiters may not take them.

use std::time::Duration;

use super::cap::{self, KeptCaps};
use super::choose::choose;
use super::gpu::{GpuSchedule, NEVER, keep, schedules_of};
use super::order::{Turns, serving_order};
use super::{Choice, ObstacleState, World, WorldHolder, WorldWaiter, preempt};

/// What the plan says to one waiter.
#[derive(Clone, Debug)]
pub enum Verdict {
    Take(Vec<Choice>),
    Wait(WaitVerdict),
}

/// Why a waiter must wait, and what is done for it meanwhile. GPUs, waiters and holders are indices into the world.
#[derive(Clone, Debug, Default)]
pub struct WaitVerdict {
    /// The idle GPUs that are kept for this waiter before any other waiter.
    pub keeps: Vec<usize>,
    /// The GPUs that have room for this waiter, each with the earlier waiter that the GPU is kept for.
    pub kept_for: Vec<(usize, usize)>,
    /// The longest time limit with which it would start now.
    pub would_start_with: Option<Duration>,
    /// The holders that are to end, so that it can start.
    pub preempts: Vec<usize>,
    /// Serving it would take its user past max_gpus_per_user. It holds no other user up meanwhile.
    pub is_over_cap: bool,
    /// It is over the cap only because part of the cap is kept for an earlier request of its user.
    pub is_behind_own_request: bool,
}

/// A verdict for each of the world's waiters, in the same order.
pub fn plan(world: &World) -> Vec<Verdict> {
    let holders_that =
        |is: fn(&WorldHolder) -> bool| (0..world.holders.len()).filter(|at| is(&world.holders[*at])).collect();
    let mut planner = Planner {
        world,
        gpus: schedules_of(world),
        turns: Turns::new(world),
        kept_caps: KeptCaps::default(),
        giving_way: holders_that(WorldHolder::gives_way),
        going_anyway: holders_that(|holder| holder.is_going_soon && !holder.gives_way()),
        freed: vec![0; world.capacities.len()],
    };
    // This verdict stays for each waiter whose turn does not come.
    let waits = |waiter| {
        Verdict::Wait(WaitVerdict { is_over_cap: planner.turns.is_over_cap(waiter), ..WaitVerdict::default() })
    };
    let mut verdicts: Vec<_> = world.waiters.iter().map(waits).collect();
    let mut has_reached_preemptible = false;
    while planner.has_something_to_give()
        && let Some(at) = planner.turns.next()
    {
        if world.waiters[at].is_preemptible && !std::mem::replace(&mut has_reached_preemptible, true) {
            planner.serve_preemptible_on_own_bookings(&mut verdicts);
        }
        if matches!(verdicts[at], Verdict::Wait(_)) {
            verdicts[at] = planner.decide(at);
        }
    }
    verdicts
}

struct Planner<'a> {
    world: &'a World,
    gpus: Vec<GpuSchedule>,
    turns: Turns<'a>,
    kept_caps: KeptCaps,
    /// The holders that give way, and that this plan does not end so far.
    giving_way: Vec<usize>,
    /// The other holders that are being ended, and that this plan does not count on so far.
    going_anyway: Vec<usize>,
    /// How much of each GPU the holders that this plan ends will give back.
    freed: Vec<u64>,
}

impl Planner<'_> {
    fn has_something_to_give(&self) -> bool {
        !self.giving_way.is_empty() || (0..self.gpus.len()).any(|gpu| self.room_soon(gpu) > 0)
    }

    /// A GPU's room once the preempted holders have ended. Negative if the claims exceed the GPU.
    fn room_soon(&self, gpu: usize) -> i64 {
        (self.gpus[gpu].capacity + self.freed[gpu]) as i64 - self.gpus[gpu].taken as i64
    }

    /// Whether a job on this GPU gives way although it is not preemptible.
    fn has_idle_job(&self, gpu: usize) -> bool {
        let mut holders = self.giving_way.iter().map(|at| &self.world.holders[*at]);
        holders.any(|holder| !holder.is_preemptible && holder.parts.iter().any(|(held, _)| *held == gpu))
    }

    /// Lets preemptible waiters take the GPUs that are booked for their users, before other preemptible waiters can.
    fn serve_preemptible_on_own_bookings(&mut self, verdicts: &mut [Verdict]) {
        let world = self.world;
        if world.bookings.is_empty() {
            return;
        }
        for at in serving_order(world).into_iter().filter(|at| world.waiters[*at].is_preemptible) {
            let waiter = world.with_bookings(&world.waiters[at]);
            let is_open = |choice: &&Choice| choice.is_own_booking && self.gpus[choice.gpu].can_serve(choice);
            let open: Vec<_> = waiter.choices.iter().filter(is_open).copied().collect();
            if let Some(chosen) = self.give(&waiter, &open) {
                verdicts[at] = Verdict::Take(chosen);
            }
        }
    }

    /// Gives the verdict for the waiter whose turn it is.
    fn decide(&mut self, at: usize) -> Verdict {
        let world = self.world;
        let waiter = &*world.with_bookings(&world.waiters[at]);
        if self.turns.is_over_cap(waiter) {
            if waiter.has_hope() {
                self.kept_caps.keep(waiter, cap::window(self.world, waiter));
            }
            return Verdict::Wait(WaitVerdict { is_over_cap: true, ..WaitVerdict::default() });
        }
        let is_further = self.world.holders.iter().any(|holder| waiter.is_asked_by(holder));
        // A request for a further GPU is not held back. The earlier request may be waiting for the job that asks.
        if !is_further && self.kept_caps.holds_back(waiter, self.turns.held_by(waiter.owner)) {
            return Verdict::Wait(WaitVerdict {
                is_over_cap: true,
                is_behind_own_request: true,
                ..WaitVerdict::default()
            });
        }

        let window = |choice: &Choice| self.gpus[choice.gpu].window(is_further);
        let may_use = |choice: &Choice| waiter.is_preemptible || waiter.time_limit.unwrap_or(NEVER) <= window(choice);
        let choices = waiter.choices.iter().copied();
        // Of the GPUs that have room now, the waiter may use the open ones. The others are kept for earlier waiters.
        let with_room = choices.clone().filter(|choice| self.gpus[choice.gpu].can_serve(choice));
        let (open, kept): (Vec<_>, Vec<_>) = with_room.partition(may_use);
        // The GPUs that it could use if they had room.
        let allowed: Vec<_> =
            choices.filter(|choice| choice.obstacle == ObstacleState::Clear && may_use(choice)).collect();
        // For each GPU that has room but is kept or booked, the longest time limit with which the waiter could use it.
        let window_if_barred = |choice: &Choice| {
            let booking = world.bar(waiter, choice.gpu).filter(|booking| !booking.is_drain_in_force(world.now))?;
            self.gpus[choice.gpu].can_serve(choice).then(|| booking.window(world.now).min(window(choice)))
        };
        let barred = world.waiters[at].choices.iter().filter_map(window_if_barred);
        let mut windows: Vec<_> = kept.iter().map(window).chain(barred).collect();

        if let Some(chosen) = self.give(waiter, &open) {
            return Verdict::Take(chosen);
        }
        // Nothing is kept for a preemptible waiter, and no job ends for it.
        if waiter.is_preemptible {
            return Verdict::Wait(WaitVerdict::default());
        }
        // If preemptible jobs must end, those on GPUs that are booked for the waiter go first.
        let booked: Vec<_> =
            allowed.iter().filter(|it| it.is_own_booking && !self.has_idle_job(it.gpu)).copied().collect();
        let on_booked = if booked.len() >= waiter.count { self.preempt_for(waiter, &booked) } else { None };
        if let Some(preempts) = on_booked.or_else(|| self.preempt_for(waiter, &allowed)) {
            return Verdict::Wait(WaitVerdict { preempts, ..WaitVerdict::default() });
        }

        // To start now, the waiter would have to fit the windows of as many kept GPUs as it lacks.
        let lacking = waiter.count - open.len();
        windows.sort_unstable_by(|a, b| b.cmp(a));
        let mut wait = WaitVerdict {
            would_start_with: windows.get(lacking - 1).copied(),
            kept_for: kept.iter().filter_map(|it| Some((it.gpu, self.gpus[it.gpu].kept_for()?))).collect(),
            ..WaitVerdict::default()
        };
        if let Some((idle, window)) = keep(&mut self.gpus, self.world.now, waiter, at) {
            self.kept_caps.keep(waiter, window);
            wait.keeps = idle;
        }
        Verdict::Wait(wait)
    }

    /// Sets the best of the open GPUs aside for a waiter. None if there are too few.
    fn give(&mut self, waiter: &WorldWaiter, open: &[Choice]) -> Option<Vec<Choice>> {
        let links = if waiter.is_in_order { &[] } else { &self.world.links[..] };
        let taken = |gpu: usize| if waiter.is_in_order { 0 } else { self.gpus[gpu].taken };
        let chosen = choose(open, waiter.count, taken, links)?;
        let until = waiter.time_limit.map_or(NEVER, |limit| self.world.now.saturating_add(limit));
        for choice in &chosen {
            self.gpus[choice.gpu].give(choice.parts, until);
        }
        self.turns.note_served(waiter.owner, chosen.iter().map(|choice| choice.parts).sum());
        Some(chosen)
    }

    /// Sets aside the GPUs of jobs that give way, if that lets the waiter start. Returns the holders to end for it.
    fn preempt_for(&mut self, waiter: &WorldWaiter, allowed: &[Choice]) -> Option<Vec<usize>> {
        let holders = &self.world.holders;
        let is_on_allowed_gpu =
            |at: &usize| holders[*at].parts.iter().any(|(gpu, _)| allowed.iter().any(|it| it.gpu == *gpu));
        // A job's memory is freed late. No further job ends until we know if that is why a GPU is busy.
        let may_clear_soon = |it: &Choice| it.obstacle == ObstacleState::Recent && self.gpus[it.gpu].taken == 0;
        let must_hold_off = waiter.choices.iter().any(may_clear_soon);
        let may_end = |holder: &WorldHolder| !waiter.is_asked_by(holder) && (holder.is_leaving || !must_hold_off);
        let usable = |list: &[usize]| -> Vec<usize> {
            list.iter().copied().filter(|at| is_on_allowed_gpu(at) && may_end(&holders[*at])).collect()
        };
        let mut candidates = usable(&self.giving_way);
        if candidates.is_empty() && allowed.iter().all(|choice| self.freed[choice.gpu] == 0) {
            return None;
        }
        let room = |gpu| self.room_soon(gpu) - allowed.iter().find(|it| it.gpu == gpu).map_or(0, |it| it.excess as i64);
        let (mut victims, mut open) = preempt::victims(holders, &candidates, allowed, waiter.count, room)?;
        // An idle job does not queue again. Rather than end one, wait for a job that is being ended anyway.
        if victims.iter().any(|at| !holders[*at].is_preemptible && !holders[*at].is_leaving) {
            candidates.extend(usable(&self.going_anyway));
            (victims, open) = preempt::victims(holders, &candidates, allowed, waiter.count, room)?;
        }
        self.giving_way.retain(|at| !victims.contains(at));
        self.going_anyway.retain(|at| !victims.contains(at));
        for (gpu, parts) in victims.iter().flat_map(|at| &holders[*at].parts) {
            self.freed[*gpu] += parts;
        }
        self.give(waiter, &open).map(|_| victims)
    }
}
