//! The live jobs, as `cancel`, `extend` and the completions name them.

use anyhow::{Result, ensure};

use crate::cli::JobName;
use crate::ledger::{Id, JobLabel, Ledger};
use crate::reserve::observe::Entry;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Waiting,
    Running,
    /// Submitted, and neither of those: it has no GPU, or is between two tries.
    Submitted,
}

pub struct Job {
    pub id: Id,
    pub owner: u32,
    pub state: State,
    pub label: Option<JobLabel>,
}

pub fn list(ledger: &Ledger) -> Result<Vec<Job>> {
    // In the order of a job's life, so that one that moves on meanwhile is not missed.
    let mut waiting = Vec::new();
    for entry in ledger.all_places()?.iter().filter_map(|place| Entry::read(ledger, place).transpose()) {
        let Entry { place, owner, label, .. } = entry?;
        waiting.push(Job { id: place.id, owner, state: State::Waiting, label: label.map(|label| label.job) });
    }
    let running = ledger.reservations()?.into_iter().map(|r| Job {
        id: r.holder.id,
        owner: r.holder.owner,
        state: State::Running,
        label: r.label.map(|label| label.job),
    });
    let mut jobs: Vec<_> = running.chain(waiting).collect();
    for it in ledger.submissions()? {
        if !jobs.iter().any(|job| job.id == it.id) && ledger.watch_submission(it.id)?.is_some() {
            jobs.push(Job { id: it.id, owner: it.owner, state: State::Submitted, label: None });
        }
    }
    let mut seen = std::collections::HashSet::new();
    jobs.retain(|job| seen.insert((job.id, job.owner)));
    Ok(jobs)
}

/// One job, or for a pid all that it has. They are ours, unless we are root.
pub fn find(all: &[Job], name: JobName) -> Result<Vec<&Job>> {
    let is_named = |job: &&Job| match name {
        JobName::Id(id) => job.id == id,
        JobName::Pid(pid) => job.label.as_ref().is_some_and(|label| label.pid == pid),
    };
    let mut found: Vec<_> = all.iter().filter(is_named).collect();
    ensure!(
        !found.is_empty(),
        "no job {name} waits or runs; it may have ended already\n`gpulock status --mine` shows your jobs' ids and pids."
    );
    // Anyone can forge a namesake, and a container's pid can be the same as one of ours.
    if found.iter().any(|job| job.owner == crate::sys::uid()) {
        found.retain(|job| job.owner == crate::sys::uid());
    }
    if found.iter().any(|job| job.label.as_ref().is_some_and(|label| label.local_pid().is_some())) {
        found.retain(|job| job.label.as_ref().is_some_and(|label| label.local_pid().is_some()));
    }
    ensure!(
        found.iter().all(|job| job.owner == found[0].owner),
        "{name} names the jobs of several users\nGive an id; `gpulock status --json` lists them."
    );
    found.iter().try_for_each(|job| super::release::check_owner(job.id, job.owner)).map(|()| found)
}
