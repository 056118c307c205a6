//! Submitted jobs: `run` in the background, with retries.
//!
//! A `supervisor` process stays with a job, and keeps its record. It makes `one_try` at a time, and `verdict` says what
//! follows from each. A job that is deep in the queue, or follows others, waits in a `backlog` instead. `start` chooses
//! between the two. `again` serves a job that has a record already, and `on_end` runs the user's line at a job's end.
//! `older` is for the jobs of 0.2, which have no record.

pub mod again;
pub mod backlog;
pub mod older;
pub mod on_end;
mod one_try;
mod start;
mod supervisor;
mod verdict;

pub use start::{BatchJob, start, supervise_woken};

/// The name of a supervisor, and of a backlog. Older releases know that it is no part of a job.
const NAME: &std::ffi::CStr = c"gpulock-submit";
