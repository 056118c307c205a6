//! Submitted jobs: `run` in the background, with retries.
//!
//! A `supervisor` process stays with each job through all its tries. It leaves the last exit status in `results`, and
//! `status` finds it there for `wait`. The job's lifeline is in the lock folder, so its code is in
//! `ledger/submissions.rs`.

mod results;
pub mod status;
mod supervisor;

pub use supervisor::{BatchJob, start};
