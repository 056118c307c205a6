//! What is left of a job that its record calls active. A command can outlive its supervisor, and must then not be
//! started a second time.

use std::time::Instant;

use anyhow::Result;

use super::Record;
use crate::job::{JobProcesses, ProcessTable};
use crate::ledger::Ledger;
use crate::sys::process::ProcessId;
use crate::sys::procfs;

impl Record {
    /// Whether the job has a supervisor, a backlog, a reservation or any process.
    pub(super) fn is_alive(&self) -> Result<bool> {
        if self.folder.is_supervised(self.spec.id)? {
            return Ok(true);
        }
        let has_lost_lifeline = self.folder.live.stat(&self.spec.id.to_string()).is_err();
        if has_lost_lifeline && self.ledger()?.supervisor_of(self.key())?.is_some() {
            return Ok(true);
        }
        // A waiter dies with its supervisor.
        if !self.progress.command.as_ref().is_some_and(|command| command.is_of_this_boot()) {
            return Ok(false);
        }
        let has_reservation = self.ledger()?.holders()?.iter().any(|holder| holder.key() == self.key());
        Ok(has_reservation || self.oldest_process().is_some())
    }

    /// Sleeps until the job is no longer alive. Returns false if the deadline comes first.
    pub fn ends_by(&self, deadline: Option<Instant>) -> Result<bool> {
        if !self.folder.supervision_ends_by(self.spec.id, deadline)? {
            return Ok(false);
        }
        // The supervisor usually outlasts the rest of its job, and has recorded the end.
        let Ok(Some(now)) = self.folder.read(self.spec.id) else { return Ok(true) };
        if !now.progress.state.is_active() {
            return Ok(true);
        }
        let ledger = now.ledger()?;
        if ledger.supervisor_of(now.key())?.is_some_and(|supervisor| !supervisor.ends_by(deadline))
            || !ledger.wait_for_release(now.key(), deadline)?
        {
            return Ok(false);
        }
        while let Some(oldest) = now.oldest_process() {
            if oldest.open().is_some_and(|oldest| !oldest.ends_by(deadline)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The processes of a running job. None if the job does not run in this boot.
    pub fn processes(&self) -> Option<JobProcesses> {
        let command = self.progress.command.as_ref().filter(|command| command.is_of_this_boot())?;
        Some(JobProcesses::of_command(self.key(), command.process()))
    }

    fn oldest_process(&self) -> Option<ProcessId> {
        self.processes()?.processes(&ProcessTable::default(), &procfs::pids()).first().copied()
    }

    pub fn ledger(&self) -> Result<Ledger> {
        Ledger::open(self.spec.pool.location())
    }
}
