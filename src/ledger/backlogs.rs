//! The lists of parked jobs: submitted jobs that are so deep in the queue that they have no ticket yet.
//!
//! A list only describes. No plan that hands out GPUs reads it. Each backlog has one, and a lifeline of the same name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::lifeline::{self, Probe};
use super::{Id, JobLabel, Ledger, Place, QueueEntry, TicketLabel, WaitState, Want, names};
use crate::sys;

/// A longer list gets no more notes, because the lock folder is often small.
const LARGEST_WITH_NOTES: u64 = 1 << 20;
/// The most that is read of one user's lists. It is enough for 10,000 jobs and the lines of as many that have left.
const MOST_BYTES_PER_USER: u64 = 4 << 20;
const MOST_JOBS_PER_USER: usize = 10_000;
const RETRY: Duration = Duration::from_secs(10);
/// Enough for a request that could use any of 64 GPUs.
const LARGEST_SAMPLE: usize = 8 * 1024;

/// A parked job, as other users may see it. The names are short, because there can be thousands.
#[derive(Clone, Serialize, Deserialize)]
pub struct ParkedJob {
    pub id: Id,
    /// Nanoseconds of uptime. It is in the future while a retry pauses.
    #[serde(rename = "at")]
    pub arrival: u64,
    #[serde(rename = "of")]
    pub class: u64,
    /// The program's name alone.
    #[serde(rename = "run")]
    pub command: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    #[serde(rename = "for", skip_serializing_if = "Option::is_none")]
    pub time_limit: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line {
    Job(ParkedJob),
    Left(Id),
    Class(Box<Sample>),
}

/// A waiter that stands for the parked jobs of its class.
#[derive(Clone, Serialize, Deserialize)]
struct Sample {
    priority: i32,
    parent: Option<Id>,
    label: TicketLabel,
}

/// Our own list. Changes are appended, and the file is written anew once half of it is out of date.
#[derive(Default)]
pub struct BacklogList {
    jobs: HashMap<Id, ParkedJob>,
    samples: HashMap<u64, Sample>,
    /// None while there are no jobs, or no room.
    files: Option<ListFiles>,
    /// How many jobs in the file have left since.
    lines_left: usize,
    /// When the list last found no room.
    failed: Option<Instant>,
}

struct ListFiles {
    tag: Id,
    /// The paths of the lifeline and of the list. Anyone can rename or remove the second.
    paths: [PathBuf; 2],
    lifeline: File,
    list: File,
}

impl BacklogList {
    pub fn add(&mut self, mut job: ParkedJob) {
        let is_long = |files: &ListFiles| files.list.metadata().is_ok_and(|it| it.len() > LARGEST_WITH_NOTES);
        if self.files.as_ref().is_some_and(is_long) {
            job.note = None;
        }
        self.append(&Line::Job(job.clone()));
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: Id) {
        if self.jobs.remove(&id).is_some() {
            self.append(&Line::Left(id));
            self.lines_left += 1;
        }
    }

    /// Notes what the jobs of this waiter's class want, unless that is known.
    pub fn describe_class(&mut self, place: &Place, label: &TicketLabel, has_own_limits: bool) {
        let Some(class) = label.class else { return };
        let mut label = TicketLabel { state: WaitState::default(), ..label.clone() };
        label.want.busy.clear();
        let known = self.samples.get(&class).map(|known| &known.label);
        if let Some(terms) = &mut label.terms {
            terms.next_since = None;
            // A job's own limit is in its own line. Only a limit that the host has given matters here.
            if has_own_limits {
                terms.time_limit = None;
            }
        }
        if known.is_none_or(|known| known.shape() != label.shape()) {
            let sample = Sample { priority: place.priority.0, parent: place.parent, label };
            self.append(&Line::Class(Box::new(sample.clone())));
            self.samples.insert(class, sample);
        }
    }

    /// The place and the label that a job of ours will have. None until its class has been described.
    pub fn ticket_of(&self, id: Id) -> Option<(Place, TicketLabel)> {
        let job = self.jobs.get(&id)?;
        let entry = entry_of(job.clone(), Some(self.samples.get(&job.class)?), sys::uid(), Timestamp::now());
        Some((entry.place, entry.label?))
    }

