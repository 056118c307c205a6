//! One try at getting the GPUs: see who holds them, ask the driver, place, and claim.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use super::placement::{self, Outside, Slot};
use super::pool::Pool;
use super::{Errand, Outcome};
use crate::gpu::{Detail, Driver, Meanwhile, Uuid};
use crate::ledger::{
    self, Attempt, Bid, DRIVER_STEP, Holder, Id, Kind, Ledger, LockMode, Reservation, ReservationLabel, SHORT_STEP,
    Want,
};
use crate::sys;
use crate::sys::fork::Helper;

/// A reading this old, as after Ctrl-Z, no longer shows that a GPU is clear.
const READING_LIFE: Duration = Duration::from_secs(1);

/// A card that gives errors for this long is broken. Until then it is only busy.
const AILING: Duration = Duration::from_secs(5);

pub struct Search<'a> {
    errand: &'a Errand<'a>,
    ledger: &'a Ledger,
    pool: &'a Pool,
    parent: Option<&'a Holder>,
    driver: &'a mut Driver,
    /// The id for the next claim.
    pub id: Id,
    /// The GPUs that the process to be held for is on already.
    own: Vec<Uuid>,
    /// Since when each card has been giving errors.
    ailing: BTreeMap<Uuid, Instant>,
    /// Since when each lock has been held with no claim to explain it, and what waits for its end.
    strange_locks: BTreeMap<Uuid, (Instant, Option<(LockMode, Helper)>)>,
}

pub enum Found {
    Done(Outcome),
    Blocked(Obstacles),
    /// We ran into a rival in mid-step. Try again in a moment.
    Collided,
}

pub struct Obstacles {
    pub slots: Vec<Slot>,
    /// Those on our pool.
    pub reservations: Vec<Reservation>,
    /// How long to bear with obstacles that are about to go, even when told not to wait.
    pub patience: Duration,
}

pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<'a> Search<'a> {
    pub fn new(
        errand: &'a Errand,
        ledger: &'a Ledger,
        pool: &'a Pool,
        parent: Option<&'a Holder>,
        driver: &'a mut Driver,
    ) -> Result<Search<'a>> {
        let mut own = Vec::new();
        if errand.applicant.kind == Kind::Hold {
            let gpus: Vec<_> = pool.candidates.iter().map(|candidate| candidate.uuid.clone()).collect();
            let usage = driver.read(&gpus, Detail::Busy, &mut || Ok(()))?.usage;
            let is_on =
                |usage: &crate::gpu::Usage| usage.processes.iter().any(|client| client.pid == errand.applicant.job.pid);
            own.extend(
                gpus.into_iter().zip(usage).filter(|(_, usage)| usage.as_ref().is_ok_and(is_on)).map(|(gpu, _)| gpu),
            );
        }
        Ok(Search {
            errand,
            ledger,
            pool,
            parent,
            driver,
            id: Id::new()?,
            own,
            ailing: BTreeMap::new(),
            strange_locks: BTreeMap::new(),
        })
    }

    pub fn driver(&mut self) -> &mut Driver {
        self.driver
    }

    fn minds_outside_use(&self) -> bool {
        !self.errand.request.ignore_busy && self.parent.is_none()
    }

    /// Equal for two requests that would call the same GPUs busy.
    pub fn rule(&self) -> u64 {
        let excused = (!self.own.is_empty()).then_some(self.errand.applicant.job.pid);
        fingerprint(self.minds_outside_use().then_some((&self.errand.config.busy, excused)))
    }

    fn parent_id(&self) -> Option<Id> {
        self.parent.map(|parent| parent.id)
    }

    pub fn slots(&self, holders: &[Holder]) -> Vec<Slot> {
        (self.pool.candidates.iter())
            .map(|candidate| Slot {
                gpu: candidate.uuid.clone(),
                capacity: candidate.capacity,
                need: candidate.portion.parts,
                taken: ledger::taken(holders, self.parent_id(), &candidate.uuid),
                locked: false,
                preferred: self.own.contains(&candidate.uuid),
                outside: Outside::Unasked,
            })
            .collect()
    }

    pub fn attempt(&mut self, ahead: &[&Want], meanwhile: Meanwhile) -> Result<Found> {
        let holders = self.ledger.holders()?;
        let mut slots = self.slots(&holders);
        let strangers = std::mem::take(&mut self.strange_locks);
        let mut retried = BTreeMap::new();
        for (gpu, (since, sentry)) in strangers {
            match (slots.iter_mut().find(|slot| slot.gpu == gpu), sentry) {
                (Some(slot), Some((mode, sentry)))
                    if mode == lock_mode(slot) && !sentry.has_reply_by(Instant::now()) =>
                {
                    slot.locked = true;
                    self.strange_locks.insert(gpu, (since, Some((mode, sentry))));
                }
                (_, None) => drop(retried.insert(gpu, since)),
                _ => {}
            }
        }

        // The driver is asked before any lock is taken, and only about GPUs that matter.
        let (mut indices_are_stable, mut asked_at) = (true, sys::uptime());
        loop {
            let chosen = placement::choose(
                &slots,
                self.pool.count,
                &placement::kept(ahead.iter().copied(), self.rule(), &slots),
            );
            let matters = |i: &usize| match &chosen {
                Some(chosen) => chosen.contains(i),
                None => self.minds_outside_use() && slots[*i].taken == 0 && !slots[*i].locked,
            };
            let unasked: Vec<_> =
                (0..slots.len()).filter(|i| slots[*i].outside == Outside::Unasked).filter(matters).collect();
            if !unasked.is_empty() {
                let gpus: Vec<_> = unasked.iter().map(|i| slots[*i].gpu.clone()).collect();
                let reading = self.driver.read(&gpus, Detail::Busy, meanwhile)?;
                (indices_are_stable, asked_at) = (reading.indices_are_stable, reading.taken);
                for (i, usage) in unasked.into_iter().zip(reading.usage) {
                    let gpu = slots[i].gpu.clone();
                    slots[i].outside = match usage {
                        Ok(usage) => {
                            self.ailing.remove(&gpu);
                            self.judge(&slots[i], &usage)
                        }
                        Err(why) if self.ailing.entry(gpu.clone()).or_insert_with(Instant::now).elapsed() < AILING => {
                            // A fresh start may mend it.
                            self.driver.rest();
                            Outside::Busy(why)
                        }
                        Err(why) => return Ok(Found::Done(Outcome::Faulty(gpu, why))),
                    };
                }
                continue;
            }
            let Some(chosen) = chosen else { return self.blocked(slots, holders, ahead).map(Found::Blocked) };
            let bids = chosen.iter().map(|i| self.bid(&slots[*i])).collect();
            match self.ledger.claim(self.id, self.parent, bids, self.label())? {
                Attempt::Won(claim) => {
                    let mut clear = true;
                    if sys::uptime().saturating_sub(asked_at) >= READING_LIFE {
                        let gpus: Vec<_> = chosen.iter().map(|i| slots[*i].gpu.clone()).collect();
                        let reading = self.driver.read(&gpus, Detail::Busy, meanwhile)?;
                        indices_are_stable = reading.indices_are_stable;
                        clear = (chosen.iter().zip(reading.usage)).all(|(i, usage)| {
                            usage.is_ok_and(|usage| self.judge(&slots[*i], &usage) == Outside::Clear)
                        });
                    }
                    if clear {
                        return Ok(Found::Done(Outcome::Won { claim, indices_are_stable }));
                    }
                    claim.release(self.ledger);
                }
                Attempt::Unlockable(gpu, why) => return Ok(Found::Done(Outcome::Faulty(gpu, why))),
                Attempt::Crowded if self.parent.is_some_and(|parent| !parent.has_keeper) => {
                    return Ok(Found::Done(Outcome::Displaced));
                }
                Attempt::Crowded => {}
                Attempt::Locked(gpu) => {
                    let since = retried.remove(&gpu).unwrap_or_else(Instant::now);
                    let Some(slot) = slots.iter_mut().find(|slot| slot.gpu == gpu) else { continue };
                    slot.locked = true;
                    let lasting = since.elapsed() >= SHORT_STEP;
                    let sentry =
                        lasting.then(|| self.ledger.sentry(self.parent_id(), &gpu, lock_mode(slot))).transpose()?;
                    self.strange_locks.insert(gpu, (since, Some(lock_mode(slot)).zip(sentry)));
                    // It is most likely a first share in mid-step, and we would rather join it than open another GPU.
                    if self.errand.request.share.is_some() && !lasting {
                        return Ok(Found::Collided);
                    }
                    continue;
                }
            }
            self.id = Id::new()?;
            return Ok(Found::Collided);
        }
    }

    /// Invariant 11. A GPU that has shares is in use by them.
    fn judge(&self, slot: &Slot, usage: &crate::gpu::Usage) -> Outside {
        let held_for = (self.errand.applicant.kind == Kind::Hold).then_some(self.errand.applicant.job.pid);
        let tested = self.minds_outside_use() && slot.taken == 0;
        let reason = tested.then(|| self.errand.config.busy.reason(usage, |client| Some(client.pid) == held_for));
        reason.flatten().map_or(Outside::Clear, Outside::Busy)
    }

    fn bid(&self, slot: &Slot) -> Bid {
        let portion = ledger::Portion { parts: slot.need, shared: self.errand.request.share.is_some() };
        Bid { gpu: slot.gpu.clone(), portion, lock: lock_mode(slot) }
    }

    fn label(&self) -> ReservationLabel {
        let applicant = self.errand.applicant;
        ReservationLabel {
            job: applicant.job.clone(),
            kind: applicant.kind,
            since: Timestamp::now(),
            since_ticks: None,
            until: None,
            keeper_pid: None,
            touch_pids: Vec::new(),
            lingering: false,
            waits_for_kept_by: false,
            kept_by: Vec::new(),
            before: applicant.before.clone(),
        }
    }

    /// The holders that compete with us, with their labels.
    pub fn rivals(&self, mut holders: Vec<Holder>) -> Result<Vec<Reservation>> {
        let is_on_pool =
            |holder: &Holder| self.pool.candidates.iter().any(|candidate| holder.claims.contains_key(&candidate.uuid));
        // A nested run, wherever it is, decides whether its parent is ending.
        holders.retain(|holder| is_on_pool(holder) || holder.parent.is_some());
        let mut reservations = self.ledger.with_labels(holders)?;
        reservations.retain(|r| is_on_pool(&r.holder) && r.holder.parent == self.parent_id());
        Ok(reservations)
    }

    fn blocked(&self, slots: Vec<Slot>, holders: Vec<Holder>, ahead: &[&Want]) -> Result<Obstacles> {
        let reservations = self.rivals(holders)?;
        // Would we be served if all that takes up to this long to pass had passed?
        let worth = |patience: &Duration| {
            let passes = |r: &Reservation| (SHORT_STEP..=*patience).contains(&r.stage.patience());
            let staying = || reservations.iter().filter(|r| !passes(r)).map(|r| &r.holder);
            let hoped = |slot: &Slot| Slot {
                taken: ledger::taken(staying(), self.parent_id(), &slot.gpu),
                locked: matches!(self.strange_locks.get(&slot.gpu), Some((_, Some(_)))),
                ..slot.clone()
            };
            let hoped: Vec<_> = slots.iter().map(hoped).collect();
            let is_open = |gpu: &&Uuid| hoped.iter().any(|slot| slot.gpu == **gpu && slot.has_room());
            let stays = |want: &&Want| *patience < DRIVER_STEP || want.gpus.iter().filter(is_open).count() < want.count;
            placement::choose(
                &hoped,
                self.pool.count,
                &placement::kept(ahead.iter().copied().filter(stays), self.rule(), &hoped),
            )
            .is_some()
        };
        let patience = [SHORT_STEP, DRIVER_STEP].into_iter().find(worth).unwrap_or_default();
        Ok(Obstacles { slots, reservations, patience })
    }

    pub fn sentries(&self) -> impl Iterator<Item = &Helper> {
        self.strange_locks.values().filter_map(|(_, sentry)| Some(&sentry.as_ref()?.1))
    }

    pub fn locked_outside(&self) -> Vec<Uuid> {
        self.strange_locks.iter().filter(|(_, (_, sentry))| sentry.is_some()).map(|(gpu, _)| gpu.clone()).collect()
    }

    /// Whether some lock is unexplained and has no sentry yet, so that only trying again will tell.
    pub fn is_puzzled(&self) -> bool {
        self.strange_locks.values().any(|(_, sentry)| sentry.is_none())
    }

    /// For a waiter that is no longer at the head.
    pub fn rest(&mut self) {
        self.strange_locks.clear();
        self.driver.rest();
    }
}

fn lock_mode(slot: &Slot) -> LockMode {
    if slot.taken > 0 { LockMode::Shared } else { LockMode::Exclusive }
}
