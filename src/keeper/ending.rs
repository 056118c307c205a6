//! Ends a job by force: writes one line that says why, sends SIGTERM, and sends SIGKILL after the grace period.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::config::Config;
use crate::gpu::{Detail, Driver, Uuid};
use crate::job::{self, JobProcesses, JobTracker, ProcessTable, windows};
use crate::ledger::{Cause, DRIVER_STEP, JobEvent, JobKey, Ledger, Order, Reservation, SigtermTurn, Stage};
use crate::sys::process::{Process, ProcessId, refuses_our_signals};
use crate::sys::procfs;
use crate::{sys, text};

/// Tells a supervisor that its job is about to be ended with the job that submitted it.
pub const OUTER_JOB_ENDS: Signal = Signal::SIGUSR1;

/// A forced end that is in progress.
pub struct Ending {
    cause: Cause,
    kill_at: Instant,
    /// Nested runs that get SIGTERM from their own keepers, and so must get none from us.
    /// Many programs take a second SIGTERM to mean "skip the checkpoint".
    nested: Vec<JobProcesses>,
    /// The job's owner, if we stand in for a keeper that was killed.
    stands_in_for: Option<u32>,
    /// Another keeper sends the SIGTERM. We still send the SIGKILL, because that keeper may be stopped or killed.
    pub only_kills: bool,
    /// The processes that have been signalled and may still be alive. None before the first step.
    signalled: Option<Vec<ProcessId>>,
    /// The processes that the last search found, but that we may not signal.
    pub out_of_reach: Vec<ProcessId>,
    is_stuck: bool,
    /// The command had ended or begun to exit when the first signals were sent. So its exit status is its own.
    pub command_had_finished: bool,
}

/// The result of one step of an [`Ending`].
pub struct Progress {
    /// The job's processes, if this step has searched for them.
    pub found: Vec<ProcessId>,
    /// A process to wait for before the next step, and until when. None once the job has gone.
    /// The inner None means that the process has just ended, so the next step is due at once.
    pub waiting_for: Option<(Option<Process>, Instant)>,
}

impl Ending {
    pub fn new(cause: Cause, nested: Vec<JobProcesses>, grace: Duration) -> Ending {
        Ending {
            cause,
            kill_at: Instant::now() + grace,
            nested,
            stands_in_for: None,
            only_kills: false,
            signalled: None,
            out_of_reach: Vec::new(),
            is_stuck: false,
            command_had_finished: false,
        }
    }

    /// An ending that signals only the processes that `owner` could signal, even if we are root.
    ///
    /// The owner's files say which processes are in the job, and those files may lie.
    pub fn for_owner(cause: Cause, nested: Vec<JobProcesses>, grace: Duration, owner: u32) -> Ending {
        Ending { stands_in_for: Some(owner), ..Ending::new(cause, nested, grace) }
    }

    /// Whether the job still has processes, and we may signal none of them.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// Takes steps, and sleeps between them, until the job has gone.
    pub fn run_to_end(&mut self, tracker: &mut JobTracker, command: Option<&Process>, on_gpus: impl Fn() -> Vec<i32>) {
        while let Some((next, until)) = self.step(tracker, command, &on_gpus).waiting_for {
            if let Some(next) = next {
                next.ends_by(Some(until));
            }
        }
    }

