//! The supervisor: the process that stays with a submitted job through all its tries, and keeps its record.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use nix::fcntl::{OFlag, open};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::Mode;

use super::older;
use super::one_try::Inheritance;
use super::verdict::{TryError, TryReport, TryVerdict};
use crate::config::Config;
use crate::exit::Stop;
use crate::history::History;
use crate::keeper::OUTER_JOB_ENDS;
use crate::ledger::{Cause, JobEvent, Ledger, SupervisorInbox};
use crate::record::{CommandProcess, JobProgress, JobSpec, JobState, OwnRecord};
use crate::reserve::Submitted;
use crate::sys::channel::Channel;
use crate::sys::process::ProcessId;
use crate::sys::signals::{self, SignalCatcher};
use crate::sys::{self, fd, fork, start};
use crate::text;

/// The first pause between two tries. They use the same names in the lock folder, so one's files must be well gone.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_SHORTAGE_PAUSE: Duration = Duration::from_secs(5);
/// How long a fault of the host may last before the job is paused. A shortage can look like a driver that crashes.
const TROUBLE_PATIENCE: Duration = Duration::from_millis(1500);

/// What the signal [`OUTER_JOB_ENDS`] stands for.
const ENDED_WITH_OUTER_JOB: JobEvent = JobEvent::Ended(Cause::Cancelled { by: None });

/// A job to submit.
pub struct BatchJob<'a> {
    pub spec: &'a JobSpec,
    /// The progress in the record that the job has already. None for a new job.
    pub before: Option<&'a JobProgress>,
    pub wants_no_gpu: bool,
    pub log: File,
    /// Makes one try: reserves GPUs and becomes the command. Returns only if the command does not start.
    pub launch: &'a dyn Fn(Submitted) -> Result<u8>,
}

/// Starts a supervisor for the job. Returns once the job is *accepted*: it runs or has its place in the queue, and its
/// record is on the disk. If it is refused, the draft is deleted.
pub fn start(config: &Config, job: BatchJob, record: OwnRecord) -> Result<()> {
    let (id, folder) = (record.id, record.folder.clone());
    let before = job.before;
    let (from_supervisor, to_submitter) = Channel::pair().inspect_err(|_| folder.clean_up_after(id))?;
    // After an error there may still be a supervisor, if only the process that forked it was killed.
    let detached = detach(config, job, record, to_submitter);
    match from_supervisor.receive::<Result<(), TryError>>() {
        Some(Ok(())) => Ok(()),
        Some(Err(error)) => bail!(Stop::With(error.status, error.message)),
        // If it has changed the record, the job is not lost, and the user must learn its id.
        None if matches!(folder.read(id), Ok(Some(record)) if Some(&record.progress) != before) => Ok(()),
        None => {
            // If this fails, the lifeline beside the record must stay, as it leads a later tidying to the other.
            if Ledger::open(config.lock_folder()).and_then(|ledger| ledger.forget_submissions(|it| it == id)).is_ok() {
                folder.clean_up_after(id);
            }
            detached?;
            bail!("the job's gpulock-submit process was killed before it answered\nSee `gpulock jobs`, and try again.")
        }
    }
}

fn detach(config: &Config, job: BatchJob, record: OwnRecord, to_submitter: Channel) -> Result<()> {
    let working_dir =
        open(Path::new("."), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).context("cannot open this folder")?;
    let own_fds = [job.log.as_fd(), working_dir.as_fd(), to_submitter.as_fd()];
    let kept_fds = fork::KeptFds::of(own_fds.into_iter().chain(record.fds()));
    let signal_mask = SigSet::thread_get_mask()?;
    let command_line = start::command_line();
    // In this process the closure is only dropped, which closes our copies of the descriptors.
    fork::detach(c"gpulock-submit", kept_fds, move || {
        let _ = nix::unistd::dup2_stderr(&job.log);
        let ignores_sigchld = signals::set_ignored(Signal::SIGCHLD, false);
        let Ok(signals) = SignalCatcher::of_all(&[Signal::SIGTERM, OUTER_JOB_ENDS].into_iter().collect()) else {
            return;
        };
        let supervisor = Supervisor {
            config,
            job,
            record,
            inheritance: Inheritance { working_dir, signal_mask, command_line, ignores_sigchld },
            to_submitter: Some(to_submitter),
            in_lock_folder: None,
            signals,
            events: Vec::new(),
            is_stopping: false,
            arrival: sys::uptime(),
        };
        supervisor.supervise();
    })?;
    Ok(())
}

/// A pause that is twice as long each time.
struct GrowingPause {
    next: Duration,
    longest: Duration,
}

impl GrowingPause {
    fn up_to(longest: Duration) -> GrowingPause {
        GrowingPause { next: FIRST_PAUSE, longest }
    }

    fn take(&mut self) -> Duration {
        let next = (self.next * 2).min(self.longest);
        std::mem::replace(&mut self.next, next)
    }
}

