//! One try of a submitted job. The supervisor forks a child, which does just what `run` does, but asks before it
//! becomes the command. So the record says `running` before the command can do anything.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{OFlag, open};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::{self, Pid};
use serde::{Deserialize, Serialize};

use super::supervisor::Supervisor;
use super::verdict::{TryError, TryErrorKind, TryReport};
use crate::exit;
use crate::job::JobTracker;
use crate::keeper::{self, CommandEnd, KeeperNews};
use crate::ledger::{Cause, JobEvent, JobKey, Kind, Ledger};
use crate::record::JobProgress;
use crate::reserve::Submitted;
use crate::sys::channel::Channel;
use crate::sys::process::{Process, ProcessId};
use crate::sys::signals::InheritedSignals;
use crate::sys::{self, fd, fork, start, systemd};
use crate::text;

/// How long a child with GPUs waits to be let start. A record on a dead file server must not keep them reserved.
const LONGEST_SAVE: Duration = Duration::from_secs(60);
/// At a shutdown, the command's SIGTERM may come a moment before the supervisor's.
const SIGNAL_LAG: Duration = Duration::from_millis(100);

/// What detaching loses of the submitter. Each try gets it back.
pub(super) struct Inheritance {
    pub working_dir: OwnedFd,
    pub signals: InheritedSignals,
    command_line: Vec<u8>,
}

impl Inheritance {
    pub fn of_this_process(signals: InheritedSignals) -> Result<Inheritance> {
        let working_dir =
            open(".", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context("cannot open this folder")?;
        Ok(Inheritance { working_dir, signals, command_line: start::command_line() })
    }
}

/// Messages from the child to the supervisor. The socket closes when the child becomes the command.
#[derive(Serialize, Deserialize)]
enum TryStep {
    Queued,
    /// It has these GPUs, and waits for an answer: whether it may start.
    Ready {
        gpus: String,
        has_lost_folder: bool,
    },
    Failed(TryError),
}

/// The supervisor's side of a try that is under way.
struct Try {
    child: Process,
    /// None once the child has closed its end.
    steps: Option<Channel>,
    /// To end the job, if no keeper can be told to.
    tracker: JobTracker,
    /// The job's progress from before the command was let start. None until then.
    before_start: Option<JobProgress>,
    error: Option<TryError>,
}

impl Supervisor<'_> {
    /// Makes one try, and waits until all of it has ended.
    pub(super) fn try_once(&mut self) -> TryReport {
        let (status, error) = self.run_try().unwrap_or_else(|error| (None, Some(TryError::of(&error))));
        TryReport { status, error, ..self.report_so_far() }
    }

    /// Returns the command's status if it was let start, and the error that the try ran into.
    fn run_try(&mut self) -> Result<(Option<u8>, Option<TryError>)> {
        let mut tracker = JobTracker::new(self.record.id, Kind::Run, None, None);
        let (steps, steps_of_child) = Channel::pair()?;
        let (to_keeper, to_supervisor) = Channel::pair()?;
        let supervisor = unistd::getpid();
        let Some(pid) = fork::fork().context(fork::CANNOT_FORK)? else {
            drop((steps, to_keeper, self.starter.take()));
            let Err(error) = self.run_in_child(supervisor, &steps_of_child, &Arc::new(to_supervisor)) else {
                fork::exit(exit::FAILED)
            };
            steps_of_child.send(&TryStep::Failed(TryError::of(&error)));
            fork::exit(exit::status_of(&error))
        };
        drop((steps_of_child, to_supervisor));
        tracker.note_command(ProcessId::of(pid.as_raw()));
        let child = Process::open(pid.as_raw()).context("cannot watch the job; is /proc mounted?")?;
        let mut this = Try { child, steps: Some(steps), tracker, before_start: None, error: None };
        self.follow(&mut this);

        let status = fork::reap(pid)?;
        self.read_news(&to_keeper);
        if [128 + Signal::SIGHUP as u8, exit::TERMINATED].contains(&status) && self.events.is_empty() {
            self.sleep(&[], Some(Instant::now() + SIGNAL_LAG));
        }
        self.look_for_shutdown();
        to_keeper.send(&CommandEnd { status, is_interrupted: self.is_stopping });
        if self.job.wants_no_gpu {
            // Until it closes the socket, the keeper of a time limit would take a new try for this one.
            self.events.extend(std::iter::from_fn(|| to_keeper.receive::<JobEvent>()));
        } else {
            self.wait_for_release();
            // A shutdown may have ended the processes that the command left running.
            self.look_for_shutdown();
            self.read_news(&to_keeper);
        }
        Ok((this.before_start.map(|_| status), this.error))
    }

    fn read_news(&mut self, keeper: &Channel) {
        for news in keeper.receive_ready().unwrap_or_default() {
            match news {
                KeeperNews::Event(event) => self.events.push(event),
                KeeperNews::Figures(figures) => self.record.save_figures(figures),
            }
        }
    }

    /// Asks systemd too, because our own SIGTERM may come late in a shutdown.
    fn look_for_shutdown(&mut self) {
        self.is_stopping |= self.is_accepted() && !self.is_stopping && systemd::is_shutting_down();
        self.read_inboxes();
    }

