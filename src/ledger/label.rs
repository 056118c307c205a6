//! Labels say who holds or wants a GPU. Only the order of service depends on them, never exclusion.
//!
//! You may add fields, but never enum values. A new field must be an `Option` or have a default, because older
//! releases leave it out.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::obstacle::Obstacle;
use super::{Id, JobKey, Measurements, Place, compat};
use crate::gpu::Uuid;
use crate::rules::QueueOrder;
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs};
use crate::units::{self, WHOLE};

/// The most bytes in one line of a reservation's label. Four of them must fit in 64 KiB; `compat` says why.
pub(super) const MAX_RESERVATION_LINE: usize = 16 * 1024;

/// Environment variables to set, or with None to remove.
pub type Variables = BTreeMap<String, Option<String>>;

/// The part of a label that holders and waiters both have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobLabel {
    /// The job that the label describes. The file's name does not prove that, because anyone can rename a label.
    pub id: Option<Id>,
    pub pid: i32,
    pub pid_namespace: Option<u64>,
    /// When the process started, in clock ticks. This tells it apart from a later process with the same pid.
    pub pid_started: Option<u64>,
    /// The program's name alone, because arguments can hold secrets.
    pub command: String,
    pub note: Option<String>,
    pub queued: Timestamp,
    /// How many words the command has. They are the last words of the waiter's command line, where `status` reads them.
    pub words: Option<usize>,
}

impl JobLabel {
    pub fn new(id: Id, pid: i32, program: &str, note: Option<String>) -> JobLabel {
        let command = JobLabel::short_command(program);
        let pid_started = ProcessId::of(pid).map(|process| process.started);
        JobLabel {
            id: Some(id),
            pid,
            pid_namespace: procfs::pid_namespace(),
            pid_started,
            command,
            note,
            queued: Timestamp::now(),
            words: None,
        }
    }

    /// As much of a program's name as a label has room for.
    pub fn short_command(program: &str) -> String {
        program.chars().take(100).collect()
    }

    /// False if the label names another job.
    pub(super) fn may_describe(&self, id: Id) -> bool {
        self.id.is_none_or(|named| named == id)
    }

    /// The job's pid. None if the pid is from another pid namespace, such as another container.
    pub fn local_pid(&self) -> Option<i32> {
        (self.pid > 0 && self.pid_namespace == procfs::pid_namespace()).then_some(self.pid)
    }

    /// The job's process, which may have ended.
    pub fn process(&self) -> Option<ProcessId> {
        let pid = self.local_pid()?;
        match self.pid_started {
            Some(started) => Some(ProcessId { started, pid }),
            None => ProcessId::of(pid),
        }
    }
}

/// Which command made a reservation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Run,
    Hold,
}

/// A holder's label.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReservationLabel {
    pub job: JobLabel,
    pub kind: Kind,
    /// When the GPUs were granted.
    pub since: Timestamp,
    /// `since` in clock ticks, to compare with the start of a process.
    pub since_ticks: Option<u64>,
    /// The end of the time limit.
    pub until: Option<Timestamp>,
    /// `until` as uptime. The planner uses this, so that setting the clock cannot mislead it.
    pub until_uptime: Option<Duration>,
    /// None until the keeper has started.
    pub keeper_pid: Option<i32>,
    pub touch_pids: Vec<i32>,
    /// The command has ended, but some of the processes that it started have not.
    pub lingering: bool,
    /// The reservation lasts as long as any process in `kept_by`, even one that does not have the job's lifeline.
    #[serde(default, rename = "terminating")]
    pub waits_for_kept_by: bool,
    /// Some of the processes that the command left behind.
    #[serde(default)]
    pub kept_by: Vec<i32>,
    /// When the newest process in `kept_by` started, in clock ticks. A process that started later only reuses a pid.
    pub kept_by_ticks: Option<u64>,
    /// Whether the job takes GPUs despite outside use.
    pub accepts_outsiders: Option<bool>,
    #[serde(default)]
    pub is_preemptible: bool,
    /// The job has been told to end.
    #[serde(default)]
    pub is_leaving: bool,
    /// When such a job gets SIGKILL, as uptime.
    pub killed_at: Option<Duration>,
    /// Some of the job's processes that the keeper may not signal. Set once the job has no other processes.
    #[serde(default)]
    pub out_of_reach: Vec<i32>,
    /// Some of the waiters that the job was let in ahead of, because of its time limit.
    #[serde(default)]
    pub ahead_of: Vec<Id>,
    /// The owner of each waiter in `ahead_of`.
    #[serde(default)]
    pub ahead_of_owners: Vec<u32>,
    /// The variables that a hold changed, with their earlier values.
    pub before: Variables,
    /// None until the first reading, and for a job that is not measured.
    pub measured: Option<Measurements>,
}

/// The start and the end of a time limit, as uptime.
#[derive(Clone, Copy)]
pub struct TimeLimit {
    pub since: Duration,
    pub until: Duration,
}

/// What a waiter wants.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Want {
    /// The waiter wants any `count` of these GPUs. They are in order of preference.
    pub gpus: Vec<Uuid>,
    pub count: usize,
    /// See `busy_rule_id`. It is equal for two waiters that judge outside use alike.
    pub rule: u64,
    /// Only `compat` uses `busy` and `locked`.
    pub busy: Vec<Uuid>,
    #[serde(default)]
    pub locked: Vec<Uuid>,
}

