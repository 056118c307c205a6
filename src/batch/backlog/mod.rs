//! A *backlog* is one process that looks after many *parked* jobs, which have only their records.
//!
//! A job is parked while it follows other jobs, or is so deep in the queue that no plan could serve it. The backlog
//! *wakes* it in time: it starts the job's supervisor, which then takes the job's old place in the queue. That
//! supervisor inherits the backlog's cgroup, limits and the like. So each set of surroundings has its own backlog.
//!
//! - `handover` is how a job gets there, and `process` is the backlog's loop.
//! - `followers` watches the jobs that others follow, and `decisions` acts on their ends and on cancels.
//! - `line` says which job needs a ticket, given those that `tickets` has read.
//! - `due` has that job woken, and `waking` starts its supervisor.

mod decisions;
mod due;
mod followers;
mod handover;
mod line;
mod process;
mod tickets;
mod waking;

pub use handover::{Handover, is_queue_deep};
pub use line::{UNPARKED, parking_of};
pub use waking::Waking;
