//! Notices when a job has been off its GPUs for a time (guarantee 4).
//!
//! The driver is asked every 2 s while the GPUs are unused and every 30 s while they are used, or every tenth of the
//! limit if that is sooner.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::poller::{DriverPoller, Polled};
use crate::config::Config;
use crate::gpu::{BusyRule, Detail, Usage};
use crate::job::{self, JobProcesses, Membership, ProcessTable};
use crate::ledger::{Claim, ReservationLabel};

pub struct IdleWatch<'a> {
    rule: &'a BusyRule,
    pub poller: DriverPoller,
    limit: Duration,
    /// Since when every check has found the GPUs unused.
    unused_since: Option<Instant>,
    /// Pids on the GPUs that were found to be outside the job. Without this cache, each job on a shared GPU would
    /// read /proc for the processes of all the other jobs at every check.
    outsiders: HashSet<i32>,
    /// The pids of processes that we have ended, which the driver may go on listing.
    ended: Vec<i32>,
}

impl IdleWatch<'_> {
    pub fn new(config: &Config, limit: Duration, ended: Vec<i32>) -> IdleWatch<'_> {
        IdleWatch {
            rule: &config.busy,
            poller: DriverPoller::new(config.driver(), Duration::ZERO),
            limit,
            unused_since: None,
            outsiders: HashSet::new(),
            ended,
        }
    }

    /// Whether the GPUs have been unused for the whole limit. Asks the driver if that is due, or takes its answer.
    pub fn has_expired(&mut self, job: &JobProcesses, claim: &Claim) -> bool {
        let usage = match self.poller.poll(&claim.gpus(), Detail::Busy) {
            Polled::Nothing => return false,
            Polled::Failed => {
                // If the driver cannot tell, the GPUs count as used. A GPU is never freed on a guess.
                self.unused_since = None;
                return false;
            }
            Polled::Read(usage, _) => usage,
        };

        let is_due = self.unused_since.map_or(Duration::ZERO, |since| since.elapsed()) >= self.limit;
        // A check that can free the GPUs must not rely on the cache.
        let skip_cache = is_due;
        let is_used = self.is_used(job, &claim.label, &usage, skip_cache);
        if is_used {
            self.unused_since = None;
        } else {
            self.unused_since.get_or_insert_with(Instant::now);
        }
        // While the GPUs are used, a late check only starts the count late. While unused, it could miss a short task.
        let longest = Duration::from_secs(if is_used { 30 } else { 2 });
        self.poller.ask_in((self.limit / 10).clamp(Duration::from_millis(50), longest));
        is_due && !is_used
    }

    /// Whether the job is, or may be, on any of its GPUs.
    fn is_used(&mut self, job: &JobProcesses, label: &ReservationLabel, usage: &[Usage], skip_cache: bool) -> bool {
        let table = ProcessTable::default();
        let touches = &label.touch_pids;

        // Usually a process that the label names is on a GPU. Then we need not read /proc for the other processes.
        let is_named = |pid| (pid == label.job.pid || label.kept_by.contains(&pid)) && !self.ended.contains(&pid);
        let membership_if_named = |pid| if is_named(pid) { job.membership(&table, pid) } else { Membership::Outside };
        if usage.iter().any(|usage| job::may_use(self.rule, usage, touches, membership_if_named)) {
            return true;
        }

        let is_outsider = |pid: &i32| {
            self.ended.contains(pid)
                || (!skip_cache && self.outsiders.contains(pid))
                || job.membership(&table, *pid) == Membership::Outside
        };
        let listed = usage.iter().flat_map(|usage| &usage.processes).map(|client| client.pid);
        self.outsiders = listed.filter(is_outsider).collect();
        let membership =
            |pid| if self.outsiders.contains(&pid) { Membership::Outside } else { job.membership(&table, pid) };
        usage.iter().any(|usage| job::may_use(self.rule, usage, touches, membership))
    }
}
