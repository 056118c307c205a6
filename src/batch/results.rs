//! How each submitted job came out in the end, for `wait`. A job may have had many tries, or none, so this is a line
//! of its own in the history's files. It is no entry, and readers of entries skip it.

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

/// Returns whether it was written.
pub fn write(history: &History, id: Id, status: u8) -> bool {
    serde_json::to_string(&ResultLine { submitted: id, status }).ok().and_then(|line| history.append(&line)).is_some()
}

/// The status of each of these jobs that has one.
pub fn read(history: &History, jobs: &[JobKey]) -> HashMap<JobKey, u8> {
    let (mut missing, mut found): (HashSet<_>, _) = (jobs.iter().collect(), HashMap::new());
    let mut results = all(history);
    while !missing.is_empty()
        && let Some((job, status)) = results.next()
    {
        found.extend(missing.remove(&job).then_some((job, status)));
    }
    found
}

/// Our own results, or for root everyone's. Most that are wanted are in the newest file, which comes first.
pub fn all(history: &History) -> impl Iterator<Item = (JobKey, u8)> {
    // Of either pool, so that a job on a simulated one can be waited for without `--simulate` once it has ended.
    let files = history.files().unwrap_or_default().into_iter().rev();
    files.filter(|file| [0, file.owner].contains(&sys::uid())).flat_map(|file| {
        let lines = file.lines::<ResultLine>(r#"{"submitted""#);
        lines.map(move |line| (JobKey { id: line.submitted, owner: file.owner }, line.status))
    })
}
