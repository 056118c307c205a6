//! What this process has itself found in the way outside gpulock: busy GPUs, failing cards, and plain flock(1).

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::observe::Observation;
use super::scope::Scope;
use super::spot::Spot;
use super::{Applicant, Request, reason};
use crate::config::Config;
use crate::exit::Stop;
use crate::gpu::{Detail, Driver, DriverError, Reading, Usage, Uuid};
use crate::ledger::{self, Kind, LockMode, Obstacle, Report, SHORT_STEP, STALE};
use crate::{sys, text};

/// The longest pause between two looks at something that sends no event.
pub const POLL: Duration = Duration::from_millis(400);
/// Use that a waiter finds may be the last job's memory being freed late. For this long, it costs no waiter its rights.
const DRAINING: Duration = Duration::from_secs(2);
/// The rule of a request that no use makes a GPU busy for.
const IGNORES_USE: u64 = 0;

pub struct Lookout<'a> {
    config: &'a Config,
    request: &'a Request,
    /// The process to be held for, whose own use makes no GPU busy.
    excused: Option<i32>,
    pub driver: Driver,
    /// The GPUs that it is on already.
    pub preferred: Vec<Uuid>,
    /// Each with when we first saw it.
    found: BTreeMap<Uuid, (Report, Instant)>,
    /// When the driver answered for each GPU, in the present attempt.
    asked: BTreeMap<Uuid, Duration>,
    pub indices_are_stable: bool,
}

/// Equal for two requests that call the same GPUs busy. `excused` is a held process that is on some GPU.
pub fn busy_rule(config: &Config, excused: Option<i32>) -> u64 {
    ledger::fingerprint(&(config.busy.memory, &config.busy.ignore, excused))
}

pub fn busy_report(gpu: &Uuid, why: &str, lasting_from: Duration) -> Report {
    Report { gpu: gpu.clone(), obstacle: Obstacle::Busy, why: text::fit(&format!("busy, {why}"), 200), lasting_from }
}

pub fn locked_report(gpu: &Uuid, by: Option<i32>, lasting_from: Duration) -> Report {
    let why = format!("locked by {}", by.map_or("another process".to_owned(), sys::procfs::describe));
    Report { gpu: gpu.clone(), obstacle: Obstacle::Locked, why, lasting_from }
}

pub fn failing_report(gpu: &Uuid, why: &str, lasting_from: Duration) -> Report {
    Report { gpu: gpu.clone(), obstacle: Obstacle::Failing, why: format!("unavailable, {why}"), lasting_from }
}

