//! A reservation from its grant to its release, as states.
//!
//! - Running: sleeps on the command, or the held process. Then Settling, or for a hold Closing.
//! - Settling: finds the job's other processes, and gives them 1 s to follow. `--nonblock` and `status` wait for this.
//!   Then Closing, or Lingering.
//! - Lingering: sleeps on the oldest of those processes, and watches the GPUs for use. Then Closing.
//! - Ending: says why, and signals. A time limit, a cancel or a preemption leads here from any state. Then Lingering,
//!   with no time allowed.
//! - Closing: waits for nested runs. Then it writes the history and releases.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ending::{self, Ending};
use super::helpers::Helpers;
use super::history_writer::HistoryWriter;
use super::idle::IdleWatch;
use super::preemption::PreemptionWatch;
use crate::config::Config;
use crate::history::Outcome;
use crate::job::Tracker;
use crate::ledger::{Cause, Claim, HEARTBEAT, JobEvent, JobKey, Kind, Ledger, Order};
use crate::reserve::Grant;
use crate::sys::fd::{self, earliest};
use crate::sys::process::{Process, ProcessId};

/// How long a command's helpers get to follow it, before the reservation counts as lingering.
const SETTLING: Duration = Duration::from_secs(1);
/// Each takes room in the label.
const MAX_NAMED: usize = 100;

enum KeeperState {
    /// The command, or the held process, lives.
    Running,
    /// The command has just ended. Until this passes, others expect the GPUs to be free in a moment.
    Settling {
        until: Instant,
    },
    /// Processes that the command left behind keep the GPUs. `ended` are the pids that a forced end took.
    Lingering {
        ended: Vec<i32>,
    },
    /// The job's processes are being signalled.
    Ending(Cause),
    /// It is over, but for the runs that are nested in it (guarantee 10).
    Closing,
    Over,
}

pub struct Keeper<'a> {
    config: &'a Config,
    ledger: Arc<Ledger>,
    claim: Claim,
    process: &'a Process,
    tracker: Tracker,
    helpers: Helpers,
    history: HistoryWriter,
    idle_limit: Option<Duration>,
    deadline: Option<Instant>,
    /// Why it was cut short, if it was.
    cause: Option<Cause>,
    started: Instant,
    next_beat: Instant,
    /// For a preemptible job, until it is told to end.
    preemption: Option<PreemptionWatch>,
}

