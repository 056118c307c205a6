//! What a job asks for, and who asks.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;

use crate::gpu::Selector;
use crate::ledger::{Id, JobLabel, Kind, Variables};
use crate::rules::Rules;
use crate::sys::process::Process;
use crate::units::Share;

pub struct Request {
    pub count: Count,
    /// In order of preference. Empty for any.
    pub devices: Vec<Selector>,
    pub model: Option<String>,
    pub min_memory: Option<u64>,
    pub share: Option<Share>,
    /// How long to wait. None is for ever.
    pub timeout: Option<Duration>,
    /// The exit status for giving up.
    pub refusal_status: u8,
    pub priority: i32,
    pub is_preemptible: bool,
    pub time_limit: Option<Duration>,
    pub outside_use: OutsideUse,
    pub touch: Option<TouchMode>,
    pub as_uuids: bool,
    pub note: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Exactly(usize),
    /// Every usable GPU in the pool.
    All,
    /// Every one of `devices`.
    EachListed,
}

/// What a request makes of a GPU that is in use outside gpulock.
#[derive(Clone, Copy, PartialEq)]
pub enum OutsideUse {
    Avoided,
    /// If the share still fits in its memory.
    Fitted,
    /// It is only liked less.
    Ignored,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TouchMode {
    Keep,
    Once,
}

impl Request {
    /// Fails if it is past one of the host's bounds.
    pub fn check(&self, rules: &Rules) -> Result<()> {
        rules.check_priority(self.priority)?;
        self.time_limit.map_or(Ok(()), |limit| rules.check_time_limit(limit))
    }

    pub fn wants_no_gpu(&self) -> bool {
        self.count == Count::Exactly(0)
    }
}

pub struct Requester<'a> {
    pub id: Id,
    pub job: JobLabel,
    pub kind: Kind,
    /// The process that the reservation is for.
    pub process: &'a Process,
    /// The pool, as CUDA_VISIBLE_DEVICES.
    pub mask: Option<String>,
    pub before: Variables,
    /// Run once it is clear that there will be a wait, to fail before it and not after.
    pub before_waiting: &'a dyn Fn() -> Result<()>,
    pub submitted: Option<Submitted<'a>>,
}

/// How a submitted job keeps in touch with `submit`.
#[derive(Clone, Copy)]
pub struct Submitted<'a> {
    pub id: Id,
    /// Gives the command's status, as one byte, once its parent has that.
    pub status_from_parent: &'a UnixStream,
    pub is_cancelled: &'a dyn Fn() -> bool,
    /// It has its place, and nothing is left that would be refused at once.
    pub once_queued: &'a dyn Fn(),
    pub once_granted: &'a dyn Fn(),
}
