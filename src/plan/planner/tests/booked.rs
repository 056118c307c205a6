//! Bookings and drains, over whole simulated days and in single plans.

use super::*;

/// The GPUs, the user (None for a drain), and the seconds at which it begins and ends.
type Slot = (Vec<usize>, Option<u32>, u64, u64);

fn booked_day(tasks: Vec<Task>, slots: &[Slot], by_arrival: bool) -> Day {
    let mut day = Day::new(tasks, by_arrival);
    day.world.bookings = vec![Vec::new(); GPUS];
    for (index, (gpus, user, from, until)) in slots.iter().enumerate() {
        for gpu in gpus {
            let booking = WorldBooking {
                index,
                user: *user,
                is_of_our_root: true,
                from: seconds(*from),
                until: Some(seconds(*until)),
            };
            day.world.bookings[*gpu].push(booking);
            day.world.bookings[*gpu].sort_by_key(|it| (it.from, it.user));
        }
    }
    day
}

/// Whether the job, if it started now and ran to its limit, would be on a GPU at a time when it must not be.
fn would_intrude(world: &World, waiter: &WorldWaiter, gpu: usize, slots: &[Slot]) -> bool {
    let end = waiter.time_limit.map_or(Duration::MAX, |limit| world.now + limit);
    slots.iter().any(|(gpus, user, from, until)| {
        let meets = gpus.contains(&gpu) && world.now < seconds(*until) && end > seconds(*from);
        let gives_way = waiter.is_preemptible && (user.is_some() || world.now < seconds(*from));
        meets && *user != Some(waiter.owner) && !gives_way
    })
}

fn any_slots() -> impl Strategy<Value = Vec<Slot>> {
    let gpus = prop::sample::subsequence((0..GPUS).collect::<Vec<_>>(), 1..=GPUS);
    let slot = (gpus, prop::option::weighted(0.7, 0..3u32), 0..70u64, 1..20u64);
    prop::collection::vec(slot.prop_map(|(gpus, user, from, length)| (gpus, user, from, from + length)), 1..5)
}

/// The GPUs that each waiter takes in the first plan, if all have arrived.
fn first_plan(tasks: Vec<Task>, slots: &[Slot], change: impl FnOnce(&mut World)) -> Vec<Vec<usize>> {
    let mut day = booked_day(tasks, slots, true);
    day.begin_second(0);
    change(&mut day.world);
    let gpus = |verdict| if let Verdict::Take(chosen) = verdict { chosen } else { Vec::new() };
    plan(&day.world).into_iter().map(|verdict| gpus(verdict).iter().map(|choice| choice.gpu).collect()).collect()
}

proptest! {
    #![proptest_config(crate::units::proptest_config())]

    /// `run` fails unless every task starts in the end.
    #[test]
    fn no_job_could_run_into_a_booking_and_nobody_starves(tasks in days(), slots in any_slots(), by_arrival in any::<bool>()) {
        booked_day(tasks, &slots, by_arrival).run(|world, verdicts| {
            assert!((0..GPUS).all(|gpu| taken(&after(world, verdicts), gpu, |_| true) <= WHOLE));
            for (waiter, verdict) in world.waiters.iter().zip(verdicts) {
                let Verdict::Take(chosen) = verdict else { continue };
                assert!(chosen.iter().all(|choice| !would_intrude(world, waiter, choice.gpu, &slots)));
            }
        });
    }

    #[test]
    fn a_waiter_that_fits_waits_only_for_an_earlier_one_that_no_booking_stops(tasks in days(), slots in any_slots()) {
        booked_day(tasks, &slots, true).run(|world, verdicts| {
            let after = after(world, verdicts);
            let allowed = |it: &WorldWaiter| -> Vec<Choice> {
                it.choices.iter().filter(|choice| !would_intrude(world, it, choice.gpu, &slots)).copied().collect()
            };
            let mut wanted_by_earlier = Vec::new();
            for at in serving_order(world).into_iter().filter(|at| matches!(verdicts[*at], Verdict::Wait(_))) {
                let (waiter, allowed) = (&world.waiters[at], allowed(&world.waiters[at]));
                let is_open = |it: &&Choice| taken(&after, it.gpu, |_| true) + it.parts <= WHOLE && !wanted_by_earlier.contains(&it.gpu);
                assert!(allowed.iter().filter(is_open).count() < waiter.count, "GPUs idle for {waiter:?}");
                if allowed.len() >= waiter.count {
                    wanted_by_earlier.extend(allowed.iter().map(|choice| choice.gpu));
                }
            }
        });
    }

    #[test]
    fn a_preemptible_job_can_have_every_idle_gpu_that_is_not_drained_now(tasks in days(), slots in any_slots()) {
        booked_day(tasks, &slots, false).run(|world, verdicts| {
            let Some(model) = world.waiters.first() else { return };
            for gpu in (0..GPUS).filter(|gpu| taken(&after(world, verdicts), *gpu, |_| true) == 0) {
                let choices = vec![Choice::plain(gpu, WHOLE)];
                let filler = WorldWaiter { id: id(99), owner: 9, is_preemptible: true, choices, count: 1, ..model.clone() };
                let mut world = world.clone();
                world.waiters.push(filler.clone());
                let starts = matches!(plan(&world).last(), Some(Verdict::Take(_)));
                assert_eq!(starts, !would_intrude(&world, &filler, gpu, &slots));
            }
        });
    }

    #[test]
    fn the_advised_time_limit_starts_the_job_before_a_booking(tasks in days(), slots in any_slots()) {
        booked_day(tasks, &slots, false).run(|world, verdicts| {
            for (at, verdict) in verdicts.iter().enumerate() {
                let Verdict::Wait(WaitVerdict { would_start_with: Some(limit), .. }) = verdict else { continue };
                for (limit, starts) in [(*limit, !limit.is_zero()), (*limit + seconds(1), false)] {
                    let mut world = world.clone();
                    world.waiters[at].time_limit = Some(limit.max(Duration::from_nanos(1)));
                    assert_eq!(matches!(plan(&world)[at], Verdict::Take(_)), starts);
                }
            }
        });
    }

    #[test]
    fn estimates_allow_for_bookings(mut tasks in days(), slots in any_slots()) {
        // Single whole GPUs, as the day looks only once a second, and so would free kept GPUs late.
        tasks.iter_mut().for_each(|task| (task.arrival, task.count, task.limit) = (0, 1, Some(task.length)));
        tasks.iter_mut().for_each(|task| task.parts = WHOLE);
        let mut day = booked_day(tasks.clone(), &slots, true);
        day.begin_second(0);
        let estimates: Vec<_> = starts(&day.world).iter().flatten().map(Duration::as_secs).collect();
        prop_assert_eq!(estimates, booked_day(tasks, &slots, true).run(|_, _| {}));
    }
}

