//! The `submit` that `rerun` and `resume` start. It has the job's variables, and its caller holds the folder's lock.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::stat::{Mode, umask};

use super::after::{self, After};
use super::{on_end_line, present_environment, read_record, recorded_options, start};
use crate::batch::again::{self, Again};
use crate::cli::SubmitArgs;
use crate::commands::run;
use crate::config::{Config, Flags};
use crate::ledger::{Id, Ledger};
use crate::record::{self, JobProgress, JobSpec, JobState, OwnRecord, PoolPlace, Record, Records};
use crate::reserve::Request;
use crate::{exit, sys, text};

/// Queues the job of the record at `path`, and prints its id.
pub(super) fn submit_again(flags: Flags, args: &SubmitArgs, path: &Path, how: Again) -> Result<()> {
    let record = read_record(path)?;
    let id = record.spec.id;
    let is_over = again::check_is_over(&record);
    // The job may have been cancelled meanwhile, or run by the supervisor of a `resume` that was killed.
    let record = record.read_again()?;
    if how == Again::Resume && !record.is_resumable() {
        return Ok(());
    }
    is_over?;
    if let Err(error) = start_again(flags, args, &record, how) {
        // At a boot nobody reads our messages, so the record must say why the job is still paused.
        if let Some(record) = record.read_again().ok().filter(|record| record.progress.state == JobState::Paused) {
            let why = error.to_string().lines().next().unwrap_or_default().to_owned();
            let _ = record.change(|progress| progress.reason = Some(format!("it could not be queued again: {why}")));
        }
        let status = exit::status_of(&error).max(1);
        return Err(exit::Stop::With(status, format!("job {id} is not queued again: {error:#}")).into());
    }
    text::print(&format!("{id}\n"))?;
    Ok(())
}

fn start_again(flags: Flags, args: &SubmitArgs, record: &Record, how: Again) -> Result<()> {
    let mut spec = record.spec.clone();
    if let Some(log) = &args.log {
        spec.log_owners = record::owners_of(log);
        spec.log = log.clone().into();
    }
    spec.enter_folder()?;
    umask(Mode::from_bits_truncate(spec.umask));
    run::check_program(args.run.command.first().context("no command was given")?)?;
    let config = Config::load(flags)?;
    let ledger = Ledger::create(config.lock_folder())?;
    if let Some(place) = record.folder.path.parent() {
        ledger.note_place_of_records(place);
    }
    let request = Request::from(&args.run.request);
    let mut records = Records::in_folder(&config, record.folder.clone());
    let mut after = After::recorded(&args.pipeline);
    if !after.ids().is_empty() {
        records.add_new_folders(&config);
    }
    if how == Again::Rerun {
        drop_deleted_jobs(&mut after, &records, record)?;
    }
    let spec = JobSpec {
        options: recorded_options(&config.flags, args, &after),
        after: after.success.unwrap_or_default(),
        after_any: after.any_end.unwrap_or_default(),
        on_end: on_end_line(args),
        note: request.note,
        preemptible: request.is_preemptible,
        pool: PoolPlace::of(&config),
        ..spec
    };
    let progress = how.progress(&record.progress, args.retries, &spec);
    let follows = progress.follows && after::must_follow(&config, &records, &spec);
    let progress = JobProgress { follows, ..progress };
    if record.is_inferred {
        // The draft replaces the lifeline, and with it the mark of a cancel.
        record.change(|_| ())?;
    }
    start(&config, args, spec, Some(&record.progress), follows, |spec| {
        OwnRecord::draft(record.folder.clone(), spec, &present_environment(), progress).map_err(|error| {
            if sys::is_shortage(&error) { anyhow!("{error:#}\nFree some space there.") } else { error }
        })
    })
}

/// Leaves out the jobs to follow whose records have been deleted. Fails if one of those may not have succeeded.
fn drop_deleted_jobs(after: &mut After, records: &Records, job: &Record) -> Result<()> {
    let is_deleted = |id: &Id| matches!(records.get(*id), Ok(None));
    // A job that has been let into the queue has seen them succeed.
    if let Some(id) = after.success.iter().flatten().find(|id| job.progress.follows && is_deleted(id)) {
        bail!(
            "it follows job {id}, whose record has been deleted\nTo run it anyway: gpulock rerun {} --after none",
            job.spec.id
        );
    }
    for ids in after.success.iter_mut().chain(&mut after.any_end) {
        ids.retain(|id| !is_deleted(id));
    }
    Ok(())
}
