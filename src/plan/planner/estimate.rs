//! When each waiter should start: the plan, run forward through the holders' time limits.

use std::time::Duration;

use super::{Verdict, World, plan};

/// For each of the world's waiters, in the same order. None where a job with no limit, or outside use, decides it.
pub fn starts(world: &World) -> Vec<Option<Duration>> {
    let mut world = world.clone();
    let mut starts = vec![None; world.waiters.len()];
    // Where each of those that still wait was at first.
    let mut waiting: Vec<_> = (0..starts.len()).collect();
    while !waiting.is_empty() {
        let before = waiting.len();
        let mut preempted = Vec::new();
        for (at, verdict) in plan(&world).iter().enumerate().rev() {
            match verdict {
                Verdict::Take(chosen) => {
                    world.grant(at, chosen);
                    world.waiters.remove(at);
                    starts[waiting.remove(at)] = Some(world.now);
                }
                Verdict::Wait(wait) if !wait.keeps.is_empty() => {
                    _ = world.waiters[at].kept_since.get_or_insert(world.now)
                }
                Verdict::Wait(wait) => preempted.extend(wait.preempts.iter().map(|at| world.holders[*at].key())),
            }
        }
        world.holders.retain(|holder| !preempted.contains(&holder.key()));
        match world.holders.iter().filter_map(|holder| holder.until).min() {
            // A grant changes the order, which may let another go.
            _ if waiting.len() < before || !preempted.is_empty() => {}
            Some(next_end) => {
                world.now = next_end.max(world.now.saturating_add(Duration::from_nanos(1)));
                world.holders.retain(|holder| holder.until.is_none_or(|until| until > next_end));
            }
            None => break,
        }
    }
    starts
}
