//! The id of a reservation or a waiter. A job keeps the same id from its arrival to its entry in the history.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use crate::{sys, text};

const DIGITS: usize = 12;
/// How far a user may shorten an id.
const FEWEST_DIGITS: usize = 4;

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
    pub fn from_name(text: &str) -> Option<Id> {
        let is_exact = text.len() == DIGITS && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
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
        write!(f, "{:0DIGITS$x}", self.0)
    }
}

/// An id as a user may type it: the whole of it, or its start.
#[derive(Clone, Copy)]
pub struct IdPrefix {
    value: u64,
    digits: usize,
}

impl IdPrefix {
    /// The id, if none of its digits is left out.
    pub fn whole(self) -> Option<Id> {
        (self.digits == DIGITS).then_some(Id(self.value))
    }

    pub fn matches(self, id: Id) -> bool {
        id.0 >> (4 * (DIGITS - self.digits)) == self.value
    }

    /// The one of these ids that begins so, if any. Fails if there are several.
    pub fn find(self, ids: impl IntoIterator<Item = Id>) -> Result<Option<Id>> {
        let found: BTreeSet<_> = ids.into_iter().filter(|id| self.matches(*id)).collect();
        ensure!(
            found.len() <= 1,
            "{self} is the start of {} ids, such as {}\nGive more digits.",
            found.len(),
            text::join(found.iter().take(2), " and ")
        );
        Ok(found.first().copied())
    }
}

impl FromStr for IdPrefix {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<IdPrefix> {
        let text = text.trim();
        ensure!(
            (FEWEST_DIGITS..=DIGITS).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "give an id, which is 12 hex digits, or its first 4 or more; `gpulock jobs` and `gpulock status --mine` show them"
        );
        Ok(IdPrefix { value: u64::from_str_radix(text, 16)?, digits: text.len() })
    }
}

impl fmt::Display for IdPrefix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:01$x}", self.value, self.digits)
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
