//! Ends a job: one line on why, SIGTERM, and SIGKILL after the grace.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::config::Config;
use crate::gpu::{Detail, Driver, Uuid};
use crate::job::{JobProcesses, ProcessTable, Tracker, windows};
use crate::ledger::{Cause, JobEvent, JobKey, Ledger, Order, Reservation, SigtermTurn, Stage};
use crate::sys::process::{Process, ProcessId, refuses_our_signals};
use crate::sys::procfs;
use crate::{sys, text};

/// From SIGTERM to SIGKILL.
pub const GRACE: Duration = Duration::from_secs(30);

pub struct Ending {
    cause: Cause,
    kill_at: Instant,
    /// Nested runs, whose own keepers tell them. Many programs take a second SIGTERM for "skip the checkpoint".
    nested: Vec<JobProcesses>,
    /// The job's owner, where we stand in for its keeper.
    stands_in_for: Option<u32>,
    /// Another keeper has told the job already. That one may be stopped or killed, so we still see to the SIGKILL.
    pub only_kills: bool,
    /// Those that have been told and may still live. None before the first.
    told: Option<Vec<ProcessId>>,
    /// Those that the last search found, but that we may not signal.
    pub out_of_reach: Vec<ProcessId>,
    is_stuck: bool,
}

pub struct Progress {
    /// The job's processes, if this step has searched for them.
    pub found: Vec<ProcessId>,
    /// A process to wait for, and until when. None once all have gone.
    pub waiting_for: Option<(Option<Process>, Instant)>,
}

impl Ending {
    pub fn new(cause: Cause, nested: Vec<JobProcesses>) -> Ending {
        Ending {
            cause,
            kill_at: Instant::now() + GRACE,
            nested,
            stands_in_for: None,
            only_kills: false,
            told: None,
            out_of_reach: Vec::new(),
            is_stuck: false,
        }
    }

    /// Even as root, it signals only what the owner could. The owner's files say who is in the job, and may lie.
    pub fn for_owner(cause: Cause, nested: Vec<JobProcesses>, owner: u32) -> Ending {
        Ending { stands_in_for: Some(owner), ..Ending::new(cause, nested) }
    }

    /// Whether all that is left of the job is out of our reach.
    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    /// Signals whoever is due. `on_gpus` gives the pids on the job's GPUs.
    pub fn step(
        &mut self,
        tracker: &mut Tracker,
        command: Option<&Process>,
        on_gpus: impl FnOnce() -> Vec<i32>,
    ) -> Progress {
        let killing = Instant::now() >= self.kill_at;
        let until = if killing { Instant::now() + Duration::from_secs(1) } else { self.kill_at };
        // What they start while tidying up is left in peace until they have gone.
        if let Some(told) = self.told.as_mut().filter(|_| !killing) {
            while let Some(last) = told.last() {
                match last.open() {
                    Some(process) => return Progress { found: Vec::new(), waiting_for: Some((Some(process), until)) },
                    None => told.pop(),
                };
            }
        }

        let mut found = tracker.processes();
        let spared = windows::spared(&tracker.job, &found, self.stands_in_for.is_none(), on_gpus);
        found.retain(|process| !spared.contains(&process.pid));
        let targets: Vec<_>;
        (targets, self.out_of_reach) = found.iter().partition(|process| can_reach(**process, self.stands_in_for));
        self.is_stuck = targets.is_empty() && !found.is_empty();
        let command = command.filter(|command| !command.has_ended());
        if self.told.is_none() && !self.only_kills {
            self.announce(&tracker.job, command, &targets);
        }

        let table = ProcessTable::default();
        let is_ours_to_tell =
            |process: &&ProcessId| !self.only_kills && !self.nested.iter().any(|job| job.includes(&table, process.pid));
        let due: Vec<_> = targets.iter().filter(|process| killing || is_ours_to_tell(process)).collect();
        let send = |process: &Process| {
            process.signal(if killing { Signal::SIGKILL } else { Signal::SIGTERM });
            // A stopped process would not act on the SIGTERM.
            process.signal(Signal::SIGCONT);
        };
        // One at a time, as a job can have more processes than we may have descriptors.
        due.into_iter().filter_map(|process| process.open()).for_each(|process| send(&process));
        // Where /proc is missing or another namespace's, the command is all that can be reached.
        let unlisted = command.filter(|_| !procfs::is_ours());
        unlisted.into_iter().for_each(send);

        let next = targets.last().or(found.last()).map(|last| last.open());
        let next = next.or(unlisted.map(|command| Process::open(command.pid)));
        self.told = Some(targets);
        Progress { waiting_for: next.map(|next| (next, until)), found }
    }

