//! Whose turn it is: rules 1, 2, 3 and 6. Preemptible jobs go after all others, and by the same rules.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::{World, WorldWaiter};

/// Gives the waiters' indices in turn. The order depends on who has been served on the way.
pub struct Turns<'a> {
    world: &'a World,
    by_arrival: bool,
    /// Those of lower priority than the present ones. The next is last.
    later: Vec<usize>,
    /// Each user's waiters of the present priority, in order of arrival.
    lines: BTreeMap<u32, VecDeque<usize>>,
    /// Those among them that have had a GPU kept for them, and since when. The earliest is first.
    protected: Vec<(Duration, usize)>,
    held: BTreeMap<u32, u64>,
    served: BTreeMap<u32, Duration>,
    counts_preemptible: bool,
    clock: Duration,
}

impl Turns<'_> {
    pub fn new(world: &World) -> Turns<'_> {
        let mut later: Vec<_> = (0..world.waiters.len()).collect();
        later.sort_by_key(|at| {
            let waiter = &world.waiters[*at];
            (class(waiter), Reverse((waiter.arrival, waiter.id)))
        });
        let mut held = BTreeMap::new();
        for holder in world.holders.iter().filter(|holder| !holder.is_preemptible) {
            *held.entry(holder.owner).or_default() += holder.amount();
        }
        let by_arrival = world.waiters.iter().any(|waiter| waiter.wants_arrival_order);
        let (lines, protected, counts_preemptible) = Default::default();
        Turns {
            world,
            counts_preemptible,
            by_arrival,
            later,
            lines,
            protected,
            held,
            served: world.served.clone(),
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

    fn begin_next_priority(&mut self) -> Option<()> {
        let waiters = &self.world.waiters;
        let first = &waiters[*self.later.last()?];
        // A preemptible job takes nothing from others, so it counts only among its like.
        if first.is_preemptible && !std::mem::replace(&mut self.counts_preemptible, true) {
            let holders = self.world.holders.iter().filter(|holder| holder.is_preemptible);
            holders.for_each(|holder| *self.held.entry(holder.owner).or_default() += holder.amount());
        }
        while let Some(at) = self.later.pop_if(|at| class(&waiters[*at]) == class(first)) {
            self.lines.entry(waiters[at].owner).or_default().push_back(at);
            self.protected.extend(waiters[at].kept_since.map(|since| (since, at)));
        }
        self.protected.sort_by_key(|(since, at)| (*since, waiters[*at].id));
        Some(())
    }

    /// Rule 2.
    fn most_deserving(&self) -> Option<u32> {
        let rank = |(user, line): &(&u32, &VecDeque<usize>)| {
            let first = line.front().map(|at| &self.world.waiters[*at]);
            (self.held.get(user).copied().unwrap_or(0), self.served.get(user), first.map(|it| (it.arrival, it.id)))
        };
        self.lines.iter().min_by_key(rank).map(|(user, _)| *user)
    }

    /// Rule 3: a user who has been served since a GPU was kept for someone else gives way to that one.
    /// Of several such requests, the one that has been kept for longest goes first.
    fn after_giving_way(&self, user: u32) -> u32 {
        match self.protected.first() {
            Some((since, at)) if self.served.get(&user).is_some_and(|served| served >= since) => {
                self.world.waiters[*at].owner
            }
            _ => user,
        }
    }
}

fn class(waiter: &WorldWaiter) -> (bool, i32) {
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