    /// Answers the child, and acts on what others ask, until the child has ended.
    fn follow(&mut self, this: &mut Try) {
        loop {
            let has_ended = this.child.has_ended();
            self.read_inboxes();
            self.read_steps(this);
            // The socket can outlast a short command, in a keeper that has not yet closed its copy.
            if (has_ended || this.steps.is_none()) && this.before_start.is_some() && this.error.is_none() {
                self.accept();
            }
            if has_ended {
                return;
            }
            if self.is_stopping && this.before_start.is_none() {
                this.child.signal(Signal::SIGKILL);
            }
            if let Some(cause) = self.order_to_end().filter(|_| self.has_no_keeper_to_tell(this)) {
                if this.child.is_exiting() {
                    self.events.push(JobEvent::HadFinished);
                }
                keeper::end_without_gpus(&mut this.tracker, Some(&this.child), cause, self.config.rules.grace);
            }
            // Without a pidfd, nothing wakes us when the child ends.
            let next_look = this.child.fd().is_none().then(|| Instant::now() + Duration::from_millis(500));
            let fds: Vec<_> = this.child.fd().into_iter().chain(this.steps.as_ref().map(AsFd::as_fd)).collect();
            self.sleep(&fds, next_look);
        }
    }

    /// The cause that `cancel` has sent, if it wants the job ended.
    fn order_to_end(&self) -> Option<Cause> {
        let cause = self.events.iter().find_map(|event| if let JobEvent::Ended(it) = event { Some(*it) } else { None });
        cause.filter(|_| self.is_cancelled())
    }

    /// Whether the job uses no GPU, or runs with a reservation that a cleaner has removed from the lock folder.
    fn has_no_keeper_to_tell(&self, this: &Try) -> bool {
        let reservation = || Ledger::open(self.config.lock_folder())?.reservation(JobKey::ours(self.record.id));
        self.job.wants_no_gpu || (this.before_start.is_some() && matches!(reservation(), Ok(None)))
    }

    fn read_steps(&mut self, this: &mut Try) {
        while let Some(channel) = this.steps.as_ref().filter(|channel| fd::is_ready(channel)) {
            let Some(steps) = channel.receive_ready() else {
                this.steps = None;
                return;
            };
            for step in steps {
                let handled = match step {
                    TryStep::Queued if self.is_accepted() => {
                        self.accept();
                        Ok(())
                    }
                    TryStep::Queued => self.record.save().map(|()| self.accept()),
                    TryStep::Ready { gpus, has_lost_folder } => self.answer_ready(this, gpus, has_lost_folder),
                    TryStep::Failed(error) => {
                        self.note_error(this, error);
                        Ok(())
                    }
                };
                if let Err(error) = handled {
                    this.child.signal(Signal::SIGKILL);
                    self.note_error(this, TryError::of(&error));
                }
            }
        }
    }

    /// Keeps a try's first error. It goes into the log too, unless `submit` will show it.
    fn note_error(&mut self, this: &mut Try, error: TryError) {
        if error.kind == TryErrorKind::Request {
            if self.is_accepted() && !error.message.is_empty() {
                text::say(&error.message);
            }
        } else if let Some(before) = this.before_start.take() {
            // Our answer came too late for the child, so this was no try.
            self.record.progress = before;
            let _ = self.record.save();
        }
        this.error.get_or_insert(error);
    }

    /// Lets the command start, once the record says so. Otherwise the child finds the socket closed, and exits.
    fn answer_ready(&mut self, this: &mut Try, gpus: String, has_lost_folder: bool) -> Result<()> {
        self.look_for_shutdown();
        if self.is_stopping || self.is_cancelled() || this.child.has_ended() {
            this.steps = None;
            return Ok(());
        }
        this.before_start = Some(self.save_start(this.child.pid, gpus, has_lost_folder)?);
        if let Some(steps) = &this.steps {
            steps.send(&());
        }
        Ok(())
    }

    /// Sleeps until the try's reservation has ended. The lock folder is opened anew, as a cleaner may have removed it.
    fn wait_for_release(&mut self) {
        let job = JobKey::ours(self.record.id);
        let wait = || Ledger::open(self.config.lock_folder())?.wait_for_release(job, None);
        while wait().is_err_and(|error| sys::is_shortage(&error)) {
            std::thread::sleep(Duration::from_secs(1));
        }
    }

    /// Restores the submitter's state, and launches the job. Returns only if the command does not start.
    fn run_in_child(&self, supervisor: Pid, steps: &Channel, to_supervisor: &Arc<Channel>) -> Result<u8> {
        // A waiter dies with its supervisor, as nobody would record how the job ended. A command does not.
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        ensure!(unistd::getppid() == supervisor, "its supervisor was killed");
        let inheritance = &self.inheritance;
        unistd::dup2_stdout(&self.job.log)?;
        unistd::fchdir(&inheritance.working_dir).context("cannot enter the folder that it was submitted in")?;
        prctl::set_name(c"gpulock")?;
        start::set_command_line(&inheritance.command_line);
        // Start a new session, or a job's `kill 0` would reach the supervisor.
        unistd::setsid()?;
        inheritance.signals.restore()?;
        let ask_to_start = |gpus: &str| {
            steps.send(&TryStep::Ready { gpus: gpus.to_owned(), has_lost_folder: sys::is_working_folder_deleted() });
            let answer = steps.receive_by(Instant::now() + LONGEST_SAVE);
            let () = answer.ok_or(nix::errno::Errno::EAGAIN).context("its record could not be written in time")?;
            Ok(prctl::set_pdeathsig(None)?)
        };
        (self.job.launch)(Submitted {
            id: self.record.id,
            arrival: self.arrival,
            class: self.job.spec.parking.map(|parking| parking.class),
            was_parked: self.was_parked,
            moved_at: &|| self.record.inbox.marks().moved_at,
            to_supervisor,
            is_cancelled: &|| self.is_cancelled(),
            once_queued: &|| steps.send(&TryStep::Queued),
            before_start: &ask_to_start,
        })
    }
}