    /// Before any signal, as the job's stderr can be reached only through a process that lives.
    fn announce(&self, job: &JobProcesses, command: Option<&Process>, targets: &[ProcessId]) {
        let mut words = format!("ending job {}: {}", job.id, self.cause);
        if !self.out_of_reach.is_empty() {
            let pids: Vec<_> = self.out_of_reach.iter().map(|process| process.pid).collect();
            words +=
                &format!("; {}", who_must_end(&pids, self.stands_in_for.unwrap_or_else(sys::uid)).replace('\n', ". "));
        }
        let is_reachable = |command: &&Process| self.out_of_reach.iter().all(|other| other.pid != command.pid);
        let oldest = targets.iter().find_map(|process| process.open());
        if let Some(process) = command.filter(is_reachable).or(oldest.as_ref()) {
            tell(process, &words);
        }
    }
}

pub fn can_reach(process: ProcessId, stands_in_for: Option<u32>) -> bool {
    let is_owners = |owner| owner == 0 || procfs::owner(process.pid).is_none_or(|uid| uid == owner);
    !refuses_our_signals(process.pid) && stands_in_for.is_none_or(is_owners)
}

/// The cause and the remedy, for processes that run as another user than their job's. `reader` is who is told.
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

/// Passes an order to end on to the keepers of the reservations nested in a job.
pub fn pass_on(ledger: &Ledger, job: JobKey, cause: Cause) {
    let nested = ledger.holders_within(job).unwrap_or_default();
    for inner in nested.iter().filter(|inner| !nested.iter().any(|up| up.has_keeper && inner.is_within(up))) {
        let _ = ledger.order(inner, Order::Force(cause));
    }
}

/// The same for a run, whose end also takes the nested runs that have no keeper. Returns those that have one, which
/// will signal them.
pub fn end_nested(ledger: &Ledger, job: JobKey, cause: Cause) -> Vec<JobProcesses> {
    let nested = ledger.holders_within(job).and_then(|nested| ledger.with_labels(nested)).unwrap_or_default();
    let runs = nested.iter().filter(|inner| !ledger.is_hold(inner));
    let has_stand_in = |inner: &Reservation| matches!(ledger.take_sigterm_turn(&inner.holder), SigtermTurn::Anothers);
    let (kept, lost): (Vec<_>, Vec<_>) = runs.partition(|inner| inner.holder.has_keeper || has_stand_in(inner));
    lost.iter().for_each(|inner| note_cut_short(ledger, inner, cause));
    let table = ProcessTable::default();
    let jobs = kept.iter().map(|inner| JobProcesses::of(ledger, inner, &table)).collect();
    pass_on(ledger, job, cause);
    jobs
}

/// For a run that has no keeper to say so.
pub fn note_cut_short(ledger: &Ledger, run: &Reservation, cause: Cause) {
    let note = if run.stage == Stage::Lingering { JobEvent::LeftoversEnded } else { JobEvent::Ended(cause) };
    ledger.tell_supervisor(run.holder.key(), note);
}

/// Empty if the driver cannot tell in good time.
pub fn pids_on(config: &Config, gpus: &[Uuid]) -> Vec<i32> {
    let mut driver = Driver::new(config.source, config.driver_timeout.min(GRACE / 2), true);
    let usage = driver.read(gpus, Detail::Full, &mut || Ok(())).map(|reading| reading.usage).unwrap_or_default();
    usage.into_iter().flatten().flat_map(|usage| usage.processes).map(|client| client.pid).collect()
}

/// Writes one line on a process's stderr, if that can be done.
pub fn tell(process: &Process, words: &str) {
    let Some(process) = Process::open(process.pid).filter(|_| !process.has_ended()) else { return };
    let line = format!("gpulock: {}\n", text::escape(words));
    // On a thread, because a full pipe or a dead file server must not put off the end.
    let (done, finished) = std::sync::mpsc::channel();
    let write = move || done.send(process.stderr().map(|mut stderr| stderr.write_all(line.as_bytes())));
    if std::thread::Builder::new().spawn(write).is_ok() {
        let _ = finished.recv_timeout(Duration::from_secs(1));
    }
}
