//! Each GPU's schedule while the plan is made: who has it until when, and which waiters it is kept for.
//!
//! A *window* is the longest time limit with which a later job may still use a kept GPU.

use std::time::Duration;

use super::{Choice, ObstacleState, World, WorldWaiter};

/// The end of a job that has no time limit.
pub const NEVER: Duration = Duration::MAX;

pub struct GpuSchedule {
    pub capacity: u64,
    pub taken: u64,
    /// In the order in which they end.
    occupancies: Vec<Occupancy>,
    kept: Option<KeptFor>,
}

/// One job's part of a GPU.
#[derive(Clone, Copy)]
struct Occupancy {
    until: Duration,
    parts: u64,
    /// The job waits for a further GPU, and so may not end before it has one.
    wants_further_gpu: bool,
}

/// The waiters that a GPU is kept for, and what they leave to later waiters.
#[derive(Clone, Copy)]
struct KeptFor {
    first_waiter: usize,
    /// When the last of these waiters could start.
    start: StartRange,
    /// The longest job that delays none of these waiters (rule 4).
    window: Duration,
    /// The window for a request for a further GPU. Stuck waiters do not count here (rule 5).
    window_for_further: Duration,
    /// See [`is_stuck`].
    has_stuck_waiter: bool,
}

impl KeptFor {
    fn add_later(&mut self, later: KeptFor) {
        self.start = self.start.not_before(later.start);
        self.window = self.window.min(later.window);
        self.window_for_further = self.window_for_further.min(later.window_for_further);
        self.has_stuck_waiter |= later.has_stuck_waiter;
    }
}

/// When a waiter can start, if every holder with a time limit runs to that limit.
#[derive(Clone, Copy)]
struct StartRange {
    /// The start if the holders with no limit end now.
    soonest: Duration,
    /// The start if the holders with no limit never end.
    latest: Duration,
}

impl StartRange {
    fn not_before(self, other: StartRange) -> StartRange {
        StartRange { soonest: self.soonest.max(other.soonest), latest: self.latest.max(other.latest) }
    }
}

/// A schedule for each GPU, with only the present holders in it.
pub fn schedules_of(world: &World) -> Vec<GpuSchedule> {
    let empty = |capacity: &u64| GpuSchedule { capacity: *capacity, taken: 0, occupancies: Vec::new(), kept: None };
    let mut gpus: Vec<_> = world.capacities.iter().map(empty).collect();
    let further_requests: Vec<_> = world.waiters.iter().filter(|waiter| !waiter.asked_by.is_empty()).collect();
    for holder in &world.holders {
        let wants_further_gpu = further_requests.iter().any(|waiter| waiter.is_asked_by(holder));
        // A job that gives way ends as soon as that helps a waiter.
        let until = if holder.gives_way() { world.now } else { holder.until.unwrap_or(NEVER) };
        for (gpu, parts) in holder.parts.iter().copied() {
            gpus[gpu].add(Occupancy { until, parts, wants_further_gpu });
        }
    }
    gpus
}

impl GpuSchedule {
    /// Sets parts aside for a waiter that this plan serves.
    pub fn give(&mut self, parts: u64, until: Duration) {
        self.add(Occupancy { until, parts, wants_further_gpu: false });
    }

    /// The first waiter that this GPU is kept for.
    pub fn kept_for(&self) -> Option<usize> {
        self.kept.map(|kept| kept.first_waiter)
    }

    fn add(&mut self, occupancy: Occupancy) {
        self.taken += occupancy.parts;
        self.occupancies.insert(self.occupancies.partition_point(|other| other.until <= occupancy.until), occupancy);
    }

    fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.taken)
    }

    /// Whether there is room now, and no obstacle. The GPU may still be kept for an earlier waiter.
    pub fn can_serve(&self, choice: &Choice) -> bool {
        choice.parts + choice.excess <= self.room() && choice.obstacle == ObstacleState::Clear
    }

    /// The longest job that may use this GPU now. `is_further` is true for a running job's request for a further GPU.
    pub fn window(&self, is_further: bool) -> Duration {
        self.kept.map_or(NEVER, |kept| if is_further { kept.window_for_further } else { kept.window })
    }

    /// Whether the GPU has no job. The room that shares leave counts as idle too, but only for another share.
    fn is_idle_for(&self, choice: &Choice) -> bool {
        self.taken == 0 || (self.room() > 0 && choice.parts < self.capacity)
    }

    /// When this many parts will be free, with only the jobs that `counts` accepts.
    fn has_room_at(&self, parts: u64, now: Duration, counts: impl Fn(&Occupancy) -> bool) -> Duration {
        let mut needed = parts;
        // Go back from the last job to end. We must wait for the first that does not fit beside these parts.
        for occupancy in self.occupancies.iter().rev().filter(|occupancy| counts(occupancy)) {
            needed += occupancy.parts;
            if needed > self.capacity {
                return occupancy.until.max(now);
            }
        }
        now
    }

    /// When a waiter can have this GPU. It needs room. It also comes after the waiters that the GPU is kept for,
    /// unless it would end within their window.
    fn start_for(&self, choice: &Choice, limit: Option<Duration>, now: Duration) -> StartRange {
        let parts = choice.parts + choice.excess;
        let start = StartRange {
            soonest: self.has_room_at(parts, now, |occupancy| occupancy.until != NEVER),
            latest: self.has_room_at(parts, now, |_| true),
        };
        match self.kept {
            Some(kept) if (start.latest - now).saturating_add(limit.unwrap_or(NEVER)) > kept.window => {
                start.not_before(kept.start)
            }
            _ => start,
        }
    }
}

/// Keeps every GPU that a waiter could use, so that it cannot starve. `at` is the waiter's index.
///
/// Returns the idle GPUs that were kept for nobody before, and the waiter's window. None if the waiter has no hope.
pub fn keep(
    gpus: &mut [GpuSchedule],
    now: Duration,
    waiter: &WorldWaiter,
    at: usize,
) -> Option<(Vec<usize>, Duration)> {
    if !waiter.has_hope() {
        return None;
    }
    let usable: Vec<_> = waiter.choices.iter().filter(|choice| choice.obstacle != ObstacleState::Lasting).collect();
    let start = start_range(gpus, now, waiter, &usable);
    let window = window_before(start, now, waiter.short_job);
    let is_stuck = is_stuck(gpus, waiter, &usable);
    let window_for_further = if is_stuck { NEVER } else { window };
    let for_waiter = KeptFor { first_waiter: at, start, window, window_for_further, has_stuck_waiter: is_stuck };

    let mut newly_kept = Vec::new();
    for choice in usable {
        let gpu = &mut gpus[choice.gpu];
        match &mut gpu.kept {
            Some(kept) => kept.add_later(for_waiter),
            None => {
                gpu.kept = Some(for_waiter);
                if gpu.is_idle_for(choice) {
                    newly_kept.push(choice.gpu);
                }
            }
        }
    }
    Some((newly_kept, window))
}

/// When a waiter can have as many of the usable GPUs as it needs.
fn start_range(gpus: &[GpuSchedule], now: Duration, waiter: &WorldWaiter, usable: &[&Choice]) -> StartRange {
    let starts: Vec<_> =
        usable.iter().map(|choice| gpus[choice.gpu].start_for(choice, waiter.time_limit, now)).collect();
    let enough_at = |mut times: Vec<Duration>| *times.select_nth_unstable(waiter.count - 1).1;
    StartRange {
        soonest: enough_at(starts.iter().map(|start| start.soonest).collect()),
        latest: enough_at(starts.iter().map(|start| start.latest).collect()),
    }
}

/// The longest job that may go before a waiter with this start (rule 4).
fn window_before(start: StartRange, now: Duration, short_job: Duration) -> Duration {
    let window = if start.latest == NEVER { short_job.max(start.soonest - now) } else { start.latest - now };
    // Whatever a label says, a job with no limit must never fit.
    window.min(NEVER - Duration::from_secs(1))
}

/// Whether a waiter waits for a job that asks for a further GPU, either directly or behind other stuck waiters.
///
/// That job's request must be able to pass the waiter, or the two would wait for each other (rule 5).
fn is_stuck(gpus: &[GpuSchedule], waiter: &WorldWaiter, usable: &[&Choice]) -> bool {
    let waits_for_such_a_job = usable.iter().any(|choice| {
        let gpu = &gpus[choice.gpu];
        !gpu.can_serve(choice) && gpu.occupancies.iter().any(|occupancy| occupancy.wants_further_gpu)
    });
    let is_kept_for_stuck = |gpu: usize| gpus[gpu].kept.is_some_and(|kept| kept.has_stuck_waiter);
    waits_for_such_a_job || usable.iter().filter(|choice| !is_kept_for_stuck(choice.gpu)).count() < waiter.count
}
