//! The supervisor: the process that stays with a submitted job. For each try it forks a child, which does just what
//! `run` does.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;
use nix::unistd;

use super::results;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::history::History;
use crate::job::JobTracker;
use crate::ledger::{Cause, Id, JobEvent, JobKey, Kind, Ledger, OwnSubmission};
use crate::reserve::{Request, Submitted};
use crate::sys::process::{Process, ProcessId};
use crate::sys::{fd, fork, signals, start};
use crate::{keeper, text};

/// All tries of a job use the same names in the lock folder. So the files of one try must be well gone before the next.
const PAUSE_BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// A job to submit.
pub struct BatchJob<'a> {
    pub id: Id,
    pub request: Request,
    pub retries: u32,
    pub log: File,
    /// Makes one try: reserves GPUs and becomes the command. Returns only if the command does not start.
    pub launch: &'a dyn Fn(Submitted) -> Result<u8>,
}

/// Starts a supervisor for the job. Returns once the job runs or has its place in the queue.
pub fn start(config: &Config, ledger: &Ledger, job: BatchJob) -> Result<()> {
    let id = job.id;
    detach_supervisor(config, ledger, job).inspect_err(|_| ledger.withdraw_submission(id))
}

fn detach_supervisor(config: &Config, ledger: &Ledger, job: BatchJob) -> Result<()> {
    let (from_supervisor, to_submitter) = io::pipe().context("cannot make a pipe; check `ulimit -n`")?;
    let working_dir =
        open(Path::new("."), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context("cannot open this folder")?;
    let submission = ledger.submit(job.id)?;
    let own_fds = [job.log.as_fd(), working_dir.as_fd(), submission.as_fd(), to_submitter.as_fd()];
    let kept_fds = fork::KeptFds::of(own_fds.into_iter().chain(ledger.fds()));
    let supervisor = Supervisor {
        ledger,
        config,
        job,
        submission,
        working_dir,
        signal_mask: SigSet::thread_get_mask()?,
        command_line: start::command_line(),
        to_submitter: RefCell::new(Some(to_submitter)),
    };
    fork::detach(c"gpulock-submit", kept_fds, || supervisor.supervise())?;
    // This closes our copy of the pipe's writing end, so that the read below can end.
    drop(supervisor);
    // If the job is refused, `Supervisor::fail` writes an exit status, a line break and the reason.
    match io::read_to_string(from_supervisor)?.split_once('\n') {
        Some((status, why)) => bail!(Stop::With(status.parse().unwrap_or(exit::FAILED), why.to_owned())),
        None => Ok(()),
    }
}

/// Why gpulock ended a try, if it did.
fn cause_of_end(events: &[JobEvent]) -> Option<Cause> {
    events.iter().find_map(|event| if let JobEvent::Ended(cause) = event { Some(*cause) } else { None })
}

struct Supervisor<'a> {
    ledger: &'a Ledger,
    config: &'a Config,
    job: BatchJob<'a>,
    submission: OwnSubmission,
    /// The submitter's working folder, signal mask and command line. Detaching loses them, and each try gets them back.
    working_dir: OwnedFd,
    signal_mask: SigSet,
    command_line: Vec<u8>,
    /// A pipe to `submit`. Closing it with nothing written means that the job is accepted.
    to_submitter: RefCell<Option<PipeWriter>>,
}

