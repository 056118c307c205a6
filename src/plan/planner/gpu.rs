//! One GPU as the plan unfolds: who has it until when, and what the waiters that keep it leave to others.

use std::time::Duration;

use super::{Choice, Outside, World, WorldWaiter};

/// The end of a job that has no time limit.
pub const NEVER: Duration = Duration::MAX;

pub struct GpuSchedule {
    pub capacity: u64,
    pub taken: u64,
    /// The first to end is first.
    stays: Vec<Stay>,
    keep: Option<KeptFor>,
}

#[derive(Clone, Copy)]
struct Stay {
    until: Duration,
    parts: u64,
    /// Its job waits for a further GPU, and so may not end before it has one.
    asks: bool,
}

/// What the waiters that keep a GPU leave to those after them.
#[derive(Clone, Copy)]
struct KeptFor {
    first: usize,
    /// When the last of them could start.
    start: StartRange,
    /// The longest job that delays none of them (rule 4).
    window: Duration,
    /// The same, leaving out those that wait for a job that asks for a further GPU (rule 5).
    window_for_further: Duration,
    has_stuck_waiter: bool,
}

/// When something can be had, if every holder with a limit runs to it.
#[derive(Clone, Copy)]
struct StartRange {
    /// If those with no limit end now.
    soonest: Duration,
    /// If they never end.
    surely: Duration,
}

pub fn gpus_of(world: &World) -> Vec<GpuSchedule> {
    let empty = |capacity: &u64| GpuSchedule { capacity: *capacity, taken: 0, stays: Vec::new(), keep: None };
    let mut gpus: Vec<_> = world.capacities.iter().map(empty).collect();
    let askers: Vec<_> = world.waiters.iter().filter(|waiter| !waiter.asked_by.is_empty()).collect();
    for holder in &world.holders {
        let asks = askers.iter().any(|waiter| waiter.is_asked_by(holder));
        // A preemptible job ends as soon as that helps.
        let until = if holder.is_preemptible { world.now } else { holder.until.unwrap_or(NEVER) };
        for (gpu, parts) in holder.parts.iter().copied() {
            gpus[gpu].add(Stay { until, parts, asks });
        }
    }
    gpus
}

impl GpuSchedule {
    pub fn give(&mut self, parts: u64, until: Duration) {
        self.add(Stay { until, parts, asks: false });
    }

    /// The first waiter that keeps it.
    pub fn kept_for(&self) -> Option<usize> {
        self.keep.map(|keep| keep.first)
    }

    fn add(&mut self, stay: Stay) {
        self.taken += stay.parts;
        self.stays.insert(self.stays.partition_point(|other| other.until <= stay.until), stay);
    }

    pub fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.taken)
    }

    pub fn can_serve(&self, choice: &Choice) -> bool {
        choice.parts + choice.excess <= self.room() && choice.outside == Outside::Clear
    }

    pub fn window(&self, is_further: bool) -> Duration {
        self.keep.map_or(NEVER, |keep| if is_further { keep.window_for_further } else { keep.window })
    }

    /// When this much is free, counting only some of the holders.
    fn has_room_at(&self, parts: u64, now: Duration, counts: impl Fn(&Stay) -> bool) -> Duration {
        let mut needed = parts;
        // From the last to end, back to the first that does not fit beside us.
        let in_the_way = self.stays.iter().rev().filter(|stay| counts(stay)).find(|stay| {
            needed += stay.parts;
            needed > self.capacity
        });
        in_the_way.map_or(now, |stay| stay.until.max(now))
    }

    /// When a waiter can have it: once there is room, and after those that keep it, unless it fits before them.
    fn start_for(&self, choice: &Choice, limit: Option<Duration>, now: Duration) -> StartRange {
        let room = StartRange {
            soonest: self.has_room_at(choice.parts + choice.excess, now, |stay| stay.until != NEVER),
            surely: self.has_room_at(choice.parts + choice.excess, now, |_| true),
        };
        match self.keep {
            Some(keep) if (room.surely - now).saturating_add(limit.unwrap_or(NEVER)) > keep.window => {
                StartRange { soonest: room.soonest.max(keep.start.soonest), surely: room.surely.max(keep.start.surely) }
            }
            _ => room,
        }
    }
}

/// Keeps every GPU that a waiter could use, so that it cannot starve. Returns the idle ones that nobody kept yet,
/// and the longest job that would not delay it. None if it has no hope.
pub fn keep(
    gpus: &mut [GpuSchedule],
    now: Duration,
    waiter: &WorldWaiter,
    at: usize,
) -> Option<(Vec<usize>, Duration)> {
    if !waiter.has_hope() {
        return None;
    }
    let usable: Vec<_> = waiter.choices.iter().filter(|choice| choice.outside != Outside::Lasting).collect();
    let starts: Vec<_> =
        usable.iter().map(|choice| gpus[choice.gpu].start_for(choice, waiter.time_limit, now)).collect();
    let enough_at = |time: fn(&StartRange) -> Duration| {
        *starts.iter().map(time).collect::<Vec<_>>().select_nth_unstable(waiter.count - 1).1
    };
    let start = StartRange { soonest: enough_at(|start| start.soonest), surely: enough_at(|start| start.surely) };
    let window = if start.surely == NEVER { waiter.short_job.max(start.soonest - now) } else { start.surely - now };
    // Whatever a label says, a job with no limit never fits.
    let window = window.min(NEVER - Duration::from_secs(1));

    let is_blocked_by_asker =
        |choice: &&Choice| !gpus[choice.gpu].can_serve(choice) && gpus[choice.gpu].stays.iter().any(|stay| stay.asks);
    // It waits for such a job itself, or for waiters that do.
    let is_free_of_stuck = |choice: &&&Choice| !gpus[choice.gpu].keep.is_some_and(|keep| keep.has_stuck_waiter);
    let is_stuck =
        usable.iter().any(is_blocked_by_asker) || usable.iter().filter(is_free_of_stuck).count() < waiter.count;
    let window_for_further = if is_stuck { NEVER } else { window };

    let mut newly_kept = Vec::new();
    for choice in usable {
        let gpu = &mut gpus[choice.gpu];
        // What shares leave over counts as idle only for another share.
        let is_idle = gpu.taken == 0 || (gpu.room() > 0 && choice.parts < gpu.capacity);
        newly_kept.extend((gpu.keep.is_none() && is_idle).then_some(choice.gpu));
        let keep =
            gpu.keep.get_or_insert(KeptFor { first: at, start, window, window_for_further, has_stuck_waiter: false });
        keep.start =
            StartRange { soonest: keep.start.soonest.max(start.soonest), surely: keep.start.surely.max(start.surely) };
        keep.window = keep.window.min(window);
        keep.window_for_further = keep.window_for_further.min(window_for_further);
        keep.has_stuck_waiter |= is_stuck;
    }
    Some((newly_kept, window))
}
