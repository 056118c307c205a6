//! The decision: each waiter in turn either takes GPUs, or keeps the ones that it could use from those after it.

use std::time::Duration;

use super::cap::{self, KeptCaps};
use super::choose::choose;
use super::gpu::{GpuSchedule, NEVER, gpus_of, keep};
use super::order::Turns;
use super::{Choice, Outside, World, WorldWaiter, preempt};

#[derive(Clone, Debug)]
pub enum Verdict {
    Take(Vec<Choice>),
    Wait(WaitVerdict),
}

#[derive(Clone, Debug, Default)]
pub struct WaitVerdict {
    /// The idle GPUs that are kept for this waiter before any other.
    pub keeps: Vec<usize>,
    /// The GPUs that have room for it, each with the earlier waiter that it is kept for.
    pub kept_for: Vec<(usize, usize)>,
    /// The longest time limit with which it would start now.
    pub would_start_with: Option<Duration>,
    /// The preemptible holders that are to end, so that it can start.
    pub preempts: Vec<usize>,
    /// Its user has as many GPUs as the host allows. It holds no other user up meanwhile.
    pub is_over_cap: bool,
    /// That is so only because part of the cap is kept for an earlier request of that user.
    pub is_behind_own_request: bool,
}

/// A verdict for each of the world's waiters, in the same order.
pub fn plan(world: &World) -> Vec<Verdict> {
    let yielding = (0..world.holders.len()).filter(|at| world.holders[*at].is_preemptible).collect();
    let mut planner = Planner {
        world,
        gpus: gpus_of(world),
        turns: Turns::new(world),
        kept_caps: KeptCaps::default(),
        yielding,
        freed: vec![0; world.capacities.len()],
    };
    let waits = |waiter| {
        Verdict::Wait(WaitVerdict { is_over_cap: planner.turns.is_over_cap(waiter), ..WaitVerdict::default() })
    };
    let mut verdicts: Vec<_> = world.waiters.iter().map(waits).collect();
    while planner.has_something_to_give()
        && let Some(at) = planner.turns.next()
    {
        verdicts[at] = planner.decide(at);
    }
    verdicts
}

struct Planner<'a> {
    world: &'a World,
    gpus: Vec<GpuSchedule>,
    turns: Turns<'a>,
    kept_caps: KeptCaps,
    /// The preemptible holders that no waiter has claimed yet.
    yielding: Vec<usize>,
    /// What the claimed ones will give back of each GPU.
    freed: Vec<u64>,
}

impl Planner<'_> {
    fn has_something_to_give(&self) -> bool {
        !self.yielding.is_empty() || (0..self.gpus.len()).any(|gpu| self.room_soon(gpu) > 0)
    }

    fn room_soon(&self, gpu: usize) -> i64 {
        (self.gpus[gpu].capacity + self.freed[gpu]) as i64 - self.gpus[gpu].taken as i64
    }

    fn decide(&mut self, at: usize) -> Verdict {
        let waiter = &self.world.waiters[at];
        if self.turns.is_over_cap(waiter) {
            if waiter.has_hope() {
                self.kept_caps.keep(waiter, cap::window(self.world, waiter));
            }
            return Verdict::Wait(WaitVerdict { is_over_cap: true, ..WaitVerdict::default() });
        }
        let is_further = self.world.holders.iter().any(|holder| waiter.is_asked_by(holder));
        // The earlier request may be waiting for the very job that makes this one.
        if !is_further && self.kept_caps.holds_back(waiter, self.turns.held_by(waiter.owner)) {
            return Verdict::Wait(WaitVerdict {
                is_over_cap: true,
                is_behind_own_request: true,
                ..WaitVerdict::default()
            });
        }
        let window = |choice: &Choice| self.gpus[choice.gpu].window(is_further);
        let may_use = |choice: &Choice| waiter.is_preemptible || waiter.time_limit.unwrap_or(NEVER) <= window(choice);
        let with_room = waiter.choices.iter().copied().filter(|choice| self.gpus[choice.gpu].can_serve(choice));
        let (open, kept): (Vec<_>, Vec<_>) = with_room.partition(may_use);
        let allowed: Vec<_> =
            waiter.choices.iter().copied().filter(|it| it.outside == Outside::Clear && may_use(it)).collect();
        let mut windows: Vec<_> = kept.iter().map(window).collect();

        if let Some(chosen) = self.give(waiter, &open) {
            return Verdict::Take(chosen);
        }
        // It keeps nothing and ends nobody.
        if waiter.is_preemptible {
            return Verdict::Wait(WaitVerdict::default());
        }
        if let Some(preempts) = self.preempt_for(waiter, &allowed) {
            return Verdict::Wait(WaitVerdict { preempts, ..WaitVerdict::default() });
        }
        windows.sort_unstable_by(|a, b| b.cmp(a));
        let mut wait = WaitVerdict {
            would_start_with: windows.get(waiter.count - open.len() - 1).copied(),
            kept_for: kept.iter().filter_map(|it| Some((it.gpu, self.gpus[it.gpu].kept_for()?))).collect(),
            ..WaitVerdict::default()
        };
        if let Some((idle, window)) = keep(&mut self.gpus, self.world.now, waiter, at) {
            self.kept_caps.keep(waiter, window);
            wait.keeps = idle;
        }
        Verdict::Wait(wait)
    }

    /// Sets the best of these aside for a waiter, if they are enough.
    fn give(&mut self, waiter: &WorldWaiter, open: &[Choice]) -> Option<Vec<Choice>> {
        let links = if waiter.is_in_order { &[] } else { &self.world.links[..] };
        let taken = |gpu: usize| if waiter.is_in_order { 0 } else { self.gpus[gpu].taken };
        let chosen = choose(open, waiter.count, taken, links)?;
        let until = waiter.time_limit.map_or(NEVER, |limit| self.world.now.saturating_add(limit));
        chosen.iter().for_each(|choice| self.gpus[choice.gpu].give(choice.parts, until));
        self.turns.note_served(waiter.owner, chosen.iter().map(|choice| choice.parts).sum());
        Some(chosen)
    }

    /// Sets GPUs aside that preemptible jobs have, if that lets the waiter start. Returns the jobs to end for it.
    fn preempt_for(&mut self, waiter: &WorldWaiter, allowed: &[Choice]) -> Option<Vec<usize>> {
        let holders = &self.world.holders;
        let is_on = |at: &usize| holders[*at].parts.iter().any(|(gpu, _)| allowed.iter().any(|it| it.gpu == *gpu));
        let candidates: Vec<_> =
            self.yielding.iter().copied().filter(|at| is_on(at) && !waiter.is_asked_by(&holders[*at])).collect();
        if candidates.is_empty() && allowed.iter().all(|choice| self.freed[choice.gpu] == 0) {
            return None;
        }
        let room = |gpu| self.room_soon(gpu) - allowed.iter().find(|it| it.gpu == gpu).map_or(0, |it| it.excess as i64);
        let (victims, open) = preempt::victims(holders, &candidates, allowed, waiter.count, room)?;
        self.yielding.retain(|at| !victims.contains(at));
        victims.iter().flat_map(|at| &holders[*at].parts).for_each(|(gpu, parts)| self.freed[*gpu] += parts);
        self.give(waiter, &open).map(|_| victims)
    }
}
