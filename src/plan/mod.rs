//! Who goes next, on which GPUs, and why the others wait. `status`, waiters and keepers all ask here.
//!
//! Nothing here takes a lock, rings a process or asks the driver. `observe` reads the lock folder, `translate` turns
//! that into plain data for the `planner`, and `reason` puts a verdict into words.
//! `bookings` brings in the GPUs that are set aside.

mod bookings;
mod observe;
pub mod planner;
pub mod reason;
mod translate;

pub use observe::Observation;
pub use translate::Plan;
