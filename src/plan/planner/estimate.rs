//! When each waiter should start: the plan, run forward through the holders' time limits and the bookings.

use std::time::Duration;

use super::{Verdict, World, plan};

/// The expected start of each of the world's waiters, in the same order.
///
/// It is None where the start depends on a job with no time limit, or on outside use.
pub fn starts(world: &World) -> Vec<Option<Duration>> {
    starts_while(world, |_| true)
}

/// The same for one waiter. Each step is a whole plan, so before each it asks `may_go_on`, and gives up if it may not.
pub fn start_of(world: &World, waiter: usize, may_go_on: impl Fn() -> bool) -> Option<Duration> {
    starts_while(world, |starts| starts[waiter].is_none() && may_go_on())[waiter]
}

fn starts_while(world: &World, goes_on: impl Fn(&[Option<Duration>]) -> bool) -> Vec<Option<Duration>> {
    let mut world = world.clone();
    let mut starts = vec![None; world.waiters.len()];
    // The original index of each waiter that still waits.
    let mut waiting: Vec<_> = (0..starts.len()).collect();
    while !waiting.is_empty() && goes_on(&starts) {
        let waiting_before = waiting.len();
        let mut preempted = Vec::new();
        let verdicts = plan(&world);
        for (at, verdict) in verdicts.iter().enumerate().rev() {
            match verdict {
                Verdict::Take(chosen) => {
                    world.grant(at, chosen);
                    world.waiters.remove(at);
                    starts[waiting.remove(at)] = Some(world.now);
                }
                Verdict::Wait(wait) if !wait.keeps.is_empty() => {
                    world.waiters[at].kept_since.get_or_insert(world.now);
                }
                Verdict::Wait(wait) => preempted.extend(wait.preempts.iter().map(|at| world.holders[*at].key())),
            }
        }
        world.holders.retain(|holder| !preempted.contains(&holder.key()));
        // A grant or a preemption may let another waiter go, so plan again before time moves on.
        if waiting.len() < waiting_before || !preempted.is_empty() {
            continue;
        }
        let has_kept_gpus = |at: usize| matches!(&verdicts[at], Verdict::Wait(wait) if !wait.keeps.is_empty());
        let ends = world.holders.iter().filter_map(|holder| holder.until);
        let Some(next_event) = ends.chain(world.next_booking_event(has_kept_gpus)).min() else { break };
        world.now = next_event.max(world.now.saturating_add(Duration::from_nanos(1)));
        world.holders.retain(|holder| holder.until.is_none_or(|until| until > next_event));
    }
    starts
}
