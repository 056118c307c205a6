//! `--next`: one user's waiters trade turns among themselves. So other users' turns stay as they were.

use std::cmp::Reverse;
use std::time::Duration;

/// One waiter, as `trade_turns` needs it.
#[derive(Clone, Copy)]
pub struct TurnHolder {
    pub arrival: Duration,
    pub next_since: Option<Duration>,
}

/// The turn of each of one user's waiters of one priority, in the same order. A turn is a time of arrival.
///
/// The last to ask for `--next` gets the first turn. `left_over` are the turns of those that have been served already.
/// Each of those has used up the first turn that the user then had.
pub fn trade_turns(waiters: &[TurnHolder], left_over: &[Duration]) -> Vec<Duration> {
    let mut all: Vec<_> = waiters.iter().map(|waiter| waiter.arrival).chain(left_over.iter().copied()).collect();
    all.sort_unstable();
    let mut order: Vec<_> = (0..waiters.len()).collect();
    order.sort_by_key(|at| (Reverse(waiters[*at].next_since), waiters[*at].arrival));
    let mut turns = vec![Duration::ZERO; waiters.len()];
    for (at, turn) in order.into_iter().zip(&all[left_over.len()..]) {
        turns[at] = *turn;
    }
    turns
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn a_user_is_served_in_the_same_turns_whatever_goes_next(asks in prop::collection::vec(any::<Option<u8>>(), 1..12)) {
            let seconds = |count: usize| Duration::from_secs(count as u64);
            let holder = |(at, ask): (usize, &Option<u8>)| {
                TurnHolder { arrival: seconds(at), next_since: ask.map(|ask| seconds(ask.into())) }
            };
            let mut waiters: Vec<_> = asks.iter().enumerate().map(holder).collect();
            let mut left_over = Vec::new();
            for expected in (0..asks.len()).map(seconds) {
                let (first, turn) = trade_turns(&waiters, &left_over).into_iter().enumerate().min_by_key(|it| it.1).unwrap();
                prop_assert_eq!(turn, expected);
                let served = waiters.remove(first);
                prop_assert!(waiters.iter().all(|other| other.next_since <= served.next_since));
                left_over.extend(served.next_since.map(|_| served.arrival));
            }
        }
    }
}
