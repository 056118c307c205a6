//! A keeper's view of its own job. It is built from the keeper's memory, so nothing in the shared
//! folder decides who is signalled.

use std::time::Instant;

use super::{Census, Job};
use crate::ledger::{DRIVER_STEP, Id, Kind};
use crate::sys;
use crate::sys::moment::Moment;
use crate::sys::process::ProcessId;
use crate::sys::procfs::{self, FileId};

/// On a host that forks faster than we can read, the search must still end.
const MAX_ROUNDS: usize = 50;

pub struct Tracker {
    pub job: Job,
    start: Moment,
    /// The children that were born before this are known.
    followed: Moment,
}

impl Tracker {
    /// Must be made before the command can start anything.
    pub fn new(id: Id, kind: Kind, command: Option<ProcessId>, lifeline: Option<FileId>) -> Tracker {
        let start = Moment::now();
        let job = Job {
            id,
            owner: sys::uid(),
            known: command.into_iter().collect(),
            since: if kind == Kind::Run { start.ticks } else { 0 },
            lifeline,
            is_traceable: true,
            has_container_client: Default::default(),
        };
        Tracker { job, start, followed: start }
    }

    pub fn since_ticks(&self) -> u64 {
        self.start.ticks
    }

    /// No process has the lifeline now, so nobody's descriptors need be read again.
    pub fn forget_lifeline(&mut self) {
        self.job.lifeline = None;
    }

    /// Remembers the descendants that are new, which may have no other mark once their parents have gone.
    pub fn follow(&mut self) {
        let (census, now) = (Census::default(), Moment::now());
        self.job.known.retain(|process| process.is_alive());
        for pid in std::mem::replace(&mut self.followed, now).pids_until(now) {
            let mut family = census.ancestry(pid).take_while(|process| !super::is_helper(process));
            let first_known = family.find(|up| self.job.known.contains(&up.id) || up.id.started < self.job.since);
            if first_known.is_some_and(|up| self.job.known.contains(&up.id)) {
                self.job.known.extend(census.get(pid).map(|process| process.id));
            }
        }
    }

    /// The job's live processes, oldest first. If there is none, their GPU memory is free too.
    pub fn processes(&mut self) -> Vec<ProcessId> {
        let census = Census::default();
        let mut pids: Vec<_> = self.job.known.iter().map(|process| process.pid).collect();
        pids.retain(|_| procfs::is_ours());
        let (mut found, mut from) = (self.job.processes(&census, &pids), self.start);
        // A process can fork and exit while we read, so go on until a round brings no new pid.
        for _ in 0..MAX_ROUNDS {
            let now = Moment::now();
            let mut new = std::mem::replace(&mut from, now).pids_until(now);
            new.retain(|pid| !(census.has_seen(*pid) && pids.contains(pid)));
            if new.is_empty() {
                break;
            }
            found.extend(self.job.processes(&census, &new));
            pids.extend(new);
        }
        found.sort_unstable();
        found.dedup();
        if found.is_empty() {
            self.wait_for_the_dying(&census, &pids);
        }
        self.job.known = found.iter().copied().collect();
        found
    }

    /// A process loses its variables and descriptors before its GPU memory, so any that is dying may be ours.
    fn wait_for_the_dying(&self, census: &Census, pids: &[i32]) {
        let deadline = Instant::now() + DRIVER_STEP;
        for process in pids.iter().filter_map(|pid| census.get(*pid)) {
            let could_be_ours = process.id.started >= self.job.since
                && !process.stat.ended
                && !super::is_helper(&process)
                && process.owner() == Some(self.job.owner);
            if could_be_ours && procfs::stat(process.id.pid).is_some_and(|now| now.exiting) {
                process.id.open().map(|dying| dying.ends_by(Some(deadline)));
            }
        }
    }
}
