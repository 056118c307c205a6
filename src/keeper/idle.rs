//! Notices when a job has been off its GPUs for a time (guarantee 4). It never waits for the driver,
//! so one that hangs cannot make the keeper miss the job's end.
//!
//! The driver is asked every 2 s while the GPUs are unused and every 30 s while they are used, or every tenth of the
//! limit if that is sooner.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::helpers::Pause;
use crate::config::Config;
use crate::gpu::{BusyRule, Detail, Driver, Usage};
use crate::job::{self, JobProcesses, Membership, ProcessTable};
use crate::ledger::{Claim, ReservationLabel};

pub struct IdleWatch<'a> {
    rule: &'a BusyRule,
    driver: Driver,
    limit: Duration,
    /// The first of an unbroken run of looks that found the GPUs unused.
    unused_since: Option<Instant>,
    next_look: Instant,
    pause: Pause,
    /// Listed pids that were found to be others'. Many shares would otherwise each read /proc for all the rest.
    strangers: HashSet<i32>,
    /// The pids of processes that we have ended, which the driver may go on listing.
    ended: Vec<i32>,
}

impl IdleWatch<'_> {
    pub fn new(config: &Config, limit: Duration, ended: Vec<i32>) -> IdleWatch<'_> {
        let (unused_since, pause, strangers) = Default::default();
        let (rule, driver) = (&config.busy, config.driver());
        IdleWatch { rule, driver, limit, unused_since, next_look: Instant::now(), pause, strangers, ended }
    }

    /// Wakes poll when the driver answers.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.driver.pending_answer().map(|(fd, _)| fd)
    }

    pub fn wake_at(&self) -> Instant {
        self.driver.pending_answer().map_or(self.next_look, |(_, deadline)| deadline)
    }

    /// Takes the next step, if one is due. Returns whether the limit has passed.
    pub fn has_expired(&mut self, job: &JobProcesses, claim: &Claim) -> bool {
        if self.driver.pending_answer().is_none() && Instant::now() < self.next_look {
            return false;
        }
        let Some(reading) = self.driver.poll_reading(&claim.gpus(), Detail::Busy) else { return false };
        let Some(usage) = reading.ok().and_then(|it| it.usage.into_iter().collect::<Result<Vec<_>, _>>().ok()) else {
            // What cannot be told counts as use: a GPU is never freed on a guess.
            self.driver.stop_helper();
            (self.unused_since, self.next_look) = (None, self.pause.next());
            return false;
        };
        self.pause = Pause::default();

        let is_due = self.unused_since.map_or(Duration::ZERO, |since| since.elapsed()) >= self.limit;
        let is_used = self.is_used(job, &claim.label, &usage, is_due);
        self.unused_since = if is_used { None } else { self.unused_since.or(Some(Instant::now())) };
        // While the GPUs are in use, a late look only starts the count late. While not, it could miss a short task.
        let longest = Duration::from_secs(if is_used { 30 } else { 2 });
        self.next_look = Instant::now() + (self.limit / 10).clamp(Duration::from_millis(50), longest);
        is_due && !is_used
    }

    fn is_used(&mut self, job: &JobProcesses, label: &ReservationLabel, usage: &[Usage], afresh: bool) -> bool {
        let (table, touches) = (ProcessTable::default(), &label.touch_pids);
        // Usually a process that we know of is on it, and then the others there need not be looked at.
        let is_known = |pid| pid == label.job.pid || label.kept_by.contains(&pid);
        let if_known = |pid| {
            if is_known(pid) && !self.ended.contains(&pid) { job.membership(&table, pid) } else { Membership::Outside }
        };
        if usage.iter().any(|usage| job::may_use(self.rule, usage, touches, if_known)) {
            return true;
        }
        let is_stranger = |pid: &i32| {
            self.ended.contains(pid)
                || (!afresh && self.strangers.contains(pid))
                || job.membership(&table, *pid) == Membership::Outside
        };
        let listed = || usage.iter().flat_map(|usage| &usage.processes).map(|client| client.pid);
        self.strangers = listed().filter(is_stranger).collect();
        let membership =
            |pid| if self.strangers.contains(&pid) { Membership::Outside } else { job.membership(&table, pid) };
        usage.iter().any(|usage| job::may_use(self.rule, usage, touches, membership))
    }
}
