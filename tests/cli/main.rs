//! gpulock from outside: the real binary, real processes and real locks, on a stand-in driver.
//!
//! Tests that need root or another program are ignored, and say what they need.
//! To run them too: `cargo test --test cli -- --include-ignored`.

mod busy;
mod cancel;
mod cards;
mod choosing;
mod dialects;
mod doctor;
mod endings;
mod exclusion;
mod extend;
mod fairness;
mod format;
mod full_folder;
mod guard;
mod history;
mod history_reports;
mod holds;
mod job_lists;
mod job_states;
mod jobs;
mod keeper;
mod launching;
mod logs;
mod lost_keeper;
mod messages;
mod namespaces;
mod nesting;
mod outages;
mod preemption;
mod queue;
mod records;
mod released;
mod requests;
mod rerun;
mod resume;
mod rollout;
mod rules;
mod self_test;
mod settings;
mod shares;
mod short_ids;
mod shortages;
mod status;
mod strangers;
mod stuck;
mod submit;
mod support;
mod terminals;
mod touch;
mod untrusted;
mod users;
mod wait;