impl<'a> Keeper<'a> {
    pub fn new(
        config: &'a Config,
        mut grant: Grant,
        process: &'a Process,
        tracker: Tracker,
        helpers: Helpers,
        idle_limit: Option<Duration>,
        deadline: Option<Instant>,
    ) -> Keeper<'a> {
        let history = HistoryWriter::begin(config, &mut grant);
        let (ledger, mut claim, started) = (grant.ledger, grant.claim.without_job_end(), Instant::now());
        claim.label.keeper_pid = Some(std::process::id() as i32);
        let (cause, next_beat) = (None, started + beat_after(Duration::ZERO));
        Keeper {
            preemption: claim.label.is_preemptible.then(PreemptionWatch::new),
            config,
            ledger,
            claim,
            process,
            tracker,
            helpers,
            history,
            idle_limit,
            deadline,
            cause,
            started,
            next_beat,
        }
    }

    pub fn keep(mut self) {
        let mut state = KeeperState::Running;
        loop {
            state = match state {
                KeeperState::Running => self.run(),
                KeeperState::Settling { until } => self.settle(until),
                KeeperState::Lingering { ended } => self.linger(ended),
                KeeperState::Ending(cause) => self.end(cause),
                KeeperState::Closing => self.close(),
                KeeperState::Over => return self.release(),
            }
        }
    }

    fn key(&self) -> JobKey {
        JobKey::ours(self.claim.id)
    }

    /// Tells a hold's process, which keeps its mask.
    fn expire(&self, why: &str) {
        ending::tell(self.process, &format!("hold {} has ended: {why}", self.claim.id));
        self.ledger.note_expired(self.claim.id, &self.claim.label.job, self.claim.gpus());
    }

    fn is_hold(&self) -> bool {
        self.claim.label.kind == Kind::Hold
    }

    fn run(&mut self) -> KeeperState {
        let process = self.process;
        let mut idle =
            self.idle_limit.filter(|_| self.is_hold()).map(|limit| IdleWatch::new(self.config, limit, Vec::new()));
        while !process.has_ended() {
            if let Some(state) = self.interruption(self.is_hold()) {
                return state;
            }
            if idle.as_mut().is_some_and(|idle| idle.has_expired(&self.tracker.job, &self.claim)) {
                self.expire("it has reached its idle limit");
                return KeeperState::Closing;
            }
            self.sleep_on(Some(process), idle.as_ref(), None);
        }
        // A hold's background processes keep nothing.
        let settling = self.idle_limit.unwrap_or_default().min(SETTLING);
        if self.is_hold() { KeeperState::Closing } else { KeeperState::Settling { until: Instant::now() + settling } }
    }

    fn settle(&mut self, until: Instant) -> KeeperState {
        let Some(left) = self.left_behind() else { return KeeperState::Closing };
        match self.interruption(true) {
            Some(state) => state,
            None if Instant::now() >= until => KeeperState::Lingering { ended: Vec::new() },
            None => {
                self.sleep_on_the_oldest(&left, None, Some(until));
                KeeperState::Settling { until }
            }
        }
    }

    fn linger(&mut self, ended: Vec<i32>) -> KeeperState {
        let mut idle = self.idle_limit.map(|limit| IdleWatch::new(self.config, limit, ended));
        while let Some(left) = self.left_behind() {
            self.publish(true, &left);
            // The job lasts at least as long as any one of them, so only that one's end calls for a new search.
            while left.first().map_or_else(|| !self.claim.job_has_gone(), |oldest| oldest.is_alive()) {
                if let Some(state) = self.interruption(true) {
                    return state;
                }
                if idle.as_mut().is_some_and(|idle| idle.has_expired(&self.tracker.job, &self.claim)) {
                    return KeeperState::Closing;
                }
                self.sleep_on_the_oldest(&left, idle.as_ref(), None);
            }
        }
        KeeperState::Closing
    }

    fn end(&mut self, cause: Cause) -> KeeperState {
        self.cause.get_or_insert(cause);
        self.preemption = None;
        if !self.process.has_ended() {
            self.ledger.tell_supervisor(self.key(), JobEvent::Ended(cause));
        } else if self.left_behind().is_some() {
            self.ledger.tell_supervisor(self.key(), JobEvent::LeftoversEnded);
        }
        self.claim.relabel(|label| label.is_leaving = true);
        self.claim.close_to_nested_runs(&self.ledger);
        if self.is_hold() {
            self.expire(&cause.to_string());
            if cause != Cause::TimeLimit {
                ending::pass_on(&self.ledger, self.key(), cause);
            }
            return KeeperState::Closing;
        }
        let (mut ending, mut ended) =
            (Ending::new(cause, ending::end_nested(&self.ledger, self.key(), cause)), Vec::new());
        loop {
            let (config, gpus) = (self.config, self.claim.gpus());
            let progress = ending.step(&mut self.tracker, Some(self.process), || ending::pids_on(config, &gpus));
            self.publish_out_of_reach(if ending.is_stuck() { &ending.out_of_reach } else { &[] });
            let Some((next, until)) = progress.waiting_for else {
                // What was spared, or cannot be seen, keeps the GPUs only while it may be on them.
                self.idle_limit = Some(Duration::ZERO);
                return KeeperState::Lingering { ended };
            };
            if !progress.found.is_empty() {
                ended.extend(progress.found.iter().map(|process| process.pid));
                ended.sort_unstable();
                ended.dedup();
                self.publish(self.claim.label.lingering, &progress.found);
            }
            if let Some(next) = next {
                self.sleep(next.fd().as_slice(), earliest([Some(until), next.next_look()]));
            }
        }
    }

    fn close(&mut self) -> KeeperState {
        self.claim.close_to_nested_runs(&self.ledger);
        // Any one of them will do to sleep on.
        let nested = self.ledger.holders_within(self.key());
        let watched = match nested.and_then(|all| all.first().map(|one| self.ledger.watch(one)).transpose()) {
            Ok(None) => return KeeperState::Over,
            Ok(Some(None)) => return KeeperState::Closing,
            Ok(Some(lifeline)) => lifeline,
            Err(_) => None,
        };
        self.publish(true, &[]);
        match self.interruption(false) {
            Some(state) => state,
            None => {
                let retry = watched.is_none().then(|| Instant::now() + HEARTBEAT);
                self.sleep(watched.as_ref().map(AsFd::as_fd).as_slice(), retry);
                KeeperState::Closing
            }
        }
    }

    fn release(self) {
        let status = self.process.exit_status();
        let outcome = match self.cause {
            Some(Cause::TimeLimit) => Some(Outcome::TimeLimit),
            Some(Cause::Cancelled { .. }) => Some(Outcome::Cancelled),
            Some(Cause::Preempted { .. }) => Some(Outcome::Preempted),
            // A hold that was given back.
            None => (status.is_none() && !self.process.has_ended()).then_some(Outcome::Ok),
        };
        // First, as Slurm may kill us while a touch is closing.
        self.history.note_end(outcome, status);
        self.helpers.stop();
        self.claim.release(&self.ledger);
        self.history.finish();
    }

    /// The state that an order, the time limit or a waiter calls for, if any.
    fn interruption(&mut self, can_be_released: bool) -> Option<KeeperState> {
        // First, so that every extension that was made before the limit counts.
        let now = Instant::now();
        if let Some(deadline) = self.deadline.as_mut().filter(|_| self.cause.is_none()) {
            *deadline += self.claim.new_extension().unwrap_or_default();
        }
        let has_expired = self.deadline.take_if(|deadline| now >= *deadline).is_some();
        match self.claim.new_order() {
            Some(Order::Force(cause)) => Some(KeeperState::Ending(cause)),
            _ if has_expired && self.cause.is_none() => Some(KeeperState::Ending(Cause::TimeLimit)),
            Some(Order::Release) if can_be_released => Some(KeeperState::Closing),
            _ => self.preempting_user().map(|by| KeeperState::Ending(Cause::Preempted { by })),
        }
    }

    fn preempting_user(&mut self) -> Option<u32> {
        let job = self.key();
        self.preemption.as_mut()?.preempting_user(&self.ledger, job)
    }

    /// None once the job is wholly gone. The list is empty if only processes that we cannot see have its lifeline.
    fn left_behind(&mut self) -> Option<Vec<ProcessId>> {
        if self.claim.job_has_gone() {
            self.tracker.forget_lifeline();
        }
        Some(self.tracker.processes()).filter(|left| !left.is_empty() || !self.claim.job_has_gone())
    }

    fn publish(&mut self, lingering: bool, processes: &[ProcessId]) {
        let pids: Vec<_> = processes.iter().take(MAX_NAMED).map(|process| process.pid).collect();
        let label = &self.claim.label;
        if (label.lingering, label.waits_for_kept_by, &label.kept_by) != (lingering, true, &pids) {
            self.claim.relabel(|label| {
                (label.lingering, label.waits_for_kept_by, label.kept_by) = (lingering, true, pids);
                label.kept_by_ticks = processes.iter().take(MAX_NAMED).map(|process| process.started).max();
            });
        }
    }

    fn publish_out_of_reach(&mut self, processes: &[ProcessId]) {
        let pids: Vec<_> = processes.iter().take(MAX_NAMED).map(|process| process.pid).collect();
        if self.claim.label.out_of_reach != pids {
            self.claim.relabel(|label| label.out_of_reach = pids);
        }
    }

    fn sleep_on_the_oldest(&mut self, left: &[ProcessId], idle: Option<&IdleWatch>, until: Option<Instant>) {
        match left.first().map(|oldest| oldest.open()) {
            Some(None) => {}
            oldest => self.sleep_on(oldest.flatten().as_ref(), idle, until),
        }
    }

    /// Without a process, it sleeps on the job's lifeline.
    fn sleep_on(&mut self, process: Option<&Process>, idle: Option<&IdleWatch>, until: Option<Instant>) {
        let lifeline = process.is_none().then(|| self.claim.job_watch().try_clone_to_owned().ok()).flatten();
        let fds = [process.and_then(Process::fd), lifeline.as_ref().map(AsFd::as_fd), idle.and_then(IdleWatch::fd)];
        let until = [until, self.deadline, process.and_then(Process::next_look), idle.map(IdleWatch::wake_at)];
        self.sleep(&fds.into_iter().flatten().collect::<Vec<_>>(), earliest(until));
    }

    /// Sleeps until something happens, and does the chores that every state shares.
    fn sleep(&mut self, on: &[BorrowedFd], until: Option<Instant>) {
        let fds: Vec<_> = on.iter().copied().chain([self.claim.bell()]).chain(self.helpers.fds()).collect();
        let next_plan = self.preemption.as_ref().map(PreemptionWatch::wake_at);
        fd::wait(&fds, earliest([until, next_plan, Some(self.next_beat), self.helpers.next_start()]));
        if self.claim.empty_bell() {
            self.preemption.iter_mut().for_each(PreemptionWatch::note_ring);
            self.claim.repair(&self.ledger);
        }
        self.helpers.restart_dead(&self.ledger, &mut self.claim, self.process);
        if Instant::now() >= self.next_beat {
            self.next_beat = Instant::now() + beat_after(self.started.elapsed());
            self.history.note_alive();
            self.claim.repair(&self.ledger);
            self.tracker.follow();
        }
    }
}

/// A killed keeper's job counts until its last beat, so the error is at most this.
fn beat_after(elapsed: Duration) -> Duration {
    (elapsed / 20).clamp(Duration::from_millis(1500), Duration::from_secs(60))
}
