//! The *cap* is max_gpus_per_user. A request that waits keeps its part of the cap, so that later requests of its user
//! cannot use that part. Otherwise small jobs could fill the cap for ever, and a large job would starve.

use std::collections::BTreeMap;
use std::time::Duration;

use super::gpu::NEVER;
use super::{World, WorldHolder, WorldWaiter};

/// The parts of each user's cap that are kept for waiting requests.
///
/// For each user, it maps an amount that is waited for to the longest job that would not delay such a request.
#[derive(Default)]
pub struct KeptCaps(BTreeMap<u32, BTreeMap<u64, Duration>>);

impl KeptCaps {
    /// Keeps a waiter's part of the cap, except from jobs that end within `window`.
    pub fn keep(&mut self, waiter: &WorldWaiter, window: Duration) {
        if waiter.max_parts.is_some() {
            let kept = self.0.entry(waiter.owner).or_default().entry(waiter.amount()).or_insert(window);
            *kept = window.min(*kept);
        }
    }

    /// Whether serving this waiter would leave an earlier one too little of the cap. Its user has `held` already.
    pub fn holds_back(&self, waiter: &WorldWaiter, held: u64) -> bool {
        let (Some(most), Some(kept)) = (waiter.max_parts, self.0.get(&waiter.owner)) else { return false };
        let left = most.saturating_sub(held).saturating_sub(waiter.amount());
        kept.iter().any(|(amount, window)| *amount > left && waiter.time_limit.is_none_or(|limit| limit > *window))
    }
}

/// Whether serving the later of two waiters now would leave the earlier one too little of its user's cap.
pub fn takes_cap_from(world: &World, later: &WorldWaiter, earlier: &WorldWaiter) -> bool {
    let Some(most) = earlier.max_parts.filter(|_| earlier.owner == later.owner) else { return false };
    let held: u64 = counted(world, later.owner).map(WorldHolder::amount).sum();
    world.with_bookings(earlier).has_hope()
        && held.saturating_add(later.amount()).saturating_add(earlier.amount()) > most
}

/// The holders that count towards a user's cap.
fn counted(world: &World, user: u32) -> impl Iterator<Item = &WorldHolder> {
    world.holders.iter().filter(move |holder| holder.owner == user && !holder.is_preemptible)
}

/// For a waiter that is over the cap: the longest job that ends before its user's own jobs have made room for it.
pub fn window(world: &World, waiter: &WorldWaiter) -> Duration {
    let own = counted(world, waiter.owner);
    let mut ends: Vec<_> = own.map(|holder| (holder.until.unwrap_or(NEVER), holder.amount())).collect();
    ends.sort_unstable();
    // Go back from the last job to end. The waiter must wait for the first that does not fit beside it.
    let mut needed = waiter.amount();
    for (until, amount) in ends.into_iter().rev() {
        needed = needed.saturating_add(amount);
        if waiter.max_parts.is_some_and(|most| needed > most) {
            return if until == NEVER { waiter.short_job } else { until.saturating_sub(world.now) };
        }
    }
    Duration::ZERO
}
