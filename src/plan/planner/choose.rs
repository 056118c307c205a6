//! The best set among the GPUs that a request can have now.

use std::cmp::Reverse;

use super::Choice;
use crate::gpu::Link;

/// If there are at most this many possible sets, each is tried. That covers any request on 16 GPUs.
const MAX_SETS: u64 = 13_000;

/// Chooses the best `count` GPUs, and returns them in the order of `open`. None if there are too few.
///
/// `taken` tells how much of a GPU other jobs have. `links` is empty if the links are unknown or do not matter.
pub fn choose(open: &[Choice], count: usize, taken: impl Fn(usize) -> u64, links: &[Vec<Link>]) -> Option<Vec<Choice>> {
    // Shares fill the fullest GPU first, which leaves whole ones for others.
    let rank = |at: &usize| {
        let Choice { is_preferred, is_own_booking, cost, is_last_resort, fills_gap, .. } = open[*at];
        (!is_preferred, !is_own_booking, cost, is_last_resort, Reverse(taken(open[*at].gpu)), !fills_gap)
    };
    let mut ranked: Vec<_> = (0..open.len()).collect();
    ranked.sort_by_key(rank);
    let last = rank(ranked.get(count.checked_sub(1)?)?);
    // GPUs that rank better than the last one needed are sure to be chosen. The links decide only among those that
    // rank equal to it.
    ranked.retain(|at| rank(at) <= last);
    let sure = ranked.partition_point(|at| rank(at) < last);
    let mut best = if links.is_empty() || ranked.len() == count {
        ranked[..count].to_vec()
    } else {
        let link = |a: usize, b: usize| links[open[a].gpu][open[b].gpu];
        match count {
            1 => vec![least_linked(&ranked, link)?],
            _ => best_connected(&ranked[..sure], &ranked[sure..], count, &|a, b| closeness(link(a, b))),
        }
    };
    best.sort_unstable();
    Some(best.iter().map(|at| open[*at]).collect())
}

/// The GPU that has the fewest NVLinks to the others. Taking it leaves the most links for later jobs.
fn least_linked(gpus: &[usize], link: impl Fn(usize, usize) -> Link) -> Option<usize> {
    gpus.iter().copied().min_by_key(|gpu| gpus.iter().map(|other| u32::from(link(*gpu, *other).nvlinks)).sum::<u32>())
}

/// A link as one number, where more is closer.
///
/// Each of the three fields has its own bits, even in a sum over all pairs of a set. So NVLinks count first, then PCIe,
/// and then the NUMA node.
fn closeness(link: Link) -> u64 {
    u64::from(link.nvlinks) << 40 | u64::from(link.pcie) << 20 | u64::from(link.same_numa_node)
}

type Closeness<'a> = &'a dyn Fn(usize, usize) -> u64;

/// Adds GPUs from `others` to `sure` to make the closest set of `count`. In a tie, the earliest GPUs win.
fn best_connected(sure: &[usize], others: &[usize], count: usize, closeness: Closeness) -> Vec<usize> {
    let best = if has_few_sets(others.len() as u64, (count - sure.len()) as u64) {
        try_every_set(&mut sure.to_vec(), others, count, closeness)
    } else {
        others.iter().map(|seed| grow(sure, *seed, others, count, closeness)).min_by_key(|(sum, _)| Reverse(*sum))
    };
    best.map(|(_, set)| set).unwrap_or_default()
}

/// Whether there are few enough ways to choose `needed` of `all` GPUs that each can be tried.
fn has_few_sets(all: u64, needed: u64) -> bool {
    // The search also passes through the smaller sets. Those of half the GPUs are the most numerous.
    let mut sets = 1;
    for n in 0..needed.min(all / 2) {
        sets = sets * (all - n) / (n + 1);
        if sets > MAX_SETS {
            return false;
        }
    }
    true
}

