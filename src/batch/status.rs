//! Finds submitted jobs, waits for them, and tells how they ended.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::Result;

use super::results;
use crate::history::{History, HistoryEntry, Outcome};
use crate::ledger::{Id, JobKey, Ledger};
use crate::{exit, sys};

/// Finds the submitted jobs with these ids, live or ended. The set can have other jobs too.
///
/// Several users' jobs can have the same id.
pub fn known_jobs(ledger: &Ledger, history: &History, ids: &[Id]) -> Result<BTreeSet<JobKey>> {
    // Read the lock folder before the history, because a job's result is written before its lifeline is removed.
    // List the folder twice, because a listing can miss a lifeline that is being renamed.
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

/// Sleeps until the job has wholly ended. Returns false if the deadline comes first.
pub fn ends_by(ledger: &Ledger, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
    // Wait for the release too, because the last try may go on if the supervisor was killed.
    Ok(ledger.wait_for_submission(job, deadline)? && ledger.wait_for_release(job, deadline)?)
}

/// The exit status of each of these ended jobs, or None where it is lost.
///
/// Our own failed jobs then count as reported, so that the next `wait --mine` leaves them out.
pub fn collect(ledger: &Ledger, history: &History, jobs: &[JobKey]) -> Result<Vec<Option<u8>>> {
    let submissions = ledger.submissions()?;
    let results = results::read(history, jobs);
    let entries = LazyCell::new(|| history.entries().unwrap_or_default());
    let mut statuses = Vec::new();
    for job in jobs {
        let submission = submissions.iter().find(|submission| submission.job == *job);
        let recorded = submission.and_then(|submission| submission.status).or(results.get(job).copied());
        let status = recorded.or_else(|| status_of_last_try(&entries, *job));
        // A success stays in the lock folder. It is there only if the history could not be written, so it has no
        // other record.
        if let Some(submission) = submission
            && submission.job.owner == sys::uid()
            && submission.status != Some(0)
        {
            // The supervisor may have been killed before it wrote the result. Write it now, for the next `wait`.
            if !results.contains_key(job) {
                results::write(history, job.id, status.unwrap_or(exit::FAILED));
            }
            ledger.forget_submission(submission);
        }
        statuses.push(status);
    }
    Ok(statuses)
}

/// The exit status of a job's last try, for a job whose supervisor was killed. `entries` are oldest first.
fn status_of_last_try(entries: &[(u32, HistoryEntry)], job: JobKey) -> Option<u8> {
    let (_, entry) = entries.iter().rfind(|(owner, entry)| *owner == job.owner && entry.id == job.id)?;
    match entry.exit_status? {
        // Exit 0 after SIGTERM is not a success.
        0 if entry.outcome != Some(Outcome::Ok) => Some(exit::TERMINATED),
        status => Some(status),
    }
}
