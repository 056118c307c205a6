//! Which parked job needs a ticket. This is a pure function of the parked jobs and of their user's tickets.
//!
//! A job needs none while enough waiters of its class are ahead of it, with time limits no longer than its own. Any
//! plan would serve those first, and could not serve them all at once.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use fnv::{FnvHashMap, FnvHashSet};

use crate::config;
use crate::gpu::mask;
use crate::ledger::{Id, Place, fingerprint};
use crate::record::{Bytes, JobSpec, Parking};
use crate::reserve::Request;

/// How many of a user's waiters have a process in any case.
pub const UNPARKED: usize = 100;

/// The options that do not change when a job is served, and the time limit, which is compared.
const NOT_IN_CLASS: [&str; 10] = [
    "after",
    "after-any",
    "conflict-exit-code",
    "linger",
    "note",
    "on-end",
    "reclaim-after",
    "retries",
    "time-limit",
    "timeout",
];
/// The variables that choose the GPUs or the driver. Those that choose the settings count too.
const IN_CLASS: [&str; 4] = [mask::NAME, "CUDA_DEVICE_ORDER", "GPULOCK_SIMULATE", "LD_LIBRARY_PATH"];

/// How a job of this process could be parked in the queue. None if it needs no GPU.
pub fn parking_of(spec: &JobSpec, request: &Request) -> Option<Parking> {
    if request.wants_no_gpu() {
        return None;
    }
    let is_in_class = |option: &&Bytes| {
        !option.to_text().trim_start_matches('-').split('=').next().is_some_and(|name| NOT_IN_CLASS.contains(&name))
    };
    let options: Vec<_> = spec.options.iter().filter(is_in_class).collect();
    let names = IN_CLASS.into_iter().chain(config::FILE_VARIABLES);
    let variables: Vec<_> = names.map(|name| std::env::var_os(name).map(Bytes)).collect();
    Some(Parking {
        class: fingerprint(&(options, request.time_limit.is_some(), variables, &spec.within)),
        priority: request.ticket_priority(),
        is_next: request.is_next,
        time_limit: request.time_limit,
        timeout: request.timeout,
    })
}

/// A place in the queue. The lowest is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    priority: Reverse<i32>,
    next_since: Reverse<Option<Duration>>,
    arrival: Duration,
    pub id: Id,
}

impl Rank {
    pub fn of(id: Id, arrival: Duration, parking: Option<Parking>) -> Rank {
        let priority = Reverse(parking.map_or(0, |parking| parking.priority));
        Rank { priority, next_since: Reverse(parking.is_some_and(|it| it.is_next).then_some(arrival)), arrival, id }
    }

    /// A ticket that asks for `--next` may be further ahead than this says. That only wakes a job early.
    pub fn of_ticket(place: &Place) -> Rank {
        Rank { priority: place.priority, next_since: Reverse(None), arrival: place.turn().1, id: place.id }
    }
}

/// One of our user's waiters that has a ticket, and is awake.
pub struct Ahead {
    pub rank: Rank,
    pub likeness: Option<Likeness>,
}

#[derive(Clone, Copy)]
pub struct Likeness {
    pub class: u64,
    pub time_limit: Option<Duration>,
    /// One more than the waiters of this class that could start at once.
    pub enough: usize,
}

/// The parked jobs that are in the queue. One with no `Parking` is to be woken at once.
#[derive(Default)]
pub struct Line {
    jobs: BTreeMap<Rank, Option<Parking>>,
    ranks: FnvHashMap<Id, Rank>,
    /// How many jobs each class has, and whether they have time limits of their own. All have, or none.
    classes: FnvHashMap<u64, (usize, bool)>,
}

pub enum Due {
    Now(Id),
    /// No job is due. One will be at this uptime, whatever the tickets do.
    Later(Option<Duration>),
}

/// Whether a job at this place needs a ticket. `tickets` are in order.
pub fn needs_ticket(rank: Rank, parking: &Parking, tickets: &[Ahead]) -> bool {
    let ahead = &tickets[..tickets.partition_point(|ticket| ticket.rank < rank)];
    let goes_first = |other: &Likeness| {
        other.class == parking.class && parking.time_limit.is_none_or(|limit| other.time_limit <= Some(limit))
    };
    let mut alike = ahead.iter().filter_map(|ticket| ticket.likeness).filter(goes_first).enumerate();
    rank.next_since.0.is_some() || ahead.len() < UNPARKED || !alike.any(|(at, other)| at + 1 >= other.enough)
}

impl Line {
    pub fn add(&mut self, id: Id, arrival: Duration, parking: Option<Parking>) {
        self.remove(id);
        let rank = Rank::of(id, arrival, parking);
        self.ranks.insert(id, rank);
        self.jobs.insert(rank, parking);
        if let Some(parking) = parking {
            self.classes.entry(parking.class).or_insert((0, parking.time_limit.is_some())).0 += 1;
        }
    }

