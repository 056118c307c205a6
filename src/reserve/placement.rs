//! Which GPUs a request may take now. Pure functions of the GPUs, the holders and the waiters.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::gpu::Uuid;
use crate::ledger::Want;

/// One GPU of a request's pool, as it stands. Amounts are in parts.
#[derive(Clone, Debug)]
pub struct Slot {
    pub gpu: Uuid,
    pub capacity: u64,
    pub need: u64,
    pub taken: u64,
    /// Its lock is held, and no claim says by whom.
    pub locked: bool,
    pub outside: Outside,
    /// The process to be held for is on it already, and cannot move.
    pub preferred: bool,
}

/// What is known of use outside gpulock.
#[derive(Clone, Debug, PartialEq)]
pub enum Outside {
    Unasked,
    Clear,
    Busy(String),
}

impl Slot {
    pub fn is_busy(&self) -> bool {
        matches!(self.outside, Outside::Busy(_))
    }

    pub fn has_room(&self) -> bool {
        self.taken + self.need <= self.capacity && !self.locked && !self.is_busy()
    }
}

/// The GPUs that are kept for the waiters ahead (invariant 7).
///
/// A waiter keeps every GPU that it could use, so a large request cannot starve. But while outside
/// use leaves it too few, it keeps none. Its own report says what is busy, except where we judge as
/// it does and have seen the GPU clear since: so nobody slips in before it notices.
pub fn kept<'a>(ahead: impl IntoIterator<Item = &'a Want>, rule: u64, slots: &[Slot]) -> BTreeSet<Uuid> {
    let mut kept = BTreeSet::new();
    for want in ahead {
        let seen = |gpu: &Uuid, is: &dyn Fn(&Slot) -> bool| slots.iter().any(|slot| slot.gpu == *gpu && is(slot));
        let cleared = |gpu| want.rule == rule && seen(gpu, &|slot| slot.outside == Outside::Clear);
        let usable = |gpu: &&'a Uuid| {
            (!want.locked.contains(gpu) && (!want.busy.contains(gpu) || cleared(*gpu)))
                || seen(gpu, &|slot| slot.taken > 0)
        };
        if want.gpus.iter().filter(usable).count() >= want.count {
            kept.extend(want.gpus.iter().filter(usable).cloned());
        }
    }
    kept
}

