//! `gpulock submit`: opens the log, drafts the record, hands the job to a supervisor or a backlog, and prints its id.

pub(super) mod after;
mod again;
pub(super) mod log;
mod woken;

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use nix::sys::stat::{Mode, umask};

use super::shared::{launchers, services};
use super::{cancel, run};
use crate::batch::again::Again;
use crate::batch::{self, BatchJob, backlog, on_end};
use crate::cli::SubmitArgs;
use crate::config::{self, Config, Flags};
use crate::ledger::{Id, JobKey, Ledger};
use crate::record::{
    self, Bytes, JobEnvironment, JobProgress, JobSpec, OwnRecord, PoolPlace, Record, RecordFolder, Records,
};
use crate::reserve::{Request, environment};
use crate::{sys, text};
use after::After;

/// How many jobs `submit` looks at, to tell whether some are paused. Its cost must not grow with the queue.
const MAX_LOOKED_AT: usize = 100;

pub fn submit(flags: Flags, args: &SubmitArgs) -> Result<()> {
    match (&args.rerun, &args.resume, &args.wake) {
        (Some(path), _, _) => again::submit_again(flags, args, path, Again::Rerun),
        (_, Some(path), _) => again::submit_again(flags, args, path, Again::Resume),
        (_, _, Some(path)) => woken::supervise(flags, args, path),
        (None, None, None) => submit_new(flags, args),
    }
}

fn submit_new(flags: Flags, args: &SubmitArgs) -> Result<()> {
    let config = Config::load(flags)?;
    let ledger = Ledger::create(config.lock_folder())?;
    let records = Records::open(&config)?;
    records.check_room_for(1)?;
    text::check_can_print()?;
    let after = After::find(&records, &args.pipeline)?;
    after::check_ids_are_one_word(args)?;
    after.leave_followed_jobs()?;
    let spec = new_spec(&config, &ledger, args, after)?;
    let id = spec.id;
    let progress =
        JobProgress { follows: after::must_follow(&config, &records, &spec), ..JobProgress::waiting(0, args.retries) };
    let mut place = PathBuf::new();
    start(&config, args, spec.clone(), None, progress.follows, |spec| {
        let record = records.draft(&config, spec, &present_environment(), &progress)?;
        place = record.folder.path.parent().unwrap_or(Path::new("/")).to_owned();
        ledger.note_place_of_records(&place);
        Ok(record)
    })?;
    if let Err(error) = text::print(&format!("{id}\n")) {
        // Whoever sees this error will take it that nothing was queued.
        cancel::cancel_own(&config, id)?;
        return Err(anyhow!("{error:#}\nThe job, {id}, is cancelled. Submit it again."));
    }

    if !config.flags.quiet {
        launchers::warn(&args.run);
        warn_if_nested(&spec);
        services::warn_if_jobs_end_with_it(&format!("job {id}"), "submit ...");
        if place == config.lock_folder().format_folder() {
            text::say(&format!(
                "job {id} will not survive a reboot, as its record had to go in the lock folder\n\
                 `gpulock doctor` says why the history's folder cannot be written."
            ));
        }
        if records.has_paused_among(MAX_LOOKED_AT) {
            text::say(
                "you have paused or interrupted jobs\n`gpulock jobs` lists them, and says what `gpulock resume` would do.",
            );
        }
    }
    Ok(())
}

/// Opens the log, has the record drafted, and starts the job. A job that is refused leaves no new log.
fn start(
    config: &Config,
    args: &SubmitArgs,
    mut spec: JobSpec,
    before: Option<&JobProgress>,
    follows: bool,
    draft: impl FnOnce(&JobSpec) -> Result<OwnRecord>,
) -> Result<()> {
    let log = match before {
        // The full path may lead through a folder that is closed to us, as after `sudo -u`.
        None => log::open(&log::as_typed(args, spec.id))?,
        Some(_) => spec.reopen_log()?,
    };
    let started = match spec.check_can_be_reopened(&log.file) {
        Err(error) if follows => Err(error.context("a job that follows others must find its folder and its log later")),
        checked => {
            spec.parking = backlog::parking_of(&spec, &Request::from(&args.run.request)).filter(|_| checked.is_ok());
            draft(&spec).and_then(|record| {
                with_job(config, args, &spec, before, log.file, |job| batch::start(config, job, record))
            })
        }
    };
    if let Some(path) = log.made.filter(|_| started.is_err()) {
        let _ = fs::remove_file(path);
    }
    started
}

