//! `--on-end`: runs the user's line when a job has ended. By then the job has no GPU, and nobody waits for it.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Pid};

use crate::gpu::mask;
use crate::record::{JobProgress, JobSpec, Record};
use crate::reserve::environment;
use crate::sys::process::Process;
use crate::sys::{fd, fork, signals, start};
use crate::{exit, job, text};

pub const VARIABLE: &str = "GPULOCK_ON_END";
const NAME: &std::ffi::CStr = c"gpulock-on-end";
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(1);
const MAX_AT_ONCE: usize = 16;
const SHORTAGE_PAUSE: Duration = Duration::from_millis(500);

type Variable = (OsString, OsString);

fn line_to_run<'a>(spec: &'a JobSpec, progress: &JobProgress) -> Option<&'a str> {
    spec.on_end.as_deref().filter(|_| progress.state.has_ended() && !progress.is_resumable(spec.preemptible))
}

/// Runs the job's line, if it has one, and waits for it. We have the job's variables, and its log as our stderr.
pub(super) fn run_in_supervisor(spec: &JobSpec, progress: &JobProgress, folder: &OwnedFd) {
    if let Some(line) = line_to_run(spec, progress) {
        fork::take_name(NAME);
        let entered = unistd::fchdir(folder).context("cannot enter the job's folder");
        report(entered.and_then(|()| run(line, variables(spec, progress, std::env::vars_os().collect()))));
    }
}

/// The lines of jobs that have ended with no supervisor. Thousands can end at once, so only a few lines run at a time.
#[derive(Default)]
pub struct LineQueue {
    /// Each job with all its line's variables, which are read at once because the record may be cleared.
    waiting: VecDeque<(JobSpec, Vec<Variable>)>,
    running: Vec<Process>,
}

impl LineQueue {
    /// Adds the job's line, if it has one.
    pub fn add(&mut self, record: &Record, progress: &JobProgress) {
        if line_to_run(&record.spec, progress).is_some()
            && let Ok(own) = record.environment()
        {
            let own = own.into_iter().map(|(name, value)| (name.0, value.0)).collect();
            self.waiting.push_back((record.spec.clone(), variables(&record.spec, progress, own)));
        }
    }

    /// Whether every line has been started.
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Starts as many lines as may run. One that cannot be started stays first.
    pub fn start_some(&mut self) {
        self.running.retain(|process| !process.has_ended());
        while let Some((spec, variables)) = self.waiting.front().filter(|_| self.running.len() < MAX_AT_ONCE) {
            let Ok(pid) = fork::detach(NAME, fork::KeptFds::of([]), || run_by_paths(spec, variables)) else { return };
            self.running.extend(Process::open(pid));
            self.waiting.pop_front();
        }
    }

    /// What to sleep on until `start_some` can go on, and until when.
    pub fn next_step(&self) -> (Vec<BorrowedFd<'_>>, Option<Instant>) {
        if self.is_empty() {
            return (Vec::new(), None);
        }
        (self.running.iter().filter_map(Process::fd).collect(), Some(Instant::now() + SHORTAGE_PAUSE))
    }

    /// Leaves the lines to a detached process.
    pub fn finish_in_background(mut self) -> Result<()> {
        if !self.is_empty() {
            fork::detach(NAME, fork::KeptFds::of([]), || {
                let _ = SigSet::from(Signal::SIGTERM).thread_unblock();
                while !self.is_empty() {
                    self.start_some();
                    if let (fds, until @ Some(_)) = self.next_step() {
                        fd::wait(&fds, until);
                    }
                }
            })?;
        }
        Ok(())
    }
}

fn run_by_paths(spec: &JobSpec, variables: &[Variable]) {
    umask(Mode::from_bits_truncate(spec.umask));
    if let Ok(log) = spec.reopen_log() {
        let _ = unistd::dup2_stderr(log.file);
    }
    report(spec.enter_folder().and_then(|()| run(spec.on_end.as_deref().unwrap_or_default(), variables.to_vec())));
}

/// Forks, and waits out a shortage of processes for as long as a line may take.
fn fork_patiently() -> Result<Option<Pid>> {
    let deadline = Instant::now() + TIME_LIMIT;
    loop {
        match fork::fork() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(SHORTAGE_PAUSE),
            forked => return forked.context(fork::CANNOT_FORK),
        }
    }
}

fn report(result: Result<()>) {
    if let Err(error) = result {
        text::say(&format!("--on-end: {error:#}"));
    }
}

/// The job's `own` variables, and those that tell of its end.
fn variables(spec: &JobSpec, progress: &JobProgress, mut own: Vec<Variable>) -> Vec<Variable> {
    let mut added: Vec<(&str, OsString)> = vec![
        ("GPULOCK_JOB", spec.id.to_string().into()),
        ("GPULOCK_STATE", progress.state.to_string().into()),
        ("GPULOCK_EXIT_STATUS", progress.status_for_wait().to_string().into()),
        ("GPULOCK_LOG", spec.log.0.clone()),
    ];
    // The line is no part of a job around this one, and so must stay off that job's GPUs.
    if spec.parent.is_some() {
        added.extend([(mask::NAME, OsString::new()), (environment::ASSIGNED, OsString::new())]);
    }
    // A job that the line submits must not run the line again.
    let removed = [job::ID, job::PARENTS, VARIABLE].into_iter().chain(added.iter().map(|(name, _)| *name));
    let removed: Vec<OsString> = removed.map(Into::into).collect();
    own.retain(|(name, _)| !removed.contains(name));
    own.into_iter().chain(added.into_iter().map(|(name, value)| (name.into(), value))).collect()
}

fn run(line: &str, variables: Vec<Variable>) -> Result<()> {
    signals::set_ignored(Signal::SIGCHLD, false);
    let Some(pid) = fork_patiently()? else {
        let _ = unistd::setsid();
        let _ = unistd::dup2_stdout(std::io::stderr());
        let _ = SigSet::empty().thread_set_mask();
        start::exec_with("/bin/sh".as_ref(), &["sh", "-c", "--", line].map(Into::into), variables.into_iter());
        fork::exit(exit::NOT_FOUND)
    };
    let shell = Process::open(pid.as_raw()).context("cannot watch it; is /proc mounted?")?;
    if !shell.ends_by(Some(Instant::now() + TIME_LIMIT)) {
        // The shell has not been reaped, so its number cannot have gone to another group.
        let _ = killpg(pid, Signal::SIGTERM);
        std::thread::sleep(GRACE);
        let _ = killpg(pid, Signal::SIGKILL);
        bail!("it was ended after a minute\nSubmit longer work as a job, with --after-any.");
    }
    match fork::reap(pid)? {
        exit::OK => Ok(()),
        status => bail!("it failed with status {}", exit::describe(status)),
    }
}
