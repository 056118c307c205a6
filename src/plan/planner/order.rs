//! Whose turn it is: rules 1, 2, 3 and 6 of the queue, in docs/reference.md.
//!
//! Preemptible jobs go after all others, and by the same rules.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::{World, WorldWaiter};

/// Gives the waiters' indices in turn. The order depends on who has been served on the way.
pub struct Turns<'a> {
    world: &'a World,
    /// Arrival replaces rules 2 and 3 (rule 6).
    by_arrival: bool,
    /// The waiters whose priority has not had its turn yet. The next waiter is at the end.
    later: Vec<usize>,
    /// Each user's waiters of the present priority, in order of arrival.
    lines: BTreeMap<u32, VecDeque<usize>>,
    /// The waiters in `lines` that have had a GPU kept for them, and since when. The earliest is first.
    protected: Vec<(Duration, usize)>,
    /// How many parts each user holds, including what this plan gives.
    held: BTreeMap<u32, u64>,
    /// When each user was last given GPUs, including by this plan.
    served: BTreeMap<u32, Duration>,
    /// Whether `held` includes preemptible jobs. It does once the preemptible waiters have their turn.
    counts_preemptible: bool,
    /// Moves on by a nanosecond with each waiter that is served, so that `served` shows their order.
    clock: Duration,
}

impl Turns<'_> {
    pub fn new(world: &World) -> Turns<'_> {
        let mut later: Vec<_> = (0..world.waiters.len()).collect();
        later.sort_by_key(|at| {
            let waiter = &world.waiters[*at];
            (full_priority(waiter), Reverse((waiter.arrival, waiter.id)))
        });
        let mut held = BTreeMap::new();
        for holder in world.holders.iter().filter(|holder| !holder.is_preemptible) {
            *held.entry(holder.owner).or_default() += holder.amount();
        }
        let by_arrival = world.waiters.iter().any(|waiter| waiter.wants_arrival_order);
        Turns {
            world,
            by_arrival,
            later,
            lines: BTreeMap::new(),
            protected: Vec::new(),
            held,
            served: world.served.clone(),
            counts_preemptible: false,
            clock: world.now,
        }
    }

    /// Whether serving this waiter would take its user past max_gpus_per_user.
    pub fn is_over_cap(&self, waiter: &WorldWaiter) -> bool {
        waiter.max_parts.is_some_and(|most| self.held_by(waiter.owner).saturating_add(waiter.amount()) > most)
    }

    pub fn held_by(&self, user: u32) -> u64 {
        self.held.get(&user).copied().unwrap_or(0)
    }

    pub fn note_served(&mut self, user: u32, parts: u64) {
        self.clock = self.clock.saturating_add(Duration::from_nanos(1));
        self.served.insert(user, self.clock);
        *self.held.entry(user).or_default() += parts;
    }

    /// Moves the waiters of the next priority from `later` to `lines`. None if no waiter is left.
    fn begin_next_priority(&mut self) -> Option<()> {
        let waiters = &self.world.waiters;
        let first = &waiters[*self.later.last()?];
        // A preemptible job takes nothing from other jobs, so it counts only against preemptible waiters.
        if first.is_preemptible && !self.counts_preemptible {
            self.counts_preemptible = true;
            for holder in self.world.holders.iter().filter(|holder| holder.is_preemptible) {
                *self.held.entry(holder.owner).or_default() += holder.amount();
            }
        }
        while let Some(at) = self.later.pop_if(|at| full_priority(&waiters[*at]) == full_priority(first)) {
            let line = self.lines.entry(waiters[at].owner).or_default();
            // Others must not give way to every `--next` job that its user puts before a protected request.
            let is_passed = line.front().is_some_and(|first| waiters[*first].is_next);
            line.push_back(at);
            if let Some(since) = waiters[at].kept_since.filter(|_| !is_passed) {
                self.protected.push((since, at));
            }
        }
        self.protected.sort_by_key(|(since, at)| (*since, waiters[*at].id));
        Some(())
    }

    /// The user who holds the least. In a tie, the user who was served longest ago, and then who came first (rule 2).
    fn most_deserving(&self) -> Option<u32> {
        let rank = |(user, line): &(&u32, &VecDeque<usize>)| {
            let first = line.front().map(|at| &self.world.waiters[*at]);
            (self.held_by(**user), self.served.get(user), first.map(|it| (it.arrival, it.id)))
        };
        self.lines.iter().min_by_key(rank).map(|(user, _)| *user)
    }

    /// The user who goes next, if rule 2 chose `user` (rule 3).
    ///
    /// A user who has been served since a GPU was kept for a request gives way to that request. Of several such
    /// requests, the one that has had a GPU kept for longest goes first.
    fn after_giving_way(&self, user: u32) -> u32 {
        match self.protected.first() {
            Some((since, at)) if self.served.get(&user).is_some_and(|served| served >= since) => {
                self.world.waiters[*at].owner
            }
            _ => user,
        }
    }
}

/// The priority by which waiters are ordered. A preemptible waiter ranks below every other.
fn full_priority(waiter: &WorldWaiter) -> (bool, i32) {
    (!waiter.is_preemptible, waiter.priority)
}

impl Iterator for Turns<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        if self.by_arrival {
            return self.later.pop();
        }
        if self.lines.is_empty() {
            self.begin_next_priority()?;
        }
        let user = self.after_giving_way(self.most_deserving()?);
        let line = self.lines.get_mut(&user)?;
        let next = line.pop_front()?;
        if line.is_empty() {
            self.lines.remove(&user);
        }
        self.protected.retain(|(_, at)| *at != next);
        Some(next)
    }
}

/// The waiters' indices in the order in which they would be served if each in turn got its GPUs and kept them.
pub fn serving_order(world: &World) -> Vec<usize> {
    let mut turns = Turns::new(world);
    let serve_next = || {
        let at = turns.next()?;
        let waiter = &world.waiters[at];
        turns.note_served(waiter.owner, waiter.choices.iter().take(waiter.count).map(|choice| choice.parts).sum());
        Some(at)
    };
    std::iter::from_fn(serve_next).collect()
}
