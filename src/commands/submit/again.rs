//! The `submit` that `rerun` and `resume` start. It has the job's variables, and its caller holds the folder's lock.

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use nix::sys::stat::{Mode, umask};

use super::{present_environment, recorded_options, start};
use crate::batch::again::{self, Again};
use crate::cli::SubmitArgs;
use crate::commands::run;
use crate::config::{Config, Flags};
use crate::ledger::Ledger;
use crate::record::{self, JobSpec, JobState, OwnRecord, PoolPlace, Record, RecordFolder};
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

fn read_record(path: &Path) -> Result<Record> {
    let (folder, name) = path.parent().zip(path.file_name()).context("that is not a record")?;
    let folder = Rc::new(RecordFolder::open(folder.to_owned(), sys::uid())?);
    let record = folder.read(name.to_string_lossy().parse()?).map_err(|problem| anyhow!(problem.message))?;
    record.context("that record has been deleted")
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
    let spec = JobSpec {
        options: recorded_options(&config.flags, args),
        note: request.note,
        preemptible: request.is_preemptible,
        pool: PoolPlace::of(&config),
        ..spec
    };
    let progress = how.progress(&record.progress, args.retries, &spec);
    if record.is_inferred {
        // The draft replaces the lifeline, and with it the mark of a cancel.
        record.change(|_| ())?;
    }
    start(&config, args, &spec, Some(&record.progress), || {
        OwnRecord::draft(record.folder.clone(), &spec, &present_environment(), progress).map_err(|error| {
            if sys::is_shortage(&error) { anyhow!("{error:#}\nFree some space there.") } else { error }
        })
    })
}
