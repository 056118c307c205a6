//! What bookings and drains mean to each waiter.
//!
//! A booking *bars* a waiter from a GPU if the job could still be there when the booking begins. To that waiter the GPU
//! then has a lasting obstacle. So a waiter that is left with too few GPUs holds nobody up, and still keeps its place.

use std::borrow::Cow;
use std::time::Duration;

use super::gpu::NEVER;
use super::{Choice, ObstacleState, World, WorldWaiter};

/// A booking's hold on one GPU.
#[derive(Clone, Copy, Debug)]
pub struct WorldBooking {
    /// Its index among the host's bookings.
    pub index: usize,
    /// None for a drain.
    pub user: Option<u32>,
    /// False for a drain of the host, as a user namespace sees it. The root there may be any user.
    pub is_of_our_root: bool,
    pub from: Duration,
    pub until: Option<Duration>,
}

impl WorldBooking {
    /// Whether the waiter's job must be off the GPU by the time that this begins.
    fn applies_to(&self, waiter: &WorldWaiter, now: Duration) -> bool {
        match self.user {
            Some(user) => user != waiter.owner && !waiter.is_preemptible,
            // A drain ends a preemptible job when it begins.
            None if waiter.is_preemptible => self.from <= now,
            None => !(self.is_of_our_root && waiter.owner == 0 && waiter.is_in_order),
        }
    }

    /// The longest job that ends in time.
    pub fn window(&self, now: Duration) -> Duration {
        self.from.saturating_sub(now)
    }

    pub fn is_drain_in_force(&self, now: Duration) -> bool {
        self.user.is_none() && self.from <= now
    }
}

impl World {
    /// A GPU's bookings that have not ended, as this waiter sees them. A waiter of an older release sees none.
    fn bookings_for(&self, waiter: &WorldWaiter, gpu: usize) -> impl Iterator<Item = &WorldBooking> {
        let all = self.bookings.get(gpu).filter(|_| waiter.knows_bookings).into_iter().flatten();
        all.filter(|booking| booking.until.is_none_or(|until| until > self.now))
    }

    /// The first booking that applies to the waiter on this GPU.
    fn next_booking(&self, waiter: &WorldWaiter, gpu: usize) -> Option<&WorldBooking> {
        self.bookings_for(waiter, gpu).find(|booking| booking.applies_to(waiter, self.now))
    }

    /// The booking that bars the waiter from this GPU now, if any.
    pub fn bar(&self, waiter: &WorldWaiter, gpu: usize) -> Option<&WorldBooking> {
        let limit = waiter.time_limit.unwrap_or(NEVER);
        self.next_booking(waiter, gpu).filter(|booking| booking.from <= self.now || limit > booking.window(self.now))
    }

    /// Whether the GPU is booked for the waiter's user now.
    pub fn is_booked_for(&self, waiter: &WorldWaiter, gpu: usize) -> bool {
        self.bookings_for(waiter, gpu).any(|booking| booking.user == Some(waiter.owner) && booking.from <= self.now)
    }

    /// The waiter, with the bookings worked into its choices.
    pub fn with_bookings<'a>(&self, waiter: &'a WorldWaiter) -> Cow<'a, WorldWaiter> {
        if self.bookings.is_empty() {
            return Cow::Borrowed(waiter);
        }
        // A set of GPUs goes by its links, and a list by its order.
        let may_fill_gap = waiter.count == 1 && !waiter.is_in_order;
        let adjusted = |choice: &Choice| Choice {
            obstacle: if self.bar(waiter, choice.gpu).is_some() { ObstacleState::Lasting } else { choice.obstacle },
            is_own_booking: self.is_booked_for(waiter, choice.gpu),
            fills_gap: may_fill_gap && self.next_booking(waiter, choice.gpu).is_some(),
            ..*choice
        };
        Cow::Owned(WorldWaiter { choices: waiter.choices.iter().map(adjusted).collect(), ..waiter.clone() })
    }

    /// The next time at which the bookings alone could change a plan: one begins or ends, or becomes too near for the
    /// time limit of a waiter that `has_kept_gpus`.
    pub(super) fn next_booking_event(&self, has_kept_gpus: impl Fn(usize) -> bool) -> Option<Duration> {
        let edges = self.bookings.iter().flatten().flat_map(|booking| [Some(booking.from), booking.until]).flatten();
        let keeping = (0..self.waiters.len()).filter(|at| has_kept_gpus(*at)).map(|at| &self.waiters[at]);
        let too_near = keeping.flat_map(|waiter| {
            waiter.choices.iter().filter_map(|choice| {
                let last_start = self.next_booking(waiter, choice.gpu)?.from.checked_sub(waiter.time_limit?)?;
                Some(last_start + Duration::from_nanos(1))
            })
        });
        edges.chain(too_near).filter(|time| *time > self.now).min()
    }
}
