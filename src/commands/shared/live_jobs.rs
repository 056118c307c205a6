//! Lists the jobs that wait or run, and finds them by id or pid. `cancel`, `extend` and the completions use this.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, anyhow, ensure};

use super::job_names::JobName;
use crate::cli::TypedJob;
use crate::job::ProcessTable;
use crate::ledger::{JobKey, JobLabel, Ledger, compat};
use crate::record::{JobState, Record};
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs};

#[derive(Clone, Copy, PartialEq)]
pub enum LiveState {
    Waiting,
    Running,
    /// Its record says that it runs, but it has no claim.
    RunningWithoutGpus,
    /// Any other submitted job with neither a ticket nor a claim. It is parked, is between two tries, or can be resumed.
    /// If we have no record of it, it may also use no GPU.
    Submitted,
}

pub struct LiveJob {
    pub key: JobKey,
    pub state: LiveState,
    pub label: Option<JobLabel>,
    pub record: Option<Record>,
    keeper_pid: Option<i32>,
}

/// The jobs that the lock folder shows, and those of `unfinished`, which are our own records.
pub fn list(ledger: &Ledger, unfinished: &[Record]) -> Result<Vec<LiveJob>> {
    let bare = LiveJob::bare;
    // Each is read before the next step of a job, so that one that moves on meanwhile is not missed.
    let parked = ledger.parked_entries()?;
    let mut waiting = Vec::new();
    for entry in ledger.queue_entries(&ledger.all_places()?)? {
        let key = entry.key();
        waiting.push(LiveJob { label: entry.label.map(|label| label.job), ..bare(key, LiveState::Waiting) });
    }
    let running = ledger.reservations()?.into_iter().map(|r| LiveJob {
        keeper_pid: r.label.as_ref().and_then(|label| label.keeper_pid),
        label: r.label.map(|label| label.job),
        ..bare(r.holder.key(), LiveState::Running)
    });
    let recorded = unfinished.iter().map(|record| {
        let runs = record.progress.state == JobState::Running;
        bare(record.key(), if runs { LiveState::RunningWithoutGpus } else { LiveState::Submitted })
    });
    let parked = parked.iter().map(|entry| bare(entry.key(), LiveState::Submitted));
    let mut seen = HashSet::new();
    let mut jobs: Vec<_> =
        running.chain(waiting).chain(recorded).chain(parked).filter(|job| seen.insert(job.key)).collect();
    for submission in ledger.submissions()? {
        if !seen.contains(&submission.job) && ledger.is_supervised(&submission)? && seen.insert(submission.job) {
            jobs.push(bare(submission.job, LiveState::Submitted));
        }
    }
    let records: HashMap<_, _> = unfinished.iter().map(|record| (record.key(), record)).collect();
    for job in &mut jobs {
        job.record = records.get(&job.key).copied().cloned();
    }
    Ok(jobs)
}

/// Like `list`, for looking up these names. Only a label gives a job's pid. So if a name may be a pid, jobs that have
/// lost their labels are first asked to put them back.
pub fn list_for(ledger: &Ledger, unfinished: &[Record], names: &[TypedJob]) -> Result<Vec<LiveJob>> {
    let all = list(ledger, unfinished)?;
    let missing: Vec<_> = all.iter().filter(|job| job.lacks_label()).map(|job| job.key).collect();
    if missing.is_empty() || names.iter().all(|name| name.pid.is_none()) {
        return Ok(all);
    }
    ledger.request_labels(&missing)?;
    list(ledger, unfinished)
}

/// Finds the job that has this id, or all the jobs that have this pid. They are our own, unless we are root.
///
/// Root gets every user's job with that id, because there is no way to tell which of them are forged.
pub fn find(all: &[LiveJob], name: JobName) -> Result<Vec<&LiveJob>> {
    let mut found: Vec<_> = all.iter().filter(|job| job.has_name(name)).collect();
    if found.is_empty() {
        return Err(not_found(all, name));
    }
    prefer(&mut found, |job| job.key.owner == sys::uid());
    if let JobName::Pid(pid) = name {
        // Anyone's label can name any pid, and a container's pid can be the same as one of ours.
        prefer(&mut found, |job| job.label.as_ref().is_some_and(|label| label.local_pid().is_some()));
        prefer(&mut found, |job| procfs::owner(pid) == Some(job.key.owner));
        ensure!(
            found.iter().all(|job| job.key.owner == found[0].key.owner),
            "{name} names the jobs of several users\nGive an id; `gpulock status --json` lists them."
        );
    }
    for job in &found {
        check_owner(job.key)?;
    }
    Ok(found)
}

