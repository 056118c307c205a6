//! Finds the obstacles in our way: outside use, a plain flock(1), or a failing card.
//!
//! This is what our own process finds. What other waiters have found comes from their labels, in an `Observation`.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::driver_reader::DriverReader;
use super::memory::GpuUse;
use super::pool::Candidate;
use super::scope::Scope;
use super::waiter::Waiter;
use super::{OutsideUse, Request, Requester};
use crate::config::Config;
use crate::gpu::{Detail, Driver, Gpu, Links, Usage, Uuid};
use crate::ledger::{self, Id, Kind, LockMode, Obstacle, ObstacleKind, SHORT_STEP, TicketLabel};
use crate::plan::Observation;
use crate::sys;
use crate::units::{MIB, WHOLE};

/// Use that a waiter finds may only be the last job's memory, which is freed late. So for this long, no waiter loses
/// its turn because of that use.
const DRAINING: Duration = Duration::from_secs(2);
/// The rule id of a request for which no use makes a GPU busy.
const IGNORES_USE: u64 = 0;

/// Asks the driver and tests locks for one request, and remembers the obstacles from one attempt to the next.
pub struct ObstacleFinder<'a> {
    config: &'a Config,
    request: &'a Request,
    /// The process that a hold is for. Its own use makes no GPU busy.
    excused: Option<i32>,
    pub reader: DriverReader<'a>,
    /// The GPUs that the excused process already uses.
    pub preferred: Vec<Uuid>,
    found: BTreeMap<Uuid, KnownObstacle>,
    /// When the driver answered for each GPU in the present attempt, as uptime.
    answered_at: BTreeMap<Uuid, Duration>,
    /// Cost of each GPU, for a request that accepts outside use. The lowest wins.
    costs: BTreeMap<Uuid, u64>,
    links: Option<Rc<Links>>,
    /// From the driver's last answer: whether GPUs can safely be named by number.
    pub indices_are_stable: bool,
}

struct KnownObstacle {
    obstacle: Obstacle,
    /// When we first saw it.
    since: Instant,
}

impl KnownObstacle {
    fn is_lock(&self) -> bool {
        self.obstacle.kind == ObstacleKind::Locked
    }

    /// A lock this new is most likely that of a rival, which is about to publish its claim.
    fn is_new_lock(&self) -> bool {
        self.is_lock() && self.since.elapsed() < SHORT_STEP
    }

