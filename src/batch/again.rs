//! Queues a job again from its record, for `rerun` and `resume`.
//!
//! That takes a new `gpulock submit` with the job's own variables. The loader reads some of them only at a program's
//! start, and a process's first variables say which job it belongs to.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::ledger::{DRIVER_STEP, Id, JobKey, Ledger};
use crate::record::{self, Bytes, JobProgress, JobSpec, JobState, Record};
use crate::{sys, text};

/// Why a job is queued again.
#[derive(Clone, Copy, PartialEq)]
pub enum Again {
    /// From the start, with all its retries.
    Rerun,
    /// Where it stopped.
    Resume,
}

impl Again {
    /// The job's progress when it is back in the queue. `retries` are those that its options give.
    pub fn progress(self, before: &JobProgress, retries: u32, spec: &JobSpec) -> JobProgress {
        if self == Again::Rerun {
            return JobProgress::waiting(before.tries, retries);
        }
        // Without this, a job that brings the host down would do so at every boot.
        let uses_a_retry = before.state == JobState::Interrupted && !spec.preemptible;
        let retries_left = before.retries_left.saturating_sub(u32::from(uses_a_retry));
        JobProgress { queued: before.queued, ..JobProgress::waiting(before.tries, retries_left) }
    }
}

/// Fails if anything of the job is left, so that it would run twice at once. The caller holds the folder's lock.
pub fn check_is_over(record: &Record) -> Result<()> {
    let id = record.spec.id;
    // A supervisor stays for a moment after it has recorded the end.
    let is_over =
        !record.progress.state.is_active() && record.ends_by(Some(std::time::Instant::now() + DRIVER_STEP))?;
    ensure!(is_over, "job {id} still waits or runs\nWait for it, or end it with: gpulock cancel {id}");
    Ok(())
}

/// Fails if the job's GPUs were given to another job that is gone. Its mask still names them, but they are not its own.
/// It also fails across the edge of a container, where the job's paths lead to other files.
pub fn check_can_run_here(record: &Record) -> Result<()> {
    let spec = &record.spec;
    if spec.container != record::container() {
        let place = match spec.container.as_deref() {
            None => "outside any container".to_owned(),
            Some("") => "in a container".to_owned(),
            Some(image) => format!("in the container {}", text::escape(image)),
        };
        bail!("job {} was submitted {place}\nRun this command there.", spec.id);
    }
    let outer = match (spec.parent, &spec.scheduler_job) {
        (Some(parent), _) if !has_run_since(&record.ledger()?, parent, spec)? => format!("job {parent}, which is gone"),
        (_, Some(job)) if Some(job) != record::scheduler_job().as_ref() => format!("a scheduler's job ({job})"),
        _ => return Ok(()),
    };
    let forget =
        if record.is_resumable() { format!(", and drop this one: gpulock cancel {}", spec.id) } else { ".".into() };
    bail!("job {} was part of {outer}, and cannot run without it\nSubmit it anew{forget}", spec.id)
}

/// Whether `resume` would queue the job, if it were run here.
pub fn can_be_resumed(record: &Record) -> bool {
    record.is_resumable() && check_can_run_here(record).is_ok()
}

/// Fails unless the job's folder and its log's are there, and in the same hands as when it was submitted.
///
/// A reboot empties /tmp. Anyone can then make a folder with the old name, and put their own program in it.
pub fn check_paths(spec: &JobSpec) -> Result<()> {
    let (folder, log) = (spec.folder.as_path(), spec.log.as_path());
    for (whose, folder) in [("its", folder), ("its log's", log.parent().unwrap_or(log))] {
        let shown = text::show_path(folder);
        ensure!(folder.try_exists().unwrap_or(true), "{whose} folder {shown} has been deleted\nPut it back first.");
    }
    let is_known = |owner: &u32| [0, sys::uid()].contains(owner) || spec.owners.contains(owner);
    let mut steps = [folder, log].into_iter().flat_map(record::owners_along);
    let Some((path, owner)) = steps.find(|(_, owner)| !is_known(owner)) else { return Ok(()) };
    bail!("{} now belongs to {}\nIf that is right, submit the job anew.", text::show_path(&path), sys::user_name(owner))
}

/// Whether the job still has the reservation in which it submitted another. A later try of it does not count.
fn has_run_since(ledger: &Ledger, job: Id, submitted: &JobSpec) -> Result<bool> {
    let reservation = ledger.reservation(JobKey::ours(job))?;
    Ok(reservation.is_some_and(|it| it.label.is_none_or(|label| label.since <= submitted.submitted)))
}

/// Has the job queued again, and returns the exit status of that `submit`. It prints the id, or says what went wrong.
///
/// `new_options` replace the recorded ones. `lock` is the lock of the record's folder.
pub fn queue(record: &Record, how: Again, new_options: &[OsString], lock: &File) -> Result<u8> {
    let program = std::env::current_exe().context("cannot find this program; is /proc mounted?")?;
    let mut submit = Command::new(program);
    submit.arg0("gpulock").arg("submit").arg(if how == Again::Rerun { "--rerun" } else { "--resume" });
    submit.arg(record.folder.path.join(record.spec.id.to_string()));
    submit.args(record.spec.options.iter().filter(|old| !is_replaced(old, new_options))).args(new_options);
    submit.arg("--").args(&record.spec.command).env_clear().envs(record.environment()?);
    // It shares the lock, which so lasts even if we are killed.
    submit.stdin(lock.try_clone()?);
    let status = submit.status().with_context(|| format!("cannot start gpulock for job {}", record.spec.id))?;
    Ok(status.code().map_or(crate::exit::FAILED, |code| code as u8))
}

/// Whether one of the new options takes the place of this recorded one.
fn is_replaced(old: &Bytes, new_options: &[OsString]) -> bool {
    let kind = |option: &std::ffi::OsStr| match option.to_string_lossy().split('=').next().unwrap_or_default() {
        "--free-memory" => "--share".to_owned(),
        "--nonblock" => "--timeout".to_owned(),
        name => name.to_owned(),
    };
    new_options.iter().any(|new| kind(new) == kind(&old.0))
}