/// The error for a name that no job has.
fn not_found(all: &[LiveJob], name: JobName) -> anyhow::Error {
    if let JobName::Pid(pid) = name {
        if let Some(job) = all.iter().find(|job| job.key.owner == sys::uid() && job.shows_pid(pid)) {
            return anyhow!(
                "process {pid} is not, or is no longer, that of job {0}\nTo mean that job, give its id: {0}",
                job.key.id
            );
        }
        if all.iter().any(|job| job.lacks_label() && check_owner(job.key).is_ok()) {
            return anyhow!(
                "no job is known to have pid {name}; it may have ended already, or be one that has no description\n\
                 That happens when the lock folder is full. Give the id: see `gpulock status --mine`, or the job's \
                 GPULOCK_ID."
            );
        }
    }
    anyhow!(
        "no job {name} waits or runs; it may have ended already\n`gpulock status --mine` shows your jobs' ids and pids."
    )
}

/// Keeps only the items that pass the test. If none does, keeps them all.
pub fn prefer<T>(found: &mut Vec<T>, is_better: impl Fn(&T) -> bool) {
    if found.iter().any(&is_better) {
        found.retain(is_better);
    }
}

/// Fails unless the job is our own, or we are root.
pub fn check_owner(job: JobKey) -> Result<()> {
    ensure!(
        [0, job.owner].contains(&sys::uid()),
        "job {} belongs to {}\nOnly they, or root, can do that.",
        job.id,
        sys::user_name(job.owner)
    );
    Ok(())
}

impl LiveJob {
    /// A job of which nothing more is known.
    pub fn bare(key: JobKey, state: LiveState) -> LiveJob {
        LiveJob { key, state, label: None, record: None, keeper_pid: None }
    }

    /// Whether the name surely means this job.
    pub fn has_name(&self, name: JobName) -> bool {
        match (name, &self.label) {
            (JobName::Id(id), _) => self.key.id == id,
            (JobName::Pid(pid), Some(label)) if label.local_pid() == Some(pid) => {
                // A lingering job still goes by its command's pid, until another process gets that pid.
                let is_reused = ProcessId::of(pid).is_some_and(|now| Some(now) != label.process());
                !is_reused && (!compat::may_be_swapped(label) || self.is_confirmed_by_open_files(pid))
            }
            (JobName::Pid(pid), _) => self.shows_pid(pid),
        }
    }

    /// Whether a user could have meant this job by this pid, even if that is not enough to act on.
    ///
    /// Another user's label can name any pid, so it counts only if the process belongs to that user.
    pub fn may_have_pid(&self, pid: i32) -> bool {
        (self.shows_pid(pid) || (self.lacks_label() && self.is_open_in(pid)))
            && (self.key.owner == sys::uid() || procfs::owner(pid) == Some(self.key.owner))
    }

    fn lacks_label(&self) -> bool {
        self.label.is_none() && matches!(self.state, LiveState::Waiting | LiveState::Running)
    }

    /// Whether this process has one of the job's files open for reading.
    fn is_open_in(&self, pid: i32) -> bool {
        !procfs::files_open_for_reading(pid, &self.key.id.to_string()).is_empty()
    }

    fn shows_pid(&self, pid: i32) -> bool {
        let command = self.record.as_ref().and_then(|record| record.progress.command.as_ref());
        match &self.label {
            Some(label) => label.pid == pid,
            None => command.is_some_and(|command| ProcessId::of(pid) == Some(command.process())),
        }
    }

    /// Whether the label's keeper, or this process or a descendant, has one of the job's files open.
    fn is_confirmed_by_open_files(&self, pid: i32) -> bool {
        let table = ProcessTable::default();
        if self.keeper_pid.is_some_and(|keeper| self.is_open_in(keeper)) {
            return true;
        }
        let is_descendant = |other: &i32| table.ancestry(*other).any(|ancestor| ancestor.id.pid == pid);
        let descendants: Vec<_> = procfs::pids().into_iter().filter(is_descendant).collect();
        descendants.into_iter().any(|descendant| self.is_open_in(descendant))
    }
}