    /// Returns false if the obstacle has gone, or a reservation now explains it. This does not ask the driver.
    fn recheck(&mut self, scope: &Scope, seen: &Observation, gpu: &Uuid) -> bool {
        let Some(candidate) = scope.pool.find(gpu) else { return false };
        match self.obstacle.kind {
            ObstacleKind::Busy => seen.can_be_busy(gpu, candidate.portion.parts),
            ObstacleKind::Full | ObstacleKind::Failing => true,
            ObstacleKind::Locked => {
                let taken = seen.taken(gpu);
                let has_room = taken + candidate.portion.parts <= candidate.capacity;
                let is_locked =
                    has_room && scope.ledger.is_locked(scope.parent_id(), gpu, LockMode::for_parts_taken(taken));
                // Finding who has the lock is slow. Most locks are gone or explained while they are still new.
                if is_locked && !self.is_new_lock() && self.obstacle.is_lock_of_unknown_process() {
                    let by = scope.ledger.locked_gpus(&[gpu]).pop().and_then(|(_, pid)| pid);
                    self.obstacle = Obstacle::locked(gpu, by, self.obstacle.lasting_from);
                }
                is_locked
            }
        }
    }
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
        let preferred = match excused {
            Some(pid) => gpus_used_by(pid, &mut driver, gpus)?,
            None => Vec::new(),
        };
        Ok(ObstacleFinder {
            config,
            request,
            excused,
            reader: DriverReader::new(config, driver),
            preferred,
            found: BTreeMap::new(),
            answered_at: BTreeMap::new(),
            costs: BTreeMap::new(),
            links: None,
            indices_are_stable: true,
        })
    }

    fn avoids_use(&self, scope: &Scope) -> bool {
        self.request.outside_use == OutsideUse::Avoided && scope.parent.is_none()
    }

    /// Whether the driver could tell us anything useful about a GPU in our pool, apart from that it works.
    pub fn could_matter(&self, scope: &Scope, seen: &Observation, gpu: &Uuid) -> bool {
        if scope.parent.is_some() {
            return false;
        }
        let Some(candidate) = scope.pool.find(gpu) else { return false };
        if candidate.portion.shared {
            // A share must ask even about a full GPU. Otherwise it might keep the GPU, or have jobs ended, in vain.
            seen.holders_of(gpu).all(|r| r.gives_way() || r.holder.claims[gpu].shared)
        } else {
            seen.can_be_busy(gpu, WHOLE)
        }
    }

    /// Whether we must ask the driver about all our GPUs in order to choose the best ones.
    pub fn must_compare_all(&self) -> bool {
        let chooses_by_cost = self.request.outside_use != OutsideUse::Avoided && self.request.devices.is_empty();
        chooses_by_cost || self.links.as_ref().is_some_and(|links| links.has_nvlinks())
    }

    /// A number that is equal for two waiters that judge outside use alike.
    pub fn rule_id(&self, scope: &Scope) -> u64 {
        if scope.parent.is_some() {
            return IGNORES_USE;
        }
        let usual = ledger::busy_rule_id(&self.config.busy, self.excused);
        match self.request.outside_use {
            OutsideUse::Avoided => usual,
            OutsideUse::Fitted => ledger::fingerprint(&usual),
            OutsideUse::Ignored => IGNORES_USE,
        }
    }

    /// Reads the links between the GPUs, unless they are known or cannot matter. Returns whether it read them.
    pub fn learn_links(&mut self, scope: &Scope) -> bool {
        if self.links.is_some() || !self.request.devices.is_empty() || self.config.source.is_simulated() {
            return false;
        }
        let cards = Gpu::cards(&scope.gpus);
        self.links = Some(Rc::new(scope.ledger.links(&cards, || self.reader.driver.links())));
        true
    }

    /// Forgets the driver's answers, and each obstacle that has gone or that a reservation now explains.
    pub fn begin_attempt(&mut self, scope: &Scope, seen: &Observation) {
        self.answered_at.clear();
        self.found.retain(|gpu, known| known.recheck(scope, seen, gpu));
    }

    /// Adds our findings to an observation. They replace what other waiters have published.
    pub fn add_findings(&self, scope: &Scope, seen: &mut Observation, me: Id) {
        let rule = self.rule_id(scope);
        seen.links = self.links.clone();
        seen.costs = Some((me, self.costs.clone()));
        for gpu in self.answered_at.keys().filter(|gpu| !self.found.contains_key(gpu)) {
            seen.note_clear(gpu, rule);
        }
        for known in self.found.values() {
            seen.note_obstacle(&known.obstacle, rule);
        }
    }

    /// The GPUs that this attempt has yet to ask the driver about: from `gpus`, and from those that we poll.
    pub fn unasked(&self, gpus: &[&Uuid]) -> Vec<Uuid> {
        let polled = self.found.iter().filter(|(_, known)| !known.is_lock()).map(|(gpu, _)| gpu);
        let all: BTreeSet<_> = gpus.iter().copied().chain(polled).collect();
        all.into_iter().filter(|gpu| !self.answered_at.contains_key(gpu)).cloned().collect()
    }

    /// The age of the driver's oldest answer about these GPUs.
    pub fn age_of_answers<'g>(&self, gpus: impl Iterator<Item = &'g Uuid>) -> Duration {
        let oldest = gpus.filter_map(|gpu| self.answered_at.get(gpu).copied()).min();
        sys::uptime().saturating_sub(oldest.unwrap_or_default())
    }

    /// Reads GPU use from the driver, and notes the obstacles (guarantee 11).
    ///
    /// Returns false if the driver was in trouble. The attempt must then begin again.
    pub fn ask_driver(
        &mut self,
        gpus: Vec<Uuid>,
        scope: &Scope,
        seen: &Observation,
        waiter: &mut Waiter,
    ) -> Result<bool> {
        let Some(reading) = self.reader.read(&gpus, waiter)? else { return Ok(false) };
        self.indices_are_stable = reading.indices_are_stable;
        let lasting_from = reading.taken + if waiter.is_queued() { DRAINING } else { Duration::ZERO };
        for (gpu, usage) in gpus.into_iter().zip(reading.usage) {
            let obstacle = match usage {
                Ok(usage) => scope.pool.find(&gpu).and_then(|it| self.judge_use(scope, seen, it, &usage, lasting_from)),
                Err(why) => {
                    // A new helper starts the driver's library afresh, which may fix the error.
                    self.reader.driver.stop_helper();
                    Some(Obstacle::failing(&gpu, &why, lasting_from))
                }
            };
            match obstacle {
                Some(obstacle) => self.note(obstacle),
                // The driver knows nothing of locks, so a lock stays.
                None => self.found.retain(|other, known| *other != gpu || known.is_lock()),
            }
            self.answered_at.insert(gpu, reading.taken);
        }
        Ok(true)
    }

    /// Returns the obstacle that one GPU's use is for us, if any. It also notes the GPU's cost.
    fn judge_use(
        &mut self,
        scope: &Scope,
        seen: &Observation,
        candidate: &Candidate,
        usage: &Usage,
        lasting_from: Duration,
    ) -> Option<Obstacle> {
        let gpu = &candidate.uuid;
        let portion = candidate.portion;
        let gpu_use =
            GpuUse { ledger: &scope.ledger, seen, gpu, usage, rule: &self.config.busy, excused: self.excused };
        let why_busy = if seen.can_be_busy(gpu, portion.parts) { gpu_use.why_busy_without_jobs() } else { None };
        if self.avoids_use(scope)
            && let Some(why) = &why_busy
        {
            return Some(Obstacle::busy(gpu, why, lasting_from));
        }
        // A nested run divides what its parent has, whatever the use.
        if scope.parent.is_some() {
            return None;
        }

        // Only a share has to fit into the memory that is left.
        let total_bytes = candidate.gpu.memory.filter(|_| portion.shared);
        let excess = total_bytes.map(|total| gpu_use.excess(total)).unwrap_or_default();
        let room = WHOLE.saturating_sub(seen.taken(gpu) + excess.total());
        let room_bytes = (u128::from(room) * u128::from(total_bytes.unwrap_or(0)) / u128::from(WHOLE)) as u64;
        let free_bytes = if portion.shared {
            room_bytes
        } else {
            candidate.gpu.memory.unwrap_or(0).saturating_sub(usage.live_memory().unwrap_or(0))
        };
        let is_in_use = why_busy.is_some() || room < portion.parts || excess.other > 0;
        let cost = self.cost(scope, gpu, free_bytes, is_in_use);
        self.costs.insert(gpu.clone(), cost);

        if excess.total() == 0 || self.request.outside_use == OutsideUse::Ignored {
            return None;
        }
        let why = format!("short of memory, with {} MiB neither in use nor promised", room_bytes / MIB);
        Some(Obstacle { gpu: gpu.clone(), kind: ObstacleKind::Full, why, excess, lasting_from })
    }

    /// A GPU's cost, by its free memory or by the order that the user gave. The lowest wins.
    fn cost(&self, scope: &Scope, gpu: &Uuid, free_bytes: u64, is_in_use: bool) -> u64 {
        let has_listed_gpus = !self.request.devices.is_empty();
        match self.request.outside_use {
            OutsideUse::Fitted if has_listed_gpus => {
                scope.pool.candidates.iter().position(|candidate| candidate.uuid == *gpu).unwrap_or(0) as u64
            }
            OutsideUse::Fitted => u64::MAX - free_bytes,
            OutsideUse::Ignored if is_in_use && !has_listed_gpus => u64::MAX - free_bytes,
            OutsideUse::Ignored | OutsideUse::Avoided => 0,
        }
    }

    /// Tests whether a plain flock(1) has any of these GPUs. Returns whether it found a new lock.
    pub fn find_locks(&mut self, scope: &Scope, gpus: &[&Uuid]) -> bool {
        let is_newly_locked = |gpu: &&Uuid| {
            !self.found.contains_key(gpu) && scope.ledger.is_locked(scope.parent_id(), gpu, LockMode::Exclusive)
        };
        let locked: Vec<_> = gpus.iter().copied().filter(is_newly_locked).collect();
        for gpu in &locked {
            self.note_locked(gpu);
        }
        !locked.is_empty()
    }

    pub fn note_locked(&mut self, gpu: &Uuid) {
        self.note(Obstacle::locked(gpu, None, sys::uptime() + SHORT_STEP));
    }

    /// Remembers an obstacle. If the GPU had one of the same kind already, the older times stay.
    fn note(&mut self, obstacle: Obstacle) {
        match self.found.get_mut(&obstacle.gpu) {
            Some(known) if known.obstacle.kind == obstacle.kind => {
                known.obstacle = Obstacle { lasting_from: known.obstacle.lasting_from, ..obstacle };
            }
            _ => {
                self.found.insert(obstacle.gpu.clone(), KnownObstacle { obstacle, since: Instant::now() });
            }
        }
    }

    /// Whether some lock is so new that it is most likely that of a rival, which is about to publish its claim.
    pub fn has_new_lock(&self) -> bool {
        self.found.values().any(KnownObstacle::is_new_lock)
    }

    /// Removes and returns a card that has given errors for `driver_timeout`, with its error.
    pub fn take_broken_card(&mut self) -> Option<(Uuid, String)> {
        let is_broken = |known: &KnownObstacle| {
            known.obstacle.kind == ObstacleKind::Failing && known.since.elapsed() >= self.config.driver_timeout
        };
        let gpu = self.found.iter().find(|(_, known)| is_broken(known))?.0.clone();
        let error = self.found.remove(&gpu)?.obstacle.driver_error().to_owned();
        Some((gpu, error))
    }

    /// Returns the obstacles that we will publish, and poll for everyone.
    ///
    /// It forgets those that another waiter polls, so that few processes ask the driver.
    pub fn select_to_publish(&mut self, seen: &Observation, waiter: &Waiter) -> Vec<Obstacle> {
        self.found.retain(|_, known| {
            let blocks_us = seen.obstacle(&waiter.label, &known.obstacle.gpu).is_some();
            blocks_us && seen.others_read_our_label && !is_left_to_another(&known.obstacle, seen, waiter)
        });
        self.found.values().filter(|known| !known.is_new_lock()).map(|known| known.obstacle.clone()).collect()
    }
}