/// The slots to take, by index and in the pool's order; None if there are too few.
pub fn choose(slots: &[Slot], count: usize, kept: &BTreeSet<Uuid>) -> Option<Vec<usize>> {
    let mut open: Vec<_> =
        (0..slots.len()).filter(|i| slots[*i].has_room() && !kept.contains(&slots[*i].gpu)).collect();
    // Shares fill the fullest GPU first, which leaves whole ones for others.
    open.sort_by_key(|i| Reverse((slots[*i].preferred, slots[*i].taken)));
    let mut chosen = open.get(..count)?.to_vec();
    chosen.sort_unstable();
    Some(chosen)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const GPUS: usize = 5;
    const WHOLE: u64 = 12;

    #[derive(Clone, Debug)]
    struct Asker {
        pool: Vec<usize>,
        count: usize,
        need: u64,
    }

    #[derive(Clone, Debug)]
    struct Host {
        taken: Vec<u64>,
        busy: Vec<bool>,
        queue: Vec<Asker>,
    }

    fn uuid(gpu: usize) -> Uuid {
        format!("GPU-{gpu}").try_into().unwrap()
    }

    impl Host {
        fn is_busy(&self, gpu: usize) -> bool {
            self.busy[gpu] && self.taken[gpu] == 0
        }

        fn usable(&self, asker: &Asker) -> Vec<usize> {
            asker.pool.iter().copied().filter(|gpu| !self.is_busy(*gpu)).collect()
        }

        /// What the waiter at `place` would take, as GPU numbers.
        fn serve(&self, place: usize) -> Option<Vec<usize>> {
            let want = |asker: &Asker| Want {
                gpus: asker.pool.iter().copied().map(uuid).collect(),
                count: asker.count,
                rule: 0,
                locked: Vec::new(),
                busy: asker.pool.iter().copied().filter(|gpu| self.is_busy(*gpu)).map(uuid).collect(),
            };
            let me = &self.queue[place];
            let slot = |gpu: &usize| Slot {
                gpu: uuid(*gpu),
                capacity: WHOLE,
                need: me.need,
                taken: self.taken[*gpu],
                locked: false,
                preferred: false,
                outside: if self.is_busy(*gpu) { Outside::Busy(String::new()) } else { Outside::Clear },
            };
            let slots: Vec<_> = me.pool.iter().map(slot).collect();
            let ahead: Vec<_> = self.queue[..place].iter().map(want).collect();
            Some(choose(&slots, me.count, &kept(&ahead, 0, &slots))?.into_iter().map(|i| me.pool[i]).collect())
        }

        /// The GPUs that earlier waiters could use, were gpulock's jobs to end.
        fn wanted_before(&self, place: usize) -> Vec<usize> {
            let hopeful = self.queue[..place].iter().filter(|asker| self.usable(asker).len() >= asker.count);
            hopeful.flat_map(|asker| self.usable(asker)).collect()
        }
    }

    fn hosts() -> impl Strategy<Value = Host> {
        let pool = prop::sample::subsequence((0..GPUS).collect::<Vec<_>>(), 1..=GPUS).prop_shuffle();
        let asker = (pool, 1..=3usize, prop_oneof![Just(WHOLE), 1..=WHOLE]).prop_map(|(pool, count, need)| Asker {
            count: count.min(pool.len()),
            pool,
            need,
        });
        let taken = prop::collection::vec(prop_oneof![Just(0), 0..=WHOLE], GPUS);
        let busy = prop::collection::vec(prop::bool::weighted(0.25), GPUS);
        (taken, busy, prop::collection::vec(asker, 1..6)).prop_map(|(taken, busy, queue)| Host { taken, busy, queue })
    }

    proptest! {
        #![proptest_config(crate::units::seeded())]

        #[test]
        fn never_over_committed_even_if_all_act_at_once(host in hosts()) {
            let mut after = host.taken.clone();
            for (place, asker) in host.queue.iter().enumerate() {
                let Some(gpus) = host.serve(place) else { continue };
                prop_assert_eq!(gpus.iter().collect::<BTreeSet<_>>().len(), asker.count);
                for gpu in gpus {
                    after[gpu] += asker.need;
                    prop_assert!(after[gpu] <= WHOLE && !host.is_busy(gpu));
                }
            }
        }

        #[test]
        fn never_out_of_order(host in hosts()) {
            for place in 0..host.queue.len() {
                let wanted = host.wanted_before(place);
                prop_assert!(host.serve(place).unwrap_or_default().iter().all(|gpu| !wanted.contains(gpu)));
            }
        }

        #[test]
        fn never_idle_while_the_first_in_line_could_be_served(host in hosts()) {
            for (place, asker) in host.queue.iter().enumerate() {
                let wanted = host.wanted_before(place);
                let fits = |gpu: &&usize| host.taken[**gpu] + asker.need <= WHOLE && !wanted.contains(gpu);
                prop_assert_eq!(host.serve(place).is_some(), host.usable(asker).iter().filter(fits).count() >= asker.count);
            }
        }

        #[test]
        fn a_share_never_opens_a_gpu_while_a_used_one_has_room(host in hosts()) {
            let (asker, chosen) = (&host.queue[0], host.serve(0).unwrap_or_default());
            let passed = |gpu: &usize| !chosen.contains(gpu) && (1..=WHOLE - asker.need).contains(&host.taken[*gpu]);
            prop_assert!(chosen.iter().all(|gpu| host.taken[*gpu] > 0) || !asker.pool.iter().any(passed));
        }
    }

    #[test]
    fn a_gpu_that_outside_use_has_left_is_kept_before_its_waiter_notices() {
        let waiter = Want { gpus: vec![uuid(0)], count: 1, rule: 7, locked: Vec::new(), busy: vec![uuid(0)] };
        let slots = [Slot {
            gpu: uuid(0),
            capacity: 1,
            need: 1,
            taken: 0,
            locked: false,
            preferred: false,
            outside: Outside::Clear,
        }];
        assert_eq!(kept([&waiter], 7, &slots), BTreeSet::from([uuid(0)]));
        assert_eq!(kept([&waiter], 8, &slots), BTreeSet::new(), "by its own rule it may still be busy");
    }
}
