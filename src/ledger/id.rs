//! The id of a reservation or a waiter. A job keeps the same id from its arrival to its entry in the history.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::sys;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Id(u64);

impl Id {
    pub fn new() -> Result<Id> {
        getrandom::u64().map(Id::from_bits).map_err(|error| anyhow!("cannot get a random id: {error}"))
    }

    /// Makes an id of the upper 48 bits.
    pub fn from_bits(bits: u64) -> Id {
        Id(bits >> 16)
    }

    /// Parses an id as it stands in a file's name: exactly 12 hex digits in lower case.
    pub(super) fn from_name(text: &str) -> Option<Id> {
        let is_exact = text.len() == 12 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        u64::from_str_radix(text, 16).ok().filter(|_| is_exact).map(Id)
    }

    /// A pause of up to 2 ms that differs from one id to the next, to break a tie.
    pub fn jitter(self) -> std::time::Duration {
        std::time::Duration::from_micros(self.0 % 2000)
    }
}

impl FromStr for Id {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Id> {
        Id::from_name(&text.trim().to_ascii_lowercase())
            .context("not a reservation's id, which is 12 hex digits; `gpulock status --json` lists them")
    }
}

impl TryFrom<String> for Id {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Id> {
        text.parse()
    }
}

impl From<Id> for String {
    fn from(id: Id) -> String {
        id.to_string()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:012x}", self.0)
    }
}

/// Names one job. The id alone is not enough, because another user can copy it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    pub id: Id,
    pub owner: u32,
}

impl JobKey {
    pub fn ours(id: Id) -> JobKey {
        JobKey { id, owner: sys::uid() }
    }
}
