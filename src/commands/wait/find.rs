//! Which jobs a `wait` is for.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, anyhow, bail, ensure};

use super::Awaited;
use crate::batch::older;
use crate::cli::TypedJob;
use crate::commands::shared::job_names::{JobName, KnownJobs};
use crate::commands::shared::live_jobs;
use crate::config::Config;
use crate::history::History;
use crate::ledger::{Id, JobKey, Ledger};
use crate::record::{Record, RecordProblem, Records};
use crate::reserve::environment;
use crate::{sys, text};

/// Our jobs that are active or paused, and those whose failure has not been reported.
///
/// A job does not wait for itself. If it has GPUs, it waits only for what it has submitted, because our other jobs may
/// be waiting for those GPUs.
pub(super) fn mine(ledger: &Ledger, records: &Records) -> Result<(Vec<Awaited>, Vec<RecordProblem>)> {
    let enclosing = environment::inherited_ids();
    let reservations = if enclosing.is_empty() { Vec::new() } else { ledger.reservations()? };
    let outer = enclosing.iter().find_map(|id| reservations.iter().find(|it| it.holder.key() == JobKey::ours(*id)));
    // An earlier try of the job had the same id.
    let is_for_us = |record: &Record| {
        outer.is_none_or(|outer| {
            let is_of_this_try = outer.label.as_ref().is_none_or(|label| label.since <= record.spec.submitted);
            record.spec.within.contains(&outer.holder.id) && is_of_this_try
        })
    };

    // The lock folder is read first, as a job's lifeline there is made before its record.
    let submissions = ledger.submissions()?;
    let mut listing = records.all()?;
    // Having no job in this pool is usual here, so only paused jobs are worth a word.
    listing
        .problems
        .extend(listing.paused_elsewhere_hint().map(|message| RecordProblem { message, may_hide_work: false }));
    let recorded: HashSet<_> = records.ids()?.into_iter().chain(records.unfinished_ids()?).collect();
    let is_older = |job: &JobKey| job.owner == sys::uid() && !recorded.contains(&job.id);
    let mut older: Vec<_> = submissions.iter().map(|submission| submission.job).filter(is_older).collect();
    if let Some(outer) = outer {
        let nested = ledger.places(Some(outer.holder.key()))?.into_iter().map(|place| place.id);
        let nested: Vec<_> = nested.chain(ledger.holders_within(outer.holder.key())?.iter().map(|it| it.id)).collect();
        let has_ended = |job: &JobKey| matches!(ledger.supervisor_of(*job), Ok(None));
        older.retain(|job| nested.contains(&job.id) || has_ended(job));
    }

    let is_open = |record: &Record| !record.progress.state.has_ended() || record.is_unreported_failure();
    let open = listing.records.into_iter().filter(|record| is_open(record) && is_for_us(record));
    let jobs = older.into_iter().map(Awaited::Older).chain(open.map(|record| Awaited::Recorded(Box::new(record))));
    Ok((jobs.filter(|job| !enclosing.contains(&job.key().id)).collect(), listing.problems))
}

/// The jobs with these names. They are our own, unless we are root.
pub(super) fn named(config: &Config, ledger: &Ledger, names: &[TypedJob]) -> Result<Vec<Awaited>> {
    let records = Records::open(config)?;
    let history = History::new(config);
    let older = LazyCell::new(|| older::known_jobs(ledger, &history).unwrap_or_default());
    let of_others = LazyCell::new(|| Records::of_others(config));
    let find = |id: Id| match records.get(id)? {
        Some(record) => Ok(Awaited::Recorded(Box::new(record))),
        None => without_own_record(ledger, &history, &older, &of_others, id).map_err(|it| records.explain_missing(it)),
    };
    if let Some(ids) = names.iter().map(|name| name.whole_id()).collect::<Option<Vec<_>>>() {
        return ids.into_iter().map(find).collect();
    }

    let live = live_jobs::list_for(ledger, &records.unfinished()?.records, names)?;
    let known = KnownJobs { live: &live, usable: &records.ids()?, unusable: &[] };
    let mut jobs = Vec::new();
    for name in names {
        match known.resolve(*name)? {
            JobName::Id(id) => jobs.push(find(id)?),
            pid => {
                for job in live_jobs::find(&live, pid)? {
                    jobs.push(find(job.key.id)?);
                }
            }
        }
    }
    Ok(jobs)
}

/// A job of 0.2, or another user's job.
fn without_own_record(
    ledger: &Ledger,
    history: &History,
    older: &BTreeSet<JobKey>,
    of_others: &[Records],
    id: Id,
) -> Result<Awaited> {
    let recorded = of_others.iter().filter_map(|records| records.get(id).ok().flatten());
    let mut found: Vec<_> = recorded.map(|record| Awaited::Recorded(Box::new(record))).collect();
    let has_record = !found.is_empty();
    for job in older.range(JobKey { id, owner: 0 }..=JobKey { id, owner: u32::MAX }) {
        // A result's line alone is too little to cast doubt on a record.
        if found.iter().all(|other| other.key() != *job) && (!has_record || older::has_run(ledger, history, *job)?) {
            found.push(Awaited::Older(*job));
        }
    }
    live_jobs::prefer(&mut found, |job| job.key().owner == sys::uid());
    let Some(job) = found.first() else { return Err(not_submitted(ledger, id)?) };
    live_jobs::check_owner(job.key())?;
    ensure!(
        found.len() == 1,
        "{id} names jobs of {}, and all but one are forged\nWait as the job's owner: sudo -u USER gpulock wait {id}",
        text::join(found.iter().map(|job| sys::user_name(job.key().owner)), " and ")
    );
    Ok(found.remove(0))
}

/// The error for an id that no submitted job has.
fn not_submitted(ledger: &Ledger, id: Id) -> Result<anyhow::Error> {
    let live = live_jobs::list(ledger, &[])?;
    let Ok(found) = live_jobs::find(&live, JobName::Id(id)) else {
        bail!(
            "you have submitted no job {id}, or its record has been deleted\n\
             `gpulock jobs` lists your submitted jobs. `gpulock history` also has those of `gpulock run`."
        )
    };
    let pid = found.iter().find_map(|job| job.label.as_ref()?.local_pid()).map_or("PID".into(), |pid| pid.to_string());
    Ok(anyhow!(
        "you have submitted no job {id}: it is a `gpulock run` or a hold, and only its parent learns its status\n\
         In the shell that started it, use `wait {pid}`. Elsewhere: tail --pid={pid} -f /dev/null\n\
         Next time, use `gpulock submit`."
    ))
}
