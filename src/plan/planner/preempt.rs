//! Which preemptible jobs must end so that a waiter can start.

use std::cmp::Reverse;

use super::{Choice, WorldHolder};

/// The holders to end, and the choices that have room then. None if ending all of them would not do.
///
/// `candidates` are the indices of the holders that may be ended. `room` is a GPU's, with none of them ended.
pub fn victims(
    holders: &[WorldHolder],
    candidates: &[usize],
    choices: &[Choice],
    count: usize,
    room: impl Fn(usize) -> i64,
) -> Option<(Vec<usize>, Vec<Choice>)> {
    let with_room = |ended: &[usize]| {
        let freed =
            |gpu: usize| ended.iter().flat_map(|at| &holders[*at].parts).filter(move |(other, _)| *other == gpu);
        let is_cleared = |gpu: usize| {
            let is_there = |at: &usize| holders[*at].is_preemptible && holders[*at].parts.iter().any(|it| it.0 == gpu);
            (0..holders.len()).filter(is_there).all(|at| ended.contains(&at))
        };
        let fits = |it: &&Choice| {
            let overuse = if it.yielding > 0 && is_cleared(it.gpu) { it.yielding } else { 0 };
            room(it.gpu) + (freed(it.gpu).map(|(_, parts)| parts).sum::<u64>() + overuse) as i64 >= it.parts as i64
        };
        choices.iter().filter(fits).copied().collect::<Vec<_>>()
    };
    if with_room(candidates).len() < count {
        return None;
    }
    // Each in turn is spared if the rest are enough, so none ends that need not. The oldest has the most to lose.
    let needed = |size: fn(u64) -> i64| {
        let mut ended = candidates.to_vec();
        ended.sort_by_key(|at| {
            (holders[*at].is_leaving, size(holders[*at].amount()), holders[*at].since, holders[*at].id)
        });
        for spared in ended.clone() {
            let rest: Vec<_> = ended.iter().copied().filter(|at| *at != spared).collect();
            if with_room(&rest).len() >= count {
                ended = rest;
            }
        }
        ended
    };
    let cost = |ended: &Vec<usize>| {
        let new = ended.iter().map(|at| &holders[*at]).filter(|holder| !holder.is_leaving);
        (new.clone().count(), new.map(WorldHolder::amount).sum::<u64>(), Reverse(ended.len()))
    };
    // Sparing the small ones first ends the fewest jobs, and sparing the large ones first the fewest GPUs.
    let ended = [needed(|size| size as i64), needed(|size| -(size as i64))].into_iter().min_by_key(cost)?;
    let open = with_room(&ended);
    Some((ended, open))
}
