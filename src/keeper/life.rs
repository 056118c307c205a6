//! A reservation from its grant to its release, as states.
//!
//! - Running: waits for the command to end, or for the process of a hold. Next is Settling, or Closing for a hold.
//! - Settling: finds the job's other processes, and gives them 1 s to end too. `--nonblock` and `status` wait for
//!   this state to pass. Next is Closing, or Lingering.
//! - Lingering: waits for the oldest of those processes, and checks whether the GPUs are in use. Next is Closing.
//! - Ending: tells the job why it must end, and signals it. A time limit, a cancel, or giving way to a waiter leads
//!   here from any state. Next is Lingering, with an idle limit of zero. A hold is not signalled, and goes to Closing.
//! - Closing: waits for nested runs. Then the keeper writes the history and releases the GPUs.

mod giving_way;
mod label_lists;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ending::{self, Ending};
use super::helpers::Helpers;
use super::history_writer::HistoryWriter;
use super::idle::IdleWatch;
use super::messages::KeeperNews;
use super::meter::Meter;
use super::poller::DriverPoller;
use super::preemption::PreemptionWatch;
use super::reclaim::Reclaim;
use crate::config::Config;
use crate::gpu::MeasuredUse;
use crate::history::Outcome;
use crate::job::JobTracker;
use crate::ledger::{Cause, Claim, HEARTBEAT, JobEvent, JobKey, Kind, Ledger, Order};
use crate::reserve::Grant;
use crate::sys::channel::Channel;
use crate::sys::fd::{self, earliest};
use crate::sys::process::{Process, ProcessId};

/// How long the job's other processes get to end after the command. Then the reservation counts as lingering.
const SETTLING: Duration = Duration::from_secs(1);

enum KeeperState {
    /// The command, or the process of a hold, is alive.
    Running,
    /// The command has just ended. Up to `until`, other processes expect the GPUs to be free in a moment.
    Settling {
        until: Instant,
    },
    /// Processes that the command left behind keep the GPUs. `ended` lists the pids that a forced end found.
    Lingering {
        ended: Vec<i32>,
    },
    /// The job's processes are being signalled.
    Ending(Cause),
    /// The job is over, but the reservation lasts until its nested runs end (guarantee 10).
    Closing,
    Over,
}

/// What the current state does with an order to release.
#[derive(PartialEq)]
enum OnRelease {
    Close,
    Ignore,
}

pub struct Keeper<'a> {
    config: &'a Config,
    ledger: Arc<Ledger>,
    claim: Claim,
    /// The command, or the process of a hold.
    process: &'a Process,
    tracker: JobTracker,
    helpers: Helpers,
    history: HistoryWriter,
    /// Only for a submitted job.
    to_supervisor: Option<Arc<Channel>>,
    idle_limit: Option<Duration>,
    /// The end of the time limit. None if there is no limit, or once it has passed.
    deadline: Option<Instant>,
    /// Why the job was ended by force, if it was.
    cause: Option<Cause>,
    /// The whole job had finished by itself when it was to be ended. So `cause` is not its outcome.
    had_finished: bool,
    started: Instant,
    next_beat: Instant,
    grace: Duration,
    /// Only while the job would give way, and until it is told to end.
    preemption: Option<PreemptionWatch>,
    /// Only for a job that is measured.
    meter: Option<Meter>,
    /// Only for such a job, if it has a `reclaim_after`. A preemptible job gives way in any case.
    reclaim: Option<Reclaim>,
}

