//! Preemption, reclaiming and the cap on a user's GPUs, in single plans.

use std::time::Duration;

use proptest::prelude::*;

use crate::ledger::Id;
use crate::plan::planner::*;

const GPUS: usize = 4;
const WHOLE: u64 = 12;

fn holder(owner: u32, gpus: &[usize], parts: u64, is_preemptible: bool) -> WorldHolder {
    let parts = gpus.iter().map(|gpu| (*gpu, parts)).collect();
    WorldHolder {
        id: Id::from_bits(0),
        owner,
        parts,
        until: None,
        since: StartedAt::default(),
        is_preemptible,
        reclaimable_since: None,
        is_leaving: false,
        is_going_soon: false,
    }
}

fn preemptible(gpus: &[usize]) -> WorldHolder {
    holder(9, gpus, WHOLE, true)
}

fn idle(gpus: &[usize], since: u64) -> WorldHolder {
    WorldHolder { reclaimable_since: Some(Duration::from_secs(since)), ..holder(9, gpus, WHOLE, false) }
}

fn waiter(owner: u32, count: usize, parts: u64) -> WorldWaiter {
    WorldWaiter {
        id: Id::from_bits(0),
        owner,
        priority: 0,
        arrival: Duration::ZERO,
        is_next: false,
        choices: (0..GPUS).map(|gpu| Choice::plain(gpu, parts)).collect(),
        count,
        is_in_order: false,
        time_limit: None,
        kept_since: None,
        asked_by: Vec::new(),
        is_preemptible: false,
        knows_bookings: true,
        wants_arrival_order: false,
        short_job: Duration::ZERO,
        max_parts: None,
    }
}

/// Both lists are oldest first.
fn world(mut holders: Vec<WorldHolder>, mut waiters: Vec<WorldWaiter>) -> World {
    for (at, holder) in (1..).zip(&mut holders) {
        (holder.id, holder.since.ticks) = (Id::from_bits(at << 16), at);
    }
    for (at, waiter) in (1..).zip(&mut waiters) {
        (waiter.id, waiter.arrival) = (Id::from_bits(at << 32), Duration::from_secs(at));
    }
    World { now: Duration::from_secs(100), capacities: vec![WHOLE; GPUS], holders, waiters, ..World::default() }
}

/// The holders that the plan ends.
fn ended(world: &World) -> Vec<usize> {
    let of = |verdict| if let Verdict::Wait(wait) = verdict { wait.preempts } else { Vec::new() };
    let mut ended: Vec<_> = plan(world).into_iter().flat_map(of).collect();
    ended.sort();
    ended
}

fn served(world: &World) -> Vec<bool> {
    plan(world).iter().map(|verdict| matches!(verdict, Verdict::Take(_))).collect()
}

/// Whether the first waiter has room once these holders have gone.
fn fits_without(world: &World, gone: &[usize]) -> bool {
    let staying = || (0..world.holders.len()).filter(|at| !gone.contains(at)).flat_map(|at| &world.holders[at].parts);
    let taken = |gpu: usize| staying().filter(|(other, _)| *other == gpu).map(|(_, parts)| parts).sum::<u64>();
    let first = &world.waiters[0];
    first.choices.iter().filter(|it| taken(it.gpu) + it.parts <= WHOLE).count() >= first.count
}

fn any_parts() -> impl Strategy<Value = u64> {
    prop_oneof![Just(WHOLE), 1..=WHOLE]
}

/// Those that would overbook a GPU are left out.
fn any_holders() -> impl Strategy<Value = Vec<WorldHolder>> {
    let gpus = prop::sample::subsequence((0..GPUS).collect::<Vec<_>>(), 1..=2);
    let idle_since = prop::option::weighted(0.7, 0..3u64);
    let wish = (0..3u32, gpus, any_parts(), prop::bool::weighted(0.55), idle_since);
    prop::collection::vec(wish, 0..14).prop_map(|wishes| {
        let (mut taken, mut holders) = ([0; GPUS], Vec::new());
        for (owner, gpus, parts, is_preemptible, idle_since) in wishes {
            if gpus.iter().all(|gpu| taken[*gpu] + parts <= WHOLE) {
                gpus.iter().for_each(|gpu| taken[*gpu] += parts);
                let reclaimable_since =
                    idle_since.filter(|_| parts == WHOLE && !is_preemptible).map(Duration::from_secs);
                holders.push(WorldHolder { reclaimable_since, ..holder(owner, &gpus, parts, is_preemptible) });
            }
        }
        holders
    })
}

fn any_waiter() -> impl Strategy<Value = WorldWaiter> {
    (0..3u32, prop_oneof![Just(1), 1..=GPUS], any_parts()).prop_map(|(owner, count, parts)| waiter(owner, count, parts))
}

