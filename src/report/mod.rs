//! What people and monitors see: the history, and a snapshot of the host as a table, as JSON or as metrics.

mod bookings;
mod cells;
mod figures;
mod grid;
pub mod history;
pub mod jobs;
pub mod prometheus;
mod queue;
pub mod snapshot;
mod survey;
pub mod table;
#[cfg(test)]
mod tests;
mod waiters;

pub use grid::Screen;
pub use snapshot::Snapshot;
