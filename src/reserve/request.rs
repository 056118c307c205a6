//! What a job asks for, and who asks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::gpu::Selector;
use crate::ledger::{Id, JobLabel, Kind, Variables};
use crate::rules::Rules;
use crate::sys::channel::Channel;
use crate::sys::process::Process;
use crate::units::Share;

#[derive(Default)]
pub struct Request {
    pub count: Count,
    /// The GPUs that the user listed, in order of preference. Empty for any GPU.
    pub devices: Vec<Selector>,
    pub model: Option<String>,
    pub min_memory: Option<u64>,
    pub share: Option<Share>,
    /// How long to wait. None is for ever.
    pub timeout: Option<Duration>,
    /// The exit status for giving up.
    pub refusal_status: u8,
    pub priority: i32,
    /// Go before this user's other waiters.
    pub is_next: bool,
    pub is_preemptible: bool,
    pub time_limit: Option<Duration>,
    /// How long the job may be idle before it gives way.
    pub reclaim_after: Option<Duration>,
    pub outside_use: OutsideUse,
    pub touch: Option<TouchMode>,
    /// Name the GPUs by UUID in CUDA_VISIBLE_DEVICES.
    pub as_uuids: bool,
    pub note: Option<String>,
}

/// How many GPUs a request wants.
#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Exactly(usize),
    /// Every usable GPU in the pool.
    All,
    /// Every one of `devices`.
    EachListed,
}

impl Default for Count {
    fn default() -> Count {
        Count::Exactly(1)
    }
}

/// How a request treats a GPU that is in use outside gpulock.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum OutsideUse {
    /// The GPU is busy.
    #[default]
    Avoided,
    /// The GPU serves if the share still fits in its memory.
    Fitted,
    /// The GPU serves, but an unused one is preferred.
    Ignored,
}

/// Whether the CUDA context that tests a GPU stays open for the job, or is closed at once.
#[derive(Clone, Copy, PartialEq)]
pub enum TouchMode {
    Keep,
    Once,
}

impl Request {
    /// Fails if the host does not allow this priority or time limit.
    pub fn check(&self, rules: &Rules) -> Result<()> {
        rules.check_priority(self.priority)?;
        self.time_limit.map_or(Ok(()), |limit| rules.check_time_limit(limit))
    }

    /// The priority in its ticket's name. A preemptible request has the lowest, so that it sorts last.
    pub fn ticket_priority(&self) -> i32 {
        if self.is_preemptible { i32::MIN } else { self.priority }
    }

    pub fn wants_no_gpu(&self) -> bool {
        self.count == Count::Exactly(0)
    }
}

/// Who makes a request, and from which environment.
pub struct Requester<'a> {
    pub id: Id,
    pub job: JobLabel,
    pub kind: Kind,
    /// The process that the reservation is for.
    pub process: &'a Process,
    /// The pool, as CUDA_VISIBLE_DEVICES.
    pub mask: Option<String>,
    /// The values that `release` gives back to the variables.
    pub before: Variables,
    /// Called once it is clear that there will be a wait. Its checks can then fail before the wait, and not after.
    pub before_waiting: &'a dyn Fn() -> Result<()>,
    pub submitted: Option<Submitted<'a>>,
}

impl Requester<'_> {
    /// Tells the supervisor, if this is a submitted job, that the job now waits.
    pub(super) fn note_queued(&self) {
        if let Some(submitted) = self.submitted {
            (submitted.once_queued)();
        }
    }
}

/// How one try of a submitted job keeps in touch with its supervisor.
#[derive(Clone, Copy)]
pub struct Submitted<'a> {
    pub id: Id,
    /// When the job joined the queue, as uptime. A try that was only delayed keeps its place by this.
    pub arrival: Duration,
    /// See [`TicketLabel::class`](crate::ledger::TicketLabel::class).
    pub class: Option<u64>,
    /// The job has waited with no process so far, so its request has been checked.
    pub was_parked: bool,
    /// Carries the waiter's and the keeper's [`JobEvent`](crate::ledger::JobEvent)s to the supervisor. That is the
    /// command's parent, and sends the command's exit status back.
    pub to_supervisor: &'a Arc<Channel>,
    pub is_cancelled: &'a dyn Fn() -> bool,
    /// When `rerun --next` last moved the job, as uptime.
    pub moved_at: &'a dyn Fn() -> Option<Duration>,
    /// Called when the job has its place in the queue, and has passed every check that could refuse it at once.
    pub once_queued: &'a dyn Fn(),
    /// Called with the ids of the job's GPUs, just before the command starts. Fails if the command must not start.
    pub before_start: &'a dyn Fn(&str) -> Result<()>,
}