/// Those of `gpus` that a process already uses.
fn gpus_used_by(pid: i32, driver: &mut Driver, gpus: Vec<Uuid>) -> Result<Vec<Uuid>> {
    let usages = driver.read(&gpus, Detail::Busy, &mut || Ok(()))?.usage;
    let has_process = |usage: &Usage| usage.processes.iter().any(|client| client.pid == pid);
    let used = gpus.into_iter().zip(usages).filter(|(_, usage)| usage.as_ref().is_ok_and(has_process));
    Ok(used.map(|(gpu, _)| gpu).collect())
}

/// Whether another waiter polls this obstacle for us. If two waiters poll the same obstacle, the later one stops.
fn is_left_to_another(obstacle: &Obstacle, seen: &Observation, waiter: &Waiter) -> bool {
    let lists_obstacle = |label: &TicketLabel| {
        let has_our_rule = !obstacle.kind.depends_on_rule() || label.want.rule == waiter.label.want.rule;
        has_our_rule && label.state.found_obstacles().any(|it| it.gpu == obstacle.gpu && it.kind == obstacle.kind)
    };
    let we_poll_it = lists_obstacle(&waiter.label);
    seen.entries.iter().any(|entry| {
        entry.is_awake
            && (entry.place < waiter.place || !we_poll_it)
            && entry.label.as_ref().is_some_and(lists_obstacle)
    })
}