    /// Sends the signals that are due now. `on_gpus` gives the pids that are on the job's GPUs.
    pub fn step(
        &mut self,
        tracker: &mut JobTracker,
        command: Option<&Process>,
        on_gpus: impl FnOnce() -> Vec<i32>,
    ) -> Progress {
        let killing = Instant::now() >= self.kill_at;
        let until = if killing { Instant::now() + Duration::from_secs(1) } else { self.kill_at };
        // The signalled processes may start new ones while they clean up. Leave those alone until the old have gone.
        if !killing && let Some(process) = self.open_last_signalled() {
            return Progress { found: Vec::new(), waiting_for: Some((Some(process), until)) };
        }

        let mut found = tracker.processes();
        let is_jobs_keeper = self.stands_in_for.is_none();
        let spared = windows::spared(&tracker.job, &found, is_jobs_keeper, on_gpus);
        found.retain(|process| !spared.contains(&process.pid));
        let (targets, out_of_reach): (Vec<_>, Vec<_>) =
            found.iter().partition(|process| can_reach(**process, self.stands_in_for));
        self.out_of_reach = out_of_reach;
        self.is_stuck = targets.is_empty() && !found.is_empty();
        let command = command.filter(|command| !command.has_ended());
        if self.signalled.is_none() && !self.only_kills {
            self.announce(&tracker.job, command, &targets);
        }

        let table = ProcessTable::default();
        let needs_our_sigterm =
            |process: &ProcessId| !self.only_kills && !self.nested.iter().any(|job| job.includes(&table, process.pid));
        let due: Vec<_> = targets.iter().filter(|process| killing || needs_our_sigterm(process)).collect();
        let signal = if killing { Signal::SIGKILL } else { Signal::SIGTERM };
        warn_supervisors(&tracker.job, &table, &due, self.signalled.is_none());
        if self.signalled.is_none() {
            self.command_had_finished = command.is_none_or(Process::is_exiting);
        }
        // Open one at a time, because a job can have more processes than we may have descriptors.
        for process in due.into_iter().filter_map(|process| process.open()) {
            process.signal_and_continue(signal);
        }
        // If /proc is missing or belongs to another namespace, the command is the only process that we can reach.
        let unlisted = command.filter(|_| !procfs::shows_our_pids());
        if let Some(command) = unlisted {
            command.signal_and_continue(signal);
        }

        let next = targets.last().or(found.last()).map(|last| last.open());
        let next = next.or(unlisted.map(|command| Process::open(command.pid)));
        self.signalled = Some(targets);
        Progress { waiting_for: next.map(|next| (next, until)), found }
    }

    /// Opens the last signalled process that is still alive, and forgets the ended ones after it.
    fn open_last_signalled(&mut self) -> Option<Process> {
        let signalled = self.signalled.as_mut()?;
        while let Some(last) = signalled.last() {
            if let Some(process) = last.open() {
                return Some(process);
            }
            signalled.pop();
        }
        None
    }

    /// Writes on the job's stderr why it is ending.
    ///
    /// This must come before any signal, because we can reach that stderr only through a live process.
    fn announce(&self, job: &JobProcesses, command: Option<&Process>, targets: &[ProcessId]) {
        let mut message = format!("ending job {}: {}", job.id, self.cause);
        if !self.out_of_reach.is_empty() {
            let pids: Vec<_> = self.out_of_reach.iter().map(|process| process.pid).collect();
            let advice = who_must_end(&pids, self.stands_in_for.unwrap_or_else(sys::uid));
            message += &format!("; {}", advice.replace('\n', ". "));
        }
        let is_reachable = |command: &&Process| self.out_of_reach.iter().all(|other| other.pid != command.pid);
        let oldest = targets.iter().find_map(|process| process.open());
        if let Some(process) = command.filter(is_reachable).or(oldest.as_ref()) {
            tell(process, &message);
        }
    }
}

/// Warns the supervisors of the jobs that this job has submitted, where no keeper will.
///
/// Such a job is parked or between two tries, or its try is among the `due` processes because it still waits or uses no
/// GPU. After the first step, only the second kind is looked for, as when a job has been woken since.
fn warn_supervisors(job: &JobProcesses, table: &ProcessTable, due: &[&ProcessId], is_first_step: bool) {
    let due: BTreeSet<_> = due.iter().map(|process| process.pid).collect();
    let parents = || due.iter().filter_map(|pid| Some(table.get(*pid)?.stat.parent)).collect();
    let pids = if is_first_step { procfs::pids() } else { parents() };
    let all: Vec<_> = pids.into_iter().filter_map(|pid| table.get(pid)).collect();
    let others = all.iter().filter(|it| !it.stat.ended && !due.contains(&it.id.pid) && !job::is_helper(it));
    let parents_of_others: BTreeSet<_> = others.map(|process| process.stat.parent).collect();
    let supervisors = all.iter().filter(|it| job.has_submitted(it) && !parents_of_others.contains(&it.id.pid));
    for supervisor in supervisors.filter_map(|process| process.id.open()) {
        supervisor.signal(OUTER_JOB_ENDS);
    }
}

/// Whether we may signal the process. If we stand in for a job's owner, that user must be allowed to as well.
pub fn can_reach(process: ProcessId, stands_in_for: Option<u32>) -> bool {
    let may_signal = |owner| owner == 0 || procfs::owner(process.pid).is_none_or(|uid| uid == owner);
    !refuses_our_signals(process.pid) && stands_in_for.is_none_or(may_signal)
}