proptest! {
    #![proptest_config(crate::units::proptest_config())]

    #[test]
    fn jobs_end_exactly_when_that_helps_and_none_could_be_spared(holders in any_holders(), waiter in any_waiter()) {
        let world = world(holders, vec![waiter]);
        let (ended, all) = (ended(&world), 0..world.holders.len());
        let preemptible: Vec<_> = all.clone().filter(|at| world.holders[*at].is_preemptible).collect();
        let is_idle = |at: &usize| world.holders[*at].reclaimable_since.is_some();
        let may_end: Vec<_> = all.filter(|at| preemptible.contains(at) || is_idle(at)).collect();
        prop_assert!(!fits_without(&world, &preemptible) || ended.iter().all(|at| preemptible.contains(at)));
        prop_assert!(ended.iter().all(|at| may_end.contains(at)));
        prop_assert_eq!(fits_without(&world, &ended), fits_without(&world, &may_end));
        prop_assert!(ended.is_empty() || fits_without(&world, &ended));
        for spared in &ended {
            let rest: Vec<_> = ended.iter().copied().filter(|at| at != spared).collect();
            prop_assert!(!fits_without(&world, &rest));
        }
    }

    /// Each keeper plans for itself, so one that plans later must not end a further job.
    #[test]
    fn telling_a_job_to_end_ends_no_other(holders in any_holders(), waiter in any_waiter()) {
        let mut world = world(holders, vec![waiter]);
        let first_plan = ended(&world);
        first_plan.iter().for_each(|at| world.holders[*at].is_leaving = true);
        prop_assert_eq!(ended(&world), first_plan);
    }

    #[test]
    fn nobody_is_served_past_the_cap_and_those_past_it_change_nothing_for_other_users(
        holders in any_holders(),
        mut waiters in prop::collection::vec(any_waiter(), 1..8),
        cap in (1..=3u64).prop_map(|gpus| gpus * WHOLE),
    ) {
        waiters.iter_mut().for_each(|waiter| waiter.max_parts = Some(cap));
        let world = world(holders, waiters);
        let held = |user: u32| {
            let counted = world.holders.iter().filter(|it| it.owner == user && !it.is_preemptible);
            counted.flat_map(|it| &it.parts).map(|(_, parts)| parts).sum::<u64>()
        };
        let size = |waiter: &WorldWaiter| waiter.choices[0].parts * waiter.count as u64;
        let winners = |world: &World| -> Vec<WorldWaiter> {
            world.waiters.iter().zip(served(world)).filter(|(_, is_served)| *is_served).map(|(it, _)| it.clone()).collect()
        };
        for user in 0..3 {
            let given: u64 = winners(&world).iter().filter(|it| it.owner == user).map(size).sum();
            prop_assert!(given == 0 || held(user) + given <= cap);
        }

        // By arrival, as in fair order any request can break a tie between users.
        let mut all = world.clone();
        all.waiters.iter_mut().for_each(|waiter| waiter.wants_arrival_order = true);
        let (mut rest, mut capped_users) = (all.clone(), Vec::new());
        rest.waiters.retain(|waiter| {
            capped_users.extend((held(waiter.owner) + size(waiter) > cap).then_some(waiter.owner));
            !capped_users.contains(&waiter.owner)
        });
        prop_assert!(winners(&all).iter().map(|it| it.id).eq(winners(&rest).iter().map(|it| it.id)));
        prop_assert_eq!(ended(&all), ended(&rest));
    }
}

#[test]
fn the_youngest_end_first_and_each_waiter_has_its_own() {
    let holders: Vec<_> = (0..GPUS).map(|gpu| preemptible(&[gpu])).collect();
    assert_eq!(ended(&world(holders.clone(), vec![waiter(0, 1, WHOLE)])), [3]);
    assert_eq!(ended(&world(holders, vec![waiter(0, 1, WHOLE); 2])), [2, 3]);
}

#[test]
fn idle_jobs_end_after_preemptible_ones_and_the_longest_idle_first() {
    let holders = vec![idle(&[0], 20), idle(&[1], 10), preemptible(&[2, 3])];
    assert_eq!(ended(&world(holders.clone(), vec![waiter(0, 1, WHOLE)])), [2]);
    assert_eq!(ended(&world(holders, vec![waiter(0, 3, WHOLE)])), [1, 2]);
}

#[test]
fn an_idle_job_is_spared_while_another_is_on_its_way_out() {
    let cancelled = |is_going_soon| WorldHolder { is_leaving: true, is_going_soon, ..holder(9, &[1], WHOLE, false) };
    let ended_for = |waiters, is_going_soon| {
        let holders = vec![idle(&[0], 10), cancelled(is_going_soon), holder(9, &[2, 3], WHOLE, false)];
        ended(&world(holders, vec![waiter(0, 1, WHOLE); waiters]))
    };
    assert_eq!([ended_for(1, true), ended_for(2, true), ended_for(1, false)], [vec![1], vec![0, 1], vec![0]]);
}

