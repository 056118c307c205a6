//! Turns an observation into the planner's world, and makes the plan.

use std::collections::BTreeMap;
use std::time::Duration;

use super::bookings;
use super::observe::Observation;
use super::planner::{self, Choice, ObstacleState, StartedAt, TurnHolder, Verdict, World, WorldHolder, WorldWaiter};
use crate::gpu::{MAX_GPUS, Uuid};
use crate::ledger::{JobKey, Obstacle, ObstacleKind, QueueEntry, Reservation, Stage, TicketLabel, Turn, compat};
use crate::rules::QueueOrder;
use crate::units::WHOLE;

/// A world, its plan, and what the indices in them stand for.
pub struct Plan {
    pub world: World,
    /// One for each of the world's waiters.
    pub verdicts: Vec<Verdict>,
    /// The UUID of each GPU in the world.
    pub gpus: Vec<Uuid>,
    /// For each of the world's waiters, its index in the observation's `entries`.
    pub entries: Vec<usize>,
}

impl Plan {
    /// The index of a waiter in the world.
    pub fn find(&self, job: JobKey) -> Option<usize> {
        self.world.waiters.iter().position(|waiter| waiter.key() == job)
    }
}

impl Observation {
    pub fn plan(&self) -> Plan {
        self.plan_after(Duration::ZERO)
    }

