//! Holders with their labels, and the stage that each holder is in.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{
    BRIEF_WAIT, DRIVER_STEP, Holder, JobKey, Kind, Ledger, Measurements, ReservationLabel, SHORT_STEP, StepWait, compat,
};
use crate::gpu::MeasuredUse;
use crate::sys;
use crate::sys::process::{self, ProcessId};

/// Where a reservation is in its life.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The reservation is being made or released, or we cannot tell whether its command lives.
    Unsettled,
    Running,
    /// The command has ended, but some of the processes that it started have not.
    Lingering,
    /// The command has ended. The keeper is about to release the reservation, or to say that it lingers.
    Ending,
}

impl Stage {
    /// How long it is worth waiting for this stage to pass. Without that wait, a GPU would seem
    /// taken for a moment after its command has ended (guarantee 3).
    pub fn patience(self) -> Duration {
        match self {
            Stage::Unsettled => SHORT_STEP,
            Stage::Ending => DRIVER_STEP,
            Stage::Running | Stage::Lingering => Duration::ZERO,
        }
    }
}

/// A holder with its label and its stage.
#[derive(Clone)]
pub struct Reservation {
    pub holder: Holder,
    pub label: Option<ReservationLabel>,
    pub stage: Stage,
}

impl Reservation {
    /// Whether the job can be preempted. Only its keeper can end it, so a job that has lost its keeper cannot be.
    pub fn is_preemptible(&self) -> bool {
        self.holder.has_keeper && self.label.as_ref().is_some_and(|label| label.is_preemptible)
    }

    /// When its time limit ends it, as uptime. Only the keeper enforces a limit, so a job that has lost it has none.
    pub fn until(&self, now: Duration) -> Option<Duration> {
        if self.stage == Stage::Ending {
            return Some(now);
        }
        let label = self.label.as_ref().filter(|_| self.holder.has_keeper)?;
        label.until_uptime.or_else(|| compat::end_of_limit(label, now))
    }

    /// The time until its limit, or until its SIGKILL if it has been told to end. None if it has neither, or is stuck.
    pub fn time_left(&self) -> Option<Duration> {
        let now = sys::uptime();
        let end = match &self.label {
            Some(label) if label.is_leaving && self.stage != Stage::Ending => {
                label.killed_at.filter(|_| self.is_going_soon())
            }
            _ => self.until(now),
        };
        Some(end?.saturating_sub(now))
    }

    /// What the job's keeper has measured.
    pub fn measurements(&self) -> Option<&Measurements> {
        self.label.as_ref()?.measured.as_ref().filter(|measured| measured.gpus.iter().all(MeasuredUse::is_plausible))
    }

    /// Since when the job has been idle past its limit, as uptime. One that is being reclaimed counts while it is on
    /// its way out.
    pub fn reclaimable_since(&self) -> Option<Duration> {
        let (label, measured) = (self.label.as_ref()?, self.measurements()?);
        let counts =
            if label.is_leaving { self.is_going_soon() } else { self.holder.has_keeper && measured.is_fresh() };
        measured.gives_way_since.filter(|_| counts)
    }

    /// Whether the job has been told to end, and has not outlasted its SIGKILL.
    pub fn is_going_soon(&self) -> bool {
        let killed_at = self.label.as_ref().and_then(|label| label.killed_at).filter(|_| self.holder.has_keeper);
        killed_at.is_some_and(|killed_at| sys::uptime() < killed_at.saturating_add(DRIVER_STEP))
    }

    /// Whether the job would be ended for a waiter.
    pub fn gives_way(&self) -> bool {
        self.is_preemptible() || self.reclaimable_since().is_some()
    }

    /// Whether the job takes GPUs despite outside use.
    pub fn accepts_outsiders(&self) -> bool {
        self.label.as_ref().is_some_and(|label| label.accepts_outsiders == Some(true))
    }

