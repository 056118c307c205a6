//! The final exit status of each submitted job, for `wait`.
//!
//! A job may have had many tries, or none. So its result is a line of its own in the history's files. That line is not
//! a `HistoryEntry`, and readers of entries skip it.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::history::History;
use crate::ledger::{Id, JobKey};
use crate::sys;

#[derive(Serialize, Deserialize)]
struct ResultLine {
    submitted: Id,
    status: u8,
}

/// Writes a job's result to the history. Returns whether that worked.
pub fn write(history: &History, id: Id, status: u8) -> bool {
    serde_json::to_string(&ResultLine { submitted: id, status }).ok().and_then(|line| history.append(&line)).is_some()
}

/// The status of each of these jobs that has one.
pub fn read(history: &History, jobs: &[JobKey]) -> HashMap<JobKey, u8> {
    let mut missing: HashSet<_> = jobs.iter().collect();
    let mut found = HashMap::new();
    let mut results = all(history);
    while !missing.is_empty()
        && let Some((job, status)) = results.next()
    {
        if missing.remove(&job) {
            found.insert(job, status);
        }
    }
    found
}

/// Our own results, or for root everyone's. The newest file comes first, because it has most of the results wanted.
pub fn all(history: &History) -> impl Iterator<Item = (JobKey, u8)> {
    // Read the files of simulated GPUs too. Then `wait` finds such a job after its end, even without `--simulate`.
    let files = history.files().unwrap_or_default().into_iter().rev();
    files.filter(|file| [0, file.owner].contains(&sys::uid())).flat_map(|file| {
        let lines = file.lines::<ResultLine>(r#"{"submitted""#);
        lines.map(move |line| (JobKey { id: line.submitted, owner: file.owner }, line.status))
    })
}
