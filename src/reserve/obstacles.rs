//! What this process has itself found in the way outside gpulock: busy GPUs, failing cards, and plain flock(1).

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::pool::Candidate;
use super::scope::Scope;
use super::waiter::Waiter;
use super::{OutsideUse, Request, Requester, memory};
use crate::config::Config;
use crate::exit::Stop;
use crate::gpu::{Detail, Driver, DriverError, Links, Reading, Usage, Uuid};
use crate::ledger::{self, Id, Kind, LockMode, Obstacle, ObstacleKind, SHORT_STEP, STALE};
use crate::plan::Observation;
use crate::plan::reason::DRIVER_TROUBLE;
use crate::sys;
use crate::units::{MIB, WHOLE};

/// The longest pause between two looks at something that sends no event.
pub const POLL: Duration = Duration::from_millis(400);
/// Use that a waiter finds may be the last job's memory being freed late. For this long, it costs no waiter its rights.
const DRAINING: Duration = Duration::from_secs(2);
/// The rule of a request that no use makes a GPU busy for.
const IGNORES_USE: u64 = 0;

pub struct ObstacleFinder<'a> {
    config: &'a Config,
    request: &'a Request,
    /// The process to be held for, whose own use makes no GPU busy.
    excused: Option<i32>,
    pub driver: Driver,
    /// The GPUs that it is on already.
    pub preferred: Vec<Uuid>,
    /// Each with when we first saw it.
    found: BTreeMap<Uuid, (Obstacle, Instant)>,
    /// When the driver answered for each GPU, in the present attempt.
    asked: BTreeMap<Uuid, Duration>,
    /// How little we like each GPU, where that goes by its memory.
    loads: BTreeMap<Uuid, u64>,
    links: Option<Rc<Links>>,
    failing_since: Option<Instant>,
    is_slow: bool,
    pub indices_are_stable: bool,
}

