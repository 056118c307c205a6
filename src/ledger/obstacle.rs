//! An obstacle is anything but a reservation that keeps a waiter off a GPU: outside use, a plain flock(1), or a
//! failing card.
//!
//! A waiter that finds an obstacle publishes it in its label, so that the other waiters need not ask the driver.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::fingerprint;
use crate::gpu::{BusyRule, Uuid};
use crate::sys::procfs;
use crate::text;
use crate::units::WHOLE;

const UNAVAILABLE: &str = "unavailable, ";
const LOCKED_BY: &str = "locked by ";
const UNKNOWN_PROCESS: &str = "another process";

/// A number that is equal for two requests that call the same GPUs busy. `excused` is the process that a hold is for.
pub fn busy_rule_id(rule: &BusyRule, excused: Option<i32>) -> u64 {
    fingerprint(&(rule.memory, &rule.ignore, excused))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Obstacle {
    pub gpu: Uuid,
    #[serde(rename = "obstacle")]
    pub kind: ObstacleKind,
    /// A description that completes "GPU 0 is …".
    pub why: String,
    #[serde(default)]
    pub excess: Excess,
    /// The uptime from which the obstacle counts as lasting. Until then, it is expected to go away.
    pub lasting_from: Duration,
}

impl Obstacle {
    pub fn busy(gpu: &Uuid, why: &str, lasting_from: Duration) -> Obstacle {
        Obstacle::new(ObstacleKind::Busy, gpu, text::fit(&format!("busy, {why}"), 200), lasting_from)
    }

    /// `by` is the pid that took the lock, if that is known.
    pub fn locked(gpu: &Uuid, by: Option<i32>, lasting_from: Duration) -> Obstacle {
        let process = by.map_or(UNKNOWN_PROCESS.to_owned(), procfs::describe);
        Obstacle::new(ObstacleKind::Locked, gpu, format!("{LOCKED_BY}{process}"), lasting_from)
    }

    pub fn failing(gpu: &Uuid, why: &str, lasting_from: Duration) -> Obstacle {
        Obstacle::new(ObstacleKind::Failing, gpu, format!("{UNAVAILABLE}{why}"), lasting_from)
    }

    /// Whether it is a lock whose process has not been found.
    pub fn is_lock_of_unknown_process(&self) -> bool {
        self.why.strip_prefix(LOCKED_BY) == Some(UNKNOWN_PROCESS)
    }

    /// The driver's error, for a failing card.
    pub fn driver_error(&self) -> &str {
        self.why.strip_prefix(UNAVAILABLE).unwrap_or(&self.why)
    }

    fn new(kind: ObstacleKind, gpu: &Uuid, why: String, lasting_from: Duration) -> Obstacle {
        Obstacle { gpu: gpu.clone(), kind, why, excess: Excess::default(), lasting_from }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObstacleKind {
    /// The GPU is in outside use.
    Busy,
    /// Too little memory is left for the share of the waiter that found this.
    Full,
    /// A process that has no claim has the GPU's flock.
    Locked,
    Failing,
}

impl ObstacleKind {
    /// Whether the obstacle counts only for waiters that have the same busy rule as the waiter that found it.
    pub fn depends_on_rule(self) -> bool {
        matches!(self, ObstacleKind::Busy | ObstacleKind::Full)
    }
}

/// The parts of a GPU's memory that are in use beyond its shares' sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Excess {
    /// Used by the shares themselves, so it ends with them.
    pub overuse: u64,
    /// Used by anything else.
    pub other: u64,
    /// How much of `overuse` ends with the preemptible shares.
    #[serde(default, rename = "yielding")]
    pub preemptible: u64,
}

impl Excess {
    pub fn total(self) -> u64 {
        self.overuse.saturating_add(self.other).min(WHOLE)
    }
}
