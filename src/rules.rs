//! The host's rules. They work only among people who cooperate, and their limits do not apply to root.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::units::{self, show_exact_duration};
use crate::{sys, text};

/// The rules that are the same for everyone.
const FOR_ALL: [&str; 4] = ["order", "short_job", "grace", "book_ahead"];
/// The limits. A table under `USER_TABLES` can give one user others.
pub const BOUNDS: [&str; 5] =
    ["max_gpus_per_user", "max_priority", "default_time_limit", "max_time_limit", "reclaim_after"];
/// The key of the tables `[user.NAME]`.
pub const USER_TABLES: &str = "user";

/// The rules' keys in a settings file. A user's own file cannot set them.
pub fn keys() -> impl Iterator<Item = &'static str> {
    FOR_ALL.into_iter().chain(BOUNDS).chain([USER_TABLES])
}

pub fn is_key(key: &str) -> bool {
    keys().any(|known| known == key)
}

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
    /// The time from SIGTERM to SIGKILL.
    pub grace: Duration,
    /// How far ahead a user's booking may end.
    pub book_ahead: Duration,
    /// Those of the current user's own table, over those for everyone.
    pub bounds: Bounds,
}

/// The limits on a user. None is no limit.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Bounds {
    pub max_gpus_per_user: Option<u32>,
    max_priority: Option<i32>,
    default_time_limit: Option<Duration>,
    pub max_time_limit: Option<Duration>,
    pub reclaim_after: Option<Duration>,
}

impl Default for Rules {
    fn default() -> Rules {
        Rules {
            order: QueueOrder::Fair,
            short_job: Duration::from_secs(15 * 60),
            grace: Duration::from_secs(30),
            book_ahead: Duration::from_secs(7 * 86400),
            bounds: Bounds::default(),
        }
    }
}

impl Bounds {
    /// Sets one of `BOUNDS` from its text in a settings file. `none` lifts it.
    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        let text = Some(text).filter(|text| !is_none(text));
        let limit = || text.map(units::limit).transpose();
        match key {
            "max_gpus_per_user" => {
                self.max_gpus_per_user = text.map(str::parse).transpose().ok().context("give a whole number, like 2")?
            }
            "max_priority" => {
                self.max_priority = text.map(str::parse).transpose().ok().context("give a whole number, like 5")?
            }
            "default_time_limit" => self.default_time_limit = limit()?,
            "max_time_limit" => self.max_time_limit = limit()?,
            "reclaim_after" => self.reclaim_after = limit()?,
            _ => bail!("a user's table can set only {}", BOUNDS.join(", ")),
        }
        Ok(())
    }

    /// Each limit that is set, as `KEY VALUE`.
    fn describe(&self) -> Vec<String> {
        let values = [
            self.max_gpus_per_user.map(|most| most.to_string()),
            self.max_priority.map(|most| most.to_string()),
            self.default_time_limit.map(show_exact_duration),
            self.max_time_limit.map(show_exact_duration),
            self.reclaim_after.map(show_exact_duration),
        ];
        BOUNDS.iter().zip(values).filter_map(|(key, value)| Some(format!("{key} {}", value?))).collect()
    }
}

fn is_none(text: &str) -> bool {
    text.eq_ignore_ascii_case("none")
}

impl Rules {
    /// Sets a rule for everyone from its text in a settings file.
    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        match key {
            "order" => {
                let order = toml::Value::from(text.to_lowercase()).try_into().ok();
                self.order = order.context("write \"fair\" or \"arrival\"")?;
            }
            "short_job" => self.short_job = units::duration(text)?,
            "grace" => self.grace = units::duration(text)?,
            "book_ahead" => self.book_ahead = units::duration(text)?,
            _ => {
                // gpulock 0.2 reads the other limits too, and would refuse to run.
                ensure!(!is_none(text) || key == "reclaim_after", "for no limit, leave the key out");
                self.bounds.set(key, text)?;
            }
        }
        Ok(())
    }

    /// The limits that bind the current user.
    fn binding(&self) -> Bounds {
        if sys::uid() == 0 { Bounds::default() } else { self.bounds }
    }

    pub fn max_gpus(&self) -> Option<u32> {
        self.binding().max_gpus_per_user
    }

    pub fn check_priority(&self, priority: i32) -> Result<()> {
        match self.binding().max_priority.filter(|most| priority > *most) {
            Some(most) => {
                bail!("priority {priority} is over this host's max_priority\nGive --priority {most} or less.")
            }
            None => Ok(()),
        }
    }

    pub fn check_time_limit(&self, limit: Duration) -> Result<()> {
        match self.binding().max_time_limit.filter(|most| limit > *most) {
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
        let Bounds { default_time_limit, max_time_limit, .. } = self.binding();
        let default = default_time_limit.filter(|_| nested_after.is_none());
        let most = max_time_limit.map(|most| most.saturating_sub(nested_after.unwrap_or_default()));
        [asked.or(default), most].into_iter().flatten().min()
    }

    /// How long a request may be idle before it gives way, if it ever must.
    pub fn reclaim_after(&self, asked: Option<Duration>) -> Option<Duration> {
        [asked, self.binding().reclaim_after].into_iter().flatten().min()
    }

    /// The rules that bind the current user, with values as a settings file has them. Root also sees those of others.
    pub fn describe(&self) -> String {
        let order = format!("{:?}", self.order).to_lowercase();
        let values = [order].into_iter().chain([self.short_job, self.grace, self.book_ahead].map(show_exact_duration));
        let for_all = FOR_ALL.iter().zip(values).map(|(key, value)| format!("{key} {value}"));
        let line = text::join(for_all.chain(self.binding().describe()), ", ");
        if self.binding() == self.bounds {
            return line;
        }
        format!("{line}\nRoot has no limits. Users have {}.", self.bounds.describe().join(", "))
    }
}
