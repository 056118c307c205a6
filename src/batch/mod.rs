//! Submitted jobs: `run` in the background, with retries.
//!
//! A `supervisor` process stays with each job through all its tries. It leaves the last status in `results`, and
//! `status` finds that for `wait`. The job's lifeline is in the lock folder, and so is in `ledger/submissions.rs`.

mod results;
pub mod status;
mod supervisor;

pub use supervisor::{BatchJob, start};
