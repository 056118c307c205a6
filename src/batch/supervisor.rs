//! The process that stays with a submitted job. For each try it forks a child, which does just what `run` does.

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
use crate::exit::{self, Stop};
use crate::history::History;
use crate::job::Tracker;
use crate::ledger::{Cause, Id, JobEvent, JobKey, Kind, Ledger, OwnSubmission};
use crate::reserve::{Request, Submitted};
use crate::sys::process::{Process, ProcessId};
use crate::sys::{fd, fork, signals, start};
use crate::{keeper, text};

/// Between two tries. They have the same names in the lock folder, so those of the first must be well gone.
const PAUSE: Duration = Duration::from_millis(100);

/// What is submitted.
pub struct BatchJob<'a> {
    pub id: Id,
    pub request: Request,
    pub retries: u32,
    pub log: File,
    /// Makes one try: it reserves GPUs and becomes the command. It returns only if the command does not start.
    pub launch: &'a dyn Fn(Submitted) -> Result<u8>,
}

/// Starts a supervisor for the job. Returns once the job runs or has its place in the queue.
pub fn start(ledger: &Ledger, history: History, job: BatchJob) -> Result<()> {
    let id = job.id;
    detach_supervisor(ledger, history, job).inspect_err(|_| ledger.withdraw_submission(id))
}

fn detach_supervisor(ledger: &Ledger, history: History, job: BatchJob) -> Result<()> {
    let (refusal, to_submitter) = io::pipe().context("cannot make a pipe; check `ulimit -n`")?;
    let folder =
        open(Path::new("."), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context("cannot open this folder")?;
    let own = ledger.submit(job.id)?;
    let own_fds = [job.log.as_fd(), folder.as_fd(), own.as_fd(), to_submitter.as_fd()];
    let kept_fds = fork::KeptFds::of(own_fds.into_iter().chain(ledger.fds()));
    let supervisor = Supervisor {
        ledger,
        history,
        job,
        own,
        folder,
        blocked: SigSet::thread_get_mask()?,
        command_line: start::command_line(),
        to_submitter: RefCell::new(Some(to_submitter)),
    };
    fork::detach(c"gpulock-submit", kept_fds, || supervisor.supervise())?;
    // This closes our copy of the pipe's writing end, so that the read below can end.
    drop(supervisor);
    match io::read_to_string(refusal)?.split_once('\n') {
        Some((status, why)) => bail!(Stop::With(status.parse().unwrap_or(exit::FAILED), why.to_owned())),
        None => Ok(()),
    }
}

/// Why a try was cut short, if it was.
fn cause_in(events: &[JobEvent]) -> Option<Cause> {
    events.iter().find_map(|event| if let JobEvent::Ended(cause) = event { Some(*cause) } else { None })
}

struct Supervisor<'a> {
    ledger: &'a Ledger,
    history: History,
    job: BatchJob<'a>,
    own: OwnSubmission,
    /// The submitter's folder, blocked signals and command line. Detaching loses them, and each try gets them back.
    folder: OwnedFd,
    blocked: SigSet,
    command_line: Vec<u8>,
    /// A pipe to `submit`. Closing it with nothing written means that the job is accepted.
    to_submitter: RefCell<Option<PipeWriter>>,
}