    pub fn remove(&mut self, id: Id) {
        if let Some(parking) = self.ranks.remove(&id).and_then(|rank| self.jobs.remove(&rank)).flatten() {
            self.classes.entry(parking.class).and_modify(|(count, _)| *count -= 1);
            self.classes.retain(|_, (count, _)| *count > 0);
        }
    }

    pub fn arrival_of(&self, id: Id) -> Option<Duration> {
        Some(self.ranks.get(&id)?.arrival)
    }

    /// Notes that `rerun --next` has moved the job, if it is here.
    pub fn move_to_front(&mut self, id: Id, moved_at: Duration) {
        if let Some(rank) = self.ranks.get_mut(&id)
            && let Some(parking) = self.jobs.remove(rank)
        {
            rank.next_since = Reverse(Some(moved_at).max(rank.next_since.0));
            self.jobs.insert(*rank, parking);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn has_class(&self, class: u64) -> bool {
        self.classes.contains_key(&class)
    }

    pub fn count_of(&self, class: u64) -> usize {
        self.classes.get(&class).map_or(0, |(count, _)| *count)
    }

    pub fn has_own_limits(&self, class: u64) -> bool {
        self.classes.get(&class).is_some_and(|(_, has_limits)| *has_limits)
    }

    /// Each class with its first job that has arrived, in order.
    pub fn fronts(&self, now: Duration) -> impl Iterator<Item = (u64, Id)> {
        let mut seen = FnvHashSet::default();
        let arrived = self.jobs.iter().filter(move |(rank, _)| rank.arrival <= now);
        let all = arrived.filter_map(|(rank, parking)| Some((parking.as_ref()?.class, rank.id)));
        all.filter(move |(class, _)| seen.insert(*class)).take(self.classes.len())
    }

    pub fn first_due(&self, tickets: &[Ahead], now: Duration) -> Due {
        // For each class, the shortest limit of a job that can wait. Later jobs with no shorter limit can wait too.
        let mut shortest: FnvHashMap<u64, Option<Duration>> = FnvHashMap::default();
        let mut next = Duration::MAX;
        for (rank @ Rank { arrival, id, .. }, parking) in &self.jobs {
            if *arrival > now {
                next = next.min(*arrival);
                continue;
            }
            let Some(parking) = parking else { return Due::Now(*id) };
            // A job gives up in its own process, which can then say why.
            let deadline = parking.timeout.map_or(Duration::MAX, |timeout| arrival.saturating_add(timeout));
            next = next.min(deadline);
            let is_shortest = shortest.get(&parking.class).is_none_or(|limit| parking.time_limit < *limit);
            if deadline <= now || (is_shortest && needs_ticket(*rank, parking, tickets)) {
                return Due::Now(*id);
            }
            if is_shortest {
                shortest.insert(parking.class, parking.time_limit);
            }
        }
        Due::Later((next < Duration::MAX).then_some(next))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ENOUGH: usize = 3;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, ..crate::units::proptest_config() })]

        #[test]
        fn just_those_jobs_stay_parked_that_enough_others_would_beat(
            jobs in prop::collection::vec((0..30u64, 1..9u64), 150..250),
        ) {
            let seconds = Duration::from_secs;
            let id = |at: usize| Id::from_bits((at as u64) << 16);
            let parking = |(class, limit): (u64, u64)| Parking { class, priority: 0, is_next: false, time_limit: Some(seconds(limit)), timeout: None };
            let mut line = Line::default();
            for (at, job) in jobs.iter().enumerate() {
                line.add(id(at), seconds(at as u64), Some(parking(*job)));
            }
            let mut tickets: Vec<Ahead> = Vec::new();
            while let Due::Now(due) = line.first_due(&tickets, seconds(1000)) {
                let arrival = line.arrival_of(due).unwrap();
                line.remove(due);
                let Parking { class, time_limit, .. } = parking(jobs[arrival.as_secs() as usize]);
                let likeness = Some(Likeness { class, time_limit, enough: ENOUGH });
                tickets.push(Ahead { rank: Rank::of(due, arrival, None), likeness });
            }
            prop_assert!(tickets.is_sorted_by_key(|ticket| ticket.rank));
            for (at, (class, limit)) in jobs.iter().enumerate() {
                let beaten_by = jobs[..at].iter().filter(|other| other.0 == *class && other.1 <= *limit).count();
                prop_assert_eq!(line.ranks.contains_key(&id(at)), at >= UNPARKED && beaten_by >= ENOUGH);
            }
        }
    }
}