    /// The parts that this reservation counts towards a user's max_gpus_per_user.
    pub fn parts_towards_cap(&self, user: u32) -> u64 {
        let counts = self.holder.owner == user && self.holder.parent.is_none() && !self.is_preemptible();
        if counts { self.holder.claims.values().map(|portion| portion.parts).sum() } else { 0 }
    }

    /// The processes that keep the reservation from ending, because its keeper may not signal them.
    pub fn out_of_reach(&self) -> &[i32] {
        let label = self.label.as_ref().filter(|label| self.holder.has_keeper && label.job.local_pid().is_some());
        label.map_or(&[], |label| &label.out_of_reach)
    }

    /// The pids of the job's `gpulock-touch` processes. Empty for a job in another pid namespace.
    pub fn touch_pids(&self) -> &[i32] {
        self.label.as_ref().filter(|label| label.job.local_pid().is_some()).map_or(&[], |label| &label.touch_pids)
    }
}

/// Whether the job's command lives. None if we cannot tell, because it is in another pid namespace.
fn command_lives(holder: &Holder, label: &ReservationLabel) -> Option<bool> {
    if label.lingering && (holder.has_keeper || label.kind == Kind::Run) {
        return Some(false);
    }
    let pid = label.job.local_pid()?;
    Some(label.job.process().is_some_and(ProcessId::is_alive) || process::is_hidden(pid))
}

/// Whether the reservation waits for a process in `kept_by` that may still live.
fn has_survivors(label: &ReservationLabel) -> bool {
    let may_live = |pid: &i32| {
        label.job.local_pid().is_none()
            || ProcessId::of(*pid).map_or_else(|| process::is_hidden(*pid), ProcessId::is_alive)
    };
    label.waits_for_kept_by && label.kept_by.iter().take(100).any(may_live)
}

impl Ledger {
    /// The time since the GPUs were granted to this holder, or to the outermost holder that it is nested in.
    pub fn time_since_outermost_grant(&self, holder: &Holder) -> Duration {
        let holders = self.holders().unwrap_or_default();
        let lineage = holders.iter().filter(|outer| holder.is_within(outer)).chain([holder]);
        lineage.filter_map(|holder| self.time_since_grant(holder)).max().unwrap_or_default()
    }

    fn time_since_grant(&self, holder: &Holder) -> Option<Duration> {
        match self.marks(holder).and_then(|marks| marks.since) {
            Some(since) => Some(sys::uptime().saturating_sub(since)),
            None => jiff::Timestamp::now().duration_since(self.reservation_label(holder)?.since).try_into().ok(),
        }
    }

    pub fn reservations(&self) -> Result<Vec<Reservation>> {
        self.with_labels(self.holders()?)
    }

    pub fn reservation(&self, job: JobKey) -> Result<Option<Reservation>> {
        Ok(self.reservations()?.into_iter().find(|reservation| reservation.holder.key() == job))
    }

    pub fn is_hold(&self, reservation: &Reservation) -> bool {
        match &reservation.label {
            Some(label) => label.kind == Kind::Hold,
            None => self.marks(&reservation.holder).is_some_and(|marks| marks.is_hold),
        }
    }

    /// Asks these jobs to put their labels back, and waits a moment for that.
    pub fn request_labels(&self, jobs: &[JobKey]) -> Result<()> {
        let mut holders = self.holders()?;
        holders.retain(|holder| jobs.contains(&holder.key()));
        for holder in &holders {
            self.ring_keeper(holder)?;
        }
        for place in self.all_places()?.iter().filter(|place| !place.is_bare()) {
            if jobs.iter().any(|job| job.id == place.id) {
                self.ring_waiter(place)?;
            }
        }
        let has_label = |job: &JobKey| match holders.iter().find(|holder| holder.key() == *job) {
            Some(holder) => self.reservation_label(holder).is_some(),
            None => self.ticket_label(*job).is_some(),
        };
        let deadline = Instant::now() + BRIEF_WAIT;
        while !jobs.iter().all(has_label) && Instant::now() < deadline {
            std::thread::sleep(SHORT_STEP / 10);
        }
        Ok(())
    }