/// Calls `work` with the job that these arguments describe.
fn with_job(
    config: &Config,
    args: &SubmitArgs,
    spec: &JobSpec,
    before: Option<&JobProgress>,
    log: File,
    work: impl FnOnce(BatchJob) -> Result<()>,
) -> Result<()> {
    work(BatchJob {
        spec,
        before,
        wants_no_gpu: Request::from(&args.run.request).wants_no_gpu(),
        retries: args.retries,
        log,
        check: &|| run::check(config, &args.run),
        launch: &|submitted| run::launch(config.flags.clone(), &args.run, Some(submitted)),
    })
}

/// Reads the record that `--rerun`, `--resume` or `--wake` names.
fn read_record(path: &Path) -> Result<Record> {
    let (folder, name) = path.parent().zip(path.file_name()).context("that is not a record")?;
    let folder = Rc::new(RecordFolder::open(folder.to_owned(), sys::uid())?);
    let record = folder.read(name.to_string_lossy().parse()?).map_err(|problem| anyhow!(problem.message))?;
    record.context("that record has been deleted")
}

fn new_spec(config: &Config, ledger: &Ledger, args: &SubmitArgs, after: After) -> Result<JobSpec> {
    let id = Id::new()?;
    let request = Request::from(&args.run.request);
    let folder = std::env::current_dir()
        .map_err(|error| anyhow!("cannot find this folder: {error}\nIt may have been deleted. Change to another."))?;
    let log = log::full_path(&log::as_typed(args, id))?;
    let mask = umask(Mode::empty());
    umask(mask);
    let within = environment::inherited_ids();
    let holders = if within.is_empty() { Vec::new() } else { ledger.holders()? };
    let has_gpus = |id: &Id| holders.iter().any(|holder| holder.key() == JobKey::ours(*id));
    Ok(JobSpec {
        id,
        submitted: Timestamp::now(),
        command: args.run.command.iter().cloned().map(Bytes).collect(),
        options: recorded_options(&config.flags, args, &after),
        note: request.note,
        preemptible: request.is_preemptible,
        owners: record::owners_of(&folder),
        log_owners: record::owners_of(&log),
        log: log.into(),
        folder: folder.into(),
        umask: mask.bits(),
        pool: PoolPlace::of(config),
        parent: within.iter().copied().find(has_gpus),
        within,
        scheduler_job: record::scheduler_job(),
        container: record::container(),
        after: after.success.unwrap_or_default(),
        after_any: after.any_end.unwrap_or_default(),
        on_end: on_end_line(args),
        parking: None,
    })
}

/// The options that were typed, with those that every command takes.
fn recorded_options(flags: &Flags, args: &SubmitArgs, after: &After) -> Vec<Bytes> {
    let dir = flags.dir.as_ref().map(|dir| [OsString::from("--dir"), dir.into()].join("=".as_ref()));
    let simulate = flags.simulate.map(|count| format!("--simulate={count}").into());
    let quiet = flags.quiet.then(|| "--quiet".into());
    args.typed.0.iter().cloned().chain(after.options()).chain(dir).chain(simulate).chain(quiet).map(Bytes).collect()
}

/// An empty `--on-end` turns the variable's line off.
fn on_end_line(args: &SubmitArgs) -> Option<String> {
    let line = args.pipeline.on_end.clone().or_else(|| config::variable(on_end::VARIABLE))?;
    Some(line.replace("\r\n", "\n").trim().to_owned()).filter(|line| !line.is_empty())
}

fn present_environment() -> JobEnvironment {
    std::env::vars_os().map(|(name, value)| (Bytes(name), Bytes(value))).collect()
}

/// Warns if the new job is nested in another. A job that submits its successor does not expect both to end together.
fn warn_if_nested(spec: &JobSpec) {
    if let Some(parent) = spec.parent {
        text::say(&format!(
            "job {} is part of job {parent}, and ends if that is ended\n\
             To queue one by itself: env -u GPULOCK_ID -u GPULOCK_PARENTS -u CUDA_VISIBLE_DEVICES gpulock submit",
            spec.id
        ));
    }
}
