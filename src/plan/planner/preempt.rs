//! Which jobs must end so that a waiter can start: preemptible ones, and idle ones only where those are not enough.

use std::cmp::Reverse;

use super::{Choice, WorldHolder};

/// Returns the holders to end, and the choices that have room then. None if even ending all candidates is not enough.
///
/// `candidates` are the indices of the holders that may be ended. `room` gives a GPU's room while they all still run.
pub fn victims(
    holders: &[WorldHolder],
    candidates: &[usize],
    choices: &[Choice],
    count: usize,
    room: impl Fn(usize) -> i64,
) -> Option<(Vec<usize>, Vec<Choice>)> {
    let with_room = |ended: &[usize]| -> Vec<Choice> {
        let fits =
            |choice: &&Choice| room(choice.gpu) + freed_for(choice, holders, ended) as i64 >= choice.parts as i64;
        choices.iter().filter(fits).copied().collect()
    };
    let is_enough = |ended: &[usize]| with_room(ended).len() >= count;
    if !is_enough(candidates) {
        return None;
    }
    // Sparing the small jobs first ends the fewest jobs. Sparing the large jobs first ends the fewest GPUs.
    let small_spared = spare_in_turn(holders, candidates, |size| size as i64, is_enough);
    let large_spared = spare_in_turn(holders, candidates, |size| -(size as i64), is_enough);
    let ended = [small_spared, large_spared].into_iter().min_by_key(|ended| cost(holders, ended))?;
    let open = with_room(&ended);
    Some((ended, open))
}

/// How many parts of a choice's GPU become free if these holders end.
fn freed_for(choice: &Choice, holders: &[WorldHolder], ended: &[usize]) -> u64 {
    let claims = ended.iter().flat_map(|at| &holders[*at].parts);
    let claimed: u64 = claims.filter(|(gpu, _)| *gpu == choice.gpu).map(|(_, parts)| parts).sum();
    // We do not know which job uses the excess. So it counts only if all on this GPU that give way end.
    let gives_way_here =
        |at: &usize| holders[*at].gives_way() && holders[*at].parts.iter().any(|(gpu, _)| *gpu == choice.gpu);
    let frees_excess =
        choice.preemptible_excess > 0 && (0..holders.len()).filter(gives_way_here).all(|at| ended.contains(&at));
    if frees_excess { claimed + choice.preemptible_excess } else { claimed }
}

/// Spares each candidate in turn if ending the rest is enough, and returns the rest. So no job ends that need not.
///
/// Jobs that are not yet leaving are spared first, then idle jobs before preemptible ones, and then by `rank_of_size`.
/// Of idle jobs, the last to have passed its limit is spared. Of others, the oldest is, which has the most to lose.
fn spare_in_turn(
    holders: &[WorldHolder],
    candidates: &[usize],
    rank_of_size: fn(u64) -> i64,
    is_enough: impl Fn(&[usize]) -> bool,
) -> Vec<usize> {
    let mut ended = candidates.to_vec();
    ended.sort_by_key(|at| {
        let holder = &holders[*at];
        let size = rank_of_size(holder.amount());
        (holder.is_leaving, holder.is_preemptible, size, Reverse(holder.reclaimable_since), holder.since, holder.id)
    });
    for spared in ended.clone() {
        let rest: Vec<_> = ended.iter().copied().filter(|at| *at != spared).collect();
        if is_enough(&rest) {
            ended = rest;
        }
    }
    ended
}

/// The cost of ending these holders: first how many idle jobs that is, then how many in all, and then how many parts.
///
/// Jobs that are leaving already cost nothing. In a tie, the set with more of them wins.
fn cost(holders: &[WorldHolder], ended: &[usize]) -> impl Ord + use<> {
    let newly_ended = ended.iter().map(|at| &holders[*at]).filter(|holder| !holder.is_leaving);
    let idle = newly_ended.clone().filter(|holder| !holder.is_preemptible).count();
    (idle, newly_ended.clone().count(), newly_ended.map(WorldHolder::amount).sum::<u64>(), Reverse(ended.len()))
}
