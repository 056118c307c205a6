//! The host as plain data. A GPU is an index, an amount is in parts, and a time is the host's uptime.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::WorldBooking;
use crate::gpu::Link;
use crate::ledger::{Id, JobKey};

#[derive(Clone, Debug, Default)]
pub struct World {
    pub now: Duration,
    /// How much there is of each GPU: all of it, or a parent reservation's part.
    pub capacities: Vec<u64>,
    /// The link between each two GPUs. Empty if the links are not known.
    pub links: Vec<Vec<Link>>,
    /// Each GPU's bookings, in the order in which they begin. Of those that have begun, drains come first. Empty if the
    /// host has none.
    pub bookings: Vec<Vec<WorldBooking>>,
    pub holders: Vec<WorldHolder>,
    /// Only the waiters that are awake.
    pub waiters: Vec<WorldWaiter>,
    /// When each user was last given GPUs.
    pub served: BTreeMap<u32, Duration>,
}

/// When a holder started. It serves only to tell which of two holders is older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StartedAt {
    pub ticks: u64,
    /// The clock can be set back, so this decides only between jobs that started within one tick.
    pub time_of_day: Timestamp,
}

impl StartedAt {
    pub const LATEST: StartedAt = StartedAt { ticks: u64::MAX, time_of_day: Timestamp::MAX };
}

#[derive(Clone, Debug)]
pub struct WorldHolder {
    pub id: Id,
    pub owner: u32,
    /// Each GPU that it holds, and how much of that GPU.
    pub parts: Vec<(usize, u64)>,
    /// When its time limit ends it.
    pub until: Option<Duration>,
    pub since: StartedAt,
    pub is_preemptible: bool,
    /// Since when it has been idle past its limit.
    pub reclaimable_since: Option<Duration>,
    /// It has been told to end.
    pub is_leaving: bool,
    /// It is leaving, and is not stuck.
    pub is_going_soon: bool,
}

impl WorldHolder {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, owner: self.owner }
    }

    /// Whether it may be ended for a waiter.
    pub fn gives_way(&self) -> bool {
        self.is_preemptible || self.reclaimable_since.is_some()
    }

    /// The parts that it holds, over all its GPUs.
    pub fn amount(&self) -> u64 {
        self.parts.iter().map(|(_, parts)| parts).sum()
    }
}

#[derive(Clone, Debug)]
pub struct WorldWaiter {
    pub id: Id,
    pub owner: u32,
    pub priority: i32,
    /// Its turn. That is when it arrived, unless `--next` has traded the turns of its user's waiters.
    pub arrival: Duration,
    pub is_next: bool,
    /// The GPUs that it could use, the preferred ones first.
    pub choices: Vec<Choice>,
    /// How many of the choices it needs. At least 1.
    pub count: usize,
    /// Its user listed the GPUs in order, so links and other shares do not affect the choice.
    pub is_in_order: bool,
    pub time_limit: Option<Duration>,
    /// When an idle GPU was first kept for it.
    pub kept_since: Option<Duration>,
    /// The running jobs that make this request, if it is for a further GPU (rule 5).
    pub asked_by: Vec<Id>,
    pub is_preemptible: bool,
    /// False for a waiter of an older release.
    pub knows_bookings: bool,
    /// This field and the next two are the host's settings, as this waiter read them.
    pub wants_arrival_order: bool,
    pub short_job: Duration,
    pub max_parts: Option<u64>,
}

impl WorldWaiter {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, owner: self.owner }
    }

    pub fn is_asked_by(&self, holder: &WorldHolder) -> bool {
        self.owner == holder.owner && self.asked_by.contains(&holder.id)
    }

    /// Whether lasting obstacles leave it enough GPUs. They may never end, so a waiter with no hope holds nobody up.
    pub fn has_hope(&self) -> bool {
        self.choices.iter().filter(|choice| choice.obstacle != ObstacleState::Lasting).count() >= self.count
    }

    /// The most parts that it would take, over all its GPUs.
    pub fn amount(&self) -> u64 {
        self.choices.iter().map(|choice| choice.parts).max().unwrap_or(0).saturating_mul(self.count as u64)
    }
}

/// One GPU that a waiter could use.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub gpu: usize,
    /// How much of the GPU the waiter would take.
    pub parts: u64,
    /// Memory that is in use beyond the reservations. It leaves less room for this waiter.
    pub excess: u64,
    /// How much of `excess` ends with the GPU's jobs that give way.
    pub preemptible_excess: u64,
    pub obstacle: ObstacleState,
    /// The lowest cost wins.
    pub cost: u64,
    /// The process that a hold is for already uses this GPU, and cannot move.
    pub is_preferred: bool,
    /// A process whose hold has expired still has this GPU in its mask.
    pub is_last_resort: bool,
    /// The GPU is booked for the waiter's user now. The planner sets this and the next.
    pub is_own_booking: bool,
    /// The job would end before a booking of this GPU begins. Taking it leaves the other GPUs to longer jobs.
    pub fills_gap: bool,
}

impl Choice {
    /// A choice with no obstacle, and nothing for or against it.
    pub fn plain(gpu: usize, parts: u64) -> Choice {
        Choice {
            gpu,
            parts,
            excess: 0,
            preemptible_excess: 0,
            obstacle: ObstacleState::Clear,
            cost: 0,
            is_preferred: false,
            is_last_resort: false,
            is_own_booking: false,
            fills_gap: false,
        }
    }
}

/// Whether a GPU has an obstacle: outside use, a plain flock(1), or a failing card.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ObstacleState {
    Clear,
    /// The obstacle is so new that it may only be the last job's memory, which is freed late.
    Recent,
    Lasting,
}

impl World {
    /// Adds a holder for a waiter that is given these choices. The caller must take the waiter out of the queue.
    pub(super) fn grant(&mut self, waiter: usize, taken: &[Choice]) {
        let waiter = &self.waiters[waiter];
        if !waiter.is_preemptible {
            self.served.insert(waiter.owner, self.now);
        }
        self.holders.push(WorldHolder {
            id: waiter.id,
            owner: waiter.owner,
            parts: taken.iter().map(|choice| (choice.gpu, choice.parts)).collect(),
            until: waiter.time_limit.map(|limit| self.now.saturating_add(limit)),
            since: StartedAt::LATEST,
            is_preemptible: waiter.is_preemptible,
            reclaimable_since: None,
            is_leaving: false,
            is_going_soon: false,
        });
    }
}
