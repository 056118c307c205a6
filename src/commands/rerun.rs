//! `gpulock rerun` and `gpulock resume`: queue recorded jobs again.

use std::ffi::OsString;

use anyhow::{Context, Result, anyhow};

use super::setup;
use super::shared::{job_names, services};
use crate::batch::again::{self, Again};
use crate::cli::RerunArgs;
use crate::config::{Config, Flags};
use crate::record::{FolderLocks, Listing, Record, Records};
use crate::{exit, text};

pub fn rerun(config: &Config, args: &RerunArgs) -> Result<u8> {
    let records = Records::open(config)?;
    let locks = records.lock()?;
    let jobs = if args.failed {
        runnable(records.all()?, |record| record.progress.state.has_failed())
    } else {
        let jobs = job_names::find_records(&records, &args.ids)?;
        for job in &jobs {
            let checked = again::check_is_over(job).and_then(|()| again::check_can_run_here(job));
            checked.map_err(|error| if jobs.len() > 1 { anyhow!("{error}\nNothing was queued.") } else { error })?;
        }
        jobs
    };
    let more = jobs.iter().filter(|job| job.progress.state.has_ended()).count();
    records.check_room_for(more)?;
    queue_each(config, &jobs, Again::Rerun, &args.typed.0, &locks)
}

pub fn resume(flags: Flags, all_users: bool) -> Result<u8> {
    if all_users {
        return setup::resume_for_every_user(&Config::load_for_host(flags)?).map(|()| exit::OK);
    }
    let config = Config::load(flags)?;
    let records = Records::open(&config)?;
    let locks = records.lock()?;
    let mut jobs = runnable(records.all()?, Record::is_resumable);
    jobs.sort_by_key(|job| job.progress.queued);
    queue_each(&config, &jobs, Again::Resume, &[], &locks)
}

/// The jobs that are wanted and can run. It names those that cannot, and the records that cannot be used.
fn runnable(listing: Listing, is_wanted: fn(&Record) -> bool) -> Vec<Record> {
    for problem in &listing.problems {
        text::say(&problem.message);
    }
    let can_run = |job: &Record| again::check_can_run_here(job).inspect_err(|why| text::say(&why.to_string())).is_ok();
    listing.records.into_iter().filter(is_wanted).filter(can_run).collect()
}

/// Queues the jobs in turn. One that is refused stops no other. Returns the status of the first refusal.
fn queue_each(config: &Config, jobs: &[Record], how: Again, options: &[OsString], locks: &FolderLocks) -> Result<u8> {
    let mut statuses = Vec::new();
    for job in jobs {
        let lock = locks.of(&job.folder).context("the records' folders have changed; try again")?;
        statuses.push(again::queue(job, how, options, lock).unwrap_or_else(exit::report));
    }
    if statuses.contains(&exit::OK) && !config.flags.quiet {
        services::warn_if_jobs_end_with_it("these jobs", if how == Again::Rerun { "rerun ..." } else { "resume" });
    }
    Ok(statuses.into_iter().find(|status| *status != exit::OK).unwrap_or(exit::OK))
}
