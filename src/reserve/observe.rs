//! Reads one queue and its holders from the lock folder, and turns them into the planner's world.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use crate::gpu::{Links, MAX_GPUS, Uuid};
use crate::ledger::{
    self, Excess, Holder, Id, JobKey, Ledger, Obstacle, ObstacleKind, Place, Reservation, Stage, TicketLabel,
};
use crate::rules::QueueOrder;
use crate::schedule::{self, Choice, Outside, StartedAt, Verdict, World};
use crate::sys;
use crate::units::WHOLE;

/// A live waiter.
#[derive(Clone)]
pub struct QueueEntry {
    pub place: Place,
    pub owner: u32,
    pub is_awake: bool,
    /// None while it is being written, or if it has been lost.
    pub label: Option<TicketLabel>,
}

pub struct Observation {
    pub now: Duration,
    /// In the order of their places.
    pub entries: Vec<QueueEntry>,
    /// Those that compete with them.
    pub reservations: Vec<Reservation>,
    /// The parent's part of each GPU, in a nested queue.
    capacities: BTreeMap<Uuid, u64>,
    served: BTreeMap<u32, Duration>,
    /// What is in the way outside gpulock: under one rule for busy, or under None for everyone.
    obstacles: HashMap<(Uuid, Option<u64>), Obstacle>,
    /// The GPUs that are still in the mask of a process whose hold has expired.
    after_expired_hold: Vec<Uuid>,
    /// False if others would not have read our own label.
    pub is_in_sight: bool,
    pub links: Option<Rc<Links>>,
    /// How little one waiter likes each GPU. The others need not know, as any of them would serve it.
    pub loads: Option<(Id, BTreeMap<Uuid, u64>)>,
}

/// A world, its plan, and what the indices in them stand for.
pub struct Plan {
    pub world: World,
    pub verdicts: Vec<Verdict>,
    pub gpus: Vec<Uuid>,
    /// For each waiter, its index among the entries.
    pub entries: Vec<usize>,
}

impl Observation {
    /// Reads as much as deciding takes. `places` must have been listed first, so that a waiter that is served
    /// meanwhile is seen twice and not missed. Our own entry, if we have one, is taken from memory.
    pub fn read(
        ledger: &Ledger,
        parent: Option<&Holder>,
        places: &[Place],
        me: Option<&QueueEntry>,
    ) -> Result<Observation> {
        let mut reservations = ledger.reservations()?;
        let (mut entries, mut has_lost_one, mut is_in_sight) = (Vec::new(), false, true);
        // Of waiters that want the same, only as many as could start matter, and one more.
        let mut quotas: BTreeMap<(i32, u64), usize> = BTreeMap::new();
        let is_me = |place: &Place| me.filter(|me| me.place.id == place.id);
        let (ahead, behind) = places.split_at(places.partition_point(|place| me.is_some_and(|me| *place < me.place)));
        let [ahead, behind] = [ahead, behind].map(|places| places.iter().filter(move |place| is_me(place).is_none()));
        for place in ahead.chain(me.map(|me| &me.place)).chain(behind) {
            let kind = (place.priority.0, place.shape);
            let is_needed = quotas.get(&kind) != Some(&0);
            let entry = match is_me(place) {
                Some(me) => Some(me.clone()).inspect(|_| is_in_sight = is_needed),
                None if is_needed => QueueEntry::read(ledger, place)?,
                None => continue,
            };
            has_lost_one |= entry.is_none();
            if let Some(label) = entry.as_ref().filter(|it| it.is_awake && is_needed).and_then(|it| it.label.as_ref()) {
                *quotas.entry(kind).or_insert_with(|| could_start(label, parent, &reservations) + 1) -= 1;
            }
            // Of those that have no room for a label, only the first of each kind is ever rung.
            if entry.as_ref().is_some_and(|it| it.is_awake && it.place.is_bare() && it.label.is_none()) {
                quotas.insert(kind, 0);
            }
            entries.extend(entry);
        }
        if has_lost_one {
            reservations = ledger.reservations()?;
        }
        // We have no claim now, so one with our id is a forgery or a leftover.
        reservations
            .iter_mut()
            .filter(|r| me.is_some_and(|me| me.place.id == r.holder.id))
            .for_each(|r| r.holder.id = Id::from_bits(0));
        Ok(Observation { is_in_sight, ..Observation::of(ledger, parent, entries, reservations) })
    }

