//! The supervisor: the process that stays with a submitted job through its tries, and keeps its record.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use nix::sys::signal::Signal;

use super::backlog::{self, Handover};
use super::one_try::Inheritance;
use super::verdict::{TryError, TryReport, TryVerdict};
use super::{BatchJob, older, on_end};
use crate::config::Config;
use crate::history::History;
use crate::keeper::OUTER_JOB_ENDS;
use crate::ledger::{Cause, JobEvent, Ledger, SupervisorInbox};
use crate::record::{CommandProcess, JobProgress, JobState, OwnRecord};
use crate::sys::channel::Channel;
use crate::sys::process::ProcessId;
use crate::sys::signals::{self, SignalCatcher};
use crate::sys::{self, fd};
use crate::text;

/// The first pause between two tries. They use the same names in the lock folder, so one's files must be well gone.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(60);
const LONGEST_SHORTAGE_PAUSE: Duration = Duration::from_secs(5);
/// How long a fault of the host may last before the job is paused. A shortage can look like a driver that crashes.
const TROUBLE_PATIENCE: Duration = Duration::from_millis(1500);

/// What the signal [`OUTER_JOB_ENDS`] stands for.
const ENDED_WITH_OUTER_JOB: JobEvent = JobEvent::Ended(Cause::Cancelled { by: None });

/// The tries in a row that could not start.
struct Holdup {
    count: u32,
    /// Since when the cause has been something other than a shortage.
    in_trouble_since: Option<Instant>,
}

/// The process that has started a supervisor.
pub(super) enum Starter {
    /// It waits for an answer, and the job may still be refused.
    Submitter(Channel),
    /// It waits until the channel is closed. The job has been accepted already.
    Backlog(Channel),
}

/// How a job leaves its supervisor.
#[derive(PartialEq)]
enum Departure {
    Stopped,
    Parked,
}

pub(super) struct Supervisor<'a> {
    pub config: &'a Config,
    pub job: BatchJob<'a>,
    pub record: OwnRecord,
    pub inheritance: Inheritance,
    /// Who waits until the job has its place. None once they have been told.
    pub starter: Option<Starter>,
    pub was_parked: bool,
    /// The job's lifeline in the lock folder. None while that has no room for it.
    in_lock_folder: Option<SupervisorInbox>,
    signals: SignalCatcher,
    /// The events of the present try.
    pub events: Vec<JobEvent>,
    pub is_stopping: bool,
    /// See [`Submitted::arrival`](crate::reserve::Submitted::arrival).
    pub arrival: Duration,
}

