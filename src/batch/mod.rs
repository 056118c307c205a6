//! Submitted jobs: `run` in the background, with retries.
//!
//! A `supervisor` process stays with each job, and keeps its record. It makes `one_try` at a time, and `verdict` says
//! what follows from each. `again` starts a supervisor for a job that has a record already. `older` is for the jobs of
//! 0.2, which have none.

pub mod again;
pub mod older;
mod one_try;
mod supervisor;
mod verdict;

pub use supervisor::{BatchJob, start};
