//! The planner over whole simulated days, judged by simple checks that share none of its code.

mod booked;
mod bounds;

use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::ledger::Id;

const GPUS: usize = 5;
const WHOLE: u64 = 12;
const SHORT_JOB: u64 = 10;

#[derive(Clone, Debug)]
struct Task {
    user: u32,
    arrival: u64,
    pool: Vec<usize>,
    count: usize,
    parts: u64,
    priority: i32,
    length: u64,
    limit: Option<u64>,
    /// The task that asks for this one once it runs, and does not end before it.
    asked_by: Option<usize>,
}

fn task(user: u32, count: usize, length: u64, limit: Option<u64>) -> Task {
    let pool = (0..GPUS).collect();
    Task { user, arrival: 0, pool, count, parts: WHOLE, priority: 0, length, limit, asked_by: None }
}

fn id(task: usize) -> Id {
    Id::from_bits((task as u64) << 16)
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A host on which the tasks are served by the planner, one grant at a time.
struct Day {
    tasks: Vec<Task>,
    world: World,
    by_arrival: bool,
    /// The task of each of the world's waiters.
    waiting: Vec<usize>,
    starts: Vec<Option<Duration>>,
    has_arrived: Vec<bool>,
}

impl Day {
    fn new(tasks: Vec<Task>, by_arrival: bool) -> Day {
        let world = World { capacities: vec![WHOLE; GPUS], ..World::default() };
        let (starts, has_arrived) = (vec![None; tasks.len()], vec![false; tasks.len()]);
        Day { tasks, world, by_arrival, waiting: Vec::new(), starts, has_arrived }
    }

    fn is_running(&self, task: usize) -> bool {
        self.world.holders.iter().any(|holder| holder.id == id(task))
    }

    /// Ends and admits the tasks that are due at a whole second.
    fn begin_second(&mut self, second: u64) {
        self.world.now = self.world.now.max(seconds(second));
        let is_done =
            |at: usize| self.starts[at].is_some_and(|start| start.as_secs() + self.tasks[at].length <= second);
        let ended: Vec<_> = (0..self.tasks.len())
            .filter(|at| {
                is_done(*at) && (0..self.tasks.len()).all(|it| self.tasks[it].asked_by != Some(*at) || is_done(it))
            })
            .map(id)
            .collect();
        self.world.holders.retain(|holder| !ended.contains(&holder.id));
        for (at, task) in self.tasks.iter().enumerate() {
            if !self.has_arrived[at] && task.arrival <= second && task.asked_by.is_none_or(|job| self.is_running(job)) {
                self.has_arrived[at] = true;
                let choice = |gpu: &usize| Choice::plain(*gpu, task.parts);
                self.waiting.push(at);
                self.world.waiters.push(WorldWaiter {
                    id: id(at),
                    owner: task.user,
                    priority: task.priority,
                    arrival: self.world.now,
                    is_next: false,
                    choices: task.pool.iter().map(choice).collect(),
                    count: task.count,
                    is_in_order: false,
                    is_preemptible: false,
                    knows_bookings: true,
                    max_parts: None,
                    time_limit: task.limit.map(seconds),
                    kept_since: None,
                    asked_by: task.asked_by.map(id).into_iter().collect(),
                    wants_arrival_order: self.by_arrival,
                    short_job: seconds(SHORT_JOB),
                });
            }
        }
    }

    /// Carries out one plan, after showing it to `judge`. Returns whether anyone was served.
    fn step(&mut self, judge: &mut impl FnMut(&World, &[Verdict])) -> bool {
        let verdicts = plan(&self.world);
        judge(&self.world, &verdicts);
        let before = self.waiting.len();
        for (at, verdict) in verdicts.iter().enumerate().rev() {
            match verdict {
                Verdict::Take(chosen) => {
                    self.world.grant(at, chosen);
                    self.world.waiters.remove(at);
                    self.starts[self.waiting.remove(at)] = Some(self.world.now);
                }
                Verdict::Wait(wait) if !wait.keeps.is_empty() => {
                    self.world.waiters[at].kept_since.get_or_insert(self.world.now + Duration::from_nanos(1));
                }
                Verdict::Wait(_) => {}
            }
        }
        // Only fair order needs to tell what came first within a second.
        self.world.now += Duration::from_nanos(if self.by_arrival { 0 } else { 2 });
        self.waiting.len() < before
    }

    /// Returns the second at which each task started. It fails on a deadlock.
    fn run(mut self, mut judge: impl FnMut(&World, &[Verdict])) -> Vec<u64> {
        let enough: u64 = self.tasks.iter().map(|task| task.length + 1).sum::<u64>()
            + self.tasks.iter().map(|it| it.arrival).max().unwrap()
            + self.world.bookings.iter().flatten().flat_map(|it| it.until).max().unwrap_or_default().as_secs();
        for second in 0..=enough {
            let before = (self.world.holders.len(), self.waiting.len());
            self.begin_second(second);
            let has_news = before != (self.world.holders.len(), self.waiting.len()) || !self.world.bookings.is_empty();
            while has_news && self.step(&mut judge) {}
            if self.starts.iter().all(Option::is_some) {
                return self.starts.iter().flatten().map(Duration::as_secs).collect();
            }
        }
        panic!("deadlock: {:#?}", self.world);
    }
}

fn taken(world: &World, gpu: usize, counts: impl Fn(&WorldHolder) -> bool) -> u64 {
    let parts = world.holders.iter().filter(|holder| counts(holder)).flat_map(|holder| &holder.parts);
    parts.filter(|(other, _)| *other == gpu).map(|(_, parts)| parts).sum()
}

fn fits(world: &World, waiter: &WorldWaiter, counts: impl Fn(&WorldHolder) -> bool) -> bool {
    waiter.choices.iter().filter(|it| taken(world, it.gpu, &counts) + it.parts <= WHOLE).count() >= waiter.count
}

/// By trying each holder's end in turn.
fn could_start(world: &World, waiter: &WorldWaiter, unlimited_stay: bool) -> Option<Duration> {
    let ends = world.holders.iter().filter_map(|holder| holder.until).chain([world.now]);
    let fits_at =
        |time: &Duration| fits(world, waiter, |holder| holder.until.map_or(unlimited_stay, |until| until > *time));
    ends.map(|time| time.max(world.now)).filter(fits_at).min()
}

fn after(world: &World, verdicts: &[Verdict]) -> World {
    let mut after = world.clone();
    for (at, verdict) in verdicts.iter().enumerate() {
        if let Verdict::Take(chosen) = verdict {
            after.grant(at, chosen);
        }
    }
    after
}

fn days() -> impl Strategy<Value = Vec<Task>> {
    let any_pool = prop::sample::subsequence((0..GPUS).collect::<Vec<_>>(), 1..=GPUS).prop_shuffle();
    let want = (prop_oneof![Just((0..GPUS).collect()), any_pool], prop_oneof![Just(1), 1..=GPUS]);
    let parts = prop_oneof![3 => Just(WHOLE), 1 => 1..=WHOLE];
    let time = (0..60u64, 1..20u64, prop::option::weighted(0.7, 0..20u64));
    let priority = prop_oneof![6 => Just(0), 1 => -1..=1];
    let one = (0..3u32, want, parts, time, priority).prop_map(|(user, (pool, count), parts, time, priority)| {
        let ((arrival, length, slack), pool): (_, Vec<_>) = (time, pool);
        let limit = slack.map(|slack| length + slack);
        Task { user, arrival, count: count.min(pool.len()), pool, parts, priority, length, limit, asked_by: None }
    });
    prop::collection::vec(one, 1..25)
}

proptest! {
    #![proptest_config(crate::units::proptest_config())]

    #[test]
    fn everyone_is_served_and_no_gpu_is_overbooked(tasks in days(), by_arrival in any::<bool>()) {
        Day::new(tasks, by_arrival).run(|world, verdicts| {
            let after = after(world, verdicts);
            assert!((0..GPUS).all(|gpu| taken(&after, gpu, |_| true) <= WHOLE));
            for (waiter, verdict) in world.waiters.iter().zip(verdicts) {
                let Verdict::Take(chosen) = verdict else { continue };
                let is_chosen = |choice: &&Choice| chosen.iter().any(|it| it.gpu == choice.gpu);
                assert_eq!((chosen.len(), waiter.choices.iter().filter(is_chosen).count()), (waiter.count, waiter.count));
            }
        });
    }

    #[test]
    fn the_first_in_line_goes_as_soon_as_it_fits_and_backfill_keeps_its_bound(tasks in days(), by_arrival in any::<bool>()) {
        Day::new(tasks, by_arrival).run(|world, verdicts| {
            let Some(at) = serving_order(world).first().copied() else { return };
            let (first, after) = (&world.waiters[at], after(world, verdicts));
            assert_eq!(matches!(verdicts[at], Verdict::Take(_)), fits(world, first, |_| true));
            match (&verdicts[at], could_start(world, first, true)) {
                (Verdict::Take(_), _) => {}
                (_, Some(start)) => assert_eq!(could_start(&after, first, true), Some(start)),
                (_, None) => {
                    let bound = could_start(world, first, false).max(Some(world.now + seconds(SHORT_JOB)));
                    assert!(could_start(&after, first, false) <= bound);
                    let is_in_its_way = |it: &&WorldHolder| it.parts.iter().any(|(gpu, _)| first.choices.iter().any(|c| c.gpu == *gpu));
                    assert!(after.holders[world.holders.len()..].iter().filter(is_in_its_way).all(|it| it.until.is_some()));
                }
            }
        });
    }

    #[test]
    fn the_time_limit_that_is_advised_starts_the_job_and_a_longer_one_does_not(tasks in days()) {
        Day::new(tasks, false).run(|world, verdicts| {
            for (at, verdict) in verdicts.iter().enumerate() {
                let Verdict::Wait(WaitVerdict { would_start_with: Some(limit), .. }) = verdict else { continue };
                for (limit, starts) in [(*limit, true), (*limit + seconds(1), false)] {
                    let mut world = world.clone();
                    world.waiters[at].time_limit = Some(limit);
                    assert_eq!(matches!(plan(&world)[at], Verdict::Take(_)), starts);
                }
            }
        });
    }

    #[test]
    fn the_plan_does_not_depend_on_the_order_in_which_the_folder_was_read(tasks in days()) {
        Day::new(tasks, false).run(|world, verdicts| {
            let mut reversed = world.clone();
            reversed.waiters.reverse();
            reversed.holders.reverse();
            let gpus = |verdict: &Verdict| match verdict {
                Verdict::Take(chosen) => Ok(chosen.iter().map(|choice| choice.gpu).collect::<Vec<_>>()),
                Verdict::Wait(wait) => Err(wait.keeps.clone()),
            };
            assert!(plan(&reversed).iter().rev().map(gpus).eq(verdicts.iter().map(gpus)));
        });
    }

    #[test]
    fn without_limits_one_users_jobs_keep_their_order(mut tasks in days()) {
        tasks.iter_mut().for_each(|task| (task.limit, task.pool) = (None, (0..GPUS).collect()));
        let starts = Day::new(tasks.clone(), false).run(|_, _| {});
        for (a, b) in (0..tasks.len()).flat_map(|a| (0..tasks.len()).map(move |b| (a, b))) {
            let is_earlier = (tasks[a].user, tasks[a].priority) == (tasks[b].user, tasks[b].priority) && tasks[a].arrival < tasks[b].arrival;
            prop_assert!(!is_earlier || starts[a] <= starts[b]);
        }
    }

    #[test]
    fn endless_sweeps_overtake_a_large_request_once_each(
        lengths in prop::collection::vec(1..8u64, 90),
        (count, arrival) in (2..GPUS, 1..10u64),
    ) {
        // Its user holds a GPU throughout, so by rule 2 alone a sweep would always come first.
        let mut tasks = vec![task(9, 1, 1000, None), Task { arrival, ..task(9, count, 1, None) }];
        tasks.extend(lengths.iter().enumerate().map(|(at, length)| task(at as u32 % 3, 1, *length, None)));
        let mut overtakers = Vec::new();
        let starts = Day::new(tasks, false).run(|world, verdicts| {
            let large = world.waiters.iter().zip(verdicts).find(|(waiter, _)| waiter.id == id(1));
            if large.is_some_and(|(large, verdict)| large.kept_since.is_some() && matches!(verdict, Verdict::Wait(_))) {
                let served = world.waiters.iter().zip(verdicts).filter(|(_, it)| matches!(it, Verdict::Take(_)));
                overtakers.extend(served.map(|(waiter, _)| waiter.owner));
            }
        });
        prop_assert!((0..3).all(|user| overtakers.iter().filter(|it| **it == user).count() <= 1), "{overtakers:?}");
        prop_assert!(starts[1] + 20 < *starts.iter().max().unwrap(), "it started only as the sweeps ran out: {starts:?}");
    }

    #[test]
    fn jobs_that_ask_for_a_further_gpu_never_deadlock_with_waiters(mut tasks in days(), askers in prop::collection::vec((0..3u32, 0..60u64), 1..=2)) {
        // Each has a GPU of its own and wants one that no such job holds, so only the queue could block it for good.
        for (gpu, (user, arrival)) in askers.into_iter().enumerate() {
            tasks.push(Task { arrival, pool: vec![gpu], ..task(user, 1, 5, None) });
            let further = Task { arrival: arrival + 3, pool: vec![gpu + 2], ..task(user, 1, 2, None) };
            tasks.push(Task { asked_by: Some(tasks.len() - 1), ..further });
        }
        let starts = Day::new(tasks.clone(), false).run(|_, _| {});
        prop_assert!(tasks.iter().zip(&starts).all(|(task, start)| task.asked_by.is_none_or(|job| starts[job] <= *start)));
    }

    #[test]
    fn estimates_come_true_if_every_job_runs_to_its_limit(mut tasks in days()) {
        // By arrival, as who was served last within one instant is arbitrary.
        tasks.iter_mut().for_each(|task| (task.arrival, task.limit) = (0, Some(task.length)));
        let mut day = Day::new(tasks, true);
        day.begin_second(0);
        let estimates = starts(&day.world);
        for (at, estimate) in estimates.iter().enumerate() {
            prop_assert_eq!(start_of(&day.world, at, || true), *estimate);
            prop_assert_eq!(start_of(&day.world, at, || false), None);
        }
        let real = Day::new(day.tasks, true).run(|_, _| {});
        prop_assert_eq!(estimates.iter().flatten().map(Duration::as_secs).collect::<Vec<_>>(), real);
    }
}

#[test]
fn two_sweeps_halve_the_host_whatever_their_lengths() {
    let tasks = [vec![task(0, 1, 50, None); 10], vec![task(1, 1, 1, None); 400]].concat();
    Day::new(tasks, false).run(|world, verdicts| {
        let after = after(world, verdicts);
        if [0, 1].iter().all(|user| world.waiters.iter().filter(|waiter| waiter.owner == *user).count() > GPUS) {
            assert!((2..=3).contains(&after.holders.iter().filter(|holder| holder.owner == 0).count()));
        }
    });
}

#[test]
fn a_share_counts_as_its_fraction_and_fills_a_used_gpu_first() {
    let half = |user| Task { parts: WHOLE / 2, ..task(user, 1, 100, None) };
    let mut tasks = vec![task(0, 1, 100, None), half(1), task(2, 3, 10, None)];
    tasks.extend([Task { arrival: 1, ..half(0) }, Task { arrival: 1, ..half(1) }]);
    assert_eq!(Day::new(tasks, false).run(|_, _| {}), [0, 0, 0, 10, 1]);
}

#[test]
fn outside_use_that_lasts_holds_nobody_up_and_use_that_is_new_costs_no_turn() {
    let mut day = Day::new(vec![task(0, GPUS, 1, None), task(0, 1, 1, None)], false);
    day.begin_second(0);
    for (obstacle, small_one_goes) in [(ObstacleState::Recent, false), (ObstacleState::Lasting, true)] {
        day.world.waiters.iter_mut().for_each(|waiter| waiter.choices[0].obstacle = obstacle);
        assert!(matches!(plan(&day.world)[0], Verdict::Wait(_)));
        assert_eq!(matches!(plan(&day.world)[1], Verdict::Take(_)), small_one_goes);
    }
}

#[test]
fn what_a_share_leaves_over_is_no_idle_gpu_for_a_whole_request() {
    let mut day =
        Day::new(vec![Task { parts: 3, ..task(0, 1, 9, None) }, task(1, 4, 9, None), task(2, 1, 9, None)], true);
    day.begin_second(0);
    assert!(matches!(&plan(&day.world)[2], Verdict::Wait(wait) if wait.keeps.is_empty()));
}

#[test]
fn a_further_request_passes_a_waiter_that_would_start_once_its_job_has_ended() {
    let further = Task { arrival: 2, asked_by: Some(0), ..task(0, 1, 1, None) };
    let tasks = vec![task(0, 1, 3, None), task(1, 3, 99, None), Task { arrival: 1, ..task(2, 2, 1, None) }, further];
    assert_eq!(Day::new(tasks, true).run(|_, _| {}), [0, 0, 3, 2]);
}
