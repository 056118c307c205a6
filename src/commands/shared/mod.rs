//! What several subcommands need.

pub mod ending;
pub mod launchers;
pub mod live_jobs;
pub mod saved_variables;