impl<'a> Keeper<'a> {
    pub fn new(
        config: &'a Config,
        grant: Grant,
        process: &'a Process,
        tracker: JobTracker,
        helpers: Helpers,
        idle_limit: Option<Duration>,
        deadline: Option<Instant>,
    ) -> Keeper<'a> {
        let history = HistoryWriter::begin(config, &grant);
        let is_measured = grant.has_whole_cards() && !config.source.is_simulated();
        let reclaim_after = grant.reclaim_after.filter(|_| is_measured && !grant.claim.label.is_preemptible);
        let ledger = grant.ledger;
        let mut claim = grant.claim.without_job_end();
        let started = Instant::now();
        claim.label.keeper_pid = Some(std::process::id() as i32);
        Keeper {
            preemption: claim.label.is_preemptible.then(PreemptionWatch::new),
            meter: is_measured.then(|| Meter::new(config, &claim, reclaim_after)),
            reclaim: reclaim_after.map(Reclaim::after),
            grace: grant.grace,
            config,
            ledger,
            claim,
            process,
            tracker,
            helpers,
            history,
            to_supervisor: grant.to_supervisor,
            idle_limit,
            deadline,
            cause: None,
            had_finished: false,
            started,
            next_beat: started + beat_interval(Duration::ZERO),
        }
    }

    /// Goes through the states, and returns once the reservation is released.
    pub fn run(mut self) {
        let mut state = KeeperState::Running;
        loop {
            state = match state {
                KeeperState::Running => self.wait_for_process(),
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

    /// Tells a hold's process that the hold has ended, and records that. The process still has the GPUs in its mask.
    fn expire_hold(&self, why: &str) {
        ending::tell(self.process, &format!("hold {} has ended: {why}", self.claim.id));
        self.ledger.note_expired(self.claim.id, &self.claim.label.job, self.claim.gpus());
    }

    fn is_hold(&self) -> bool {
        self.claim.label.kind == Kind::Hold
    }

    fn wait_for_process(&mut self) -> KeeperState {
        let process = self.process;
        let mut idle =
            self.idle_limit.filter(|_| self.is_hold()).map(|limit| IdleWatch::new(self.config, limit, Vec::new()));
        while !process.has_ended() {
            let on_release = if self.is_hold() { OnRelease::Close } else { OnRelease::Ignore };
            if let Some(state) = self.interruption(on_release) {
                return state;
            }
            if idle.as_mut().is_some_and(|idle| idle.has_expired(&self.tracker.job, &self.claim)) {
                self.expire_hold("it has reached its idle limit");
                return KeeperState::Closing;
            }
            self.sleep_on(Some(process), idle.as_ref(), None);
        }
        if self.is_hold() {
            // The background processes of a hold do not keep its GPUs.
            return KeeperState::Closing;
        }
        let settling = self.idle_limit.unwrap_or_default().min(SETTLING);
        KeeperState::Settling { until: Instant::now() + settling }
    }

    fn settle(&mut self, until: Instant) -> KeeperState {
        let Some(left) = self.left_behind() else { return KeeperState::Closing };
        if let Some(state) = self.interruption(OnRelease::Close) {
            return state;
        }
        if Instant::now() >= until {
            return KeeperState::Lingering { ended: Vec::new() };
        }
        self.sleep_on_oldest(&left, None, Some(until));
        KeeperState::Settling { until }
    }

    fn linger(&mut self, ended: Vec<i32>) -> KeeperState {
        let mut idle = self.idle_limit.map(|limit| IdleWatch::new(self.config, limit, ended));
        while let Some(left) = self.left_behind() {
            self.publish_lingering(&left);
            // The job lasts at least as long as its oldest process, so we search again only when that process ends.
            while left.first().map_or_else(|| !self.claim.job_has_gone(), |oldest| oldest.is_alive()) {
                if let Some(state) = self.interruption(OnRelease::Close) {
                    return state;
                }
                if idle.as_mut().is_some_and(|idle| idle.has_expired(&self.tracker.job, &self.claim)) {
                    return KeeperState::Closing;
                }
                self.sleep_on_oldest(&left, idle.as_ref(), None);
            }
        }
        KeeperState::Closing
    }

    fn end(&mut self, cause: Cause) -> KeeperState {
        let is_first_end = self.cause.is_none();
        self.cause.get_or_insert(cause);
        self.preemption = None;
        // This comes before any signal, so that the job does not count as a success if we are killed in between.
        self.tell_supervisor(KeeperNews::Event(JobEvent::Ended(cause)));
        self.claim.relabel(|label| {
            label.is_leaving = true;
            label.killed_at.get_or_insert(crate::sys::uptime() + self.grace);
        });
        self.claim.close_to_nested_runs(&self.ledger);
        if self.is_hold() { self.end_hold(cause) } else { self.end_run(cause, is_first_end) }
    }

    fn tell_supervisor(&self, news: KeeperNews) {
        if let Some(supervisor) = &self.to_supervisor {
            supervisor.send(&news);
        }
    }

    /// Notes that the command had finished before the job was ended. `found` are the processes that the end found.
    fn note_command_had_finished(&mut self, found: &[ProcessId], had_nested_runs: bool) {
        self.had_finished = !had_nested_runs && found.iter().all(|process| process.pid == self.process.pid);
        let event = if self.had_finished { JobEvent::HadFinished } else { JobEvent::LeftoversEnded };
        self.tell_supervisor(KeeperNews::Event(event));
    }

    /// Ends a hold. Its process is told, but never signalled.
    fn end_hold(&self, cause: Cause) -> KeeperState {
        self.expire_hold(&cause.to_string());
        if cause != Cause::TimeLimit {
            ending::order_nested_to_end(&self.ledger, self.key(), cause);
        }
        KeeperState::Closing
    }

    /// Signals a run's processes, and waits until they have gone.
    fn end_run(&mut self, cause: Cause, mut is_first_step: bool) -> KeeperState {
        let was_exiting = self.process.is_exiting();
        let nested = ending::end_nested(&self.ledger, self.key(), cause);
        let has_nested_runs = !nested.is_empty();
        let mut ending = Ending::new(cause, nested, self.grace);
        let mut ended = Vec::new();
        loop {
            let gpus = self.claim.gpus();
            let progress = ending.step(&mut self.tracker, Some(self.process), || ending::pids_on(self.config, &gpus));
            // A command can exit because its nested runs were ended, which was before our own signals.
            let had_finished = if has_nested_runs { was_exiting } else { ending.command_had_finished };
            if std::mem::take(&mut is_first_step) && had_finished {
                self.note_command_had_finished(&progress.found, has_nested_runs);
            }
            self.publish_out_of_reach(if ending.is_stuck() { &ending.out_of_reach } else { &[] });
            let Some((next, until)) = progress.waiting_for else {
                // Processes that were spared, or that we cannot see, keep the GPUs only while they may be using them.
                self.idle_limit = Some(Duration::ZERO);
                return KeeperState::Lingering { ended };
            };
            if !progress.found.is_empty() {
                ended.extend(progress.found.iter().map(|process| process.pid));
                ended.sort_unstable();
                ended.dedup();
                self.publish_kept_by(&progress.found, self.claim.label.lingering);
            }
            if let Some(next) = next {
                self.sleep(next.fd().as_slice(), earliest([Some(until), next.next_look()]));
            }
        }
    }

    fn close(&mut self) -> KeeperState {
        self.claim.close_to_nested_runs(&self.ledger);
        // All nested runs must end, so it does not matter which one we wait for.
        let lifeline = match self.ledger.holders_within(self.key()).as_deref() {
            Ok([]) => return KeeperState::Over,
            Ok([nested, ..]) => match self.ledger.watch(nested) {
                // It has just gone, so look again.
                Ok(None) => return KeeperState::Closing,
                Ok(Some(lifeline)) => Some(lifeline),
                Err(_) => None,
            },
            Err(_) => None,
        };
        self.publish_lingering(&[]);
        if let Some(state) = self.interruption(OnRelease::Ignore) {
            return state;
        }
        match &lifeline {
            Some(lifeline) => self.sleep(&[lifeline.as_fd()], None),
            None => self.sleep(&[], Some(Instant::now() + HEARTBEAT)),
        }
        KeeperState::Closing
    }

    fn release(self) {
        let status = self.process.exit_status();
        let outcome = match self.cause.filter(|_| !self.had_finished) {
            Some(Cause::TimeLimit) => Some(Outcome::TimeLimit),
            Some(Cause::Cancelled { .. }) => Some(Outcome::Cancelled),
            Some(Cause::Preempted { .. }) => Some(Outcome::Preempted),
            Some(Cause::Reclaimed { .. }) => Some(Outcome::Reclaimed),
            // A hold that was given back while its process lives.
            None if status.is_none() && !self.process.has_ended() => Some(Outcome::Ok),
            None => None,
        };
        // The history comes first, because Slurm may kill us while a touch is closing.
        let figures = self.figures();
        self.history.note_end(outcome, status, figures.clone());
        if let Some(figures) = figures {
            self.tell_supervisor(KeeperNews::Figures(figures));
        }
        self.helpers.stop();
        self.claim.release(&self.ledger);
        self.history.finish();
    }

    /// Checks for an order, the time limit and a waiter to give way to. Returns the state to change to, if any.
    fn interruption(&mut self, on_release: OnRelease) -> Option<KeeperState> {
        // Read the clock before the extension, so that every extension that was made before the limit counts.
        let now = Instant::now();
        if self.cause.is_none()
            && let Some(deadline) = &mut self.deadline
        {
            *deadline += self.claim.new_extension().unwrap_or_default();
        }
        let has_expired = self.deadline.take_if(|deadline| now >= *deadline).is_some();
        match self.claim.new_order() {
            Some(Order::Force(cause)) => Some(KeeperState::Ending(cause)),
            _ if has_expired && self.cause.is_none() => Some(KeeperState::Ending(Cause::TimeLimit)),
            Some(Order::Release) if on_release == OnRelease::Close => Some(KeeperState::Closing),
            _ => self.cause_to_give_way().map(KeeperState::Ending),
        }
    }

    fn figures(&self) -> Option<Vec<MeasuredUse>> {
        self.meter.as_ref()?.figures()
    }

    /// The job's remaining processes, oldest first. None once the whole job has gone.
    ///
    /// The list is empty if the job's lifeline is held only by processes that we cannot see.
    fn left_behind(&mut self) -> Option<Vec<ProcessId>> {
        if self.claim.job_has_gone() {
            self.tracker.forget_lifeline();
        }
        let left = self.tracker.processes();
        if left.is_empty() && self.claim.job_has_gone() { None } else { Some(left) }
    }

    /// Sleeps on the first process in `left`, or on the job's lifeline if `left` is empty.
    /// Returns at once if that process has ended.
    fn sleep_on_oldest(&mut self, left: &[ProcessId], idle: Option<&IdleWatch>, until: Option<Instant>) {
        let Some(oldest) = left.first() else { return self.sleep_on(None, idle, until) };
        if let Some(oldest) = oldest.open() {
            self.sleep_on(Some(&oldest), idle, until);
        }
    }

    /// Sleeps on the process, or on the job's lifeline if there is no process. The time limit and `idle` also wake it.
    fn sleep_on(&mut self, process: Option<&Process>, idle: Option<&IdleWatch>, until: Option<Instant>) {
        let poller = idle.map(|idle| &idle.poller);
        let lifeline = if process.is_none() { self.claim.job_watch().try_clone_to_owned().ok() } else { None };
        let fds =
            [process.and_then(Process::fd), lifeline.as_ref().map(AsFd::as_fd), poller.and_then(DriverPoller::fd)];
        let until = [until, self.deadline, process.and_then(Process::next_look), poller.map(DriverPoller::wake_at)];
        self.sleep(&fds.into_iter().flatten().collect::<Vec<_>>(), earliest(until));
    }

    /// Sleeps until something happens, and then does the routine work that every state needs.
    fn sleep(&mut self, on: &[BorrowedFd], until: Option<Instant>) {
        let poller = self.meter.as_ref().map(|meter| &meter.poller);
        let own = [self.claim.bell()].into_iter().chain(self.helpers.fds()).chain(poller.and_then(DriverPoller::fd));
        let fds: Vec<_> = on.iter().copied().chain(own).collect();
        let next_reading = poller.map(DriverPoller::wake_at);
        let next_plan = self.preemption.as_ref().map(PreemptionWatch::wake_at);
        fd::wait(&fds, earliest([until, next_plan, next_reading, Some(self.next_beat), self.helpers.next_start()]));
        if self.claim.was_rung() {
            if let Some(preemption) = &mut self.preemption {
                preemption.note_ring();
            }
            self.claim.repair(&self.ledger);
        }
        self.helpers.restart_dead(&self.ledger, &mut self.claim, self.process);
        self.measure();
        if Instant::now() >= self.next_beat {
            self.next_beat = Instant::now() + beat_interval(self.started.elapsed());
            self.history.note_alive(self.figures());
            self.claim.repair(&self.ledger);
            self.tracker.follow();
        }
    }
}

/// The time between two heartbeats of a keeper that has run for `elapsed`.
///
/// If the keeper is killed, the history counts its job up to the last heartbeat. So this is also the largest error.
fn beat_interval(elapsed: Duration) -> Duration {
    (elapsed / 20).clamp(Duration::from_millis(1500), Duration::from_secs(60))
}