impl Supervisor<'_> {
    /// Makes tries until the job has its last status, and records that.
    fn supervise(&self) {
        let _ = unistd::dup2_stderr(&self.job.log);
        let ignored_children = signals::set_ignored(Signal::SIGCHLD, false);
        let mut retries = self.job.retries;
        let mut is_cancelled_by_root = false;
        let status = loop {
            let (status, events) =
                self.try_once(ignored_children).unwrap_or_else(|error| (self.fail(error), Vec::new()));
            if events.contains(&JobEvent::Refused) {
                return self.ledger.withdraw_submission(self.job.id);
            }
            is_cancelled_by_root |= events.contains(&JobEvent::CancelledByRoot);
            let may_queue_again = !self.own.is_cancelled();
            match cause_in(&events) {
                Some(Cause::Preempted { .. }) if self.job.request.is_preemptible && may_queue_again => {
                    text::say("it queues again")
                }
                None if status != 0 && events.contains(&JobEvent::Started) && retries > 0 && may_queue_again => {
                    text::say(&format!("the command failed with status {status}, and queues again ({retries} left)"));
                    retries -= 1;
                }
                // Exit 0 after SIGTERM is not a success.
                Some(_) if status == 0 => break exit::TERMINATED,
                // Nor is exit 0 with workers that were ended. But the command has finished, so it does not run again.
                None if status == 0 && events.contains(&JobEvent::LeftoversEnded) => break exit::TERMINATED,
                _ => break status,
            }
            std::thread::sleep(PAUSE);
            if self.own.is_cancelled() {
                break exit::TERMINATED;
            }
        };
        self.record(status, is_cancelled_by_root);
    }

    /// A failure also stays in the lock folder until `wait` has reported it, so that `wait --mine` cannot miss it.
    fn record(&self, status: u8, is_cancelled_by_root: bool) {
        let is_cancelled_by_owner =
            self.own.is_cancelled() && !is_cancelled_by_root && !self.own.events().contains(&JobEvent::CancelledByRoot);
        let is_recorded = results::write(&self.history, self.job.id, status);
        if is_recorded && (status == 0 || is_cancelled_by_owner) {
            self.ledger.withdraw_submission(self.job.id);
        } else {
            self.ledger.leave_status(self.job.id, status);
        }
    }

    /// Returns once the whole of the try has ended.
    fn try_once(&self, ignored_children: bool) -> Result<(u8, Vec<JobEvent>)> {
        let request = &self.job.request;
        // A job with no GPU has no keeper to end it.
        let mut tracker = request.wants_no_gpu().then(|| Tracker::new(self.job.id, Kind::Run, None, None));
        let began = Instant::now();
        let (mut to_keeper, from_us) = UnixStream::pair().context("cannot make a socket; check `ulimit -n`")?;
        let Some(pid) = fork::fork().context("cannot start a process; check `ulimit -u` and free memory")? else {
            signals::set_ignored(Signal::SIGCHLD, ignored_children);
            drop(to_keeper);
            fork::exit(self.run(&from_us).unwrap_or_else(|error| self.fail(error)))
        };
        drop(from_us);
        self.to_submitter.take();
        tracker.iter_mut().for_each(|tracker| tracker.note_command(ProcessId::of(pid.as_raw())));

        let (child, mut events) = (Process::open(pid.as_raw()), Vec::new());
        while let Some(child) = child.as_ref().filter(|child| !child.has_ended()) {
            let next_look = child.fd().is_none().then(|| Instant::now() + Duration::from_millis(500));
            fd::wait(&[self.own.as_fd()].into_iter().chain(child.fd()).collect::<Vec<_>>(), next_look);
            events.extend(self.own.events());
            if let Some((tracker, cause)) = tracker.as_mut().zip(cause_in(&events)) {
                keeper::end_without_gpus(tracker, child, cause);
            }
        }
        let status = fork::reap(pid)?;
        let _ = to_keeper.write_all(&[status]);
        if tracker.is_some() && request.time_limit.is_some_and(|limit| began.elapsed() >= limit) {
            events.push(JobEvent::Ended(Cause::TimeLimit));
        }
        self.ledger.wait_for_release(JobKey::ours(self.job.id), None)?;
        events.extend(self.own.events());
        Ok((status, events))
    }

    /// In the child. It returns only if the command does not start.
    fn run(&self, status_from_parent: &UnixStream) -> Result<u8> {
        unistd::dup2_stdout(&self.job.log)?;
        unistd::fchdir(&self.folder).context("cannot enter the folder that it was submitted in")?;
        nix::sys::prctl::set_name(c"gpulock")?;
        start::set_command_line(&self.command_line);
        // Or a job's `kill 0` would reach us.
        unistd::setsid()?;
        self.blocked.thread_set_mask()?;
        let submitted = Submitted {
            id: self.job.id,
            status_from_parent,
            is_cancelled: &|| self.own.is_cancelled(),
            once_queued: &|| drop(self.to_submitter.take()),
            once_granted: &|| self.ledger.tell_supervisor(JobKey::ours(self.job.id), JobEvent::Started),
        };
        (self.job.launch)(submitted)
    }

    /// Tells the submitter if that still listens, and otherwise the log.
    fn fail(&self, error: anyhow::Error) -> u8 {
        let Some(mut submitter) = self.to_submitter.take() else { return exit::report(error) };
        self.ledger.tell_supervisor(JobKey::ours(self.job.id), JobEvent::Refused);
        let _ = write!(submitter, "{}\n{error:#}", exit::status_of(&error));
        exit::status_of(&error)
    }
}