    /// `entries` must have been read before `reservations`.
    pub fn of(
        ledger: &Ledger,
        parent: Option<&Holder>,
        mut entries: Vec<QueueEntry>,
        mut reservations: Vec<Reservation>,
    ) -> Observation {
        reservations.retain(|r| r.holder.parent_key() == parent.map(Holder::key));
        entries.retain(|it| !reservations.iter().any(|r| r.holder.key() == it.key()));
        let mut served = BTreeMap::new();
        if entries.iter().any(|entry| entry.owner != entries[0].owner) {
            let users: std::collections::BTreeSet<_> = entries.iter().map(|entry| entry.owner).collect();
            served.extend(users.into_iter().filter_map(|user| Some((user, ledger.last_served(user)?))));
        }
        let capacities =
            parent.iter().flat_map(|parent| &parent.claims).map(|(gpu, it)| (gpu.clone(), it.parts)).collect();
        let mut obstacles = HashMap::new();
        for label in entries.iter().rev().filter(|entry| entry.is_awake).flat_map(|entry| &entry.label) {
            obstacles.extend(label.watch.reports.iter().map(|report| (key(report, label.want.rule), report.clone())));
        }
        Observation {
            now: sys::uptime(),
            after_expired_hold: ledger.gpus_of_expired_holds(),
            entries,
            reservations,
            capacities,
            served,
            obstacles,
            is_in_sight: true,
            links: None,
            loads: None,
        }
    }

    /// Drops what others have reported of a GPU, as the driver now shows it clear by this rule.
    pub fn note_clear(&mut self, gpu: &Uuid, rule: u64) {
        self.obstacles.remove(&(gpu.clone(), Some(rule)));
        self.obstacles.retain(|(other, _), report| other != gpu || report.obstacle != ObstacleKind::Failing);
    }

    pub fn note_obstacle(&mut self, report: &Obstacle, rule: u64) {
        // Two who see the same must agree on when it began.
        let known = self.obstacles.get(&key(report, rule)).map_or(Duration::MAX, |known| known.lasting_from);
        self.obstacles
            .insert(key(report, rule), Obstacle { lasting_from: report.lasting_from.min(known), ..report.clone() });
    }

    /// How much of a GPU is claimed in this queue's reservations.
    pub fn taken(&self, gpu: &Uuid) -> u64 {
        self.reservations.iter().filter_map(|r| r.holder.claims.get(gpu)).map(|portion| portion.parts).sum()
    }

    pub fn holders_of<'a>(&'a self, gpu: &'a Uuid) -> impl Iterator<Item = &'a Reservation> {
        self.reservations.iter().filter(|r| r.holder.claims.contains_key(gpu))
    }

    /// A GPU that has jobs is in use by them. But a request for these parts that would have them all preempted must
    /// know who else is there, or it would end them for nothing.
    pub fn can_be_busy(&self, gpu: &Uuid, parts: u64) -> bool {
        self.holders_of(gpu).all(|r| r.is_preemptible() && r.holder.claims[gpu].parts + parts > WHOLE)
    }

    /// What keeps a waiter off a GPU, apart from reservations.
    pub fn obstacle(&self, label: &TicketLabel, gpu: &Uuid) -> Option<&Obstacle> {
        let find = |rule| (!self.obstacles.is_empty()).then(|| self.obstacles.get(&(gpu.clone(), rule))).flatten();
        let parts = || label.want.gpus.iter().position(|other| other == gpu).and_then(|at| label.parts(at));
        let applies = |report: &&Obstacle| match report.obstacle {
            ObstacleKind::Full => parts().is_some_and(|parts| self.taken(gpu) + parts + report.excess.total() > WHOLE),
            _ => self.can_be_busy(gpu, parts().unwrap_or(WHOLE)),
        };
        find(None).or_else(|| find(Some(label.want.rule)).filter(applies))
    }

    fn excess(&self, label: &TicketLabel, gpu: &Uuid) -> Excess {
        let find = || self.obstacles.get(&(gpu.clone(), Some(label.want.rule)));
        (label.share.is_some() && !self.obstacles.is_empty())
            .then(find)
            .flatten()
            .map(|it| it.excess)
            .unwrap_or_default()
    }

    /// The GPUs that a waiter has no hope of for now.
    pub fn lastingly_blocked(&self, label: &TicketLabel, wait: &schedule::WaitVerdict) -> Vec<Uuid> {
        label
            .want
            .gpus
            .iter()
            .filter(|gpu| wait.is_over_cap || self.outside(label, gpu) == Outside::Lasting)
            .cloned()
            .collect()
    }