#[test]
fn a_users_jobs_take_the_booked_gpus_first_even_if_preemptible() {
    let slots = [(vec![3, 4], Some(1), 0, 9)];
    let tasks = vec![task(2, 1, 1, None), task(1, 1, 1, None), task(1, 2, 1, None)];
    assert_eq!(first_plan(tasks, &slots, |_| {}), [vec![0], vec![3], vec![1, 4]]);

    let tasks = [2, 1].map(|user| Task { pool: vec![3], ..task(user, 1, 1, None) }).to_vec();
    let all_preemptible = |world: &mut World| world.waiters.iter_mut().for_each(|it| it.is_preemptible = true);
    assert_eq!(first_plan(tasks, &slots, all_preemptible), [vec![], vec![3]]);
}

#[test]
fn a_short_job_fills_the_time_before_a_booking_and_leaves_the_other_gpus_to_long_ones() {
    let tasks = vec![task(2, 1, 1, Some(5)), task(2, 4, 1, None)];
    assert_eq!(first_plan(tasks, &[(vec![3], Some(1), 5, 9)], |_| {}), [vec![3], vec![0, 1, 2, 4]]);
}

#[test]
fn only_roots_job_that_names_a_drained_gpu_starts_there() {
    let starts = |change: fn(&mut WorldWaiter)| {
        let taken = first_plan(vec![task(0, GPUS, 1, None)], &[(vec![0], None, 0, 9)], |world| {
            world.waiters[0].is_in_order = true;
            change(&mut world.waiters[0]);
        });
        !taken[0].is_empty()
    };
    assert!(starts(|_| {}));
    assert!(!starts(|waiter| waiter.is_in_order = false));
    assert!(!starts(|waiter| waiter.owner = 1));
    assert!(!starts(|waiter| waiter.is_preemptible = true));
}

#[test]
fn the_job_on_the_booked_gpu_is_the_one_to_give_way() {
    let mut day = booked_day(vec![task(1, 1, 1, None); GPUS + 1], &[(vec![2], Some(1), 0, 9)], true);
    day.begin_second(0);
    for gpu in 0..GPUS {
        day.world.waiters[0].is_preemptible = true;
        day.world.grant(0, &[Choice::plain(gpu, WHOLE)]);
        day.world.waiters.remove(0);
    }
    assert!(matches!(&plan(&day.world)[0], Verdict::Wait(wait) if wait.preempts == [2]));

    // An idle job does not queue again, so it is still the last to go.
    day.world.holders[2].is_preemptible = false;
    day.world.holders[2].reclaimable_since = Some(Duration::ZERO);
    assert!(matches!(&plan(&day.world)[0], Verdict::Wait(wait) if matches!(wait.preempts[..], [at] if at != 2)));
}

#[test]
fn an_estimate_frees_kept_gpus_once_a_booking_is_too_near_for_their_waiter() {
    let tasks =
        vec![Task { pool: vec![0], ..task(1, 1, 50, Some(50)) }, task(1, GPUS, 5, Some(5)), task(1, 1, 1, None)];
    let mut day = booked_day(tasks, &[(vec![4], Some(2), 20, 30)], true);
    day.begin_second(0);
    let estimates: Vec<_> = starts(&day.world).iter().map(|start| start.map(|it| it.as_secs())).collect();
    assert_eq!(estimates, [Some(0), None, Some(15)]);
}
