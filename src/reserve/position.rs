//! Where a waiter stands in the whole queue, for its messages. An attempt reads only the tickets that could start.

use std::time::Duration;

use anyhow::Result;

use super::scope::Scope;
use super::waiter::Waiter;
use crate::booking::Calendar;
use crate::ledger::{Obstacle, QueueEntry, Reservation};
use crate::plan::{Observation, planner};
use crate::sys;

/// The longest queue in which each new waiter reads every ticket, only to tell its place.
pub const MAX_COUNTED: usize = 20;
/// The longest queue in which a waiter estimates its start.
pub const MAX_ESTIMATED: usize = 100;
/// The processor time that an estimate may take. Anyone can forge claims, and the waiter heeds no signal meanwhile.
const ESTIMATE_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Position {
    pub ahead: usize,
    /// When the waiter starts, as uptime, if every job runs to its time limit. None if that is not known.
    pub starts: Option<Duration>,
}

impl Position {
    pub fn read(scope: &Scope, waiter: &Waiter, wants_estimate: bool) -> Result<Position> {
        let ledger = &scope.ledger;
        let mut places = scope.places()?;
        places.retain(|place| place.id != waiter.place.id);
        let mut entries = ledger.queue_entries(&places)?;
        let is_rival = |entry: &QueueEntry| entry.place.parent == scope.parent_id() && entry.key() != waiter.key();
        entries.extend(ledger.parked_entries()?.into_iter().filter(is_rival));
        entries.sort_by(|a, b| a.place.cmp(&b.place));
        entries.dedup_by_key(|entry| entry.key());
        let others = entries.len();
        entries.insert(entries.partition_point(|entry| entry.place < waiter.place), waiter.published_entry());
        let calendar = Calendar::read(&scope.settings)?.into();
        let mut seen = Observation::of(ledger, scope.parent.as_ref(), entries, ledger.reservations()?, calendar);

        let estimates = wants_estimate && others <= MAX_ESTIMATED && may_have_estimate(&seen);
        // A nested run's parent has the locks itself.
        if estimates && scope.parent.is_none() {
            note_plain_flocks(scope, waiter, &mut seen);
        }
        let plan = seen.plan();
        let Some(me) = plan.find(waiter.key()) else { return Ok(Position { ahead: 0, starts: None }) };
        let ahead = planner::serving_order(&plan.world).iter().position(|at| *at == me).unwrap_or(0);
        let until = sys::cpu_time() + ESTIMATE_TIME;
        let starts = if estimates { planner::start_of(&plan.world, me, || sys::cpu_time() < until) } else { None };
        // A request for a further GPU does not outlive the job that makes it.
        let own_jobs = plan.world.holders.iter().filter(|holder| plan.world.waiters[me].is_asked_by(holder));
        let own_end = own_jobs.filter_map(|holder| holder.until).min().unwrap_or(Duration::MAX);
        Ok(Position { ahead, starts: starts.filter(|starts| *starts < own_end) })
    }
}

/// Whether any holder or booking is known to end. If none is, there can be no estimate.
pub fn may_have_estimate(seen: &Observation) -> bool {
    let has_limit = |holder: &Reservation| holder.label.as_ref().is_some_and(|label| label.until.is_some());
    seen.reservations.iter().any(|holder| has_limit(holder) || holder.gives_way())
        || seen.calendar.bookings.iter().any(|booking| booking.until.is_some())
}

/// A new waiter has not yet tested the locks of idle GPUs, and must not promise a start on a locked one.
fn note_plain_flocks(scope: &Scope, waiter: &Waiter, seen: &mut Observation) {
    let want = &waiter.label.want;
    let idle: Vec<_> = want.gpus.iter().filter(|gpu| seen.taken(gpu) == 0).collect();
    for (gpu, pid) in scope.ledger.locked_gpus(&idle) {
        seen.note_obstacle(&Obstacle::locked(&gpu, pid, Duration::ZERO), want.rule);
    }
}
