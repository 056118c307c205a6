//! Reads one queue from the lock folder: its waiters, its holders, and the obstacles that the waiters have found.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;

use super::planner::{self, Outside};
use crate::gpu::{Links, Uuid};
use crate::ledger::{
    self, Excess, Holder, Id, Ledger, Obstacle, ObstacleKind, Place, QueueEntry, Reservation, TicketLabel,
};
use crate::sys;
use crate::units::WHOLE;

pub struct Observation {
    pub now: Duration,
    /// In the order of their places.
    pub entries: Vec<QueueEntry>,
    /// Those that compete with them.
    pub reservations: Vec<Reservation>,
    /// The parent's part of each GPU, in a nested queue.
    pub(super) capacities: BTreeMap<Uuid, u64>,
    pub(super) served: BTreeMap<u32, Duration>,
    /// What is in the way outside gpulock: under one rule for busy, or under None for everyone.
    obstacles: HashMap<(Uuid, Option<u64>), Obstacle>,
    /// The GPUs that are still in the mask of a process whose hold has expired.
    pub(super) after_expired_hold: Vec<Uuid>,
    /// False if others would not have read our own label.
    pub is_in_sight: bool,
    pub links: Option<Rc<Links>>,
    /// How little one waiter likes each GPU. The others need not know, as any of them would serve it.
    pub loads: Option<(Id, BTreeMap<Uuid, u64>)>,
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
                None if is_needed => ledger.queue_entry(place)?,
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
            obstacles.extend(
                label.watch.obstacles.iter().map(|obstacle| (key(obstacle, label.want.rule), obstacle.clone())),
            );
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
        self.obstacles.retain(|(other, _), obstacle| other != gpu || obstacle.kind != ObstacleKind::Failing);
    }

    pub fn note_obstacle(&mut self, obstacle: &Obstacle, rule: u64) {
        // Two who see the same must agree on when it began.
        let known = self.obstacles.get(&key(obstacle, rule)).map_or(Duration::MAX, |known| known.lasting_from);
        self.obstacles.insert(
            key(obstacle, rule),
            Obstacle { lasting_from: obstacle.lasting_from.min(known), ..obstacle.clone() },
        );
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
        let applies = |obstacle: &&Obstacle| match obstacle.kind {
            ObstacleKind::Full => {
                parts().is_some_and(|parts| self.taken(gpu) + parts + obstacle.excess.total() > WHOLE)
            }
            _ => self.can_be_busy(gpu, parts().unwrap_or(WHOLE)),
        };
        find(None).or_else(|| find(Some(label.want.rule)).filter(applies))
    }

    pub(super) fn excess(&self, label: &TicketLabel, gpu: &Uuid) -> Excess {
        let find = || self.obstacles.get(&(gpu.clone(), Some(label.want.rule)));
        (label.share.is_some() && !self.obstacles.is_empty())
            .then(find)
            .flatten()
            .map(|it| it.excess)
            .unwrap_or_default()
    }

    /// The GPUs that a waiter has no hope of for now.
    pub fn lastingly_blocked(&self, label: &TicketLabel, wait: &planner::WaitVerdict) -> Vec<Uuid> {
        label
            .want
            .gpus
            .iter()
            .filter(|gpu| wait.is_over_cap || self.outside(label, gpu) == Outside::Lasting)
            .cloned()
            .collect()
    }

    pub(super) fn outside(&self, label: &TicketLabel, gpu: &Uuid) -> Outside {
        let parts = || label.want.gpus.iter().position(|other| other == gpu).and_then(|at| label.parts(at));
        match self.obstacle(label, gpu) {
            // There will be room once the shares that are there have ended.
            Some(obstacle)
                if obstacle.kind == ObstacleKind::Full && parts() <= WHOLE.checked_sub(obstacle.excess.other) =>
            {
                Outside::Clear
            }
            Some(obstacle) if self.now < obstacle.lasting_from => Outside::Recent,
            Some(_) => Outside::Lasting,
            None => Outside::Clear,
        }
    }
}

fn key(obstacle: &Obstacle, rule: u64) -> (Uuid, Option<u64>) {
    (obstacle.gpu.clone(), obstacle.kind.depends_on_rule().then_some(rule))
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