    fn outside(&self, label: &TicketLabel, gpu: &Uuid) -> Outside {
        let parts = || label.want.gpus.iter().position(|other| other == gpu).and_then(|at| label.parts(at));
        match self.obstacle(label, gpu) {
            // There will be room once the shares that are there have ended.
            Some(report)
                if report.obstacle == ObstacleKind::Full && parts() <= WHOLE.checked_sub(report.excess.other) =>
            {
                Outside::Clear
            }
            Some(report) if self.now < report.lasting_from => Outside::Recent,
            Some(_) => Outside::Lasting,
            None => Outside::Clear,
        }
    }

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
        Plan { verdicts: schedule::plan(&world), world, gpus: gpus.list.into_iter().cloned().collect(), entries }
    }

    fn capacity(&self, gpu: &Uuid) -> u64 {
        self.capacities.get(gpu).copied().unwrap_or(WHOLE)
    }

    fn holder<'a>(&self, reservation: &'a Reservation, gpus: &mut Numbering<'a>) -> schedule::WorldHolder {
        let holder = &reservation.holder;
        // Version 0.1 gives only the time of day.
        let from_clock = |until: Timestamp| {
            self.now.saturating_add(until.duration_since(Timestamp::now()).try_into().unwrap_or_default())
        };
        // With its keeper, its limit has gone.
        let label = reservation.label.as_ref().filter(|_| holder.has_keeper);
        let until = label.and_then(|label| label.until_uptime.or(label.until.map(from_clock)));
        let since = label.and_then(|label| Some(StartedAt { ticks: label.since_ticks?, time_of_day: label.since }));
        schedule::WorldHolder {
            id: holder.id,
            owner: holder.owner,
            parts: holder.claims.iter().map(|(gpu, portion)| (gpus.of(gpu), portion.parts)).collect(),
            since: since.unwrap_or(StartedAt::LATEST),
            is_preemptible: reservation.is_preemptible(),
            is_leaving: reservation.stage == Stage::Ending || label.is_some_and(|label| label.is_leaving),
            until: if reservation.stage == Stage::Ending { Some(self.now) } else { until },
        }
    }

    fn waiter<'a>(
        &self,
        entry: &'a QueueEntry,
        gpus: &mut Numbering<'a>,
        patience: Duration,
    ) -> Option<schedule::WorldWaiter> {
        let (place, label) = (&entry.place, entry.label.as_ref());
        let terms = label.and_then(|label| label.terms.as_ref());
        let choices: Vec<_> = match label {
            Some(label) => {
                let listed = label.want.gpus.iter().take(MAX_GPUS).enumerate();
                listed.map(|(at, gpu)| self.choice(entry, label, (at, gpu), gpus.of(gpu), patience)).collect()
            }
            // It will put its label back once it is rung. Until then, nobody may take its turn.
            None if place.plans() && !place.is_bare() => {
                let whole = |(gpu, uuid): (usize, &&Uuid)| Choice::plain(gpu, self.capacity(uuid));
                gpus.list.iter().enumerate().map(whole).collect()
            }
            None => return None,
        };
        Some(schedule::WorldWaiter {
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
            // Version 0.1 waits for every earlier ticket, so none of those may wait for it.
            wants_arrival_order: !place.plans() || terms.is_some_and(|terms| terms.order == QueueOrder::Arrival),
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
        let is_passing = |report: &Obstacle| report.obstacle == ObstacleKind::Locked && !patience.is_zero();
        let outside = match self.outside(label, uuid) {
            Outside::Recent if self.obstacle(label, uuid).is_some_and(is_passing) => Outside::Clear,
            _ if !entry.place.plans() && self.is_blocked_by_its_own_account(entry, uuid) => Outside::Lasting,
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

    /// In version 0.1, the first waiter of each shape says what is in the way of them all.
    fn is_blocked_by_its_own_account(&self, entry: &QueueEntry, gpu: &Uuid) -> bool {
        let first = self.entries.iter().find(|other| other.is_awake && other.place.shape == entry.place.shape);
        let want = first.and_then(|first| first.label.as_ref()).map(|label| &label.want);
        want.is_some_and(|want| want.busy.contains(gpu) || want.locked.contains(gpu)) && self.taken(gpu) == 0
    }
}

impl QueueEntry {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.place.id, owner: self.owner }
    }

    pub fn priority(&self) -> i32 {
        self.label.as_ref().and_then(TicketLabel::priority_if_preemptible).unwrap_or(self.place.priority.0)
    }

    pub fn read(ledger: &Ledger, place: &Place) -> Result<Option<QueueEntry>> {
        let entry = |ticket: ledger::Ticket| QueueEntry {
            label: ledger.ticket_label(ticket.key()),
            owner: ticket.owner,
            is_awake: ticket.is_awake,
            place: ticket.place,
        };
        Ok(ledger.ticket(place)?.map(entry))
    }
}

impl Plan {
    /// The index of a waiter in the world.
    pub fn find(&self, job: JobKey) -> Option<usize> {
        self.world.waiters.iter().position(|waiter| (waiter.id, waiter.owner) == (job.id, job.owner))
    }
}

fn key(report: &Obstacle, rule: u64) -> (Uuid, Option<u64>) {
    (report.gpu.clone(), report.obstacle.depends_on_rule().then_some(rule))
}

/// At most how many waiters like this one could start, once the holders that are about to go, or can be made to, have gone.
fn could_start(label: &TicketLabel, parent: Option<&Holder>, reservations: &[Reservation]) -> usize {
    let staying =
        || reservations.iter().filter(|r| r.stage.patience().is_zero() && !r.is_preemptible()).map(|r| &r.holder);
    let fitting = label.want.gpus.iter().enumerate().map(|(at, gpu)| {
        let room = WHOLE.saturating_sub(ledger::taken(staying(), parent.map(Holder::key), gpu));
        label.parts(at).map_or(1, |parts| room / parts).min(room)
    });
    fitting.sum::<u64>() as usize / label.want.count.max(1)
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
