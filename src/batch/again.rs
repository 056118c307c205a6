//! Queues a job again from its record, for `rerun` and `resume`.
//!
//! That takes a new `gpulock submit` with the job's own variables. The loader reads some of them only at a program's
//! start, and a process's first variables say which job it belongs to.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::backlog::Handover;
use crate::config::Config;
use crate::ledger::DRIVER_STEP;
use crate::record::{Bytes, JobProgress, JobSpec, JobState, OwnRecord, Record};
use crate::reserve::environment;
use crate::sys;
use crate::sys::signals::InheritedSignals;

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
    ///
    /// If it `follows`, the caller may find that there is nothing to wait for.
    pub fn progress(self, before: &JobProgress, retries: u32, spec: &JobSpec) -> JobProgress {
        if self == Again::Rerun {
            return JobProgress { follows: true, ..JobProgress::waiting(before.tries, retries) };
        }
        // Without this, a job that brings the host down would do so at every boot.
        let uses_a_retry = before.state == JobState::Interrupted && !spec.preemptible;
        let retries_left = before.retries_left.saturating_sub(u32::from(uses_a_retry));
        JobProgress {
            queued: before.queued,
            follows: before.follows,
            ..JobProgress::waiting(before.tries, retries_left)
        }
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

/// Has the job queued again, and returns the exit status of that `submit`. It prints the id, or says what went wrong.
///
/// `new_options` replace the recorded ones. `lock` is the lock of the record's folder.
pub fn queue(record: &Record, how: Again, new_options: &[OsString], lock: &File) -> Result<u8> {
    let program = std::env::current_exe().context("cannot find this program; is /proc mounted?")?;
    let mut submit = Command::new(program);
    let flag = if how == Again::Rerun { "--rerun" } else { "--resume" };
    submit.arg0("gpulock").args(submit_args(record, flag, new_options)).env_clear().envs(record.environment()?);
    // It shares the lock, which so lasts even if we are killed.
    submit.stdin(lock.try_clone()?);
    let status = submit.status().with_context(|| format!("cannot start gpulock for job {}", record.spec.id))?;
    Ok(status.code().map_or(crate::exit::FAILED, |code| code as u8))
}

/// The arguments of the `gpulock submit` that takes up a recorded job. `flag` says why it does.
pub(super) fn submit_args(record: &Record, flag: &str, new_options: &[OsString]) -> Vec<OsString> {
    let path = record.folder.path.join(record.spec.id.to_string());
    let mut args = vec!["submit".into(), flag.into(), path.into()];
    args.extend(record.spec.options.iter().filter(|old| !is_replaced(old, new_options)).map(|old| old.0.clone()));
    args.extend(new_options.iter().cloned().chain(["--".into()]));
    args.extend(record.spec.command.iter().map(|word| word.0.clone()));
    args
}

/// Resumes jobs straight into a backlog. That takes no process and no flush for each, but checks nothing until the
/// job is woken.
pub struct Parker<'a> {
    config: &'a Config,
    handover: Option<Handover<'a>>,
}

impl<'a> Parker<'a> {
    pub fn new(config: &'a Config) -> Parker<'a> {
        Parker { config, handover: None }
    }

    /// Returns false if the job must go through `queue`. The caller holds the folder's lock.
    pub fn resume(&mut self, record: &Record) -> Result<bool> {
        let (spec, folder) = (&record.spec, &record.folder);
        let marks = folder.marks(spec.id);
        let can_wait = spec.parking.is_some() && spec.within == environment::inherited_ids();
        if !can_wait || marks.is_cancelled || marks.moved_at.is_some() || folder.is_supervised(spec.id)? {
            return Ok(false);
        }
        let record = record.read_again()?;
        let Some(mut own) = record.is_resumable().then(|| OwnRecord::take_over(&record).ok()).flatten() else {
            return Ok(false);
        };
        let handover = match &mut self.handover {
            Some(handover) => handover,
            none => none.insert(Handover::new(self.config, spec, InheritedSignals::present()?)),
        };
        own.progress = Again::Resume.progress(&record.progress, 0, spec);
        if own.save_unflushed().and_then(|()| handover.park(&own, sys::uptime())).is_err() {
            own.take_back(Some(&record.progress));
            return Ok(false);
        }
        Ok(true)
    }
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
