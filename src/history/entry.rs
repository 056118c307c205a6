//! One job's line in the history. docs/reference.md gives the format.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::gpu::{MeasuredUse, Uuid};
use crate::ledger::Id;

/// The version of the history's format.
pub const VERSION: u32 = 1;

/// One line of the history. Each job has two: one from when it got its GPUs, and one with `ended` set.
#[derive(Serialize, Deserialize)]
pub struct HistoryEntry {
    #[serde(rename = "v")]
    pub version: u32,
    pub id: Id,
    pub parent: Option<Id>,
    pub command: String,
    pub note: Option<String>,
    pub gpus: Vec<Uuid>,
    /// The GPUs' ids, as the job saw them.
    pub ids: Vec<String>,
    pub share: Option<f64>,
    pub queued: Timestamp,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(default, deserialize_with = "if_known", skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<u8>,
    #[serde(rename = "use", default, deserialize_with = "if_known", skip_serializing_if = "Option::is_none")]
    pub used: Option<Vec<MeasuredUse>>,
    /// When the keeper last knew that the job ran. `History::begin` writes this field, so serde does not.
    #[serde(skip_serializing)]
    pub last_seen: Option<Timestamp>,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Ok,
    Failed,
    TimeLimit,
    Cancelled,
    Preempted,
    Reclaimed,
}

impl Outcome {
    pub fn of_status(status: u8) -> Outcome {
        if status == 0 { Outcome::Ok } else { Outcome::Failed }
    }
}

/// Reads an unknown value as None. An outcome that a later version has added must not cost the whole entry.
fn if_known<'de, D: serde::Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<Option<T>, D::Error> {
    serde_json::Value::deserialize(input).map(|value| T::deserialize(value).ok())
}
