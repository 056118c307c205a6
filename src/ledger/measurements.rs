//! What a keeper has measured, as its label says it. Only the keeper acts on its readings; for others they are hints.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::gpu::{MeasuredUse, Uuid};
use crate::sys;

/// A keeper reads its GPUs at least this often. The driver's own samples must reach back that far.
pub const LONGEST_READING_PAUSE: Duration = Duration::from_secs(5);
/// An older reading says nothing of the present. The keeper may be stopped, or the driver may hang.
const FRESH_FOR: Duration = LONGEST_READING_PAUSE.saturating_mul(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurements {
    /// When the last reading was taken, as uptime.
    pub read_at: Duration,
    #[serde(rename = "use")]
    pub gpus: Vec<MeasuredUse>,
    /// For each of `gpus`, since when it has done no work.
    pub idle_since: Vec<Option<Timestamp>>,
    /// Since when the job has been ready to be reclaimed, as uptime.
    pub gives_way_since: Option<Duration>,
}

impl Measurements {
    pub fn is_fresh(&self) -> bool {
        sys::uptime().abs_diff(self.read_at) <= FRESH_FOR
    }

    /// Since when this GPU has done no work, if it does none now.
    pub fn idle_since(&self, gpu: &Uuid) -> Option<Timestamp> {
        let at = self.gpus.iter().position(|used| used.gpu == *gpu).filter(|_| self.is_fresh())?;
        *self.idle_since.get(at)?
    }
}
