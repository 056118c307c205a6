//! What a submitted job's keeper and its supervisor tell each other.

use serde::{Deserialize, Serialize};

use crate::gpu::MeasuredUse;
use crate::ledger::JobEvent;

/// What a keeper or a waiter sends to a submitted job's supervisor.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum KeeperNews {
    Event(JobEvent),
    Figures(Vec<MeasuredUse>),
}

/// What a submitted job's supervisor tells the keeper when the command has ended.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CommandEnd {
    /// Before Linux 6.15, only a command's parent can learn this from the kernel.
    pub status: u8,
    /// The host is shutting down, so the status is no success and no failure.
    pub is_interrupted: bool,
}