/// What the planner needs to know of a waiter, besides its `Want`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    /// For a share, the parts that it wants of each GPU in `Want::gpus`.
    pub parts: Vec<u64>,
    /// The GPUs that the process of a hold is on already.
    pub preferred: Vec<Uuid>,
    /// The user gave the order of the GPUs, so the planner must keep it.
    pub is_in_order: bool,
    pub time_limit: Option<Duration>,
    /// The jobs that this request was made from.
    pub asked_by: Vec<Id>,
    /// `order`, `short_job` and `max_parts` are the host's rules, as this waiter read them.
    pub order: QueueOrder,
    pub short_job: Duration,
    pub max_parts: Option<u64>,
    /// The true priority of a preemptible job. Its ticket's name has the lowest priority, so that it sorts last.
    pub priority_if_preemptible: Option<i32>,
    /// When the waiter asked to go before its user's others, as uptime.
    pub next_since: Option<Duration>,
    /// Its release plans with `next_since`.
    #[serde(default)]
    pub knows_next: bool,
}

/// What a waiter has learnt while waiting. Times are uptime.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WaitState {
    /// Those of `found_obstacles`, and those of `compat::list_set_aside`.
    #[serde(rename = "reports")]
    pub obstacles: Vec<Obstacle>,
    /// When an idle GPU was first kept for this waiter.
    pub kept_since: Option<Duration>,
    /// The waiter knows that GPUs are kept for it now, and checks them on each heartbeat.
    #[serde(rename = "minds_kept_gpus")]
    pub watches_kept_gpus: bool,
    pub has_driver_trouble: bool,
    /// When the waiter last made sure that only jobs that give way are in its way.
    pub ready_to_preempt: Option<Duration>,
}

impl WaitState {
    /// How long `ready_to_preempt` counts.
    const READY_FOR: Duration = Duration::from_secs(2);

    /// The obstacles that this waiter has found. It keeps checking them for everyone.
    pub fn found_obstacles(&self) -> impl Iterator<Item = &Obstacle> {
        self.obstacles.iter().filter(|obstacle| !compat::is_set_aside(obstacle))
    }

    pub fn is_ready_to_preempt(&self) -> bool {
        self.ready_to_preempt.is_some_and(|at| sys::uptime().abs_diff(at) < WaitState::READY_FOR)
    }

    /// The new `ready_to_preempt` of a waiter that has just checked its GPUs.
    ///
    /// The old time is kept while it is fresh, because each change of a label wakes the first waiter.
    pub fn renewed_readiness(&self) -> Duration {
        let now = sys::uptime();
        self.ready_to_preempt.filter(|at| now.saturating_sub(*at) < WaitState::READY_FOR / 2).unwrap_or(now)
    }
}

/// A waiter's label.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TicketLabel {
    pub job: JobLabel,
    pub want: Want,
    pub share: Option<f64>,
    pub terms: Option<Terms>,
    /// Only for a submitted job that could be parked. Jobs of one class differ at most in their time limits.
    pub class: Option<u64>,
    #[serde(default, rename = "watch")]
    pub state: WaitState,
}

impl TicketLabel {
    pub fn priority_if_preemptible(&self) -> Option<i32> {
        self.terms.as_ref()?.priority_if_preemptible
    }

    /// The shape in the name of our own ticket with this label.
    pub fn shape(&self) -> u64 {
        let want = Want { busy: Vec::new(), ..self.want.clone() };
        Place::shape_of(&(sys::uid(), want, &self.terms))
    }

    pub fn next_since(&self) -> Option<Duration> {
        self.terms.as_ref()?.next_since
    }

    pub fn time_limit(&self) -> Option<Duration> {
        self.terms.as_ref()?.time_limit
    }

    /// The parts that the waiter wants of the GPU at this index in `want.gpus`. None if it wants all there is.
    pub fn parts(&self, index: usize) -> Option<u64> {
        let stated = self.terms.as_ref().and_then(|terms| terms.parts.get(index).copied());
        self.share.map(|share| stated.unwrap_or((share * WHOLE as f64).round() as u64).clamp(1, WHOLE))
    }
}

impl ReservationLabel {
    /// Whether the job was let in ahead of this waiter.
    pub fn went_ahead_of(&self, waiter: JobKey) -> bool {
        let is_owner = |at: usize| self.ahead_of_owners.get(at).is_none_or(|owner| *owner == waiter.owner);
        self.ahead_of.iter().enumerate().any(|(at, id)| *id == waiter.id && is_owner(at))
    }

    /// Sets the end of the time limit to `limit` from now.
    pub fn start_time_limit(&mut self, limit: Option<Duration>) {
        self.until = limit.and_then(|limit| Timestamp::now().checked_add(limit).ok());
        self.until_uptime = limit.map(|limit| sys::uptime() + limit);
    }

    pub(super) fn time_limit(&self) -> Option<TimeLimit> {
        let until = self.until_uptime?;
        let length = units::time_between(self.since, self.until?);
        Some(TimeLimit { since: until.saturating_sub(length), until })
    }

    /// Fails if the variables in `before` would make the label's line too long.
    pub(super) fn check_size(&self) -> Result<()> {
        let size: usize = self.before.values().flatten().map(|value| value.escape_default().count()).sum();
        ensure!(
            size <= MAX_RESERVATION_LINE * 3 / 4,
            "the present values of gpulock's variables are over 12 KiB, too long to restore later\nUnset them first."
        );
        Ok(())
    }
}