    /// The plan as it will be once every step that takes up to `patience` has finished, such as a release.
    pub fn plan_after(&self, patience: Duration) -> Plan {
        let mut gpus = Numbering::default();
        let staying =
            self.reservations.iter().filter(|r| r.stage.patience().is_zero() || r.stage.patience() > patience);
        let holders = staying.map(|reservation| self.holder(reservation, &mut gpus)).collect();
        // Number every GPU first, because a waiter that has lost its label is taken to want them all.
        for label in self.entries.iter().flat_map(|entry| &entry.label) {
            for gpu in &label.want.gpus {
                gpus.index_of(gpu);
            }
        }
        let awake = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_awake);
        let (entries, mut waiters): (Vec<_>, Vec<_>) =
            awake.filter_map(|(at, entry)| Some((at, self.waiter(entry, &mut gpus, patience)?))).unzip();
        self.apply_next(&entries, &mut waiters);
        let capacities = gpus.list.iter().map(|gpu| self.capacity(gpu)).collect();
        let links = match &self.links {
            Some(links) if gpus.list.len() <= MAX_GPUS => links.among(&gpus.list),
            _ => Vec::new(),
        };
        let gpus: Vec<_> = gpus.list.into_iter().cloned().collect();
        let bookings = bookings::for_world(&self.calendar, &gpus, self.now, self.clock);
        let world = World { now: self.now, capacities, links, bookings, holders, waiters, served: self.served.clone() };
        Plan { verdicts: planner::plan(&world), world, gpus, entries }
    }

    /// Trades the turns of each user who has asked for `--next`. `entries` has each waiter's index in ours.
    fn apply_next(&self, entries: &[usize], waiters: &mut [WorldWaiter]) {
        let next_since = |entry: &QueueEntry| entry.label.as_ref().and_then(TicketLabel::next_since);
        let is_in_play = self.entries.iter().any(|entry| next_since(entry).is_some())
            || self.left_over_turns.values().any(|turns| !turns.is_empty());
        if !is_in_play || !compat::all_know_next(&self.entries) {
            return;
        }
        let entry = |waiter: usize| &self.entries[entries[waiter]];
        let mut lines: BTreeMap<(u32, i32), Vec<usize>> = BTreeMap::new();
        for at in 0..waiters.len() {
            lines.entry((entry(at).owner, entry(at).place.priority.0)).or_default().push(at);
        }
        for ((user, priority), line) in lines {
            let of_this_line = |turn: &Turn| (turn.0 == priority).then_some(turn.1);
            let unread = self.unread.iter().filter(|(owner, _)| *owner == user).filter_map(|it| of_this_line(&it.1));
            let read = line.iter().map(|at| (waiters[*at].arrival, next_since(entry(*at))));
            let all = read.chain(unread.map(|arrival| (arrival, None)));
            let all: Vec<_> = all.map(|(arrival, next_since)| TurnHolder { arrival, next_since }).collect();
            let left_over: Vec<_> =
                self.left_over_turns.get(&user).into_iter().flatten().filter_map(of_this_line).collect();
            for ((at, holder), turn) in line.iter().zip(&all).zip(planner::trade_turns(&all, &left_over)) {
                waiters[*at].arrival = turn;
                waiters[*at].is_next = holder.next_since.is_some();
            }
        }
    }

    fn capacity(&self, gpu: &Uuid) -> u64 {
        self.capacities.get(gpu).copied().unwrap_or(WHOLE)
    }

    fn holder<'a>(&self, reservation: &'a Reservation, gpus: &mut Numbering<'a>) -> WorldHolder {
        let holder = &reservation.holder;
        // Only the keeper ends a job. So without a keeper, we do not rely on the label.
        let label = reservation.label.as_ref().filter(|_| holder.has_keeper);
        let since = label.and_then(|label| Some(StartedAt { ticks: label.since_ticks?, time_of_day: label.since }));
        WorldHolder {
            id: holder.id,
            owner: holder.owner,
            parts: holder.claims.iter().map(|(gpu, portion)| (gpus.index_of(gpu), portion.parts)).collect(),
            since: since.unwrap_or(StartedAt::LATEST),
            is_preemptible: reservation.is_preemptible(),
            reclaimable_since: reservation.reclaimable_since(),
            is_leaving: reservation.stage == Stage::Ending || label.is_some_and(|label| label.is_leaving),
            is_going_soon: reservation.is_going_soon(),
            until: reservation.until(self.now),
        }
    }

    /// None for a waiter that has no label, and is not expected to write one soon.
    fn waiter<'a>(&self, entry: &'a QueueEntry, gpus: &mut Numbering<'a>, patience: Duration) -> Option<WorldWaiter> {
        let place = &entry.place;
        let label = entry.label.as_ref();
        let terms = label.and_then(|label| label.terms.as_ref());
        let choices: Vec<_> = match label {
            Some(label) => {
                let listed = label.want.gpus.iter().take(MAX_GPUS).enumerate();
                listed.map(|(at, uuid)| self.choice(entry, label, at, gpus.index_of(uuid), patience)).collect()
            }
            // The waiter will put its label back once it is rung. Until then, we assume that it wants every GPU, so
            // that nobody takes its turn.
            None if place.restores_its_label() => {
                let whole = |(gpu, uuid): (usize, &&Uuid)| Choice::plain(gpu, self.capacity(uuid));
                gpus.list.iter().enumerate().map(whole).collect()
            }
            None => return None,
        };
        Some(WorldWaiter {
            id: place.id,
            owner: entry.owner,
            priority: entry.priority(),
            is_preemptible: label.and_then(TicketLabel::priority_if_preemptible).is_some(),
            knows_bookings: entry.knows_bookings,
            max_parts: terms.and_then(|terms| terms.max_parts),
            arrival: Duration::from_nanos(place.arrival),
            is_next: false,
            count: label.map_or(choices.len(), |label| label.want.count).max(1),
            choices,
            is_in_order: terms.is_none_or(|terms| terms.is_in_order),
            time_limit: terms.and_then(|terms| terms.time_limit),
            kept_since: label.and_then(|label| label.state.kept_since),
            asked_by: terms.map(|terms| terms.asked_by.clone()).unwrap_or_default(),
            wants_arrival_order: compat::needs_arrival_order(place)
                || terms.is_some_and(|terms| terms.order == QueueOrder::Arrival),
            short_job: terms.map(|terms| terms.short_job).unwrap_or_default(),
        })
    }

    /// Describes one GPU that a waiter wants. `at` is the GPU's index in the label, and `gpu` its index in the world.
    fn choice(&self, entry: &QueueEntry, label: &TicketLabel, at: usize, gpu: usize, patience: Duration) -> Choice {
        let uuid = &label.want.gpus[at];
        // A new lock is most likely that of a rival in the middle of a step.
        let will_pass = |obstacle: &Obstacle| obstacle.kind == ObstacleKind::Locked && !patience.is_zero();
        let obstacle = match self.obstacle_state(label, uuid) {
            _ if compat::heeds_set_aside(entry) && self.set_aside.contains(uuid) => ObstacleState::Lasting,
            ObstacleState::Recent if self.obstacle(label, uuid).is_some_and(will_pass) => ObstacleState::Clear,
            _ if compat::says_it_is_blocked(&self.entries, entry, uuid) && self.taken(uuid) == 0 => {
                ObstacleState::Lasting
            }
            state => state,
        };
        let is_preferred = label.terms.as_ref().is_some_and(|terms| terms.preferred.contains(uuid));
        let costs = self.costs.as_ref().filter(|(id, _)| *id == entry.place.id);
        let cost = costs.and_then(|(_, costs)| costs.get(uuid).copied()).unwrap_or(0);
        let parts = label.parts(at).unwrap_or(self.capacity(uuid));
        let excess = self.excess(label, uuid);
        Choice {
            excess: excess.total(),
            preemptible_excess: excess.preemptible.min(excess.total()),
            obstacle,
            cost,
            is_preferred,
            is_last_resort: label.terms.as_ref().is_some_and(|terms| !terms.is_in_order)
                && self.after_expired_hold.contains(uuid),
            ..Choice::plain(gpu, parts)
        }
    }
}

/// Gives each GPU an index as it is met.
#[derive(Default)]
struct Numbering<'a> {
    list: Vec<&'a Uuid>,
    indices: BTreeMap<&'a Uuid, usize>,
}

impl<'a> Numbering<'a> {
    fn index_of(&mut self, gpu: &'a Uuid) -> usize {
        *self.indices.entry(gpu).or_insert_with(|| {
            self.list.push(gpu);
            self.list.len() - 1
        })
    }
}