impl<'a> Lookout<'a> {
    /// `gpus` are all that the request could ever use.
    pub fn new(
        config: &'a Config,
        request: &'a Request,
        applicant: &Applicant,
        mut driver: Driver,
        gpus: Vec<Uuid>,
    ) -> Result<Lookout<'a>> {
        let excused = (applicant.kind == Kind::Hold).then_some(applicant.job.pid);
        let mut preferred = Vec::new();
        if excused.is_some() {
            let usage = driver.read(&gpus, Detail::Busy, &mut || Ok(()))?.usage;
            let is_on = |usage: &Usage| usage.processes.iter().any(|client| Some(client.pid) == excused);
            preferred.extend(gpus.into_iter().zip(usage).filter(|(_, on)| on.as_ref().is_ok_and(is_on)).map(|it| it.0));
        }
        let (found, asked) = Default::default();
        Ok(Lookout { config, request, excused, driver, preferred, found, asked, indices_are_stable: true })
    }

    pub fn minds_use(&self, scope: &Scope) -> bool {
        !self.request.ignore_busy && scope.parent.is_none()
    }

    pub fn rule(&self, scope: &Scope) -> u64 {
        let excused = self.excused.filter(|_| !self.preferred.is_empty());
        if self.minds_use(scope) { busy_rule(self.config, excused) } else { IGNORES_USE }
    }

    /// Begins an attempt: forgets the driver's answers, and all that a reservation now explains.
    pub fn begin(&mut self, scope: &Scope, seen: &Observation) {
        self.asked.clear();
        self.found.retain(|gpu, (report, since)| {
            let Some(candidate) = scope.pool.find(gpu) else { return false };
            let taken = seen.taken(gpu);
            match report.obstacle {
                Obstacle::Busy => taken == 0,
                Obstacle::Failing => true,
                Obstacle::Locked => {
                    let has_room = taken + candidate.portion.parts <= candidate.capacity;
                    let is_locked = has_room && scope.ledger.is_locked(scope.parent_id(), gpu, LockMode::beside(taken));
                    // Finding who has it is slow, and most locks are gone or explained before this.
                    if is_locked && since.elapsed() >= SHORT_STEP && !report.why.contains("pid") {
                        let by = scope.ledger.locked(&[gpu]).pop().and_then(|(_, pid)| pid);
                        *report = locked_report(gpu, by, report.lasting_from);
                    }
                    is_locked
                }
            }
        });
    }

    /// Lays our findings over what others have reported.
    pub fn correct(&self, scope: &Scope, seen: &mut Observation) {
        let rule = self.rule(scope);
        self.asked.keys().filter(|gpu| !self.found.contains_key(gpu)).for_each(|gpu| seen.note_clear(gpu, rule));
        self.found.values().for_each(|(report, _)| seen.note_obstacle(report, rule));
    }

    /// Those of the GPUs, and of the ones that we are watching, that this attempt has not asked about.
    pub fn unasked<'g>(&'g self, gpus: impl Iterator<Item = &'g Uuid>) -> Vec<Uuid> {
        let watched = self.found.iter().filter(|(_, (report, _))| report.obstacle != Obstacle::Locked);
        let all = gpus.chain(watched.map(|(gpu, _)| gpu)).filter(|gpu| !self.asked.contains_key(gpu));
        all.cloned().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// How long ago the driver was last right about all of these.
    pub fn age_of_answers<'g>(&self, gpus: impl Iterator<Item = &'g Uuid>) -> Duration {
        sys::uptime().saturating_sub(gpus.filter_map(|gpu| self.asked.get(gpu).copied()).min().unwrap_or_default())
    }

    /// Guarantee 11. Returns false if the driver was in trouble, in which case the attempt must begin again.
    pub fn ask(&mut self, gpus: Vec<Uuid>, scope: &Scope, seen: &Observation, spot: &mut Spot) -> Result<bool> {
        let Some(reading) = self.read_patiently(&gpus, spot)? else { return Ok(false) };
        self.indices_are_stable = reading.indices_are_stable;
        let lasting_from = reading.taken + if spot.is_queued() { DRAINING } else { Duration::ZERO };
        for (gpu, usage) in gpus.into_iter().zip(reading.usage) {
            let report = match usage {
                Ok(usage) if self.minds_use(scope) && seen.taken(&gpu) == 0 => {
                    let why = self.config.busy.reason(&usage, |client| Some(client.pid) == self.excused);
                    why.map(|why| busy_report(&gpu, &why, lasting_from))
                }
                Ok(_) => None,
                Err(why) => {
                    // A fresh start may fix it.
                    self.driver.rest();
                    Some(failing_report(&gpu, &why, lasting_from))
                }
            };
            match report {
                Some(report) => self.note(report),
                None => self.found.retain(|other, (report, _)| *other != gpu || report.obstacle == Obstacle::Locked),
            }
            self.asked.insert(gpu, reading.taken);
        }
        Ok(true)
    }

    /// A waiter bears with a driver that fails for less than `driver_timeout`. It gives no heartbeat meanwhile,
    /// so if the trouble is its own, the others soon pass it.
    fn read_patiently(&mut self, gpus: &[Uuid], spot: &mut Spot) -> Result<Option<Reading>> {
        if !spot.is_queued() {
            return self.driver.read(gpus, Detail::Busy, &mut || spot.check()).map(Some);
        }
        let (start, mut has_failed) = (Instant::now(), false);
        let is_late = || start.elapsed() >= STALE - Duration::from_secs(1);
        let meanwhile = |spot: &mut Spot| {
            spot.note_driver_trouble(is_late());
            if is_late() && spot.is_overdue() {
                bail!(Stop::With(spot.request.refusal_status, format!("gave up waiting: {}", reason::DRIVER_TROUBLE)));
            }
            spot.check()
        };
        spot.beat();
        let reading = loop {
            match self.driver.read(gpus, Detail::Busy, &mut || meanwhile(spot)) {
                Err(error) if error.is::<DriverError>() && start.elapsed() < self.config.driver_timeout => {
                    has_failed = true;
                    spot.pause(POLL).and_then(|()| meanwhile(spot))?;
                }
                reading => break reading?,
            }
        };
        if !has_failed && !is_late() {
            return Ok(Some(reading));
        }
        // Those ahead of us may have been in the same trouble, and need a moment to be back.
        spot.note_driver_trouble(false);
        spot.beat();
        spot.pause(POLL * 2).map(|()| None)
    }

    pub fn note_locked(&mut self, gpu: &Uuid) {
        self.note(locked_report(gpu, None, sys::uptime() + SHORT_STEP));
    }

    fn note(&mut self, report: Report) {
        match self.found.get_mut(&report.gpu) {
            Some((known, _)) if known.obstacle == report.obstacle => known.why = report.why,
            _ => _ = self.found.insert(report.gpu.clone(), (report, Instant::now())),
        }
    }

    /// Whether some lock is most likely a rival's, who is about to publish its claim.
    pub fn has_new_lock(&self) -> bool {
        self.found.values().any(|(report, since)| report.obstacle == Obstacle::Locked && since.elapsed() < SHORT_STEP)
    }

    /// A card that has given errors for `driver_timeout`, and what they are.
    pub fn take_broken_card(&mut self) -> Option<(Uuid, String)> {
        let is_broken = |_: &Uuid, (report, since): &mut (Report, Instant)| {
            report.obstacle == Obstacle::Failing && since.elapsed() >= self.config.driver_timeout
        };
        let gpu = self.found.iter_mut().find_map(|(gpu, found)| is_broken(gpu, found).then(|| gpu.clone()))?;
        self.found.remove(&gpu).map(|(report, _)| (gpu, report.why.replacen("unavailable, ", "", 1)))
    }

    /// What we shall watch for everyone. What another waiter watches is left to that one, so that few ask the driver.
    pub fn reports(&mut self, seen: &Observation, spot: &Spot) -> Vec<Report> {
        let has = |label: &ledger::TicketLabel, report: &Report| {
            let has_same_rule = report.obstacle != Obstacle::Busy || label.want.rule == spot.label.want.rule;
            has_same_rule
                && label.watch.reports.iter().any(|it| (&it.gpu, it.obstacle) == (&report.gpu, report.obstacle))
        };
        self.found.retain(|_, (report, _)| {
            // Of two that watch the same, the later one stops.
            let mut others =
                seen.entries.iter().filter(|it| it.is_awake && (it.place < spot.place || !has(&spot.label, report)));
            seen.is_in_sight && !others.any(|entry| entry.label.as_ref().is_some_and(|label| has(label, report)))
        });
        let is_sure =
            |(report, since): &&(Report, Instant)| report.obstacle != Obstacle::Locked || since.elapsed() >= SHORT_STEP;
        self.found.values().filter(is_sure).map(|(report, _)| report.clone()).collect()
    }
}
