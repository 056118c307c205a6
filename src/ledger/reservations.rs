//! Holders with their labels, and how far along each one is.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{BRIEF_WAIT, DRIVER_STEP, Holder, JobKey, Kind, Ledger, ReservationLabel, SHORT_STEP, StepWait};
use crate::sys;
use crate::sys::process::{self, ProcessId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// It is being made or unmade, or it cannot be told whether its command lives.
    Unsettled,
    Running,
    /// Its command has ended, but not all that the command started.
    Lingering,
    /// Its command has ended, and the keeper is about to release it or to say that it lingers.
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

#[derive(Clone)]
pub struct Reservation {
    pub holder: Holder,
    pub label: Option<ReservationLabel>,
    pub stage: Stage,
}

impl Reservation {
    /// Only its keeper can end it, so without that it is like any other.
    pub fn is_preemptible(&self) -> bool {
        self.holder.has_keeper && self.label.as_ref().is_some_and(|label| label.is_preemptible)
    }

    pub fn accepts_outsiders(&self) -> bool {
        self.label.as_ref().is_some_and(|label| label.accepts_outsiders == Some(true))
    }

    /// The parts that it adds towards a user's max_gpus_per_user.
    pub fn counted_for(&self, user: u32) -> u64 {
        let counts = self.holder.owner == user && self.holder.parent.is_none() && !self.is_preemptible();
        self.holder.claims.values().filter(|_| counts).map(|portion| portion.parts).sum()
    }

    /// The processes that keep it from ending, because its keeper may not signal them.
    pub fn out_of_reach(&self) -> &[i32] {
        let label = self.label.as_ref().filter(|label| self.holder.has_keeper && label.job.local_pid().is_some());
        label.map_or(&[], |label| &label.out_of_reach)
    }

    pub fn touch_pids(&self) -> &[i32] {
        self.label.as_ref().filter(|label| label.job.local_pid().is_some()).map_or(&[], |label| &label.touch_pids)
    }
}

impl Ledger {
    /// How long a holder's GPUs have been had, by itself or by those that it is nested in.
    pub fn time_since_outermost_grant(&self, holder: &Holder) -> Duration {
        let holders = self.holders().unwrap_or_default();
        let around = holders.iter().filter(|outer| holder.is_within(outer)).chain([holder]);
        around.filter_map(|holder| self.time_since_grant(holder)).max().unwrap_or_default()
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
        Ok(self.reservations()?.into_iter().find(|r| r.holder.key() == job))
    }

    pub fn is_hold(&self, reservation: &Reservation) -> bool {
        match &reservation.label {
            Some(label) => label.kind == Kind::Hold,
            None => self.marks(&reservation.holder).is_some_and(|marks| marks.is_hold),
        }
    }

    /// Has these jobs put their labels back, and waits a moment for that.
    pub fn request_labels(&self, jobs: &[JobKey]) -> Result<()> {
        let mut holders = self.holders()?;
        holders.retain(|holder| jobs.contains(&holder.key()));
        holders.iter().try_for_each(|holder| self.ring_keeper(holder))?;
        for place in self.all_places()?.iter().filter(|place| !place.is_bare()) {
            if jobs.iter().any(|job| job.id == place.id) {
                self.ring_waiter(place)?;
            }
        }
        let has_one = |job: &JobKey| match holders.iter().find(|holder| holder.key() == *job) {
            Some(holder) => self.reservation_label(holder).is_some(),
            None => self.ticket_label(*job).is_some(),
        };
        let deadline = Instant::now() + BRIEF_WAIT;
        while !jobs.iter().all(has_one) && Instant::now() < deadline {
            std::thread::sleep(SHORT_STEP / 10);
        }
        Ok(())
    }

    pub fn with_labels(&self, holders: Vec<Holder>) -> Result<Vec<Reservation>> {
        let mut all: Vec<_> = holders.into_iter().map(|holder| self.with_label(holder)).collect::<Result<_>>()?;
        // A release removes the label and the job's lifeline before the claim.
        let is_half_released = |r: &Reservation| r.label.is_none() && !self.takes_nested_runs(&r.holder);
        let lasting =
            |r: &&Reservation| !r.holder.ancestors.is_empty() && r.stage != Stage::Ending && !is_half_released(r);
        let nested: Vec<_> = all.iter().filter(lasting).map(|r| r.holder.clone()).collect();
        for parent in all.iter_mut().filter(|r| r.stage == Stage::Ending) {
            if nested.iter().any(|inner| inner.is_within(&parent.holder)) {
                parent.stage = Stage::Lingering;
            }
        }
        Ok(all)
    }

    /// Sleeps until the job is neither a waiter nor a holder, and returns true; or until the deadline.
    pub fn wait_for_release(&self, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
        loop {
            let ticket = self.ticket_of(job)?;
            let holder = self.holders()?.into_iter().find(|holder| holder.key() == job);
            let claim = holder.as_ref().map(|holder| self.watch(holder)).transpose()?.flatten();
            let fds: Vec<_> = ticket.iter().map(AsFd::as_fd).chain(claim.iter().map(AsFd::as_fd)).collect();
            // A claim that is withdrawn wakes nobody.
            let next_look = sys::fd::earliest([deadline, Some(Instant::now() + DRIVER_STEP * 4)]);
            if holder.is_none() && ticket.is_none() {
                return Ok(true);
            }
            if !fds.is_empty() && !sys::fd::wait(&fds, next_look) && next_look == deadline {
                return Ok(false);
            }
        }
    }

    /// As `reservations`, after a short wait for those in passing stages.
    pub fn settled_reservations(&self) -> Result<Vec<Reservation>> {
        let start = Instant::now();
        let mut all = self.reservations()?;
        // Later arrivals are not waited for, or a busy host would never settle.
        let mut first: HashMap<_, _> = all.iter().map(|r| (r.holder.key(), StepWait::since(start))).collect();
        loop {
            let mut must_wait = false;
            for reservation in &all {
                if let Some(patience) = first.get_mut(&reservation.holder.key()) {
                    must_wait |= patience.lasts_for(reservation.stage.patience());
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
        let Some(known) = &label else { return Ok(Reservation { holder, label, stage: Stage::Unsettled }) };
        let command_lives = if known.lingering && (holder.has_keeper || known.kind == Kind::Run) {
            Some(false)
        } else {
            known
                .job
                .local_pid()
                .map(|pid| known.job.process().is_some_and(ProcessId::is_alive) || process::is_hidden(pid))
        };
        let is_alive = |pid: &i32| {
            known.job.local_pid().is_none()
                || ProcessId::of(*pid).map_or_else(|| process::is_hidden(*pid), ProcessId::is_alive)
        };
        let has_survivors = || known.waits_for_kept_by && known.kept_by.iter().take(100).any(is_alive);
        let job_lives = || self.job_lifeline(&holder).map(|lifeline| lifeline.is_some());
        // Until its keeper says otherwise, what a command left behind is expected to follow it in a moment.
        let has_settled = known.lingering || known.waits_for_kept_by || !holder.has_keeper;
        let stage = match command_lives {
            Some(false) if known.kind == Kind::Run && has_settled && (has_survivors() || job_lives()?) => {
                Stage::Lingering
            }
            Some(false) => Stage::Ending,
            _ if known.keeper_pid.is_none() => Stage::Unsettled,
            None if !job_lives()? => Stage::Unsettled,
            _ => Stage::Running,
        };
        Ok(Reservation { holder, label, stage })
    }
}
