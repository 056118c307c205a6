//! Who goes next, on which GPUs. Everything here is a pure function of a [`World`], so every process that
//! sees the same world makes the same plan. docs/reference.md gives the rules.

mod booked;
mod cap;
mod choose;
mod estimate;
mod gpu;
mod next;
mod order;
mod plan;
mod preempt;
#[cfg(test)]
mod tests;
mod world;

pub use booked::WorldBooking;
pub use cap::takes_cap_from;
pub use choose::choose;
pub use estimate::{start_of, starts};
pub use next::{TurnHolder, trade_turns};
pub use order::serving_order;
pub use plan::{Verdict, WaitVerdict, plan};
pub use world::{Choice, ObstacleState, StartedAt, World, WorldHolder, WorldWaiter};