/// A message about processes that do not run as their job's owner: why we cannot end them, and who can.
/// `reader` is the uid of the user who will read it.
pub fn who_must_end(pids: &[i32], reader: u32) -> String {
    let named = &pids[..pids.len().min(10)];
    let owners: BTreeSet<_> = named.iter().filter_map(|pid| procfs::owner(*pid)).filter(|uid| *uid != 0).collect();
    let users = text::join(owners.into_iter().map(sys::user_name).chain(["root".to_owned()]), " or ");
    let remedy = if reader == 0 { "End it yourself".to_owned() } else { format!("Ask {users} to end it") };
    format!(
        "gpulock may not signal another user's process: {}\n{remedy}: kill {}",
        text::join(named.iter().map(|pid| procfs::describe(*pid)), ", "),
        text::join(named, " ")
    )
}

/// Orders the keepers of the reservations that are nested in a job to end them.
pub fn order_nested_to_end(ledger: &Ledger, job: JobKey, cause: Cause) {
    let nested = ledger.holders_within(job).unwrap_or_default();
    for inner in &nested {
        let gets_order_from_outer_keeper = nested.iter().any(|outer| outer.has_keeper && inner.is_within(outer));
        if !gets_order_from_outer_keeper {
            let _ = ledger.order(inner, Order::Force(cause));
        }
    }
}

/// Ends the reservations that are nested in a run. Returns the nested runs whose own keeper will signal them.
///
/// The nested runs that have no keeper are left to the caller, which signals them with the rest of the outer run.
pub fn end_nested(ledger: &Ledger, job: JobKey, cause: Cause) -> Vec<JobProcesses> {
    let nested = ledger.holders_within(job).and_then(|nested| ledger.with_labels(nested)).unwrap_or_default();
    let runs = nested.iter().filter(|inner| !ledger.is_hold(inner));
    let has_stand_in = |inner: &Reservation| matches!(ledger.take_sigterm_turn(&inner.holder), SigtermTurn::Theirs);
    let (with_keeper, without_keeper): (Vec<_>, Vec<_>) =
        runs.partition(|inner| inner.holder.has_keeper || has_stand_in(inner));
    for inner in without_keeper {
        report_end_to_supervisor(ledger, inner, cause);
    }
    let table = ProcessTable::default();
    let jobs = with_keeper.iter().map(|inner| JobProcesses::of(ledger, inner, &table)).collect();
    order_nested_to_end(ledger, job, cause);
    jobs
}

/// Tells a run's supervisor that the run is being ended. This is for a run that has no keeper to do that.
pub fn report_end_to_supervisor(ledger: &Ledger, run: &Reservation, cause: Cause) {
    let Ok(Some(supervisor)) = ledger.supervisor_of(run.holder.key()) else { return };
    supervisor.tell(JobEvent::Ended(cause));
    if run.stage == Stage::Lingering {
        supervisor.tell(JobEvent::LeftoversEnded);
    }
}

/// The pids that the driver lists on these GPUs. Empty if the driver does not answer in time.
pub fn pids_on(config: &Config, gpus: &[Uuid]) -> Vec<i32> {
    let quiet = true;
    // The wait comes out of the job's grace.
    let timeout = config.driver_timeout.min((config.rules.grace / 2).max(DRIVER_STEP));
    let mut driver = Driver::new(config.source, timeout, quiet);
    let usage = driver.read(gpus, Detail::Full, &mut || Ok(())).map(|reading| reading.usage).unwrap_or_default();
    usage.into_iter().flatten().flat_map(|usage| usage.processes).map(|client| client.pid).collect()
}

/// Writes one line on a process's stderr, if that can be done.
pub fn tell(process: &Process, message: &str) {
    let Some(process) = Process::open(process.pid).filter(|_| !process.has_ended()) else { return };
    let line = format!("gpulock: {}\n", text::escape(message));
    // Write on a thread, because a full pipe or a dead file server must not delay the job's end.
    let (done, finished) = std::sync::mpsc::channel();
    let write = move || done.send(process.stderr().map(|mut stderr| stderr.write_all(line.as_bytes())));
    if std::thread::Builder::new().spawn(write).is_ok() {
        let _ = finished.recv_timeout(Duration::from_secs(1));
    }
}
