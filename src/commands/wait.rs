//! `gpulock wait`: for submitted jobs, through all their tries.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::jobs;
use crate::cli::WaitArgs;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::history::{History, Outcome};
use crate::ledger::{Id, JobKey, Ledger};
use crate::reserve::environment;
use crate::{results, sys, text};

const MAX_NAMED: usize = 10;

pub fn wait(config: &Config, args: &WaitArgs) -> Result<u8> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let (ledger, history) = (Ledger::open(config)?, History::new(config));
    let mut jobs = find(&ledger, &history, &args.ids)?;
    let mut done = 0;
    loop {
        if args.mine {
            // Again each time, as a job may submit more. A job that calls this does not wait for itself.
            let (own, all) = (environment::inherited_ids(), ledger.submissions()?);
            let new = all.iter().map(|it| it.job).filter(|job| job.owner == sys::uid() && !own.contains(&job.id));
            jobs.extend(new.filter(|job| !jobs.contains(job)).collect::<Vec<_>>());
        }
        if done == jobs.len() {
            return report(&ledger, &history, &jobs, config.flags.quiet);
        }
        for job in &jobs[done..] {
            if !ends_by(&ledger, *job, deadline)? {
                let id = job.id;
                let why =
                    format!("job {id} has not ended within the timeout\nIt goes on; see `gpulock status --mine`.");
                bail!(Stop::With(exit::NO_GPU, if config.flags.quiet { String::new() } else { why }));
            }
        }
        done = jobs.len();
    }
}

/// The jobs that these ids name. They are ours, unless we are root.
fn find(ledger: &Ledger, history: &History, ids: &[Id]) -> Result<Vec<JobKey>> {
    // In this order, as a job's result is written before its name goes. The second listing has any that was renamed.
    let listed = [ledger.submissions()?, ledger.submissions()?];
    let mut known: BTreeSet<_> = listed.iter().flatten().map(|submission| submission.job).collect();
    let mut missing: BTreeSet<_> = ids.iter().map(|id| JobKey::ours(*id)).filter(|job| !known.contains(job)).collect();
    let mut results = results::all(history).map(|(job, _)| job).filter(|job| ids.contains(&job.id));
    while !missing.is_empty()
        && let Some(job) = results.next()
    {
        missing.remove(&job);
        known.insert(job);
    }
    let find_one = |id: &Id| {
        let namesakes = JobKey { id: *id, owner: 0 }..=JobKey { id: *id, owner: u32::MAX };
        let mut found: Vec<_> = known.range(namesakes).copied().collect();
        jobs::prefer(&mut found, |job| job.owner == sys::uid());
        let Some(job) = found.first().copied() else {
            bail!(
                "you have submitted no job {id}\nGive an id that `gpulock submit` printed; `gpulock status --mine` shows them."
            )
        };
        jobs::check_owner(job)?;
        ensure!(
            found.len() == 1,
            "{id} names jobs of {}, and all but one are forged\nWait as the job's owner: sudo -u USER gpulock wait {id}",
            text::join(found.iter().map(|job| sys::user_name(job.owner)), " and ")
        );
        Ok(job)
    };
    ids.iter().map(find_one).collect()
}

fn ends_by(ledger: &Ledger, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
    // If the process that stays with it was killed, its last try may go on.
    Ok(ledger.wait_for_submission(job, deadline)? && ledger.wait_for_release(job, deadline)?)
}

fn report(ledger: &Ledger, history: &History, jobs: &[JobKey], quiet: bool) -> Result<u8> {
    let (left, results) = (ledger.submissions()?, results::read(history, jobs));
    let entries = LazyCell::new(|| history.read().unwrap_or_default());
    let mut failures = Vec::new();
    for job @ JobKey { id, owner } in jobs {
        let left = left.iter().find(|submission| submission.job == *job);
        let last_try = || {
            let (_, entry) = entries.iter().rfind(|(user, entry)| (user, entry.id) == (owner, *id))?;
            // One that exits 0 when it is told to end has still not finished.
            entry
                .exit_status
                .map(|status| if status == 0 && entry.outcome != Some(Outcome::Ok) { exit::TERMINATED } else { status })
        };
        let status = left.and_then(|left| left.status).or(results.get(job).copied()).or_else(last_try);
        match status {
            Some(0) => {}
            Some(status) => failures.push((status, format!("job {id} failed with status {status}"))),
            None if sys::uid() == 0 => failures.push((
                exit::FAILED,
                format!("job {id} has gone with no status: it was killed outright, or only its owner's history has it"),
            )),
            None => failures
                .push((exit::FAILED, format!("job {id} has gone with no status, as when it is killed outright"))),
        }
        // Where the history cannot be written, a success has no other record.
        if let Some(left) = left.filter(|left| left.job.owner == sys::uid() && left.status != Some(0)) {
            // For the next `wait`, as the process that should have written this was killed.
            if !results.contains_key(job) {
                results::write(history, *id, status.unwrap_or(exit::FAILED));
            }
            ledger.forget_submission(left);
        }
    }
    if !quiet {
        failures.iter().take(MAX_NAMED).for_each(|(_, why)| text::say(why));
        if failures.len() > MAX_NAMED {
            text::say(&format!("{} more failed; see `gpulock history`", failures.len() - MAX_NAMED));
        }
    }
    Ok(failures.first().map_or(exit::OK, |(status, _)| *status))
}
