//! Turns an observation into the planner's world, and makes the plan.

use std::collections::BTreeMap;
use std::time::Duration;

use super::observe::Observation;
use super::planner::{self, Choice, Outside, StartedAt, Verdict, World, WorldHolder, WorldWaiter};
use crate::gpu::{MAX_GPUS, Uuid};
use crate::ledger::{JobKey, Obstacle, ObstacleKind, Place, QueueEntry, Reservation, Stage, TicketLabel, compat};
use crate::rules::QueueOrder;
use crate::units::WHOLE;

/// A world, its plan, and what the indices in them stand for.
pub struct Plan {
    pub world: World,
    pub verdicts: Vec<Verdict>,
    pub gpus: Vec<Uuid>,
    /// For each waiter, its index among the entries.
    pub entries: Vec<usize>,
}

impl Plan {
    /// The places of the waiters that can start now. `seen` is what this plan was made from.
    pub fn places_served<'a>(&'a self, seen: &'a Observation) -> impl Iterator<Item = &'a Place> {
        let served = self.entries.iter().zip(&self.verdicts).filter(|(_, verdict)| matches!(verdict, Verdict::Take(_)));
        served.map(|(at, _)| &seen.entries[*at].place)
    }

    /// The index of a waiter in the world.
    pub fn find(&self, job: JobKey) -> Option<usize> {
        self.world.waiters.iter().position(|waiter| (waiter.id, waiter.owner) == (job.id, job.owner))
    }
}

impl Observation {
    pub fn plan(&self) -> Plan {
        self.plan_after(Duration::ZERO)
    }

    /// The plan as it will be if all that takes up to this long to pass has passed.
    pub fn plan_after(&self, patience: Duration) -> Plan {
        let mut gpus = Numbering::default();
        let staying =
            self.reservations.iter().filter(|r| r.stage.patience().is_zero() || r.stage.patience() > patience);
        let holders = staying.map(|reservation| self.holder(reservation, &mut gpus)).collect();
        let wanted = self.entries.iter().flat_map(|entry| &entry.label).flat_map(|label| &label.want.gpus);
        wanted.for_each(|gpu| _ = gpus.of(gpu));
        let waiters = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_awake);
        let (entries, waiters) =
            waiters.filter_map(|(at, entry)| Some((at, self.waiter(entry, &mut gpus, patience)?))).unzip();
        let capacities = gpus.list.iter().map(|gpu| self.capacity(gpu)).collect();
        let links = self
            .links
            .as_ref()
            .filter(|_| gpus.list.len() <= MAX_GPUS)
            .map(|links| links.among(&gpus.list))
            .unwrap_or_default();
        let world = World { now: self.now, capacities, links, holders, waiters, served: self.served.clone() };
        Plan { verdicts: planner::plan(&world), world, gpus: gpus.list.into_iter().cloned().collect(), entries }
    }

    fn capacity(&self, gpu: &Uuid) -> u64 {
        self.capacities.get(gpu).copied().unwrap_or(WHOLE)
    }

    fn holder<'a>(&self, reservation: &'a Reservation, gpus: &mut Numbering<'a>) -> WorldHolder {
        let holder = &reservation.holder;
        // With its keeper, its limit has gone.
        let label = reservation.label.as_ref().filter(|_| holder.has_keeper);
        let until = label.and_then(|label| label.until_uptime.or_else(|| compat::end_of_limit(label, self.now)));
        let since = label.and_then(|label| Some(StartedAt { ticks: label.since_ticks?, time_of_day: label.since }));
        WorldHolder {
            id: holder.id,
            owner: holder.owner,
            parts: holder.claims.iter().map(|(gpu, portion)| (gpus.of(gpu), portion.parts)).collect(),
            since: since.unwrap_or(StartedAt::LATEST),
            is_preemptible: reservation.is_preemptible(),
            is_leaving: reservation.stage == Stage::Ending || label.is_some_and(|label| label.is_leaving),
            until: if reservation.stage == Stage::Ending { Some(self.now) } else { until },
        }
    }

    fn waiter<'a>(&self, entry: &'a QueueEntry, gpus: &mut Numbering<'a>, patience: Duration) -> Option<WorldWaiter> {
        let (place, label) = (&entry.place, entry.label.as_ref());
        let terms = label.and_then(|label| label.terms.as_ref());
        let choices: Vec<_> = match label {
            Some(label) => {
                let listed = label.want.gpus.iter().take(MAX_GPUS).enumerate();
                listed.map(|(at, gpu)| self.choice(entry, label, (at, gpu), gpus.of(gpu), patience)).collect()
            }
            // It will put its label back once it is rung. Until then, nobody may take its turn.
            None if !place.is_bare() && !compat::is_0_1(place) => {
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
            max_parts: terms.and_then(|terms| terms.max_parts),
            arrival: Duration::from_nanos(place.arrival),
            count: label.map_or(choices.len(), |label| label.want.count).max(1),
            choices,
            is_in_order: terms.is_none_or(|terms| terms.is_in_order),
            time_limit: terms.and_then(|terms| terms.time_limit),
            kept_since: label.and_then(|label| label.watch.kept_since),
            asked_by: terms.map(|terms| terms.asked_by.clone()).unwrap_or_default(),
            wants_arrival_order: compat::needs_arrival_order(place)
                || terms.is_some_and(|terms| terms.order == QueueOrder::Arrival),
            short_job: terms.map(|terms| terms.short_job).unwrap_or_default(),
        })
    }

    fn choice(
        &self,
        entry: &QueueEntry,
        label: &TicketLabel,
        wanted: (usize, &Uuid),
        gpu: usize,
        patience: Duration,
    ) -> Choice {
        let (at, uuid) = wanted;
        let is_passing = |obstacle: &Obstacle| obstacle.kind == ObstacleKind::Locked && !patience.is_zero();
        let outside = match self.outside(label, uuid) {
            Outside::Recent if self.obstacle(label, uuid).is_some_and(is_passing) => Outside::Clear,
            _ if compat::says_it_is_blocked(&self.entries, entry, uuid) && self.taken(uuid) == 0 => Outside::Lasting,
            outside => outside,
        };
        let is_preferred = label.terms.as_ref().is_some_and(|terms| terms.preferred.contains(uuid));
        let loads = self.loads.as_ref().filter(|(id, _)| *id == entry.place.id);
        let load = loads.and_then(|(_, loads)| loads.get(uuid).copied()).unwrap_or(0);
        let (parts, excess) = (label.parts(at).unwrap_or(self.capacity(uuid)), self.excess(label, uuid));
        Choice {
            gpu,
            parts,
            excess: excess.total(),
            yielding: excess.yielding.min(excess.total()),
            outside,
            load,
            is_preferred,
            is_last_resort: label.terms.as_ref().is_some_and(|terms| !terms.is_in_order)
                && self.after_expired_hold.contains(uuid),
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
    fn of(&mut self, gpu: &'a Uuid) -> usize {
        *self.indices.entry(gpu).or_insert_with(|| {
            self.list.push(gpu);
            self.list.len() - 1
        })
    }
}