impl<'a> ObstacleFinder<'a> {
    /// `gpus` are all that the request could ever use.
    pub fn new(
        config: &'a Config,
        request: &'a Request,
        requester: &Requester,
        mut driver: Driver,
        gpus: Vec<Uuid>,
    ) -> Result<ObstacleFinder<'a>> {
        let excused = (requester.kind == Kind::Hold).then_some(requester.job.pid);
        let mut preferred = Vec::new();
        if excused.is_some() {
            let usage = driver.read(&gpus, Detail::Busy, &mut || Ok(()))?.usage;
            let is_on = |usage: &Usage| usage.processes.iter().any(|client| Some(client.pid) == excused);
            preferred.extend(gpus.into_iter().zip(usage).filter(|(_, on)| on.as_ref().is_ok_and(is_on)).map(|it| it.0));
        }
        let (found, asked, loads, links, failing_since, is_slow) = Default::default();
        Ok(ObstacleFinder {
            config,
            request,
            excused,
            driver,
            preferred,
            found,
            asked,
            loads,
            links,
            failing_since,
            is_slow,
            indices_are_stable: true,
        })
    }

    fn avoids_use(&self, scope: &Scope) -> bool {
        self.request.outside_use == OutsideUse::Avoided && scope.parent.is_none()
    }

    /// Whether the driver could tell us anything that matters of a GPU in our pool, other than that it works.
    pub fn could_matter(&self, scope: &Scope, seen: &Observation, gpu: &Uuid) -> bool {
        // A share needs to know even of a full GPU, or it might keep it, or have jobs on it ended, in vain.
        let has_no_whole_job = || seen.holders_of(gpu).all(|r| r.is_preemptible() || r.holder.claims[gpu].shared);
        let matters =
            |it: &Candidate| if it.portion.shared { has_no_whole_job() } else { seen.can_be_busy(gpu, WHOLE) };
        scope.parent.is_none() && scope.pool.find(gpu).is_some_and(matters)
    }

    /// Whether the best GPUs can be told only by asking about them all.
    pub fn compares_all(&self) -> bool {
        let is_by_load = self.request.outside_use != OutsideUse::Avoided && self.request.devices.is_empty();
        is_by_load || self.links.as_ref().is_some_and(|links| links.has_nvlinks())
    }

    pub fn rule(&self, scope: &Scope) -> u64 {
        let usual = ledger::busy_rule_id(&self.config.busy, self.excused);
        match self.request.outside_use {
            _ if scope.parent.is_some() => IGNORES_USE,
            OutsideUse::Avoided => usual,
            OutsideUse::Fitted => ledger::fingerprint(&usual),
            OutsideUse::Ignored => IGNORES_USE,
        }
    }

    /// Learns how the GPUs are wired, unless that is done or cannot matter. Returns whether it did.
    pub fn learn_links(&mut self, scope: &Scope) -> bool {
        if self.links.is_some() || !self.request.devices.is_empty() || self.config.source.is_simulated() {
            return false;
        }
        let cards: Vec<_> = scope.gpus.iter().filter_map(|gpu| gpu.card_uuid.clone()).collect();
        self.links = Some(Rc::new(scope.ledger.links(&cards, || self.driver.links())));
        true
    }

    /// Begins an attempt: forgets the driver's answers, and all that a reservation now explains.
    pub fn begin(&mut self, scope: &Scope, seen: &Observation) {
        self.asked.clear();
        self.found.retain(|gpu, (obstacle, since)| {
            let Some(candidate) = scope.pool.find(gpu) else { return false };
            let taken = seen.taken(gpu);
            match obstacle.kind {
                ObstacleKind::Busy => seen.can_be_busy(gpu, candidate.portion.parts),
                ObstacleKind::Full | ObstacleKind::Failing => true,
                ObstacleKind::Locked => {
                    let has_room = taken + candidate.portion.parts <= candidate.capacity;
                    let is_locked = has_room && scope.ledger.is_locked(scope.parent_id(), gpu, LockMode::beside(taken));
                    // Finding who has it is slow, and most locks are gone or explained before this.
                    if is_locked && since.elapsed() >= SHORT_STEP && !obstacle.why.contains("pid") {
                        let by = scope.ledger.locked(&[gpu]).pop().and_then(|(_, pid)| pid);
                        *obstacle = Obstacle::locked(gpu, by, obstacle.lasting_from);
                    }
                    is_locked
                }
            }
        });
    }

    /// Lays our findings over what others have reported.
    pub fn correct(&self, scope: &Scope, seen: &mut Observation, me: Id) {
        let rule = self.rule(scope);
        (seen.links, seen.loads) = (self.links.clone(), Some((me, self.loads.clone())));
        self.asked.keys().filter(|gpu| !self.found.contains_key(gpu)).for_each(|gpu| seen.note_clear(gpu, rule));
        self.found.values().for_each(|(obstacle, _)| seen.note_obstacle(obstacle, rule));
    }

    /// Those of the GPUs, and of the ones that we are watching, that this attempt has not asked about.
    pub fn unasked<'g>(&'g self, gpus: impl Iterator<Item = &'g Uuid>) -> Vec<Uuid> {
        let watched = self.found.iter().filter(|(_, (obstacle, _))| obstacle.kind != ObstacleKind::Locked);
        let all = gpus.chain(watched.map(|(gpu, _)| gpu)).filter(|gpu| !self.asked.contains_key(gpu));
        all.cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// How long ago the driver was last right about all of these.
    pub fn age_of_answers<'g>(&self, gpus: impl Iterator<Item = &'g Uuid>) -> Duration {
        sys::uptime().saturating_sub(gpus.filter_map(|gpu| self.asked.get(gpu).copied()).min().unwrap_or_default())
    }

    /// Guarantee 11. Returns false if the driver was in trouble, in which case the attempt must begin again.
    pub fn ask(&mut self, gpus: Vec<Uuid>, scope: &Scope, seen: &Observation, waiter: &mut Waiter) -> Result<bool> {
        let Some(reading) = self.read_patiently(&gpus, waiter)? else { return Ok(false) };
        self.indices_are_stable = reading.indices_are_stable;
        let lasting_from = reading.taken + if waiter.is_queued() { DRAINING } else { Duration::ZERO };
        for (gpu, usage) in gpus.into_iter().zip(reading.usage) {
            let obstacle = match usage {
                Ok(usage) => scope.pool.find(&gpu).and_then(|it| self.judge(scope, seen, it, &usage, lasting_from)),
                Err(why) => {
                    // A fresh start may fix it.
                    self.driver.stop_helper();
                    Some(Obstacle::failing(&gpu, &why, lasting_from))
                }
            };
            match obstacle {
                Some(obstacle) => self.note(obstacle),
                None => {
                    self.found.retain(|other, (obstacle, _)| *other != gpu || obstacle.kind == ObstacleKind::Locked)
                }
            }
            self.asked.insert(gpu, reading.taken);
        }
        Ok(true)
    }

    /// What one GPU's use puts in our way. It also notes how much we like the GPU.
    fn judge(
        &mut self,
        scope: &Scope,
        seen: &Observation,
        it: &Candidate,
        usage: &Usage,
        lasting_from: Duration,
    ) -> Option<Obstacle> {
        let (gpu, rule, taken) = (&it.uuid, &self.config.busy, seen.taken(&it.uuid));
        let find_use = || memory::busy_without_jobs(&scope.ledger, seen, gpu, usage, rule, self.excused);
        let busy = seen.can_be_busy(gpu, it.portion.parts).then(find_use).flatten();
        if let Some(why) = busy.as_ref().filter(|_| self.avoids_use(scope)) {
            return Some(Obstacle::busy(gpu, why, lasting_from));
        }
        // A nested run divides what its parent has, whatever is in it.
        if scope.parent.is_some() {
            return None;
        }
        let total = it.gpu.memory.filter(|_| it.portion.shared);
        let measure = |total| memory::excess(&scope.ledger, seen, (gpu, total), usage, rule, self.excused);
        let excess = total.map(measure).unwrap_or_default();
        let room = WHOLE.saturating_sub(taken + excess.total());
        let free = (u128::from(room) * u128::from(total.unwrap_or(0)) / u128::from(WHOLE)) as u64;

        let lacks_room = room < it.portion.parts;
        let position = || scope.pool.candidates.iter().position(|other| other.uuid == *gpu).unwrap_or(0) as u64;
        let emptiness = if it.portion.shared {
            free
        } else {
            it.gpu.memory.unwrap_or(0).saturating_sub(usage.live_memory().unwrap_or(0))
        };
        let load = match (self.request.outside_use, self.request.devices.is_empty()) {
            (OutsideUse::Fitted, false) => position(),
            (OutsideUse::Fitted, true) => u64::MAX - emptiness,
            (OutsideUse::Ignored, true) if busy.is_some() || lacks_room || excess.other > 0 => u64::MAX - emptiness,
            _ => 0,
        };
        self.loads.insert(gpu.clone(), load);
        let why = format!("short of memory, with {} MiB neither in use nor promised", free / MIB);
        (excess.total() > 0 && self.request.outside_use != OutsideUse::Ignored).then(|| Obstacle {
            gpu: gpu.clone(),
            kind: ObstacleKind::Full,
            why,
            excess,
            lasting_from,
        })
    }

    /// A waiter waits out a driver that fails for less than `driver_timeout`, and keeps its turn meanwhile.
    /// While a call hangs it gives no heartbeat, so if the trouble is its own, the others soon pass it.
    fn read_patiently(&mut self, gpus: &[Uuid], waiter: &mut Waiter) -> Result<Option<Reading>> {
        if !waiter.is_queued() {
            return self.driver.read(gpus, Detail::Busy, &mut || waiter.check()).map(Some);
        }
        let start = Instant::now();
        let is_late = || start.elapsed() >= STALE - Duration::from_secs(1);
        let in_trouble = |waiter: &mut Waiter| {
            waiter.note_driver_trouble(true);
            let why =
                if self.config.flags.quiet { String::new() } else { format!("gave up waiting: {DRIVER_TROUBLE}") };
            if waiter.is_overdue() {
                Err(Stop::With(waiter.request.refusal_status, why).into())
            } else {
                waiter.check()
            }
        };
        waiter.beat();
        let reading =
            self.driver.read(gpus, Detail::Busy, &mut || if is_late() { in_trouble(waiter) } else { waiter.check() });
        waiter.beat();
        let failing_since = self.failing_since.take().unwrap_or(start);
        match reading {
            Err(error) if error.is::<DriverError>() && failing_since.elapsed() < self.config.driver_timeout => {
                self.failing_since = Some(failing_since);
                in_trouble(waiter).and_then(|()| waiter.pause(POLL)).map(|()| None)
            }
            // Those ahead of us may have hung too, and need a moment to be back. One that is always slow waits only once.
            Ok(_) if is_late() && !std::mem::replace(&mut self.is_slow, true) => {
                waiter.note_driver_trouble(false);
                waiter.pause(POLL).map(|()| None)
            }
            reading => reading.map(Some),
        }
    }

    /// For a waiter that has nothing to ask. One whose driver is slow keeps it, or it would miss its next turn too.
    pub fn rest(&mut self) {
        if !self.is_slow {
            self.driver.stop_helper();
        }
    }

    /// Looks whether plain flock(1) has any of these GPUs. Returns whether that is news.
    pub fn find_locks<'g>(&mut self, scope: &Scope, gpus: impl Iterator<Item = &'g Uuid>) -> bool {
        let is_new = |gpu: &&Uuid| !self.found.contains_key(gpu);
        let is_locked = |gpu: &&Uuid| scope.ledger.is_locked(scope.parent_id(), gpu, LockMode::Exclusive);
        let locked: Vec<_> = gpus.filter(is_new).filter(is_locked).collect();
        locked.iter().for_each(|gpu| self.note_locked(gpu));
        !locked.is_empty()
    }

    pub fn note_locked(&mut self, gpu: &Uuid) {
        self.note(Obstacle::locked(gpu, None, sys::uptime() + SHORT_STEP));
    }

    fn note(&mut self, obstacle: Obstacle) {
        match self.found.get_mut(&obstacle.gpu) {
            Some((known, _)) if known.kind == obstacle.kind => {
                *known = Obstacle { lasting_from: known.lasting_from, ..obstacle }
            }
            _ => _ = self.found.insert(obstacle.gpu.clone(), (obstacle, Instant::now())),
        }
    }

    /// Whether some lock is most likely a rival's, who is about to publish its claim.
    pub fn has_new_lock(&self) -> bool {
        self.found
            .values()
            .any(|(obstacle, since)| obstacle.kind == ObstacleKind::Locked && since.elapsed() < SHORT_STEP)
    }

    /// A card that has given errors for `driver_timeout`, and what they are.
    pub fn take_broken_card(&mut self) -> Option<(Uuid, String)> {
        let is_broken = |_: &Uuid, (obstacle, since): &mut (Obstacle, Instant)| {
            obstacle.kind == ObstacleKind::Failing && since.elapsed() >= self.config.driver_timeout
        };
        let gpu = self.found.iter_mut().find_map(|(gpu, found)| is_broken(gpu, found).then(|| gpu.clone()))?;
        self.found.remove(&gpu).map(|(obstacle, _)| (gpu, obstacle.why.replacen("unavailable, ", "", 1)))
    }

    /// What we shall watch for everyone. What another waiter watches is left to that one, so that few ask the driver.
    pub fn select_to_publish(&mut self, seen: &Observation, waiter: &Waiter) -> Vec<Obstacle> {
        let has = |label: &ledger::TicketLabel, obstacle: &Obstacle| {
            let has_same_rule = !obstacle.kind.depends_on_rule() || label.want.rule == waiter.label.want.rule;
            has_same_rule && label.watch.obstacles.iter().any(|it| (&it.gpu, it.kind) == (&obstacle.gpu, obstacle.kind))
        };
        self.found.retain(|_, (obstacle, _)| {
            // Of two that watch the same, the later one stops.
            let mut others = seen
                .entries
                .iter()
                .filter(|it| it.is_awake && (it.place < waiter.place || !has(&waiter.label, obstacle)));
            let hinders_us = seen.obstacle(&waiter.label, &obstacle.gpu).is_some();
            hinders_us
                && seen.is_in_sight
                && !others.any(|entry| entry.label.as_ref().is_some_and(|label| has(label, obstacle)))
        });
        let is_sure = |(obstacle, since): &&(Obstacle, Instant)| {
            obstacle.kind != ObstacleKind::Locked || since.elapsed() >= SHORT_STEP
        };
        self.found.values().filter(is_sure).map(|(obstacle, _)| obstacle.clone()).collect()
    }
}
