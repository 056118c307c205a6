//! How each submitted job came out in the end, for `wait`. A job may have had many tries, or none, so this is a line
//! of its own in the history's files. It is no entry, and readers of entries skip it.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::history::{self, History};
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
    let entries = history.folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let mut files: Vec<_> = entries
        .filter(|entry| history::is_history_file(&entry.file_name().to_string_lossy()))
        .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
        .collect();
    files.sort_by_key(|(_, metadata)| Reverse(metadata.mtime()));
    let opened = files.into_iter().filter_map(|(path, _)| history::open_to_read(&path));
    opened.filter(|(_, metadata)| [0, metadata.uid()].contains(&sys::uid())).flat_map(|(file, metadata)| {
        let lines = BufReader::new(file.take(history::LARGEST_READ)).split(b'\n').map_while(Result::ok);
        lines
            .filter(|line| line.starts_with(b"{\"submitted\""))
            .filter_map(|line| serde_json::from_slice::<ResultLine>(&line).ok())
            .map(move |line| (JobKey { id: line.submitted, owner: metadata.uid() }, line.status))
    })
}
