//! The record of each submitted job: what was submitted, and what has become of it. It is the only source of the job's
//! state. docs/protocol.md gives the format.
//!
//! - While a job has a supervisor, only that writes the record (`own`). Its lifeline beside the record shows that it
//!   lives. The same holds for a backlog (`parking`).
//! - Otherwise a record changes only under its folder's lock (`folder`).
//! - A crash writes nothing. Readers find the supervisor gone, and `state` says what that makes of the job.

mod dependencies;
mod figures;
mod file;
mod folder;
mod origin;
mod own;
mod parking;
mod paths;
mod remains;
mod spec;
mod state;
mod store;
mod tidy;

pub use dependencies::{Dependencies, Readiness, Standing, in_order_of_dependency};
pub use folder::{Record, RecordFolder, RecordProblem};
pub use origin::{container, scheduler_job};
pub use own::OwnRecord;
pub use parking::BacklogLifeline;
pub use paths::{OpenLog, owners_of};
pub use spec::{Bytes, JobEnvironment, JobSpec, Parking, PoolPlace};
pub use state::{CommandProcess, JobProgress, JobState};
pub use store::{FolderLocks, Listing, Records, is_record_folder, users_with_records};
