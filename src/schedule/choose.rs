//! The best set among the GPUs that a request can have now.

use std::cmp::Reverse;

use super::Choice;

/// In the order of `open`. None if there are too few. `taken` tells how much of a GPU others have.
pub fn choose(open: &[Choice], count: usize, taken: impl Fn(usize) -> u64) -> Option<Vec<Choice>> {
    let mut ranked: Vec<_> = (0..open.len()).collect();
    // Shares fill the fullest GPU first, which leaves whole ones for others.
    ranked.sort_by_key(|at| Reverse((open[*at].is_preferred, taken(open[*at].gpu))));
    let best = ranked.get_mut(..count)?;
    best.sort_unstable();
    Some(best.iter().map(|at| open[*at]).collect())
}
