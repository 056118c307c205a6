//! `gpulock wait`: waits for submitted jobs, through all their tries.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::shared::live_jobs;
use crate::batch::status;
use crate::cli::WaitArgs;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::history::History;
use crate::ledger::{Id, JobKey, Ledger};
use crate::reserve::environment;
use crate::{sys, text};

/// How many failed jobs get a message of their own.
const MAX_NAMED: usize = 10;

pub fn wait(config: &Config, args: &WaitArgs) -> Result<u8> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let ledger = Ledger::open(config.lock_folder())?;
    let history = History::new(config);
    let mut jobs = find(&ledger, &history, &args.ids)?;
    let mut done = 0;
    loop {
        if args.mine {
            // Look again each time, because a job may submit more.
            add_own_submissions(&ledger, &mut jobs)?;
        }
        if done == jobs.len() {
            return report(&ledger, &history, &jobs, config.flags.quiet);
        }
        for job in &jobs[done..] {
            if !status::ends_by(&ledger, *job, deadline)? {
                let id = job.id;
                let why =
                    format!("job {id} has not ended within the timeout\nIt goes on; see `gpulock status --mine`.");
                bail!(Stop::With(exit::NO_GPU, if config.flags.quiet { String::new() } else { why }));
            }
        }
        done = jobs.len();
    }
}

/// Adds our submitted jobs that are not yet in the list. A job that calls `wait` does not wait for itself.
fn add_own_submissions(ledger: &Ledger, jobs: &mut Vec<JobKey>) -> Result<()> {
    let enclosing = environment::inherited_ids();
    let all = ledger.submissions()?;
    let is_new = |job: &JobKey| job.owner == sys::uid() && !enclosing.contains(&job.id) && !jobs.contains(job);
    let new: Vec<_> = all.iter().map(|submission| submission.job).filter(is_new).collect();
    jobs.extend(new);
    Ok(())
}

/// The jobs that these ids name. They are our own, unless we are root.
fn find(ledger: &Ledger, history: &History, ids: &[Id]) -> Result<Vec<JobKey>> {
    let known = status::known_jobs(ledger, history, ids)?;
    ids.iter().map(|id| find_one(&known, *id)).collect()
}

fn find_one(known: &BTreeSet<JobKey>, id: Id) -> Result<JobKey> {
    let of_any_owner = JobKey { id, owner: 0 }..=JobKey { id, owner: u32::MAX };
    let mut found: Vec<_> = known.range(of_any_owner).copied().collect();
    live_jobs::prefer(&mut found, |job| job.owner == sys::uid());
    let Some(job) = found.first().copied() else {
        bail!(
            "you have submitted no job {id}\nGive an id that `gpulock submit` printed; `gpulock status --mine` shows them."
        )
    };
    live_jobs::check_owner(job)?;
    ensure!(
        found.len() == 1,
        "{id} names jobs of {}, and all but one are forged\nWait as the job's owner: sudo -u USER gpulock wait {id}",
        text::join(found.iter().map(|job| sys::user_name(job.owner)), " and ")
    );
    Ok(job)
}

/// Names the jobs that failed, and returns the status of the first.
fn report(ledger: &Ledger, history: &History, jobs: &[JobKey], quiet: bool) -> Result<u8> {
    let statuses = status::collect(ledger, history, jobs)?;
    let failures: Vec<_> = jobs.iter().zip(statuses).filter(|(_, status)| *status != Some(exit::OK)).collect();
    if !quiet {
        for (job, status) in failures.iter().take(MAX_NAMED) {
            text::say(&describe_failure(job.id, *status));
        }
        if failures.len() > MAX_NAMED {
            text::say(&format!("{} more failed; see `gpulock history`", failures.len() - MAX_NAMED));
        }
    }
    Ok(failures.first().map_or(exit::OK, |(_, status)| status.unwrap_or(exit::FAILED)))
}

fn describe_failure(id: Id, status: Option<u8>) -> String {
    match status {
        Some(status) => format!("job {id} failed with status {status}"),
        None if sys::uid() == 0 => {
            format!("job {id} has gone with no status: it was killed outright, or only its owner's history has it")
        }
        None => format!("job {id} has gone with no status, as when it is killed outright"),
    }
}
