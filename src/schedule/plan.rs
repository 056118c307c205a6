//! The decision: each waiter in turn either takes GPUs, or keeps the ones that it could use from those after it.

use std::time::Duration;

use super::choose::choose;
use super::order::Turns;
use super::{Choice, Outside, Waiter, World};

/// The end of a job that has no time limit.
const NEVER: Duration = Duration::MAX;

#[derive(Clone, Debug)]
pub enum Verdict {
    Take(Vec<Choice>),
    Wait(Wait),
}

#[derive(Clone, Debug, Default)]
pub struct Wait {
    /// The idle GPUs that are kept for this waiter before any other.
    pub keeps: Vec<usize>,
    /// The GPUs that have room for it, each with the earlier waiter that it is kept for.
    pub kept_for: Vec<(usize, usize)>,
    /// The longest time limit with which it would start now.
    pub would_start_with: Option<Duration>,
}

/// A verdict for each of the world's waiters, in the same order.
pub fn plan(world: &World) -> Vec<Verdict> {
    let mut verdicts = vec![Verdict::Wait(Wait::default()); world.waiters.len()];
    let mut gpus = gpus_of(world);
    let mut turns = Turns::new(world);
    while gpus.iter().any(|gpu| gpu.room() > 0)
        && let Some(at) = turns.next()
    {
        let waiter = &world.waiters[at];
        let is_further = world.holders.iter().any(|holder| asks_through(waiter, holder));
        let window = |choice: &Choice| gpus[choice.gpu].window(is_further);
        let with_room = waiter.choices.iter().filter(|choice| gpus[choice.gpu].can_serve(choice));
        let (open, kept): (Vec<Choice>, Vec<Choice>) =
            with_room.partition(|choice| waiter.time_limit.unwrap_or(NEVER) <= window(choice));

        let links = if waiter.is_in_order { &[] } else { &world.links[..] };
        verdicts[at] = match choose(&open, waiter.count, |gpu| gpus[gpu].taken, links) {
            Some(chosen) => {
                let until = waiter.time_limit.map_or(NEVER, |limit| world.now.saturating_add(limit));
                chosen.iter().for_each(|choice| gpus[choice.gpu].add(Stay { until, parts: choice.parts, asks: false }));
                turns.note_served(waiter.owner, chosen.iter().map(|choice| choice.parts).sum());
                Verdict::Take(chosen)
            }
            None => {
                let mut windows: Vec<_> = kept.iter().map(window).collect();
                windows.sort_unstable_by(|a, b| b.cmp(a));
                let would_start_with = windows.get(waiter.count - open.len() - 1).copied();
                let kept_for = kept.iter().filter_map(|it| Some((it.gpu, gpus[it.gpu].keep?.first))).collect();
                Verdict::Wait(Wait { keeps: keep(&mut gpus, world.now, waiter, at), kept_for, would_start_with })
            }
        };
    }
    verdicts
}

fn asks_through(waiter: &Waiter, holder: &super::Holder) -> bool {
    waiter.owner == holder.owner && waiter.asked_by.contains(&holder.id)
}

/// A GPU as the plan unfolds.
struct Gpu {
    capacity: u64,
    taken: u64,
    /// The first to end is first.
    stays: Vec<Stay>,
    keep: Option<Keep>,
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
struct Keep {
    first: usize,
    /// When the last of them could start.
    start: Start,
    /// The longest job that delays none of them (rule 4).
    window: Duration,
    /// The same, leaving out those that wait for a job that asks for a further GPU (rule 5).
    window_for_further: Duration,
    has_stuck_waiter: bool,
}

/// When something can be had, if every holder with a limit runs to it.
#[derive(Clone, Copy)]
struct Start {
    /// If those with no limit end now.
    soonest: Duration,
    /// If they never end.
    surely: Duration,
}

fn gpus_of(world: &World) -> Vec<Gpu> {
    let empty = |capacity: &u64| Gpu { capacity: *capacity, taken: 0, stays: Vec::new(), keep: None };
    let mut gpus: Vec<_> = world.capacities.iter().map(empty).collect();
    let askers: Vec<_> = world.waiters.iter().filter(|waiter| !waiter.asked_by.is_empty()).collect();
    for holder in &world.holders {
        let asks = askers.iter().any(|waiter| asks_through(waiter, holder));
        for (gpu, parts) in holder.parts.iter().copied() {
            gpus[gpu].add(Stay { until: holder.until.unwrap_or(NEVER), parts, asks });
        }
    }
    gpus
}

impl Gpu {
    fn add(&mut self, stay: Stay) {
        self.taken += stay.parts;
        self.stays.insert(self.stays.partition_point(|other| other.until <= stay.until), stay);
    }

    fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.taken)
    }

    fn can_serve(&self, choice: &Choice) -> bool {
        choice.parts + choice.excess <= self.room() && choice.outside == Outside::Clear
    }

    fn window(&self, is_further: bool) -> Duration {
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
    fn start_for(&self, choice: &Choice, limit: Option<Duration>, now: Duration) -> Start {
        let room = Start {
            soonest: self.has_room_at(choice.parts + choice.excess, now, |stay| stay.until != NEVER),
            surely: self.has_room_at(choice.parts + choice.excess, now, |_| true),
        };
        match self.keep {
            Some(keep) if (room.surely - now).saturating_add(limit.unwrap_or(NEVER)) > keep.window => {
                Start { soonest: room.soonest.max(keep.start.soonest), surely: room.surely.max(keep.start.surely) }
            }
            _ => room,
        }
    }
}

/// Keeps every GPU that a waiter could use, so that it cannot starve. Returns the idle ones that nobody kept yet.
fn keep(gpus: &mut [Gpu], now: Duration, waiter: &Waiter, at: usize) -> Vec<usize> {
    let usable: Vec<_> = waiter.choices.iter().filter(|choice| choice.outside != Outside::Lasting).collect();
    // Outside use may last for good, so one that it leaves too few GPUs holds nobody up.
    if usable.len() < waiter.count {
        return Vec::new();
    }
    let starts: Vec<_> =
        usable.iter().map(|choice| gpus[choice.gpu].start_for(choice, waiter.time_limit, now)).collect();
    let enough_at = |time: fn(&Start) -> Duration| {
        *starts.iter().map(time).collect::<Vec<_>>().select_nth_unstable(waiter.count - 1).1
    };
    let start = Start { soonest: enough_at(|start| start.soonest), surely: enough_at(|start| start.surely) };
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
            gpu.keep.get_or_insert(Keep { first: at, start, window, window_for_further, has_stuck_waiter: false });
        keep.start =
            Start { soonest: keep.start.soonest.max(start.soonest), surely: keep.start.surely.max(start.surely) };
        keep.window = keep.window.min(window);
        keep.window_for_further = keep.window_for_further.min(window_for_further);
        keep.has_stuck_waiter |= is_stuck;
    }
    newly_kept
}
