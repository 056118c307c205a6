//! Finds submitted jobs, waits for them, and tells how they ended.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;

use super::results;
use crate::history::{History, HistoryEntry, Outcome};
use crate::ledger::{Id, JobKey, Ledger};
use crate::{exit, sys};

/// The submitted jobs, live or ended, among which are those with these ids. Several users' jobs can have one id.
pub fn known_jobs(ledger: &Ledger, history: &History, ids: &[Id]) -> Result<BTreeSet<JobKey>> {
    // The lock folder first, as a job's result is written before its name goes. Twice, as a name can change meanwhile.
    let listed = [ledger.submissions()?, ledger.submissions()?];
    let mut known: BTreeSet<_> = listed.iter().flatten().map(|submission| submission.job).collect();
    let mut missing: BTreeSet<_> = ids.iter().map(|id| JobKey::ours(*id)).filter(|job| !known.contains(job)).collect();
    let mut ended = results::all(history).map(|(job, _)| job).filter(|job| ids.contains(&job.id));
    while !missing.is_empty()
        && let Some(job) = ended.next()
    {
        missing.remove(&job);
        known.insert(job);
    }
    Ok(known)
}

/// Sleeps until the job has wholly ended, and returns true; or until the deadline.
pub fn ends_by(ledger: &Ledger, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
    // If its supervisor was killed, its last try may go on.
    Ok(ledger.wait_for_submission(job, deadline)? && ledger.wait_for_release(job, deadline)?)
}

/// The exit status of each of these ended jobs, or None where it is lost. A failure of our own then counts as
/// reported, so that the next `wait --mine` leaves it out.
pub fn collect(ledger: &Ledger, history: &History, jobs: &[JobKey]) -> Result<Vec<Option<u8>>> {
    let submissions = ledger.submissions()?;
    let results = results::read(history, jobs);
    let entries = LazyCell::new(|| history.entries().unwrap_or_default());
    let mut statuses = Vec::new();
    for job in jobs {
        let submission = submissions.iter().find(|submission| submission.job == *job);
        let recorded = submission.and_then(|submission| submission.status).or(results.get(job).copied());
        let status = recorded.or_else(|| status_of_last_try(&entries, *job));
        // A success is left in the lock folder only if the history cannot be written. It has no other record, and stays.
        if let Some(submission) = submission.filter(|it| it.job.owner == sys::uid() && it.status != Some(0)) {
            // For the next `wait`, if the supervisor was killed before it could write this.
            if !results.contains_key(job) {
                results::write(history, job.id, status.unwrap_or(exit::FAILED));
            }
            ledger.forget_submission(submission);
        }
        statuses.push(status);
    }
    Ok(statuses)
}

/// For a job whose supervisor was killed. `entries` are oldest first.
fn status_of_last_try(entries: &[(u32, HistoryEntry)], job: JobKey) -> Option<u8> {
    let (_, entry) = entries.iter().rfind(|(owner, entry)| *owner == job.owner && entry.id == job.id)?;
    match entry.exit_status? {
        // Exit 0 after SIGTERM is not a success.
        0 if entry.outcome != Some(Outcome::Ok) => Some(exit::TERMINATED),
        status => Some(status),
    }
}
