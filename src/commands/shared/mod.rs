//! What several subcommands need.

pub mod ending;
pub mod job_names;
pub mod launchers;
pub mod live_jobs;
pub mod saved_variables;
pub mod services;
pub mod set_aside;
