//! `--after` and `--after-any`: what the jobs that a job follows mean for it. Such a job is their *follower*.

use std::collections::{HashMap, HashSet};

use super::{JobSpec, JobState, Record, Records};
use crate::ledger::Id;
use crate::text;

/// How far a job has come, as its followers see it.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    Active,
    /// It goes on only after `resume`.
    Stopped(JobState),
    Unreadable,
    Ended(JobState),
    Deleted,
}

impl Standing {
    fn of(record: &Record) -> Standing {
        match record.progress.state {
            state if state.is_active() => Standing::Active,
            state if record.is_resumable() => Standing::Stopped(state),
            state => Standing::Ended(state),
        }
    }

    pub fn is_final(self) -> bool {
        matches!(self, Standing::Ended(_) | Standing::Deleted)
    }

    /// Whether the job has ended for good, without success.
    pub fn has_gone_wrong(self) -> bool {
        self.is_final() && self != Standing::Ended(JobState::Ok)
    }

    /// Names a job with this standing: "job 3f2a…, which is paused".
    pub fn describe(self, id: Id) -> String {
        let remark = match self {
            Standing::Active => return format!("job {id}"),
            Standing::Stopped(state) => format!("which is {state}"),
            Standing::Unreadable => "whose record cannot be read".to_owned(),
            Standing::Ended(JobState::Failed) => "which failed".to_owned(),
            Standing::Ended(JobState::TimeLimit) => "which reached its time limit".to_owned(),
            Standing::Ended(state) => format!("which was {state}"),
            Standing::Deleted => "whose record has been deleted".to_owned(),
        };
        format!("job {id}, {remark}")
    }
}

/// What a follower is to do.
#[derive(PartialEq)]
pub enum Readiness {
    Ready,
    WaitsFor(Vec<Id>),
    SkippedFor(Id),
}

/// Reads the jobs that others follow, each only once.
pub struct Dependencies<'a> {
    records: &'a Records,
    known: HashMap<Id, Standing>,
}

impl<'a> Dependencies<'a> {
    pub fn new(records: &'a Records) -> Dependencies<'a> {
        Dependencies { records, known: HashMap::new() }
    }

    pub fn standing(&mut self, id: Id) -> Standing {
        *self.known.entry(id).or_insert_with(|| match self.records.get(id) {
            Ok(Some(record)) => Standing::of(&record),
            Ok(None) => Standing::Deleted,
            Err(_) => Standing::Unreadable,
        })
    }

    pub fn readiness(&mut self, spec: &JobSpec) -> Readiness {
        if let Some(id) = spec.after.iter().find(|id| self.standing(**id).has_gone_wrong()) {
            return Readiness::SkippedFor(*id);
        }
        let open: Vec<_> = spec.dependencies().filter(|id| !self.standing(*id).is_final()).collect();
        if open.is_empty() { Readiness::Ready } else { Readiness::WaitsFor(open) }
    }

    /// The reason of a job that is skipped for this one.
    pub fn why_skipped(&mut self, id: Id) -> String {
        format!("it was to follow {}", self.standing(id).describe(id))
    }

    /// Gives each waiting follower among these jobs a reason that says what it still waits for.
    pub fn explain(records: &Records, jobs: &mut [Record]) {
        let known = jobs.iter().map(|job| (job.spec.id, Standing::of(job))).collect();
        let mut dependencies = Dependencies { records, known };
        for job in jobs.iter_mut().filter(|job| job.is_following()) {
            let Readiness::WaitsFor(open) = dependencies.readiness(&job.spec) else { continue };
            // One that needs the user's help is the one to name.
            let stopped = open.iter().find(|id| dependencies.standing(**id) != Standing::Active);
            let Some(id) = stopped.or(open.first()).copied() else { continue };
            let named = dependencies.standing(id).describe(id);
            job.progress.reason = Some(match open.len() {
                1 => format!("it waits for {named}"),
                count => format!("it waits for {}, such as {named}", text::count(count, "job")),
            });
        }
    }
}

impl Record {
    /// Whether the job waits for others, and so is not in the queue.
    pub fn is_following(&self) -> bool {
        self.progress.follows && self.progress.state == JobState::Waiting
    }
}

impl Records {
    /// The first of the `targets` that these jobs are, or follow at any remove.
    pub fn find_upstream(&self, from: &[Id], targets: &HashSet<Id>) -> Option<Id> {
        let mut seen: HashSet<_> = from.iter().copied().collect();
        let mut next = from.to_vec();
        while let Some(id) = next.pop() {
            if targets.contains(&id) {
                return Some(id);
            }
            if let Ok(Some(record)) = self.get(id) {
                next.extend(record.spec.dependencies().filter(|id| seen.insert(*id)));
            }
        }
        None
    }
}

/// The jobs in the same order, except that each comes after those among them that it follows.
pub fn in_order_of_dependency(jobs: Vec<Record>) -> Vec<Record> {
    let mut next: Vec<_> = jobs.iter().rev().map(|job| (job.spec.id, None)).collect();
    let mut left: HashMap<_, _> = jobs.into_iter().map(|job| (job.spec.id, job)).collect();
    let mut ordered = Vec::new();
    // A job is met twice. The second time it carries its record, and all that it follows has been placed.
    while let Some((id, record)) = next.pop() {
        if let Some(record) = record {
            ordered.push(record);
        } else if let Some(record) = left.remove(&id) {
            let before: Vec<_> = record.spec.dependencies().filter(|id| left.contains_key(id)).collect();
            next.push((id, Some(record)));
            next.extend(before.into_iter().rev().map(|id| (id, None)));
        }
    }
    ordered
}