impl Supervisor<'_> {
    /// Makes tries until the job has its final exit status, and records that status.
    fn supervise(&self) {
        let _ = unistd::dup2_stderr(&self.job.log);
        let was_sigchld_ignored = signals::set_ignored(Signal::SIGCHLD, false);
        let mut retries_left = self.job.retries;
        let mut is_cancelled_by_root = false;
        let status = loop {
            let (status, events) =
                self.try_once(was_sigchld_ignored).unwrap_or_else(|error| (self.fail(error), Vec::new()));
            if events.contains(&JobEvent::Refused) {
                return self.ledger.withdraw_submission(self.job.id);
            }
            is_cancelled_by_root |= events.contains(&JobEvent::CancelledByRoot);
            let may_queue_again = !self.submission.is_cancelled();
            match cause_of_end(&events) {
                Some(Cause::Preempted { .. }) if self.job.request.is_preemptible && may_queue_again => {
                    text::say("it queues again")
                }
                None if status != 0 && events.contains(&JobEvent::Started) && retries_left > 0 && may_queue_again => {
                    text::say(&format!(
                        "the command failed with status {status}, and queues again ({retries_left} left)"
                    ));
                    retries_left -= 1;
                }
                // Exit 0 after SIGTERM is not a success.
                Some(_) if status == 0 => break exit::TERMINATED,
                // Nor is exit 0 if leftover processes were ended. But the command has finished, so it is not run again.
                None if status == 0 && events.contains(&JobEvent::LeftoversEnded) => break exit::TERMINATED,
                _ => break status,
            }
            std::thread::sleep(PAUSE_BETWEEN_TRIES);
            if self.submission.is_cancelled() {
                break exit::TERMINATED;
            }
        };
        self.record(status, is_cancelled_by_root);
    }

    /// Writes the job's final exit status to the history.
    ///
    /// A failure also stays in the lock folder until `wait` has reported it, so that `wait --mine` cannot miss it.
    fn record(&self, status: u8, is_cancelled_by_root: bool) {
        let is_cancelled_by_owner = self.submission.is_cancelled()
            && !is_cancelled_by_root
            && !self.submission.events().contains(&JobEvent::CancelledByRoot);
        // The folders are chosen only now, because `setup` may have made the host's one meanwhile.
        let is_recorded = results::write(&History::new(self.config), self.job.id, status);
        if is_recorded && (status == 0 || is_cancelled_by_owner) {
            self.ledger.withdraw_submission(self.job.id);
        } else {
            self.ledger.leave_status(self.job.id, status);
        }
    }

    /// Makes one try, and waits until all of it has ended. Returns its exit status and its events.
    fn try_once(&self, was_sigchld_ignored: bool) -> Result<(u8, Vec<JobEvent>)> {
        let request = &self.job.request;
        // A job with no GPU has no keeper. So the supervisor tracks its processes, to be able to end them.
        let mut tracker = request.wants_no_gpu().then(|| JobTracker::new(self.job.id, Kind::Run, None, None));
        let began = Instant::now();
        let (mut to_keeper, status_from_parent) =
            UnixStream::pair().context("cannot make a socket; check `ulimit -n`")?;
        let Some(pid) = fork::fork().context("cannot start a process; check `ulimit -u` and free memory")? else {
            signals::set_ignored(Signal::SIGCHLD, was_sigchld_ignored);
            drop(to_keeper);
            fork::exit(self.run_in_child(&status_from_parent).unwrap_or_else(|error| self.fail(error)))
        };
        drop(status_from_parent);
        // Close our copy of the pipe to `submit`. The child has its own copy, and gives the answer.
        self.to_submitter.take();
        if let Some(tracker) = &mut tracker {
            tracker.note_command(ProcessId::of(pid.as_raw()));
        }

        let child = Process::open(pid.as_raw());
        let mut events = match &child {
            Some(child) => self.wait_for_child(child, tracker.as_mut()),
            None => Vec::new(),
        };
        let status = fork::reap(pid)?;
        let _ = to_keeper.write_all(&[status]);
        if tracker.is_some() && request.time_limit.is_some_and(|limit| began.elapsed() >= limit) {
            events.push(JobEvent::Ended(Cause::TimeLimit));
        }
        self.ledger.wait_for_release(JobKey::ours(self.job.id), None)?;
        events.extend(self.submission.events());
        Ok((status, events))
    }

    /// Waits for the child to end, and returns the events that came meanwhile.
    ///
    /// `tracker` is for a job with no GPU. If an event says that such a job is to end, this ends it.
    fn wait_for_child(&self, child: &Process, mut tracker: Option<&mut JobTracker>) -> Vec<JobEvent> {
        let mut events = Vec::new();
        while !child.has_ended() {
            // Without a pidfd, nothing wakes us when the child ends.
            let next_look = child.fd().is_none().then(|| Instant::now() + Duration::from_millis(500));
            let fds: Vec<_> = [self.submission.as_fd()].into_iter().chain(child.fd()).collect();
            fd::wait(&fds, next_look);
            events.extend(self.submission.events());
            if let Some(tracker) = &mut tracker
                && let Some(cause) = cause_of_end(&events)
            {
                keeper::end_without_gpus(tracker, child, cause);
            }
        }
        events
    }

    /// Restores the submitter's state, and launches the job. Returns only if the command does not start.
    fn run_in_child(&self, status_from_parent: &UnixStream) -> Result<u8> {
        unistd::dup2_stdout(&self.job.log)?;
        unistd::fchdir(&self.working_dir).context("cannot enter the folder that it was submitted in")?;
        nix::sys::prctl::set_name(c"gpulock")?;
        start::set_command_line(&self.command_line);
        // Start a new session, or a job's `kill 0` would reach the supervisor.
        unistd::setsid()?;
        self.signal_mask.thread_set_mask()?;
        let submitted = Submitted {
            id: self.job.id,
            status_from_parent,
            is_cancelled: &|| self.submission.is_cancelled(),
            once_queued: &|| drop(self.to_submitter.take()),
            once_granted: &|| self.ledger.tell_supervisor(JobKey::ours(self.job.id), JobEvent::Started),
        };
        (self.job.launch)(submitted)
    }

    /// Reports an error to `submit` if it still listens, and otherwise to the log. Returns the error's exit status.
    fn fail(&self, error: anyhow::Error) -> u8 {
        let Some(mut submitter) = self.to_submitter.take() else { return exit::report(error) };
        self.ledger.tell_supervisor(JobKey::ours(self.job.id), JobEvent::Refused);
        let _ = write!(submitter, "{}\n{error:#}", exit::status_of(&error));
        exit::status_of(&error)
    }
}
