//! Why a job is ended.

use serde::{Deserialize, Serialize};

/// Why a job is ended. `by` is the uid of the user who cancelled it, or for whose job it gives way.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    TimeLimit,
    Cancelled { by: Option<u32> },
    Preempted { by: u32 },
    Reclaimed { by: u32 },
}

impl Cause {
    pub(super) const UNKNOWN_USER: u32 = u32::MAX;
    /// A drain has begun on the job's GPUs. This is no new variant, because older releases must read it.
    pub const DRAINED: Cause = Cause::Preempted { by: u32::MAX - 1 };

    /// The cause for a cancelled job. It names a user only if `stated`, which came with the order, is a cancel too.
    pub(super) fn cancelled(stated: Option<Cause>) -> Cause {
        match stated {
            Some(cause @ Cause::Cancelled { .. }) => cause,
            _ => Cause::Cancelled { by: None },
        }
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Cause::TimeLimit => f.write_str("it has reached its time limit"),
            Cause::Cancelled { by: Some(uid) } => write!(f, "cancelled by {}", crate::sys::user_name(uid)),
            Cause::Cancelled { by: None } => f.write_str("cancelled by its owner or root"),
            Cause::DRAINED => f.write_str("preempted for a drain"),
            Cause::Preempted { by: Cause::UNKNOWN_USER } => f.write_str("preempted for another job"),
            Cause::Preempted { by } => write!(f, "preempted for a job of {}", crate::sys::user_name(by)),
            Cause::Reclaimed { by: Cause::UNKNOWN_USER } => f.write_str("it was idle, and another job needs its GPUs"),
            Cause::Reclaimed { by } => {
                write!(f, "it was idle, and a job of {} needs its GPUs", crate::sys::user_name(by))
            }
        }
    }
}