    /// If a line finds no room, the list is given up. `publish` then tries again.
    fn append(&mut self, line: &Line) {
        if let Some(files) = self.files.take_if(|files| files.list.write_all(&encode([line])).is_err()) {
            let _ = files.list.set_len(0);
        }
    }

    /// Whether `publish` has something to do.
    pub fn is_outdated(&self) -> bool {
        if self.failed.is_some_and(|failed| failed.elapsed() < RETRY) {
            return false;
        }
        let is_at = |(path, file): (&PathBuf, &File)| matches!((path.symlink_metadata(), file.metadata()), (Ok(named), Ok(ours)) if named.ino() == ours.ino());
        match &self.files {
            Some(files) if self.lines_left <= self.jobs.len() => {
                !files.paths.iter().zip([&files.lifeline, &files.list]).all(is_at)
            }
            Some(_) => true,
            None => !self.jobs.is_empty(),
        }
    }

    /// Writes the list anew, or removes it if it is empty.
    pub fn publish(&mut self, ledger: &Ledger) {
        let old = self.files.take();
        self.lines_left = 0;
        let written = if self.jobs.is_empty() { Ok(None) } else { self.write(ledger).map(Some) };
        // The old list stays until now, so that a reader misses no job.
        if let Some(old) = old {
            ledger.remove_backlog(&names::backlog(old.tag), sys::uid());
        }
        self.failed = written.is_err().then(Instant::now);
        self.files = written.unwrap_or_default();
    }

    fn write(&self, ledger: &Ledger) -> Result<ListFiles> {
        let samples = self.samples.values().map(|sample| Line::Class(Box::new(sample.clone())));
        let lines: Vec<_> = samples.chain(self.jobs.values().cloned().map(Line::Job)).collect();
        let tag = Id::new()?;
        let name = names::backlog(tag);
        let lifeline = ledger.queue.publish_lifeline(&name, lifeline::MODE)?;
        let write = || -> Result<File> {
            let mut list = ledger.create_label(&name)?;
            list.write_all(&encode(&lines))?;
            Ok(list)
        };
        let list = write().inspect_err(|_| ledger.remove_backlog(&name, sys::uid()))?;
        Ok(ListFiles { tag, paths: [ledger.queue.path_of(&name), ledger.labels.path_of(&name)], lifeline, list })
    }
}

fn encode<'a>(lines: impl IntoIterator<Item = &'a Line>) -> Vec<u8> {
    lines
        .into_iter()
        .filter_map(|line| serde_json::to_string(line).ok())
        .flat_map(|json| (json + "\n").into_bytes())
        .collect()
}

impl Ledger {
    fn remove_backlog(&self, name: &str, owner: u32) {
        self.labels.owned_by(owner).remove(name);
        self.queue.owned_by(owner).remove(name);
    }

