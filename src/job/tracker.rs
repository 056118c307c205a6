//! A keeper's view of its own job. It is built from the keeper's memory, so nothing in the shared
//! folder decides who is signalled.

use std::cell::OnceCell;
use std::time::Instant;

use super::{JobProcesses, ProcessTable};
use crate::ledger::{DRIVER_STEP, Id, Kind};
use crate::sys;
use crate::sys::moment::Moment;
use crate::sys::process::ProcessId;
use crate::sys::procfs::{self, FileId};

/// Limits the search for new processes, so that it ends even on a host that forks faster than we can read.
const MAX_ROUNDS: usize = 50;

pub struct JobTracker {
    pub job: JobProcesses,
    start: Moment,
    /// The processes that began before this moment have been looked at by `follow`.
    noted_until: Moment,
}

impl JobTracker {
    /// A tracker for a job that begins now. It must be made before the command can start anything.
    pub fn new(id: Id, kind: Kind, command: Option<ProcessId>, lifeline: Option<FileId>) -> JobTracker {
        let start = Moment::now();
        let job = JobProcesses {
            id,
            owner: sys::uid(),
            known: command.into_iter().collect(),
            since: if kind == Kind::Run { start } else { Moment::at(0) },
            lifeline,
            goes_by_id: true,
            is_traceable: true,
            has_container_client: OnceCell::new(),
        };
        JobTracker { job, start, noted_until: start }
    }

    /// A tracker for a job that began before this process did.
    pub fn of(job: JobProcesses) -> JobTracker {
        JobTracker { start: job.since, noted_until: job.since, job }
    }

    /// Adds the command, if it was started after the tracker was made.
    pub fn note_command(&mut self, command: Option<ProcessId>) {
        self.job.known.extend(command);
    }

    /// When the job began, in clock ticks after boot.
    pub fn since_ticks(&self) -> u64 {
        self.start.ticks
    }

    /// Call this once no process has the job's lifeline. Later searches then need not read any descriptors.
    pub fn forget_lifeline(&mut self) {
        self.job.lifeline = None;
    }

    /// From now on, the job is only the processes that it has now, and their descendants.
    pub fn forget_id(&mut self) {
        self.processes();
        self.job.goes_by_id = false;
    }

    /// Remembers the job's new processes, which may later lose their parents and their variables.
    pub fn follow(&mut self) {
        if self.noted_until.has_no_newer_pid() {
            return;
        }
        let now = Moment::now();
        let new = self.noted_until.pids_until(now);
        self.noted_until = now;
        // Ignore the lifeline here. Reading descriptors costs the most, and `processes` finds its holders later.
        let lifeline = self.job.lifeline.take();
        let found = self.job.processes(&ProcessTable::default(), &new);
        self.job.known.retain(|process| process.is_alive());
        self.job.known.extend(found);
        self.job.lifeline = lifeline;
    }

    /// The job's live processes, oldest first. If the list is empty, the job's GPU memory is free too.
    pub fn processes(&mut self) -> Vec<ProcessId> {
        let table = ProcessTable::default();
        let mut pids: Vec<_> = self.job.known.iter().map(|process| process.pid).collect();
        pids.retain(|_| procfs::shows_our_pids());
        let mut found = self.job.processes(&table, &pids);
        let mut from = self.start;
        // A process can fork and exit while we read, so go on until a round brings no new pid.
        for _ in 0..MAX_ROUNDS {
            let now = Moment::now();
            let mut new = from.pids_until(now);
            from = now;
            new.retain(|pid| !(table.has_seen(*pid) && pids.contains(pid)));
            if new.is_empty() {
                break;
            }
            found.extend(self.job.processes(&table, &new));
            pids.extend(new);
            if from.has_no_newer_pid() {
                break;
            }
        }
        found.sort_unstable();
        found.dedup();
        if found.is_empty() {
            self.wait_for_dying(&table, &pids);
        }
        self.job.known = found.iter().copied().collect();
        found
    }

    /// Waits briefly for the dying processes among `pids` that could be in the job.
    ///
    /// A dying process loses its variables and descriptors before its GPU memory. So we can no longer tell whose it is.
    fn wait_for_dying(&self, table: &ProcessTable, pids: &[i32]) {
        let deadline = Instant::now() + DRIVER_STEP;
        for process in pids.iter().filter_map(|pid| table.get(*pid)) {
            let could_be_ours = !self.job.since.is_after(process.id)
                && !process.stat.ended
                && !super::is_helper(&process)
                && process.owner() == Some(self.job.owner);
            if could_be_ours
                && procfs::stat(process.id.pid).is_some_and(|now| now.exiting)
                && let Some(dying) = process.id.open()
            {
                dying.ends_by(Some(deadline));
            }
        }
    }
}