    /// Reads the label of each holder, and works out its stage.
    pub fn with_labels(&self, holders: Vec<Holder>) -> Result<Vec<Reservation>> {
        let mut all: Vec<_> = holders.into_iter().map(|holder| self.with_label(holder)).collect::<Result<_>>()?;
        let nested: Vec<_> =
            all.iter().filter(|inner| self.keeps_parent_alive(inner)).map(|inner| inner.holder.clone()).collect();
        for parent in all.iter_mut().filter(|parent| parent.stage == Stage::Ending) {
            if nested.iter().any(|inner| inner.is_within(&parent.holder)) {
                parent.stage = Stage::Lingering;
            }
        }
        Ok(all)
    }

    /// Whether the reservation is nested in another one, and is not about to end.
    fn keeps_parent_alive(&self, reservation: &Reservation) -> bool {
        // A release removes the label and the job's lifeline before the claim.
        let is_half_released = || reservation.label.is_none() && !self.takes_nested_runs(&reservation.holder);
        !reservation.holder.ancestors.is_empty() && reservation.stage != Stage::Ending && !is_half_released()
    }

    /// Sleeps until the job is neither a waiter nor a holder. Returns false if the deadline comes first.
    pub fn wait_for_release(&self, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
        loop {
            let ticket = self.ticket_of(job)?;
            let holder = self.holders()?.into_iter().find(|holder| holder.key() == job);
            let claim = match &holder {
                Some(holder) => self.watch(holder)?,
                None => None,
            };
            let fds: Vec<_> = ticket.iter().map(AsFd::as_fd).chain(claim.iter().map(AsFd::as_fd)).collect();
            // Look again from time to time, because a claim that is withdrawn wakes nobody.
            let next_look = sys::fd::earliest([deadline, Some(Instant::now() + DRIVER_STEP * 4)]);
            if holder.is_none() && ticket.is_none() {
                return Ok(true);
            }
            if !fds.is_empty() && !sys::fd::wait(&fds, next_look) && next_look == deadline {
                return Ok(false);
            }
        }
    }

    /// Like `reservations`, but first waits a short time for those that are `Unsettled` or `Ending`.
    pub fn settled_reservations(&self) -> Result<Vec<Reservation>> {
        let start = Instant::now();
        let mut all = self.reservations()?;
        // Later arrivals are not waited for, or a busy host would never settle.
        let mut waits: HashMap<_, _> =
            all.iter().map(|reservation| (reservation.holder.key(), StepWait::since(start))).collect();
        loop {
            let mut must_wait = false;
            for reservation in &all {
                if let Some(wait) = waits.get_mut(&reservation.holder.key()) {
                    must_wait |= wait.lasts_for(reservation.stage.patience());
                }
            }
            if !must_wait {
                return Ok(all);
            }
            sys::fd::wait(&[], Some(Instant::now() + start.elapsed().min(SHORT_STEP)));
            all = self.reservations()?;
        }
    }

    fn with_label(&self, holder: Holder) -> Result<Reservation> {
        let label = self.reservation_label(&holder);
        let stage = match &label {
            Some(label) => self.stage(&holder, label)?,
            None => Stage::Unsettled,
        };
        Ok(Reservation { holder, label, stage })
    }

    fn stage(&self, holder: &Holder, label: &ReservationLabel) -> Result<Stage> {
        let job_lives = || self.job_lifeline(holder).map(|lifeline| lifeline.is_some());
        // Until the keeper says otherwise, the processes that a command left behind are expected to end in a moment.
        let may_linger = label.kind == Kind::Run && (label.lingering || label.waits_for_kept_by || !holder.has_keeper);
        Ok(match command_lives(holder, label) {
            Some(false) if may_linger && (has_survivors(label) || job_lives()?) => Stage::Lingering,
            Some(false) => Stage::Ending,
            _ if label.keeper_pid.is_none() => Stage::Unsettled,
            None if !job_lives()? => Stage::Unsettled,
            _ => Stage::Running,
        })
    }
}
