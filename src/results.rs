//! How each submitted job came out in the end, for `wait`. A job may have had many tries, or none, so this is a line
//! of its own in the history's files. It is no entry, and readers of entries skip it.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;

use serde::{Deserialize, Serialize};

use crate::history::{self, History};
use crate::ledger::Id;
use crate::sys;

#[derive(Serialize, Deserialize)]
struct Line {
    submitted: Id,
    status: u8,
}

/// Returns whether it was written.
pub fn write(history: &History, id: Id, status: u8) -> bool {
    serde_json::to_string(&Line { submitted: id, status }).ok().and_then(|line| history.append(&line)).is_some()
}

/// The status of each of these jobs that is our own, or for root anyone's.
pub fn read(history: &History, ids: &[Id]) -> HashMap<Id, u8> {
    let entries = history.folders.iter().flat_map(fs::read_dir).flatten().flatten();
    let mut files: Vec<_> = entries
        .filter(|entry| history::is_history_file(&entry.file_name().to_string_lossy()))
        .filter_map(|entry| history::open_plain(File::options().read(true), &entry.path()).ok())
        .filter(|(_, metadata)| [0, metadata.uid()].contains(&sys::uid()))
        .collect();
    // Most jobs are in the newest file, and then the others need not be read.
    files.sort_by_key(|(_, metadata)| Reverse(metadata.mtime()));
    let lines = files
        .into_iter()
        .flat_map(|(file, _)| BufReader::new(file.take(history::LARGEST_READ)).split(b'\n').map_while(Result::ok));
    let mut results = lines
        .filter(|line| line.starts_with(b"{\"submitted\""))
        .filter_map(|line| serde_json::from_slice::<Line>(&line).ok());
    let (mut missing, mut found): (HashSet<_>, _) = (ids.iter().collect(), HashMap::new());
    while !missing.is_empty()
        && let Some(line) = results.next()
    {
        found.extend(missing.remove(&line.submitted).then_some((line.submitted, line.status)));
    }
    found
}
