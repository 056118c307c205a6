//! `gpulock submit`: `run` in the background.
//!
//! One small process stays with the job. For each try it forks a child, which does just what `run` does.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, PipeWriter, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;
use nix::unistd;

use super::run;
use crate::cli::SubmitArgs;
use crate::config::{Config, Flags};
use crate::exit::{self, Stop};
use crate::history::History;
use crate::job::Tracker;
use crate::ledger::{Cause, Id, JobEvent, JobKey, Kind, Ledger, OwnSubmission};
use crate::reserve::{Request, Submitted, environment};
use crate::sys::process::{Process, ProcessId};
use crate::sys::{fd, fork, signals, start, systemd};
use crate::{keeper, results, text};

/// Between two tries. They have the same names in the lock folder, so those of the first must be well gone.
const PAUSE: Duration = Duration::from_millis(100);

pub fn submit(flags: Flags, args: &SubmitArgs) -> Result<()> {
    let (config, id) = (Config::load(flags)?, Id::new()?);
    let ledger = Ledger::create(&config)?;
    let path = args.log.clone().unwrap_or_else(|| PathBuf::from(format!("gpulock-{id}.log")));
    let is_new = path.symlink_metadata().is_err();
    let log = File::options().append(true).create(true).open(&path).map_err(|error| {
        anyhow::anyhow!(
            "cannot open the log {}: {error}\nName another with --log, or --log /dev/null for none.",
            path.display()
        )
    })?;
    start_in_background(&config, &ledger, args, id, log).inspect_err(|_| {
        ledger.withdraw_submission(id);
        let _ = is_new.then(|| fs::remove_file(&path));
    })?;
    text::print(&format!("{id}\n"))?;
    if !config.flags.quiet {
        super::launchers::warn(&args.run);
        let _ = warn_if_nested(&ledger, id);
        warn_if_in_a_service(id);
    }
    Ok(())
}

/// Detaching does not take a process out of its cgroup.
fn warn_if_in_a_service(id: Id) {
    if let Some(service) = systemd::service_that_ends_its_processes() {
        text::say(&format!(
            "job {id} will be killed when the service {service} ends\n\
             Have the service wait for it with `gpulock wait`, or use `gpulock run` there. Or move the job out:\n\
             systemd-run --user --scope gpulock submit ...\n{}",
            systemd::LINGER_ADVICE
        ));
    }
}

/// A job that submits its successor does not expect that to end with it.
fn warn_if_nested(ledger: &Ledger, id: Id) -> Result<()> {
    let outer = environment::inherited_ids();
    if !outer.is_empty()
        && let Some(job) =
            ledger.holders()?.iter().find(|holder| outer.iter().any(|id| holder.key() == JobKey::ours(*id)))
    {
        text::say(&format!(
            "job {id} is part of job {}, and ends if that is ended\n\
             To queue one by itself: env -u GPULOCK_ID -u GPULOCK_PARENTS -u CUDA_VISIBLE_DEVICES gpulock submit",
            job.id
        ));
    }
    Ok(())
}

/// Returns once the job runs or has its place.
fn start_in_background(config: &Config, ledger: &Ledger, args: &SubmitArgs, id: Id, log: File) -> Result<()> {
    let (refusal, to_submitter) = io::pipe().context("cannot make a pipe; check `ulimit -n`")?;
    let folder =
        open(Path::new("."), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context("cannot open this folder")?;
    let (own, blocked, command_line) = (ledger.submit(id)?, SigSet::thread_get_mask()?, start::command_line());
    let keep = fork::KeptFds::of(
        [log.as_fd(), folder.as_fd(), own.as_fd(), to_submitter.as_fd()].into_iter().chain(ledger.fds()),
    );
    let to_submitter = RefCell::new(Some(to_submitter));
    let job = Supervisor { config, ledger, args, id, own, log, folder, blocked, command_line, to_submitter };
    fork::detach(c"gpulock-submit", keep, || job.supervise())?;
    drop(job);
    match io::read_to_string(refusal)?.split_once('\n') {
        Some((status, why)) => bail!(Stop::With(status.parse().unwrap_or(exit::FAILED), why.to_owned())),
        None => Ok(()),
    }
}

fn cause_in(events: &[JobEvent]) -> Option<Cause> {
    events.iter().find_map(|event| if let JobEvent::Ended(cause) = event { Some(*cause) } else { None })
}

struct Supervisor<'a> {
    config: &'a Config,
    ledger: &'a Ledger,
    args: &'a SubmitArgs,
    id: Id,
    own: OwnSubmission,
    log: File,
    /// These three are what detaching takes from a process, and each try gets them back.
    folder: OwnedFd,
    blocked: SigSet,
    command_line: Vec<u8>,
    /// Closing it with nothing said means that the job is accepted.
    to_submitter: RefCell<Option<PipeWriter>>,
}

