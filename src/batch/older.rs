//! Jobs that have no record, because 0.2 submitted them. To drop support for 0.2, delete this file.
//!
//! Such a job's result is a line of its own in the history's files. That line is not a `HistoryEntry`, and readers of
//! entries skip it. A failure also stays in the name of the job's lifeline, until `wait` has reported it.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::history::{History, HistoryEntry, Outcome};
use crate::ledger::{Id, JobKey, Ledger};
use crate::record::{JobProgress, JobState};
use crate::{exit, sys};

#[derive(Serialize, Deserialize)]
struct ResultLine {
    submitted: Id,
    status: u8,
    /// The job has a record, so the line is only for those who cannot read that.
    #[serde(default)]
    recorded: bool,
}

/// Writes the result of a job that has a record. The `wait` of 0.2 needs it, and so does ours if the record is deleted
/// just after the end. Every end must be written, or an earlier run's success would stand for it.
pub fn write_result(history: &History, id: Id, progress: &JobProgress) {
    // 0.2 goes by a job's first line, and these jobs may yet be resumed.
    if !matches!(progress.state, JobState::Paused | JobState::Interrupted) {
        write(history, &ResultLine { submitted: id, status: progress.status_for_wait(), recorded: true });
    }
}

fn write(history: &History, result: &ResultLine) {
    if let Ok(line) = serde_json::to_string(result) {
        history.append(&line);
    }
}

/// Our own results, or for root everyone's, oldest first.
fn results(history: &History) -> impl Iterator<Item = (JobKey, ResultLine)> {
    // Read the files of simulated GPUs too. Then `wait` finds such a job after its end, even without `--simulate`.
    let files = history.files().unwrap_or_default().into_iter();
    files.filter(|file| [0, file.owner].contains(&sys::uid())).flat_map(|file| {
        let lines = file.lines::<ResultLine>(r#"{"submitted""#);
        lines.map(move |line| (JobKey { id: line.submitted, owner: file.owner }, line))
    })
}

/// The submitted jobs that the lock folder shows, and the ended jobs of 0.2. Several users' jobs can have one id.
pub fn known_jobs(ledger: &Ledger, history: &History) -> Result<BTreeSet<JobKey>> {
    // Read the lock folder before the history, because a job's result is written before its lifeline is removed.
    // List the folder twice, because a listing can miss a lifeline that is being renamed.
    let listed = [ledger.submissions()?, ledger.submissions()?];
    let ended = results(history).filter(|(_, line)| !line.recorded).map(|(job, _)| job);
    Ok(listed.iter().flatten().map(|submission| submission.job).chain(ended).collect())
}

/// Whether the job has left more of a trace than its result: a lifeline, or a try in the history.
pub fn has_run(ledger: &Ledger, history: &History, job: JobKey) -> Result<bool> {
    Ok(ledger.submissions()?.iter().any(|submission| submission.job == job)
        || history.entries()?.iter().any(|(owner, entry)| *owner == job.owner && entry.id == job.id))
}

/// Sleeps until the job has wholly ended. Returns false if the deadline comes first.
pub fn ends_by(ledger: &Ledger, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
    // Wait for the release too, because the last try may go on if the supervisor was killed.
    Ok(ledger.supervisor_of(job)?.is_none_or(|supervisor| supervisor.ends_by(deadline))
        && ledger.wait_for_release(job, deadline)?)
}

/// The exit status of each of these ended jobs, unless it is lost.
///
/// Our own failed jobs then count as reported, so that the next `wait --mine` leaves them out.
pub fn collect(ledger: &Ledger, history: &History, jobs: &[JobKey]) -> Result<HashMap<JobKey, u8>> {
    let submissions = ledger.submissions()?;
    let results: LazyCell<HashMap<_, _>, _> =
        LazyCell::new(|| results(history).map(|(job, line)| (job, line.status)).collect());
    let entries = LazyCell::new(|| history.entries().unwrap_or_default());
    let mut statuses = HashMap::new();
    for job in jobs {
        let submission = submissions.iter().find(|submission| submission.job == *job);
        let recorded = submission.and_then(|submission| submission.status).or_else(|| results.get(job).copied());
        let status = recorded.or_else(|| status_of_last_try(&entries, *job));
        // A success stays in the lock folder. It is there only if the history could not be written, so it has no
        // other trace.
        if let Some(submission) = submission
            && submission.job.owner == sys::uid()
            && submission.status != Some(0)
        {
            // The supervisor may have been killed before it wrote the result. Write it now, for the next `wait`.
            if !results.contains_key(job) {
                let status = status.unwrap_or(exit::FAILED);
                write(history, &ResultLine { submitted: job.id, status, recorded: false });
            }
            ledger.forget_submission(submission);
        }
        statuses.extend(status.map(|status| (*job, status)));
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