/// Finds the best way to fill `set` up from `others`. Returns the closeness that this adds, and the full set.
fn try_every_set(
    set: &mut Vec<usize>,
    others: &[usize],
    count: usize,
    closeness: Closeness,
) -> Option<(u64, Vec<usize>)> {
    if set.len() == count {
        return Some((0, set.clone()));
    }
    let choices = (others.len() + 1).saturating_sub(count - set.len());
    let best_with = |at: usize| {
        let gain: u64 = set.iter().map(|member| closeness(*member, others[at])).sum();
        set.push(others[at]);
        let best = try_every_set(set, &others[at + 1..], count, closeness);
        set.pop();
        best.map(|(sum, best)| (sum + gain, best))
    };
    (0..choices).filter_map(best_with).min_by_key(|(sum, _)| Reverse(*sum))
}

/// Builds a set greedily: starts from `sure` and `seed`, and adds the closest GPU each time. Returns the closeness
/// that this adds, and the set.
fn grow(sure: &[usize], seed: usize, others: &[usize], count: usize, closeness: Closeness) -> (u64, Vec<usize>) {
    let to_sure = |gpu: &usize| (*gpu, sure.iter().map(|member| closeness(*member, *gpu)).sum::<u64>());
    // Each GPU that is not in the set, and how much closeness it would add.
    let mut gains: Vec<_> = others.iter().map(to_sure).collect();
    let mut set = sure.to_vec();
    let mut sum = 0;
    let mut next = others.iter().position(|gpu| *gpu == seed);
    while set.len() < count
        && let Some(at) = next
    {
        let (added, gain) = gains.remove(at);
        set.push(added);
        sum += gain;
        for (gpu, gain) in &mut gains {
            *gain += closeness(added, *gpu);
        }
        next = (0..gains.len()).min_by_key(|at| Reverse(gains[*at].1));
    }
    (sum, set)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pick(links: &[Vec<Link>], open: &[usize], count: usize) -> Vec<usize> {
        let choice = |gpu: &usize| Choice::plain(*gpu, 1);
        let chosen = choose(&open.iter().map(choice).collect::<Vec<_>>(), count, |_| 0, links).unwrap();
        chosen.iter().map(|choice| choice.gpu).collect()
    }

    fn host(gpus: usize, link: impl Fn(usize, usize) -> Link) -> Vec<Vec<Link>> {
        let between = |a: usize, b: usize| if a == b { Link::default() } else { link(a.min(b), a.max(b)) };
        (0..gpus).map(|a| (0..gpus).map(|b| between(a, b)).collect()).collect()
    }

    #[test]
    fn on_256_gpus_a_set_is_a_whole_island() {
        let links = host(256, |a, b| Link { nvlinks: u8::from(a % 32 == b % 32), ..Link::default() });
        let open: Vec<_> = (1..256).collect();
        assert_eq!(pick(&links, &open, 8), Vec::from_iter((1..256).step_by(32)));
        assert_eq!([128, 254].map(|count| pick(&links, &open, count).len()), [128, 254]);
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn the_set_is_the_one_that_brute_force_finds(
            pairs in prop::collection::vec((prop_oneof![Just(0), 0..4u8], 0..6u8, any::<bool>()), 81),
            (open, count) in prop::sample::subsequence(Vec::from_iter(0..9), 2..=9)
                .prop_flat_map(|open: Vec<usize>| (Just(open.clone()), 2..=open.len())),
        ) {
            let links = host(9, |a, b| Link { nvlinks: pairs[a * 9 + b].0, pcie: pairs[a * 9 + b].1, same_numa_node: pairs[a * 9 + b].2 });
            let sets = (0..1u32 << 9).map(|bits| Vec::from_iter((0..9).filter(|gpu| bits >> gpu & 1 == 1)));
            let sum = |set: &[usize], part: fn(Link) -> u8| -> u32 {
                set.iter().flat_map(|a| set.iter().map(|b| u32::from(part(links[*a][*b])))).sum()
            };
            let best = sets.filter(|set| set.len() == count && set.iter().all(|gpu| open.contains(gpu))).max_by_key(|set| {
                (sum(set, |it| it.nvlinks), sum(set, |it| it.pcie), sum(set, |it| it.same_numa_node.into()), Reverse(set.clone()))
            });
            prop_assert_eq!(Some(pick(&links, &open, count)), best);
        }
    }
}
