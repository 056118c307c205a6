//! Labels say who holds or wants a GPU. Only the order of service depends on them, never exclusion.
//!
//! Add fields, and never enum values. A new field is an `Option` or has a default, because older releases leave it out.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::obstacle::Obstacle;
use super::{Id, JobKey};
use crate::gpu::Uuid;
use crate::rules::QueueOrder;
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs};
use crate::units::WHOLE;

/// In this format a label has at most 64 KiB, which is four of these.
pub(super) const LARGEST_RESERVATION_LINE: usize = 16 * 1024;

/// Environment variables to set, or with None to remove.
pub type Variables = BTreeMap<String, Option<String>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobLabel {
    /// The job that this describes, as anyone can rename a label.
    pub id: Option<Id>,
    pub pid: i32,
    pub pid_namespace: Option<u64>,
    /// When the process started, in clock ticks. It tells the process from a later one with its pid.
    pub pid_started: Option<u64>,
    /// The program's name alone, because arguments can hold secrets.
    pub command: String,
    pub note: Option<String>,
    pub queued: Timestamp,
    /// How many words the command has. They end a waiter's own command line, where `status` reads them.
    pub words: Option<usize>,
}

impl JobLabel {
    pub fn new(id: Id, pid: i32, program: &str, note: Option<String>) -> JobLabel {
        let command = program.chars().take(100).collect();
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

    pub(super) fn may_describe(&self, id: Id) -> bool {
        self.id.is_none_or(|named| named == id)
    }

    /// Its pid, unless that is a number from another container.
    pub fn local_pid(&self) -> Option<i32> {
        (self.pid > 0 && self.pid_namespace == procfs::pid_namespace()).then_some(self.pid)
    }

    pub fn process(&self) -> Option<ProcessId> {
        let pid = self.local_pid()?;
        self.pid_started.map_or_else(|| ProcessId::of(pid), |started| Some(ProcessId { started, pid }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Run,
    Hold,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReservationLabel {
    pub job: JobLabel,
    pub kind: Kind,
    pub since: Timestamp,
    /// The same in clock ticks, to set against a process's start.
    pub since_ticks: Option<u64>,
    pub until: Option<Timestamp>,
    /// The same for the planner, which no step of the clock may mislead.
    pub until_uptime: Option<Duration>,
    /// None until the keeper has started.
    pub keeper_pid: Option<i32>,
    pub touch_pids: Vec<i32>,
    pub lingering: bool,
    /// It lasts as long as any process in `kept_by`, whether or not they have the lifeline.
    #[serde(default, rename = "terminating")]
    pub waits_for_kept_by: bool,
    /// Some of the processes that the command left behind.
    #[serde(default)]
    pub kept_by: Vec<i32>,
    /// When the newest of those started, in clock ticks. A later process has only been given one's pid.
    pub kept_by_ticks: Option<u64>,
    /// Whether it took its GPUs despite outside use.
    pub accepts_outsiders: Option<bool>,
    #[serde(default)]
    pub is_preemptible: bool,
    /// It has been told to end.
    #[serde(default)]
    pub is_leaving: bool,
    /// Some of the processes that its keeper may not signal, once the job has no others.
    #[serde(default)]
    pub out_of_reach: Vec<i32>,
    /// Some of the waiters that it was let in ahead of, because of its time limit.
    #[serde(default)]
    pub ahead_of: Vec<Id>,
    /// The owner of each.
    #[serde(default)]
    pub ahead_of_owners: Vec<u32>,
    /// What a hold changed, as it was before.
    pub before: Variables,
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
    /// Any `count` of these, in order of preference.
    pub gpus: Vec<Uuid>,
    pub count: usize,
    /// Equal for two waiters that judge outside use alike.
    pub rule: u64,
    /// Only `compat` uses these two.
    pub busy: Vec<Uuid>,
    #[serde(default)]
    pub locked: Vec<Uuid>,
}

/// The rest of what the planner needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    /// For a share, how much of each wanted GPU.
    pub parts: Vec<u64>,
    pub preferred: Vec<Uuid>,
    pub is_in_order: bool,
    pub time_limit: Option<Duration>,
    pub asked_by: Vec<Id>,
    pub order: QueueOrder,
    pub short_job: Duration,
    pub max_parts: Option<u64>,
    /// For a preemptible job. Its ticket's name has the lowest, so that it sorts last.
    pub priority_if_preemptible: Option<i32>,
}

/// What a waiter has learnt while waiting. Times are uptime.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WaitState {
    /// What it has found in the way outside gpulock, and keeps looking at for everyone.
    #[serde(rename = "reports")]
    pub obstacles: Vec<Obstacle>,
    /// When an idle GPU was first kept for it.
    pub kept_since: Option<Duration>,
    /// It knows that GPUs are kept for it now, and looks at them on each heartbeat.
    pub minds_kept_gpus: bool,
    pub has_driver_trouble: bool,
    /// When it last made sure that preemptible jobs are all that is in its way.
    pub ready_to_preempt: Option<Duration>,
}

impl WaitState {
    /// How long `ready_to_preempt` counts.
    const READY_FOR: Duration = Duration::from_secs(2);

    pub fn is_ready_to_preempt(&self) -> bool {
        self.ready_to_preempt.is_some_and(|at| sys::uptime().abs_diff(at) < WaitState::READY_FOR)
    }

    /// The new `ready_to_preempt` of a waiter that has just looked. The old time is kept while it is fresh, because
    /// each change of a label wakes the first waiter.
    pub fn renewed_readiness(&self) -> Duration {
        let now = sys::uptime();
        self.ready_to_preempt.filter(|at| now.saturating_sub(*at) < WaitState::READY_FOR / 2).unwrap_or(now)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TicketLabel {
    pub job: JobLabel,
    pub want: Want,
    pub share: Option<f64>,
    pub terms: Option<Terms>,
    #[serde(default)]
    pub watch: WaitState,
}

impl TicketLabel {
    pub fn priority_if_preemptible(&self) -> Option<i32> {
        self.terms.as_ref()?.priority_if_preemptible
    }

    /// How much it wants of one of its GPUs, by index. None for all there is.
    pub fn parts(&self, at: usize) -> Option<u64> {
        let stated = self.terms.as_ref().and_then(|terms| terms.parts.get(at).copied());
        self.share.map(|share| stated.unwrap_or((share * WHOLE as f64).round() as u64).clamp(1, WHOLE))
    }
}

impl ReservationLabel {
    pub fn went_ahead_of(&self, waiter: JobKey) -> bool {
        let is_owner = |at: usize| self.ahead_of_owners.get(at).is_none_or(|owner| *owner == waiter.owner);
        self.ahead_of.iter().enumerate().any(|(at, id)| *id == waiter.id && is_owner(at))
    }

    pub fn start_time_limit(&mut self, limit: Option<Duration>) {
        self.until = limit.and_then(|limit| Timestamp::now().checked_add(limit).ok());
        self.until_uptime = limit.map(|limit| sys::uptime() + limit);
    }

    pub(super) fn time_limit(&self) -> Option<TimeLimit> {
        let until = self.until_uptime?;
        let length = self.until?.duration_since(self.since).try_into().unwrap_or_default();
        Some(TimeLimit { since: until.saturating_sub(length), until })
    }

    pub(super) fn check_size(&self) -> Result<()> {
        ensure!(
            self.before.values().flatten().map(|value| value.escape_default().count()).sum::<usize>()
                <= LARGEST_RESERVATION_LINE * 3 / 4,
            "the present values of gpulock's variables are over 12 KiB, too long to restore later\nUnset them first."
        );
        Ok(())
    }
}