    /// The live backlogs among these names in the queue's folder, each with its owner. Removes the dead ones' files.
    pub(super) fn backlogs_among<'a>(&self, names: &'a [String]) -> Result<Vec<(&'a String, u32)>> {
        let mut live = Vec::new();
        for name in names.iter().filter(|name| name.starts_with(names::BACKLOG)) {
            match self.queue.probe(name)? {
                Probe::Alive(_, metadata) => live.push((name, metadata.uid())),
                Probe::Dead(owner) => self.remove_backlog(name, owner),
                Probe::Missing => {}
            }
        }
        Ok(live)
    }

    /// The owner of each backlog that has jobs in the queue.
    pub fn backlog_owners(&self) -> Result<Vec<u32>> {
        Ok(self.backlogs_among(&self.queue.names()?)?.into_iter().map(|(_, owner)| owner).collect())
    }

    /// Every waiter, with or without a ticket, in order. A parked job's label has the pid 0.
    pub fn all_waiters(&self) -> Result<Vec<QueueEntry>> {
        // The lists come first, because a job gets its ticket before it leaves its list.
        let mut all: BTreeMap<_, _> = self.parked_entries()?.into_iter().map(|entry| (entry.key(), entry)).collect();
        let tickets = self.queue_entries(&self.all_places()?)?;
        let (labelled, bare): (Vec<_>, Vec<_>) = tickets.into_iter().partition(|entry| entry.label.is_some());
        for entry in &labelled {
            all.remove(&entry.key());
        }
        let bare: Vec<_> = bare.into_iter().filter(|entry| !all.contains_key(&entry.key())).collect();
        let mut all: Vec<_> = all.into_values().chain(labelled).chain(bare).collect();
        all.sort_by(|a, b| a.place.cmp(&b.place));
        Ok(all)
    }

    /// The parked jobs, in no order. One can be there twice.
    pub fn parked_entries(&self) -> Result<Vec<QueueEntry>> {
        let mut entries = Vec::new();
        let mut read = HashSet::new();
        // For each user, how many more bytes and jobs to read.
        let mut allowances: BTreeMap<u32, (u64, usize)> = BTreeMap::new();
        // Twice, because a list that is written anew has another name.
        for _ in 0..2 {
            for (name, owner) in self.backlogs_among(&self.queue.names()?)? {
                let Some(file) = self.labels.owned_by(owner).open_file(name) else { continue };
                if read.insert(name.clone()) {
                    let (bytes, jobs) = allowances.entry(owner).or_insert((MOST_BYTES_PER_USER, MOST_JOBS_PER_USER));
                    let mut list = Vec::new();
                    let _ = file.take(*bytes).read_to_end(&mut list);
                    let found = entries_in(&list, owner, *jobs);
                    *bytes -= list.len() as u64;
                    *jobs -= found.len();
                    entries.extend(found);
                }
            }
        }
        Ok(entries)
    }
}

fn entries_in(list: &[u8], owner: u32, most: usize) -> Vec<QueueEntry> {
    let mut jobs = HashMap::new();
    let mut samples = HashMap::new();
    for line in list.split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()) {
        match line {
            Line::Job(job) => drop(jobs.insert(job.id, job)),
            Line::Left(id) => drop(jobs.remove(&id)),
            Line::Class(sample) if sample.label.is_small_enough_to_copy() => {
                drop(samples.insert(sample.label.class, sample))
            }
            Line::Class(_) => {}
        }
    }
    let (now, clock) = (sys::uptime(), Timestamp::now());
    let entry = |job: ParkedJob| {
        let waited = now.checked_sub(Duration::from_nanos(job.arrival))?;
        let sample = samples.get(&Some(job.class)).map(|sample| &**sample);
        Some(entry_of(job, sample, owner, clock.checked_sub(waited).ok()?))
    };
    jobs.into_values().take(most).filter_map(entry).collect()
}

impl TicketLabel {
    /// A label that stands for many jobs is copied for each, so a forged one must not be large.
    pub fn is_small_enough_to_copy(&self) -> bool {
        serde_json::to_vec(self).is_ok_and(|json| json.len() <= LARGEST_SAMPLE)
    }
}

/// A parked job as if it had a ticket. With no sample, it wants no GPU.
fn entry_of(job: ParkedJob, sample: Option<&Sample>, owner: u32, queued: Timestamp) -> QueueEntry {
    let ParkedJob { id, arrival, class, command, note, time_limit } = job;
    let like = sample.map(|sample| &sample.label);
    let mut terms = like.and_then(|label| label.terms.clone());
    if let Some(terms) = &mut terms {
        terms.time_limit = time_limit.or(terms.time_limit);
    }
    let label = TicketLabel {
        job: JobLabel {
            id: Some(id),
            pid: 0,
            pid_namespace: None,
            pid_started: None,
            command,
            note,
            queued,
            words: None,
        },
        want: like.map_or_else(Want::default, |label| label.want.clone()),
        share: like.and_then(|label| label.share),
        terms,
        class: Some(class),
        state: WaitState::default(),
    };
    let place = Place {
        priority: std::cmp::Reverse(sample.map_or(0, |sample| sample.priority)),
        arrival,
        id,
        parent: sample.and_then(|sample| sample.parent),
        shape: Place::shape_of(&class),
        rest: String::new(),
    };
    QueueEntry::of_this_release(place, owner, label)
}
