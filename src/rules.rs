//! The host's rules. They work only among people who cooperate, and their limits do not apply to root.

use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::sys;
use crate::units::show_exact_duration;

/// The rules' keys in a settings file. A user's own file cannot set them.
pub const KEYS: [&str; 6] =
    ["order", "short_job", "max_gpus_per_user", "max_priority", "default_time_limit", "max_time_limit"];

/// Who goes first among waiters of one priority.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueueOrder {
    Fair,
    Arrival,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Rules {
    pub order: QueueOrder,
    pub short_job: Duration,
    pub max_gpus_per_user: Option<u32>,
    pub max_priority: Option<i32>,
    pub default_time_limit: Option<Duration>,
    pub max_time_limit: Option<Duration>,
}

impl Default for Rules {
    fn default() -> Rules {
        Rules {
            order: QueueOrder::Fair,
            short_job: Duration::from_secs(15 * 60),
            max_gpus_per_user: None,
            max_priority: None,
            default_time_limit: None,
            max_time_limit: None,
        }
    }
}

impl Rules {
    /// The rules that apply to the current user.
    fn for_this_user(&self) -> Rules {
        if sys::uid() == 0 { Rules::default() } else { *self }
    }

    pub fn max_gpus(&self) -> Option<u32> {
        self.for_this_user().max_gpus_per_user
    }

    pub fn check_priority(&self, priority: i32) -> Result<()> {
        match self.for_this_user().max_priority.filter(|most| priority > *most) {
            Some(most) => {
                bail!("priority {priority} is over this host's max_priority\nGive --priority {most} or less.")
            }
            None => Ok(()),
        }
    }

    pub fn check_time_limit(&self, limit: Duration) -> Result<()> {
        match self.for_this_user().max_time_limit.filter(|most| limit > *most) {
            Some(most) => bail!(
                "a time limit of {} is over this host's max_time_limit\nKeep it to {} in all.",
                show_exact_duration(limit),
                show_exact_duration(most)
            ),
            None => Ok(()),
        }
    }

    /// The time limit that a request gets, if any.
    ///
    /// For a nested request, `nested_after` is how long the reservation around it has had the GPUs. The default does
    /// not apply a second time, and the maximum counts from the outer grant. So nesting gains no time.
    pub fn time_limit(&self, asked: Option<Duration>, nested_after: Option<Duration>) -> Option<Duration> {
        let Rules { default_time_limit, max_time_limit, .. } = self.for_this_user();
        let default = default_time_limit.filter(|_| nested_after.is_none());
        let most = max_time_limit.map(|most| most.saturating_sub(nested_after.unwrap_or_default()));
        [asked.or(default), most].into_iter().flatten().min()
    }

    /// The rules on one line, with values as a settings file has them. Limits that are not set are left out.
    pub fn describe(&self) -> String {
        let values = [
            Some(format!("{:?}", self.order).to_lowercase()),
            Some(show_exact_duration(self.short_job)),
            self.max_gpus_per_user.map(|most| most.to_string()),
            self.max_priority.map(|most| most.to_string()),
            self.default_time_limit.map(show_exact_duration),
            self.max_time_limit.map(show_exact_duration),
        ];
        crate::text::join(KEYS.iter().zip(values).filter_map(|(key, value)| Some(format!("{key} {}", value?))), ", ")
    }
}