#[test]
fn no_job_ends_while_the_memory_of_the_last_one_may_still_be_freed() {
    let mut world = world(vec![idle(&[1], 10), idle(&[2], 20), preemptible(&[3])], vec![waiter(0, 2, WHOLE)]);
    for (obstacle, count) in [(ObstacleState::Recent, 0), (ObstacleState::Lasting, 2)] {
        world.waiters[0].choices[0].obstacle = obstacle;
        assert_eq!(ended(&world).len(), count);
    }
}

#[test]
fn the_fewest_jobs_end_and_then_the_fewest_gpus() {
    let holders = vec![preemptible(&[0]), preemptible(&[1, 2]), preemptible(&[3])];
    assert_eq!(ended(&world(holders.clone(), vec![waiter(0, 2, WHOLE)])), [1]);
    assert_eq!(ended(&world(holders, vec![waiter(0, 1, WHOLE)])), [2]);
}

#[test]
fn what_one_job_gives_back_serves_two_waiters() {
    let holders = vec![preemptible(&[0, 1]), preemptible(&[2, 3])];
    assert_eq!(ended(&world(holders, vec![waiter(0, 1, WHOLE); 2])), [1]);
}

#[test]
fn nothing_ends_for_a_waiter_that_is_preemptible_capped_kept_out_or_its_own() {
    let changes: [fn(&mut WorldWaiter, Id); 4] = [
        |waiter, _| waiter.is_preemptible = true,
        |waiter, _| waiter.max_parts = Some(WHOLE),
        |waiter, _| waiter.choices.iter_mut().for_each(|choice| choice.obstacle = ObstacleState::Lasting),
        |waiter, job| waiter.asked_by.push(job),
    ];
    for (at, change) in changes.into_iter().enumerate() {
        let mut world = world(vec![preemptible(&[0, 1, 2]), holder(9, &[3], WHOLE, false)], vec![waiter(9, 1, WHOLE)]);
        assert_eq!(ended(&world), [0]);
        change(&mut world.waiters[0], world.holders[0].id);
        assert_eq!(ended(&world), [0; 0], "change {at}");
    }
}

#[test]
fn only_a_preemptible_waiter_takes_a_kept_gpu() {
    let waiters =
        vec![waiter(1, GPUS, WHOLE), waiter(1, 1, WHOLE), WorldWaiter { is_preemptible: true, ..waiter(1, 1, WHOLE) }];
    assert_eq!(served(&world(vec![holder(0, &[0], WHOLE, false)], waiters)), [false, false, true]);
}

#[test]
fn the_cap_counts_what_the_same_plan_gives_and_no_preemptible_job() {
    let capped = |parts| WorldWaiter { max_parts: Some(2 * WHOLE), ..waiter(9, 1, parts) };
    let world = world(vec![preemptible(&[0])], vec![capped(WHOLE), capped(6), capped(WHOLE), capped(6)]);
    assert_eq!(served(&world), [true, true, false, false]);
    assert!(matches!(&plan(&world)[2], Verdict::Wait(wait) if wait.is_over_cap && wait.keeps.is_empty()));
}

fn capped(count: usize) -> WorldWaiter {
    WorldWaiter { max_parts: Some(2 * WHOLE), ..waiter(9, count, WHOLE) }
}

#[test]
fn a_request_over_the_cap_holds_back_its_users_later_ones_and_no_others() {
    let world = world(vec![holder(9, &[0], WHOLE, false)], vec![capped(2), capped(1), waiter(1, 2, WHOLE)]);
    assert_eq!(served(&world), [false, false, true]);
    assert!(matches!(&plan(&world)[1], Verdict::Wait(wait) if wait.is_behind_own_request));
}

#[test]
fn a_request_that_waits_for_certain_gpus_keeps_its_part_of_the_cap() {
    let picky =
        |count| WorldWaiter { choices: (0..count).map(|gpu| Choice::plain(gpu, WHOLE)).collect(), ..capped(count) };
    let others = || vec![holder(1, &[0], WHOLE, false)];
    assert_eq!(served(&world(others(), vec![picky(2), capped(1)])), [false, false]);
    assert_eq!(served(&world(others(), vec![picky(1), picky(1), capped(1), capped(1)])), [false, false, true, false]);
}

#[test]
fn a_later_request_passes_if_it_cannot_delay_the_earlier_or_that_waits_for_it() {
    let changes: [fn(&mut World); 3] = [
        |world| world.waiters[1].time_limit = Some(Duration::from_secs(60)),
        |world| world.waiters[1].asked_by.push(world.holders[0].id),
        |world| world.waiters[0].choices.iter_mut().for_each(|choice| choice.obstacle = ObstacleState::Lasting),
    ];
    for (at, change) in changes.into_iter().enumerate() {
        let running = WorldHolder { until: Some(Duration::from_secs(160)), ..holder(9, &[0], WHOLE, false) };
        let too_long = WorldWaiter { time_limit: Some(Duration::from_secs(61)), ..capped(1) };
        let mut world = world(vec![running], vec![capped(2), too_long]);
        assert_eq!(served(&world), [false, false]);
        change(&mut world);
        assert_eq!(served(&world), [false, true], "change {at}");
    }
}
