//! What a reservation has made of one GPU. Labels, the history, records and all JSON have it in this form.

use serde::{Deserialize, Serialize};

use super::Uuid;

/// The figures for one GPU of one reservation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MeasuredUse {
    pub gpu: Uuid,
    /// The mean over time, in percent.
    pub utilization: Option<f64>,
    pub peak_memory_mib: Option<u64>,
    /// The time for which it is certain that the GPU did no work.
    pub idle_seconds: f64,
}

impl MeasuredUse {
    /// False for figures that no keeper could have written.
    pub fn is_plausible(&self) -> bool {
        self.utilization.is_none_or(|percent| (0.0..=100.0).contains(&percent))
            && (0.0..=crate::units::LONGEST.as_secs_f64()).contains(&self.idle_seconds)
    }
}