/// The tries in a row that could not start.
struct Holdup {
    pause: GrowingPause,
    /// Since when the cause has been something other than a shortage.
    in_trouble_since: Option<Instant>,
}

pub(super) struct Supervisor<'a> {
    pub config: &'a Config,
    pub job: BatchJob<'a>,
    pub record: OwnRecord,
    pub inheritance: Inheritance,
    /// Where `submit` waits for an answer. None once it has one.
    pub to_submitter: Option<Channel>,
    /// The job's lifeline in the lock folder. None while that has no room for it.
    in_lock_folder: Option<SupervisorInbox>,
    signals: SignalCatcher,
    /// The events of the present try.
    pub events: Vec<JobEvent>,
    pub is_stopping: bool,
    /// See [`Submitted::arrival`].
    pub arrival: Duration,
}

impl Supervisor<'_> {
    fn supervise(mut self) {
        self.publish_in_lock_folder();
        let first = self.try_once();
        let refusal = self.to_submitter.take().map(|submitter| (submitter, self.refusal(&first)));
        if refusal.is_some() {
            self.record.take_back(self.job.before);
        } else {
            self.go_on_until_it_stops(first);
            older::write_result_for_0_2(&History::new(self.config), self.record.id, &self.record.progress);
        }

        let ledger = Ledger::open(self.config.lock_folder());
        if let (Ok(ledger), Some(inbox)) = (&ledger, self.in_lock_folder) {
            ledger.withdraw_submission(inbox);
        }
        let folder = self.record.folder.clone();
        self.record.close();
        match (refusal, ledger) {
            (Some((submitter, error)), _) => submitter.send(&Err::<(), _>(error)),
            (None, Ok(ledger)) => drop(folder.tidy_if_due(&ledger)),
            (None, Err(_)) => {}
        }
    }

    /// Why a job is refused whose first try has ended before it was accepted.
    fn refusal(&self, first: &TryReport) -> TryError {
        let ended = || TryError::of(&anyhow::anyhow!("the job was ended before it had its place\nSubmit it again."));
        first.error.clone().filter(|_| !first.is_stopping).unwrap_or_else(ended)
    }

    /// Makes further tries as the verdicts say, and records how the job stopped.
    fn go_on_until_it_stops(&mut self, mut report: TryReport) {
        let mut retry_pause = GrowingPause::up_to(LONGEST_RETRY_PAUSE);
        let mut holdup = None;
        loop {
            let retries_left = self.record.progress.retries_left;
            let pause = match report.verdict(self.job.spec.preemptible, retries_left) {
                TryVerdict::Stop { state, status, reason } => {
                    return self.save_stop(state, status, reason, report.is_cancelled_by_owner());
                }
                TryVerdict::Retry(why) => {
                    text::say(&format!("{why}, and queues again ({retries_left} left)"));
                    holdup = None;
                    self.save_back_in_queue(why, retries_left - 1);
                    retry_pause.take()
                }
                TryVerdict::Requeue(why) => {
                    text::say("it queues again");
                    holdup = None;
                    self.save_back_in_queue(why, retries_left);
                    FIRST_PAUSE
                }
                TryVerdict::Delay(why) => self.hold_up(&mut holdup, why, false),
                TryVerdict::Trouble(why) if has_lasted(&holdup) => {
                    return self.save_stop(JobState::Paused, None, Some(why), false);
                }
                TryVerdict::Trouble(why) => self.hold_up(&mut holdup, why, true),
            };
            report = self.pause_and_try(pause, holdup.is_some());
        }
    }

    /// Notes that a try could not start, and returns the pause before the next.
    fn hold_up(&mut self, holdup: &mut Option<Holdup>, why: String, is_trouble: bool) -> Duration {
        if holdup.is_none() {
            text::say(&format!("the job is delayed: {why}"));
            self.record.progress.stop(JobState::Waiting, Some(why));
            let _ = self.record.save();
        }
        let pause = GrowingPause::up_to(LONGEST_SHORTAGE_PAUSE);
        let holdup = holdup.get_or_insert(Holdup { pause, in_trouble_since: None });
        holdup.in_trouble_since = is_trouble.then(|| holdup.in_trouble_since.unwrap_or_else(Instant::now));
        holdup.pause.take()
    }

    /// Sleeps, and makes the next try. If the job is cancelled or stopped meanwhile, the report says only that.
    fn pause_and_try(&mut self, pause: Duration, keeps_its_place: bool) -> TryReport {
        let until = Instant::now() + pause;
        self.events.retain(|event| *event == JobEvent::CancelledByRoot);
        loop {
            let report = self.report_so_far();
            if report.is_stopping || report.is_cancelled || report.events.contains(&ENDED_WITH_OUTER_JOB) {
                return report;
            }
            if Instant::now() >= until {
                break;
            }
            self.sleep(&[], Some(until));
        }
        self.events.retain(|event| *event == JobEvent::CancelledByRoot);
        if !keeps_its_place {
            self.arrival = sys::uptime();
        }
        self.publish_in_lock_folder();
        self.try_once()
    }

    /// Makes the job's lifeline in the lock folder, unless it has one. The job can do without.
    fn publish_in_lock_folder(&mut self) {
        if self.in_lock_folder.as_ref().is_none_or(SupervisorInbox::is_removed) {
            let ledger = Ledger::create(self.config.lock_folder());
            self.in_lock_folder = ledger.and_then(|ledger| ledger.publish_submission(self.record.id)).ok();
        }
    }

    /// Records that the command is about to start. Returns the progress from before.
    pub fn save_start(&mut self, pid: i32, gpus: String, has_lost_folder: bool) -> Result<JobProgress> {
        let before = self.record.progress.clone();
        let lost_folder = || format!("its folder {} has been deleted", text::show_path(self.job.spec.folder.as_path()));
        self.record.progress = JobProgress {
            state: JobState::Running,
            reason: has_lost_folder.then(lost_folder).inspect(|reason| text::say(reason)),
            tries: before.tries.saturating_add(1),
            started: Some(Timestamp::now()),
            gpus: Some(gpus),
            command: Some(CommandProcess::of(ProcessId::of(pid).unwrap_or(ProcessId { started: u64::MAX, pid }))),
            ..before.clone()
        };
        self.record.save().inspect_err(|_| self.record.progress = before.clone())?;
        Ok(before)
    }

    fn save_back_in_queue(&mut self, why: String, retries_left: u32) {
        let waiting = JobProgress::waiting(self.record.progress.tries, retries_left);
        self.record.progress = JobProgress { reason: Some(why), ..waiting };
        // If this fails, the record still says `running`. A crash would make `interrupted` of that, which is safe.
        let _ = self.record.save();
    }

    fn save_stop(&mut self, state: JobState, status: Option<u8>, reason: Option<String>, is_known_to_owner: bool) {
        let progress = &mut self.record.progress;
        // A command that ends by itself may have a reason from its start.
        let reason = reason.or(progress.reason.take());
        if let (JobState::Paused | JobState::Interrupted, Some(reason)) = (state, &reason) {
            text::say(&format!("job {} is {state}: {reason}", self.record.id));
        }
        progress.stop(state, reason);
        progress.exit_status = status;
        progress.reported = state == JobState::Cancelled && is_known_to_owner;
        let mut pause = GrowingPause::up_to(LONGEST_SHORTAGE_PAUSE);
        while self.record.save().is_err_and(|error| sys::is_shortage(&error)) && !self.is_stopping {
            self.sleep(&[], Some(Instant::now() + pause.take()));
            self.read_inboxes();
        }
    }

    /// Tells `submit` that the job is accepted, unless it knows that already.
    pub fn accept(&mut self) {
        if let Some(submitter) = self.to_submitter.take() {
            submitter.send(&Ok::<(), TryError>(()));
        }
    }

    pub fn is_accepted(&self) -> bool {
        self.to_submitter.is_none()
    }

    fn inboxes(&self) -> impl Iterator<Item = &SupervisorInbox> {
        [&self.record.inbox].into_iter().chain(&self.in_lock_folder)
    }

    pub fn is_cancelled(&self) -> bool {
        self.inboxes().any(SupervisorInbox::is_cancelled)
    }

    /// Takes in the events and the signals that have come.
    pub fn read_inboxes(&mut self) {
        let events: Vec<_> = self.inboxes().flat_map(SupervisorInbox::events).collect();
        self.events.extend(events);
        while let Some(signal) = self.signals.caught() {
            if signal == OUTER_JOB_ENDS {
                self.events.push(ENDED_WITH_OUTER_JOB);
            } else {
                self.is_stopping = true;
            }
        }
    }

    /// What is known of the present try, apart from its status and its error.
    pub fn report_so_far(&mut self) -> TryReport {
        // The mark is read first, because root sends its event before it sets the mark.
        let is_cancelled = self.is_cancelled();
        self.read_inboxes();
        TryReport { events: self.events.clone(), is_cancelled, is_stopping: self.is_stopping, ..TryReport::default() }
    }

    /// Sleeps until an event or a signal comes, or one of these descriptors is ready.
    pub fn sleep(&self, on: &[BorrowedFd], until: Option<Instant>) {
        let own = self.inboxes().map(AsFd::as_fd).chain([self.signals.as_fd()]);
        fd::wait(&on.iter().copied().chain(own).collect::<Vec<_>>(), until);
    }
}

fn has_lasted(holdup: &Option<Holdup>) -> bool {
    holdup.as_ref().and_then(|holdup| holdup.in_trouble_since).is_some_and(|since| since.elapsed() >= TROUBLE_PATIENCE)
}
