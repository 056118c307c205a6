//! The host as plain data. A GPU is an index, an amount is in parts, and a time is the host's uptime.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use crate::gpu::Link;
use crate::ledger::{Id, JobKey};

#[derive(Clone, Debug, Default)]
pub struct World {
    pub now: Duration,
    /// Of each GPU: all of it, or a parent reservation's part.
    pub capacities: Vec<u64>,
    /// Between each two GPUs. Empty if they are not known.
    pub links: Vec<Vec<Link>>,
    pub holders: Vec<WorldHolder>,
    /// Those that are awake.
    pub waiters: Vec<WorldWaiter>,
    /// When each user was last given GPUs.
    pub served: BTreeMap<u32, Duration>,
}

/// Tells only which of two holders is older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StartedAt {
    pub ticks: u64,
    /// It can be set back, so it decides only between jobs that started within one tick.
    pub time_of_day: Timestamp,
}

impl StartedAt {
    pub const LATEST: StartedAt = StartedAt { ticks: u64::MAX, time_of_day: Timestamp::MAX };
}

#[derive(Clone, Debug)]
pub struct WorldHolder {
    pub id: Id,
    pub owner: u32,
    /// Each GPU, and how much of it.
    pub parts: Vec<(usize, u64)>,
    /// When its time limit ends it.
    pub until: Option<Duration>,
    pub since: StartedAt,
    pub is_preemptible: bool,
    /// It has been told to end.
    pub is_leaving: bool,
}

impl WorldHolder {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, owner: self.owner }
    }

    pub fn amount(&self) -> u64 {
        self.parts.iter().map(|(_, parts)| parts).sum()
    }
}

#[derive(Clone, Debug)]
pub struct WorldWaiter {
    pub id: Id,
    pub owner: u32,
    pub priority: i32,
    pub arrival: Duration,
    /// It wants `count` of these, at least one, and likes the first ones best.
    pub choices: Vec<Choice>,
    pub count: usize,
    /// Its user gave the order, so nothing else has a say.
    pub is_in_order: bool,
    pub time_limit: Option<Duration>,
    /// When an idle GPU was first kept for it.
    pub kept_since: Option<Duration>,
    /// The jobs that it comes from, if it asks for a further GPU.
    pub asked_by: Vec<Id>,
    pub is_preemptible: bool,
    /// These three are the host's settings, as this waiter read them.
    pub wants_arrival_order: bool,
    pub short_job: Duration,
    pub max_parts: Option<u64>,
}

impl WorldWaiter {
    pub fn is_asked_by(&self, holder: &WorldHolder) -> bool {
        self.owner == holder.owner && self.asked_by.contains(&holder.id)
    }

    /// Outside use may last for good, so one that it leaves too few GPUs holds nobody up.
    pub fn has_hope(&self) -> bool {
        self.choices.iter().filter(|choice| choice.outside != Outside::Lasting).count() >= self.count
    }

    /// The most that it would take.
    pub fn amount(&self) -> u64 {
        self.choices.iter().map(|choice| choice.parts).max().unwrap_or(0).saturating_mul(self.count as u64)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub gpu: usize,
    pub parts: u64,
    /// Memory that is in use beyond the reservations, and so is no room for this waiter.
    pub excess: u64,
    /// How much of that ends with the GPU's preemptible jobs.
    pub yielding: u64,
    pub outside: Outside,
    /// Less is better.
    pub load: u64,
    /// The process to be held for is on it already, and cannot move.
    pub is_preferred: bool,
    /// A process whose hold has expired still has it in its mask.
    pub is_last_resort: bool,
}

impl Choice {
    pub fn plain(gpu: usize, parts: u64) -> Choice {
        Choice {
            gpu,
            parts,
            excess: 0,
            yielding: 0,
            outside: Outside::Clear,
            load: 0,
            is_preferred: false,
            is_last_resort: false,
        }
    }
}

/// What is in the way apart from reservations: outside use, plain flock(1), or a card's errors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outside {
    Clear,
    /// So new that it may only be the last job's memory being freed late.
    Recent,
    Lasting,
}

impl World {
    /// Makes a holder of a waiter that is given these choices. The caller takes it out of the queue.
    pub(super) fn grant(&mut self, waiter: usize, taken: &[Choice]) {
        let waiter = &self.waiters[waiter];
        self.served.extend((!waiter.is_preemptible).then_some((waiter.owner, self.now)));
        self.holders.push(WorldHolder {
            id: waiter.id,
            owner: waiter.owner,
            parts: taken.iter().map(|choice| (choice.gpu, choice.parts)).collect(),
            until: waiter.time_limit.map(|limit| self.now.saturating_add(limit)),
            since: StartedAt::LATEST,
            is_preemptible: waiter.is_preemptible,
            is_leaving: false,
        });
    }
}
