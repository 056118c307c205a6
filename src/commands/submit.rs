//! `gpulock submit`: opens the log, drafts the record, hands the job to a supervisor, and prints its id.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::stat::{Mode, umask};

use super::shared::{launchers, services};
use super::{cancel, run};
use crate::batch::again::{self, Again};
use crate::batch::{self, BatchJob};
use crate::cli::SubmitArgs;
use crate::config::{Config, Flags};
use crate::ledger::{Id, JobKey, Ledger};
use crate::record::{self, Bytes, JobEnvironment, JobProgress, JobSpec, JobState, OwnRecord, PoolPlace};
use crate::record::{Record, RecordFolder, Records};
use crate::reserve::{Request, environment};
use crate::{exit, sys, text};

/// How many jobs `submit` looks at, to tell whether some are paused. Its cost must not grow with the queue.
const MAX_LOOKED_AT: usize = 100;

pub fn submit(flags: Flags, args: &SubmitArgs) -> Result<()> {
    match (&args.rerun, &args.resume) {
        (Some(path), _) => submit_again(flags, args, path, Again::Rerun),
        (_, Some(path)) => submit_again(flags, args, path, Again::Resume),
        (None, None) => submit_new(flags, args),
    }
}

fn submit_new(flags: Flags, args: &SubmitArgs) -> Result<()> {
    let config = Config::load(flags)?;
    let ledger = Ledger::create(config.lock_folder())?;
    let records = Records::open(&config)?;
    records.check_room_for(1)?;
    text::check_can_print()?;
    let spec = new_spec(&config, &ledger, args)?;
    let id = spec.id;
    let mut place = PathBuf::new();
    start(&config, args, &spec, None, || {
        let record = records.draft(&config, &spec, &present_environment(), &JobProgress::waiting(0, args.retries))?;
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
                "you have paused or interrupted jobs\n`gpulock jobs` lists them, and `gpulock resume` queues them again.",
            );
        }
    }
    Ok(())
}

/// The `submit` that `batch::again` starts. It has the job's variables, and its caller holds the folder's lock.
fn submit_again(flags: Flags, args: &SubmitArgs, path: &Path, how: Again) -> Result<()> {
    let record = read_record(path)?;
    let id = record.spec.id;
    again::check_is_over(&record)?;
    if how == Again::Resume && !record.is_resumable() {
        // It has been cancelled since `resume` chose it.
        return Ok(());
    }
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
        spec.owners.extend(owners_of(log));
        spec.log = log.clone().into();
    }
    again::check_paths(&spec)?;
    let folder = spec.folder.as_path();
    std::env::set_current_dir(folder)
        .map_err(|error| anyhow!("cannot enter its folder {}: {error}\nMend that first.", text::show_path(folder)))?;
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

/// Opens the log, has the record drafted, and starts the supervisor. A job that is refused leaves no new log.
fn start(
    config: &Config,
    args: &SubmitArgs,
    spec: &JobSpec,
    before: Option<&JobProgress>,
    draft: impl FnOnce() -> Result<OwnRecord>,
) -> Result<()> {
    // The full path may lead through a folder that is closed to us, as after `sudo -u`.
    let path = &if before.is_none() { log_as_typed(args, spec.id) } else { spec.log.as_path().to_owned() };
    let is_new_log = path.symlink_metadata().is_err();
    let log = open_log(path, before.is_none()).map_err(|error| {
        let option = if before.is_none() { "--log" } else { "`gpulock rerun --log`" };
        anyhow!(
            "cannot open the log {}: {error}\nName another with {option}, or /dev/null for none.",
            text::show_path(path)
        )
    })?;
    let job = BatchJob {
        spec,
        before,
        wants_no_gpu: Request::from(&args.run.request).wants_no_gpu(),
        log,
        launch: &|submitted| run::launch(config.flags.clone(), &args.run, Some(submitted)),
    };
    let started = draft().and_then(|record| batch::start(config, job, record));
    if started.is_err() && is_new_log {
        let _ = fs::remove_file(path);
    }
    started
}

/// A FIFO does not open until it has a reader. `resume` must not wait for that, as it would hold up the other jobs.
fn open_log(path: &Path, may_wait: bool) -> io::Result<File> {
    let flags = if may_wait { OFlag::empty() } else { OFlag::O_NONBLOCK };
    let log = File::options().append(true).create(true).custom_flags(flags.bits()).open(path)?;
    fcntl(&log, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(log)
}

fn log_as_typed(args: &SubmitArgs, id: Id) -> PathBuf {
    args.log.as_deref().map_or_else(|| format!("gpulock-{id}.log").into(), |log| with_id(log, id))
}

fn owners_of(path: &Path) -> impl Iterator<Item = u32> {
    record::owners_along(path).into_iter().map(|(_, owner)| owner)
}

fn new_spec(config: &Config, ledger: &Ledger, args: &SubmitArgs) -> Result<JobSpec> {
    let id = Id::new()?;
    let request = Request::from(&args.run.request);
    let folder = std::env::current_dir()
        .map_err(|error| anyhow!("cannot find this folder: {error}\nIt may have been deleted. Change to another."))?;
    let log = folder.join(log_as_typed(args, id));
    let mask = umask(Mode::empty());
    umask(mask);
    let within = environment::inherited_ids();
    let holders = if within.is_empty() { Vec::new() } else { ledger.holders()? };
    let has_gpus = |id: &Id| holders.iter().any(|holder| holder.key() == JobKey::ours(*id));
    Ok(JobSpec {
        id,
        submitted: Timestamp::now(),
        command: args.run.command.iter().cloned().map(Bytes).collect(),
        options: recorded_options(&config.flags, args),
        note: request.note,
        preemptible: request.is_preemptible,
        owners: owners_of(&folder).chain(owners_of(&log)).collect(),
        log: log.into(),
        folder: folder.into(),
        umask: mask.bits(),
        pool: PoolPlace::of(config),
        parent: within.iter().copied().find(has_gpus),
        within,
        scheduler_job: record::scheduler_job(),
        container: record::container(),
        after: Vec::new(),
        after_any: Vec::new(),
    })
}

/// The options that were typed, with those that every command takes.
fn recorded_options(flags: &Flags, args: &SubmitArgs) -> Vec<Bytes> {
    let dir = flags.dir.as_ref().map(|dir| [OsString::from("--dir"), dir.into()].join("=".as_ref()));
    let simulate = flags.simulate.map(|count| format!("--simulate={count}").into());
    let quiet = flags.quiet.then(|| "--quiet".into());
    args.typed.0.iter().cloned().chain(dir).chain(simulate).chain(quiet).map(Bytes).collect()
}

fn present_environment() -> JobEnvironment {
    std::env::vars_os().map(|(name, value)| (Bytes(name), Bytes(value))).collect()
}

/// Replaces `%j` in a path with the id, and `%%` with `%`.
pub(super) fn with_id(path: &Path, id: Id) -> PathBuf {
    let mut rest = path.as_os_str().as_bytes();
    let mut out = Vec::new();
    loop {
        let (piece, after) = match rest {
            [b'%', b'j', after @ ..] => (id.to_string().into_bytes(), after),
            [b'%', b'%', after @ ..] => (vec![b'%'], after),
            [byte, after @ ..] => (vec![*byte], after),
            [] => return OsString::from_vec(out).into(),
        };
        out.extend(piece);
        rest = after;
    }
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