impl Supervisor<'_> {
    /// A supervisor's whole life. The process has been detached, and blocks every signal.
    pub fn run(
        config: &Config,
        job: BatchJob,
        record: OwnRecord,
        inheritance: Inheritance,
        starter: Starter,
        arrival: Duration,
    ) {
        let _ = nix::unistd::dup2_stderr(&job.log);
        signals::set_ignored(Signal::SIGCHLD, false);
        let Ok(signals) = SignalCatcher::of_all(&[Signal::SIGTERM, OUTER_JOB_ENDS].into_iter().collect()) else {
            return;
        };
        let supervisor = Supervisor {
            config,
            job,
            record,
            inheritance,
            was_parked: matches!(starter, Starter::Backlog(_)),
            starter: Some(starter),
            in_lock_folder: None,
            signals,
            events: Vec::new(),
            is_stopping: false,
            arrival,
        };
        supervisor.supervise();
    }

    fn supervise(mut self) {
        self.publish_in_lock_folder();
        let first = self.try_once();
        if let Some(Starter::Submitter(submitter)) = self.starter.take_if(|it| matches!(it, Starter::Submitter(_))) {
            let refusal = self.refusal(&first);
            self.record.take_back(self.job.before);
            self.withdraw_from_lock_folder();
            self.record.close();
            return submitter.send(&Err::<(), _>(refusal));
        }
        if self.go_on_until_it_stops(first) == Departure::Parked {
            return;
        }
        older::write_result(&History::new(self.config), self.record.id, &self.record.progress);
        self.withdraw_from_lock_folder();
        let (folder, progress) = (self.record.folder.clone(), self.record.progress.clone());
        self.record.close();
        if let Ok(ledger) = Ledger::open(self.config.lock_folder()) {
            let _ = folder.tidy_if_due(&ledger);
        }
        on_end::run_in_supervisor(self.job.spec, &progress, &self.inheritance.working_dir);
    }

    /// Why a job is refused whose first try has ended before it was accepted.
    fn refusal(&self, first: &TryReport) -> TryError {
        let ended = || TryError::of(&anyhow::anyhow!("the job was ended before it had its place\nSubmit it again."));
        first.error.clone().filter(|_| !first.is_stopping).unwrap_or_else(ended)
    }

    /// Makes further tries as the verdicts say, and records how the job stopped. Or it hands the job to a backlog.
    fn go_on_until_it_stops(&mut self, mut report: TryReport) -> Departure {
        let mut holdup = None;
        loop {
            let retries_left = self.record.progress.retries_left;
            let verdict = report.verdict(self.job.spec.preemptible, retries_left);
            // Our backlog may wake its next job. It does not during a shortage, which that would make worse.
            if !matches!(verdict, TryVerdict::Delay(_)) {
                self.accept();
            }
            let pause = match verdict {
                TryVerdict::Stop { state, status, reason } => {
                    self.save_stop(state, status, reason, report.is_cancelled_by_owner());
                    return Departure::Stopped;
                }
                TryVerdict::Retry(why) => {
                    text::say(&format!("{why}, and queues again ({retries_left} left)"));
                    holdup = None;
                    self.save_back_in_queue(why, retries_left - 1);
                    growing_pause(self.job.retries.saturating_sub(retries_left), LONGEST_RETRY_PAUSE)
                }
                TryVerdict::Requeue(why) => {
                    text::say("it queues again");
                    holdup = None;
                    self.save_back_in_queue(why, retries_left);
                    FIRST_PAUSE
                }
                TryVerdict::Delay(why) => self.hold_up(&mut holdup, why, false),
                TryVerdict::Trouble(why) if has_lasted(&holdup) => {
                    self.save_stop(JobState::Paused, None, Some(why), false);
                    return Departure::Stopped;
                }
                TryVerdict::Trouble(why) => self.hold_up(&mut holdup, why, true),
            };
            self.events.retain(|event| *event == JobEvent::CancelledByRoot);
            if holdup.is_none() && self.park_if_deep(pause) {
                return Departure::Parked;
            }
            report = self.pause_and_try(pause, holdup.is_some());
        }
    }

    /// Hands a job that goes to the back of a long queue to a backlog. It joins the queue after the pause.
    fn park_if_deep(&mut self, pause: Duration) -> bool {
        if self.job.spec.parking.is_none() || !backlog::is_queue_deep(self.config) || self.report_so_far().must_stop() {
            return false;
        }
        // The job's next supervisor uses the same name there.
        self.withdraw_from_lock_folder();
        let handover = Handover::new(self.config, self.job.spec, self.inheritance.signals.clone());
        handover.park(&self.record, sys::uptime() + pause).is_ok()
    }

    /// Notes that a try could not start, and returns the pause before the next.
    fn hold_up(&mut self, holdup: &mut Option<Holdup>, why: String, is_trouble: bool) -> Duration {
        if holdup.is_none() {
            text::say(&format!("the job is delayed: {why}"));
            self.record.progress.stop(JobState::Waiting, Some(why));
            let _ = self.record.save();
        }
        let holdup = holdup.get_or_insert(Holdup { count: 0, in_trouble_since: None });
        holdup.in_trouble_since = is_trouble.then(|| holdup.in_trouble_since.unwrap_or_else(Instant::now));
        holdup.count = holdup.count.saturating_add(1);
        growing_pause(holdup.count - 1, LONGEST_SHORTAGE_PAUSE)
    }

    /// Sleeps, and makes the next try. If the job is cancelled or stopped meanwhile, the report says only that.
    fn pause_and_try(&mut self, pause: Duration, keeps_its_place: bool) -> TryReport {
        let until = Instant::now() + pause;
        loop {
            let report = self.report_so_far();
            if report.must_stop() {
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

    fn withdraw_from_lock_folder(&mut self) {
        if let (Some(inbox), Ok(ledger)) = (self.in_lock_folder.take(), Ledger::open(self.config.lock_folder())) {
            ledger.withdraw_submission(inbox);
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
        let mut failures: u32 = 0;
        while self.record.save().is_err_and(|error| sys::is_shortage(&error)) && !self.is_stopping {
            self.sleep(&[], Some(Instant::now() + growing_pause(failures, LONGEST_SHORTAGE_PAUSE)));
            failures = failures.saturating_add(1);
            self.read_inboxes();
        }
    }

    /// Tells our starter that the job has its place, unless it knows that already.
    pub fn accept(&mut self) {
        match self.starter.take() {
            Some(Starter::Submitter(submitter)) => submitter.send(&Ok::<(), TryError>(())),
            Some(Starter::Backlog(backlog)) => backlog.close(),
            None => {}
        }
    }

    pub fn is_accepted(&self) -> bool {
        !matches!(self.starter, Some(Starter::Submitter(_)))
    }

    fn inboxes(&self) -> impl Iterator<Item = &SupervisorInbox> {
        [&self.record.inbox].into_iter().chain(&self.in_lock_folder)
    }

    pub fn is_cancelled(&self) -> bool {
        self.inboxes().any(|inbox| inbox.marks().is_cancelled)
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
        if self.record.inbox.marks().is_cancelled_by_root {
            self.events.push(JobEvent::CancelledByRoot);
        }
        TryReport { events: self.events.clone(), is_cancelled, is_stopping: self.is_stopping, ..TryReport::default() }
    }

    /// Sleeps until an event or a signal comes, or one of these descriptors is ready.
    pub fn sleep(&self, on: &[BorrowedFd], until: Option<Instant>) {
        let own = self.inboxes().map(AsFd::as_fd).chain([self.signals.as_fd()]);
        fd::wait(&on.iter().copied().chain(own).collect::<Vec<_>>(), until);
    }
}

impl TryReport {
    /// Between two tries: whether no other may start.
    fn must_stop(&self) -> bool {
        self.is_stopping || self.is_cancelled || self.events.contains(&ENDED_WITH_OUTER_JOB)
    }
}

/// A pause that is twice as long for each one that came before it.
fn growing_pause(before: u32, longest: Duration) -> Duration {
    FIRST_PAUSE.saturating_mul(2u32.saturating_pow(before)).min(longest)
}

fn has_lasted(holdup: &Option<Holdup>) -> bool {
    holdup.as_ref().and_then(|holdup| holdup.in_trouble_since).is_some_and(|since| since.elapsed() >= TROUBLE_PATIENCE)
}