impl Supervisor<'_> {
    fn supervise(&self) {
        let _ = unistd::dup2_stderr(&self.log);
        let ignored_children = signals::set_ignored(Signal::SIGCHLD, false);
        let (mut retries, is_preemptible) = (self.args.retries, Request::from(&self.args.run.request).is_preemptible);
        let mut is_cancelled_by_root = false;
        let status = loop {
            let (status, events) =
                self.try_once(ignored_children).unwrap_or_else(|error| (self.fail(error), Vec::new()));
            is_cancelled_by_root |= events.contains(&JobEvent::CancelledByRoot);
            match cause_in(&events) {
                _ if events.contains(&JobEvent::Refused) => return self.ledger.withdraw_submission(self.id),
                Some(Cause::Preempted { .. }) if is_preemptible && !self.own.is_cancelled() => {
                    text::say("it queues again")
                }
                None if status != 0
                    && events.contains(&JobEvent::Started)
                    && retries > 0
                    && !self.own.is_cancelled() =>
                {
                    text::say(&format!("the command failed with status {status}, and queues again ({retries} left)"));
                    retries -= 1;
                }
                // One that exits 0 when it is told to end has still not finished.
                Some(_) if status == 0 => break exit::TERMINATED,
                // Nor has one whose workers were ended. But its command has, and so does not run again.
                None if status == 0 && events.contains(&JobEvent::LeftoversEnded) => break exit::TERMINATED,
                _ => break status,
            }
            std::thread::sleep(PAUSE);
            if self.own.is_cancelled() {
                break exit::TERMINATED;
            }
        };
        let is_owners_wish =
            self.own.is_cancelled() && !is_cancelled_by_root && !self.own.events().contains(&JobEvent::CancelledByRoot);
        // A failure also stays in the lock folder until `wait` has reported it, so that `wait --mine` cannot miss it.
        match results::write(&History::new(self.config), self.id, status) && (status == 0 || is_owners_wish) {
            true => self.ledger.withdraw_submission(self.id),
            false => self.ledger.leave_status(self.id, status),
        }
    }

    /// Returns once the whole of the try has ended.
    fn try_once(&self, ignored_children: bool) -> Result<(u8, Vec<JobEvent>)> {
        let request = Request::from(&self.args.run.request);
        // A job with no GPU has no keeper to end it.
        let mut tracker = request.wants_no_gpu().then(|| Tracker::new(self.id, Kind::Run, None, None));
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
        self.ledger.wait_for_release(JobKey::ours(self.id), None)?;
        events.extend(self.own.events());
        Ok((status, events))
    }

    /// In the child. It returns only if the command does not start.
    fn run(&self, status_from_parent: &UnixStream) -> Result<u8> {
        unistd::dup2_stdout(&self.log)?;
        unistd::fchdir(&self.folder).context("cannot enter the folder that it was submitted in")?;
        nix::sys::prctl::set_name(c"gpulock")?;
        start::set_command_line(&self.command_line);
        // Or a job's `kill 0` would reach us.
        unistd::setsid()?;
        self.blocked.thread_set_mask()?;
        let submitted = Submitted {
            id: self.id,
            status_from_parent,
            is_cancelled: &|| self.own.is_cancelled(),
            once_queued: &|| drop(self.to_submitter.take()),
            once_granted: &|| self.ledger.tell_supervisor(JobKey::ours(self.id), JobEvent::Started),
        };
        run::launch(self.config.flags.clone(), &self.args.run, Some(submitted))
    }

    /// Tells the submitter if that still listens, and otherwise the log.
    fn fail(&self, error: anyhow::Error) -> u8 {
        let Some(mut submitter) = self.to_submitter.take() else { return exit::report(error) };
        self.ledger.tell_supervisor(JobKey::ours(self.id), JobEvent::Refused);
        let _ = write!(submitter, "{}\n{error:#}", exit::status_of(&error));
        exit::status_of(&error)
    }
}
