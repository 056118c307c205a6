//! What people and monitors see: one snapshot, shown three ways, and the history.

mod cells;
mod grid;
pub mod history;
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
