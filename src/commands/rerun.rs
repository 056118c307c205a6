//! `gpulock rerun` and `gpulock resume`: queue recorded jobs again.

use std::ffi::OsString;

use anyhow::{Context, Result, anyhow};

use super::setup;
use super::shared::{job_names, services};
use super::submit::log;
use crate::batch::again::{self, Again};
use crate::cli::RerunArgs;
use crate::config::{Config, Flags};
use crate::record::{FolderLocks, Listing, Record, Records};
use crate::{exit, text};

pub fn rerun(config: &Config, args: &RerunArgs) -> Result<u8> {
    let records = Records::open(config)?;
    let locks = records.lock()?;
    let (jobs, left_out) = if args.failed {
        runnable(records.all()?, |record| record.progress.state.has_failed())
    } else {
        let jobs = job_names::find_records(&records, &args.ids)?;
        for job in &jobs {
            let checked = again::check_is_over(job).and_then(|()| job.check_can_run_here());
            checked.map_err(|error| if jobs.len() > 1 { anyhow!("{error}\nNothing was queued.") } else { error })?;
        }
        (jobs, 0)
    };
    let more = jobs.iter().filter(|job| job.progress.state.has_ended()).count();
    records.check_room_for(more)?;
    let options_for = |job: &Record| {
        let log = args.log.as_ref().map(|log| log::full_path(&log::with_id(log, job.spec.id))).transpose()?;
        let log = log.map(|log| [OsString::from("--log"), log.into()].join("=".as_ref()));
        Ok(args.typed.0.iter().cloned().chain(log).collect())
    };
    let status = queue_each(config, &jobs, Again::Rerun, &options_for, &locks)?;
    Ok(if status == exit::OK && left_out > 0 { exit::FAILED } else { status })
}

pub fn resume(flags: Flags, all_users: bool) -> Result<u8> {
    if all_users {
        return setup::resume_for_every_user(&Config::load_for_host(flags)?).map(|()| exit::OK);
    }
    let config = Config::load(flags)?;
    let records = Records::open(&config)?;
    let locks = records.lock()?;
    // A job that cannot run here is no fault of `resume`, which is safe to repeat from anywhere.
    let (mut jobs, _) = runnable(records.all()?, Record::is_resumable);
    jobs.sort_by_key(|job| job.progress.queued);
    queue_each(&config, &jobs, Again::Resume, &|_| Ok(Vec::new()), &locks)
}

/// The jobs that are wanted and can run, and how many cannot. It names those, and the records that cannot be used.
fn runnable(listing: Listing, is_wanted: fn(&Record) -> bool) -> (Vec<Record>, usize) {
    for message in listing.problems.iter().map(|problem| &problem.message).chain(&listing.paused_elsewhere_hint()) {
        text::say(message);
    }
    let can_run = |job: &Record| job.check_can_run_here().inspect_err(|why| text::say(&why.to_string())).is_ok();
    let (jobs, left_out): (Vec<_>, Vec<_>) = listing.records.into_iter().filter(is_wanted).partition(can_run);
    (jobs, left_out.len())
}

/// Queues the jobs in turn. One that is refused stops no other. Returns the status of the first refusal.
fn queue_each(
    config: &Config,
    jobs: &[Record],
    how: Again,
    options_for: &dyn Fn(&Record) -> Result<Vec<OsString>>,
    locks: &FolderLocks,
) -> Result<u8> {
    let mut statuses = Vec::new();
    for job in jobs {
        let lock = locks.of(&job.folder).context("the records' folders have changed; try again")?;
        statuses.push(again::queue(job, how, &options_for(job)?, lock).unwrap_or_else(exit::report));
    }
    if statuses.contains(&exit::OK) && !config.flags.quiet {
        services::warn_if_jobs_end_with_it("these jobs", if how == Again::Rerun { "rerun ..." } else { "resume" });
    }
    Ok(statuses.into_iter().find(|status| *status != exit::OK).unwrap_or(exit::OK))
}
