//! Turns what a user typed for a job into a whole id or a pid.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail};

use super::live_jobs::{self, LiveJob};
use crate::cli::TypedJob;
use crate::config::Config;
use crate::ledger::{Id, IdPrefix};
use crate::record::{Record, Records};
use crate::sys;

#[derive(Clone, Copy)]
pub enum JobName {
    Id(Id),
    Pid(i32),
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            JobName::Id(id) => id.fmt(f),
            JobName::Pid(pid) => pid.fmt(f),
        }
    }
}

/// The jobs that a short id can mean.
pub struct KnownJobs<'a> {
    pub live: &'a [LiveJob],
    /// Other jobs of ours that the command would take.
    pub usable: &'a [Id],
    /// Jobs of ours that it would refuse. A user who means one of these must not get another job instead.
    pub unusable: &'a [Id],
}

impl KnownJobs<'_> {
    /// Our own ids come first, because a stranger can make an id that begins like one of ours.
    pub fn complete(&self, prefix: IdPrefix, with_unusable: bool) -> Result<Option<Id>> {
        if let Some(id) = prefix.whole() {
            return Ok(Some(id));
        }
        let live = self.live.iter().map(|job| job.key);
        let own = live.clone().filter(|job| job.owner == sys::uid()).map(|job| job.id);
        let unusable = self.unusable.iter().filter(|_| with_unusable);
        match prefix.find(own.chain(self.usable.iter().chain(unusable).copied()))? {
            None => prefix.find(live.filter(|job| live_jobs::check_owner(*job).is_ok()).map(|job| job.id)),
            found => Ok(found),
        }
    }

    pub fn resolve(&self, typed: TypedJob) -> Result<JobName> {
        let is_a_jobs_pid = |pid: &i32| self.live.iter().any(|job| job.may_have_pid(*pid));
        let Some(prefix) = typed.prefix else { return typed.pid.map(JobName::Pid).context("no job is named") };
        if let Some(pid) = typed.pid.filter(is_a_jobs_pid) {
            if !matches!(self.complete(prefix, false), Ok(None)) {
                bail!(
                    "{pid} is a job's pid, and also the start of an id\nGive the whole id; `gpulock status --mine` shows it."
                );
            }
            return Ok(JobName::Pid(pid));
        }
        match (self.complete(prefix, true)?, typed.pid) {
            (Some(id), _) => Ok(JobName::Id(id)),
            (None, Some(pid)) => Ok(JobName::Pid(pid)),
            (None, None) => Err(no_such_id(prefix)),
        }
    }
}

/// The ids of our submitted jobs, if they are needed to make sense of this id.
pub fn recorded_if_short(config: &Config, prefix: Option<IdPrefix>) -> Vec<Id> {
    let is_short = prefix.is_some_and(|prefix| prefix.whole().is_none());
    if is_short { Records::open(config).and_then(|records| records.ids()).unwrap_or_default() } else { Vec::new() }
}

pub fn no_such_id(prefix: IdPrefix) -> anyhow::Error {
    anyhow!("you have no job whose id starts with {prefix}\n`gpulock jobs` and `gpulock status --mine` show the ids.")
}

/// Our own submitted jobs with these ids, each once. Fails if any is unknown.
pub fn find_records(records: &Records, prefixes: &[IdPrefix]) -> Result<Vec<Record>> {
    let has_short_id = prefixes.iter().any(|prefix| prefix.whole().is_none());
    let all = if has_short_id { records.ids()? } else { Vec::new() };
    let mut seen = std::collections::HashSet::new();
    let mut found = Vec::new();
    for prefix in prefixes {
        let id = prefix.whole().map_or_else(|| prefix.find(all.iter().copied()), |id| Ok(Some(id)))?;
        let record = id.map(|id| records.get(id)).transpose()?.flatten().ok_or_else(|| {
            records.explain_missing(anyhow!(
                "you have no record of a job {prefix}\n\
                 `gpulock jobs` lists yours. Only `gpulock submit` makes one, and it is kept for 30 days."
            ))
        })?;
        if seen.insert(record.spec.id) {
            found.push(record);
        }
    }
    Ok(found)
}
