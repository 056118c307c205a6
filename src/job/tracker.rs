//! A keeper's view of its own job. It is built from the keeper's memory, so nothing in the shared
//! folder decides who is signalled.

use std::time::Instant;

use super::{JobProcesses, ProcessTable};
use crate::ledger::{DRIVER_STEP, Id, Kind};
use crate::sys;
use crate::sys::moment::Moment;
use crate::sys::process::ProcessId;
use crate::sys::procfs::{self, FileId};

/// On a host that forks faster than we can read, the search must still end.
const MAX_ROUNDS: usize = 50;

pub struct Tracker {
    pub job: JobProcesses,
    start: Moment,
    /// The children that were born before this are known.
    followed: Moment,
}

impl Tracker {
    /// Must be made before the command can start anything.
    pub fn new(id: Id, kind: Kind, command: Option<ProcessId>, lifeline: Option<FileId>) -> Tracker {
        let start = Moment::now();
        let job = JobProcesses {
            id,
            owner: sys::uid(),
            known: command.into_iter().collect(),
            since: if kind == Kind::Run { start } else { Moment::at(0) },
            lifeline,
            is_traceable: true,
            has_container_client: Default::default(),
        };
        Tracker { job, start, followed: start }
    }

    /// For a job that began before we did.
    pub fn of(job: JobProcesses) -> Tracker {
        Tracker { start: job.since, followed: job.since, job }
    }

    /// For a command that was started after this was made.
    pub fn note_command(&mut self, command: Option<ProcessId>) {
        self.job.known.extend(command);
    }

    pub fn since_ticks(&self) -> u64 {
        self.start.ticks
    }

    /// No process has the lifeline now, so nobody's descriptors need be read again.
    pub fn forget_lifeline(&mut self) {
        self.job.lifeline = None;
    }

    /// Remembers the job's new processes, which may later lose their parents and their variables.
    pub fn follow(&mut self) {
        if self.followed.has_the_last_pid() {
            return;
        }
        let now = Moment::now();
        let new = std::mem::replace(&mut self.followed, now).pids_until(now);
        // Reading descriptors costs the most, and whoever has the lifeline will be found by it later.
        let lifeline = self.job.lifeline.take();
        let found = self.job.processes(&ProcessTable::default(), &new);
        self.job.known.retain(|process| process.is_alive());
        self.job.known.extend(found);
        self.job.lifeline = lifeline;
    }

    /// The job's live processes, oldest first. If there is none, their GPU memory is free too.
    pub fn processes(&mut self) -> Vec<ProcessId> {
        let table = ProcessTable::default();
        let mut pids: Vec<_> = self.job.known.iter().map(|process| process.pid).collect();
        pids.retain(|_| procfs::is_ours());
        let (mut found, mut from) = (self.job.processes(&table, &pids), self.start);
        // A process can fork and exit while we read, so go on until a round brings no new pid.
        for _ in 0..MAX_ROUNDS {
            let now = Moment::now();
            let mut new = std::mem::replace(&mut from, now).pids_until(now);
            new.retain(|pid| !(table.has_seen(*pid) && pids.contains(pid)));
            if new.is_empty() {
                break;
            }
            found.extend(self.job.processes(&table, &new));
            pids.extend(new);
            if from.has_the_last_pid() {
                break;
            }
        }
        found.sort_unstable();
        found.dedup();
        if found.is_empty() {
            self.wait_for_the_dying(&table, &pids);
        }
        self.job.known = found.iter().copied().collect();
        found
    }

    /// A process loses its variables and descriptors before its GPU memory, so any that is dying may be ours.
    fn wait_for_the_dying(&self, table: &ProcessTable, pids: &[i32]) {
        let deadline = Instant::now() + DRIVER_STEP;
        for process in pids.iter().filter_map(|pid| table.get(*pid)) {
            let could_be_ours = !self.job.since.is_after(process.id)
                && !process.stat.ended
                && !super::is_helper(&process)
                && process.owner() == Some(self.job.owner);
            if could_be_ours && procfs::stat(process.id.pid).is_some_and(|now| now.exiting) {
                process.id.open().map(|dying| dying.ends_by(Some(deadline)));
            }
        }
    }
}
