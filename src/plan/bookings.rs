//! Takes bookings from calendar time into a plan, whose times are uptime.
//!
//! That is done anew for each plan. So after a step of the clock or a suspend, the next plan is right.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::planner::{Choice, Verdict, World, WorldBooking, WorldWaiter};
use super::{Observation, Plan};
use crate::booking::{Booking, Calendar};
use crate::config::Config;
use crate::gpu::Uuid;
use crate::ledger::{Reservation, compat};
use crate::sys;

/// Each GPU's bookings, for [`World::bookings`]. `now` and `clock` are one moment, as uptime and as time of day.
pub(super) fn for_world(calendar: &Calendar, gpus: &[Uuid], now: Duration, clock: Timestamp) -> Vec<Vec<WorldBooking>> {
    if calendar.bookings.is_empty() {
        return Vec::new();
    }
    let in_uptime = |(index, booking): (usize, &Booking)| WorldBooking {
        index,
        user: booking.user(),
        is_of_our_root: booking.owner == 0,
        from: now.saturating_add(booking.begins_in(clock)),
        until: booking.ends_in(clock).map(|left| now.saturating_add(left)),
    };
    let on = |gpu: &Uuid| {
        let covering = calendar.bookings.iter().enumerate().filter(|(_, booking)| booking.covers(gpu));
        let mut bookings: Vec<_> = covering.map(in_uptime).collect();
        bookings.sort_by_key(|booking| (booking.from, booking.user));
        bookings
    };
    gpus.iter().map(on).collect()
}

// In this file, `me` is a waiter's index in the plan's world.
impl Plan {
    /// The GPUs that a waiter wants, and that pass the test.
    fn gpus_where(&self, me: usize, test: impl Fn(&WorldWaiter, usize) -> bool) -> Vec<Uuid> {
        let waiter = &self.world.waiters[me];
        waiter.choices.iter().filter(|it| test(waiter, it.gpu)).map(|it| self.gpus[it.gpu].clone()).collect()
    }

    pub fn barred_gpus(&self, me: usize) -> Vec<Uuid> {
        self.gpus_where(me, |waiter, gpu| self.world.bar(waiter, gpu).is_some())
    }

    /// The GPUs that a drain keeps from a waiter now.
    pub fn drained_gpus(&self, me: usize) -> Vec<Uuid> {
        let world = &self.world;
        self.gpus_where(me, |waiter, gpu| world.bar(waiter, gpu).is_some_and(|it| it.is_drain_in_force(world.now)))
    }

    /// The GPUs for a waiter's [`compat::list_set_aside`]: those that it is barred from, and those booked for it.
    pub fn set_aside_gpus(&self, seen: &Observation, me: usize) -> Vec<Uuid> {
        let world = &self.world;
        if world.bookings.is_empty() {
            return Vec::new();
        }
        let mut gpus = self.gpus_where(me, |it, gpu| world.bar(it, gpu).is_some() || world.is_booked_for(it, gpu));
        // A job of 0.2 gives way only if its own plan shows that the waiter can then have its GPUs.
        let older: Vec<_> = seen.reservations.iter().filter(|job| compat::plans_its_own_preemption(job)).collect();
        for (waiter, verdict) in world.waiters.iter().zip(&self.verdicts).filter(|_| !older.is_empty()) {
            let Verdict::Wait(wait) = verdict else { continue };
            let is_victim =
                |job: &&Reservation| wait.preempts.iter().any(|at| world.holders[*at].key() == job.holder.key());
            if older.iter().any(is_victim) {
                let can_use = |choice: &&Choice| world.bar(waiter, choice.gpu).is_none();
                gpus.retain(|gpu| waiter.choices.iter().filter(can_use).all(|choice| self.gpus[choice.gpu] != *gpu));
            }
        }
        gpus
    }

    /// Whether a booking bars a waiter from any of these GPUs by now. `seen` is what this plan was made from.
    ///
    /// A job claims and then asks this. `book` writes its file and then reads the claims. So one sees the other.
    pub fn is_barred_by_now(&self, config: &Config, seen: &Observation, me: usize, chosen: &[Choice]) -> Result<bool> {
        let changed = seen.calendar.if_changed(config)?;
        let gpus: Vec<_> = chosen.iter().map(|choice| self.gpus[choice.gpu].clone()).collect();
        let now = sys::uptime();
        let bookings = for_world(changed.as_ref().unwrap_or(&seen.calendar), &gpus, now, Timestamp::now());
        let world = World { now, bookings, ..World::default() };
        Ok((0..gpus.len()).any(|gpu| world.bar(&self.world.waiters[me], gpu).is_some()))
    }
}
