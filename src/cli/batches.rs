//! The arguments of the commands for jobs in the background. The doc comments here are the help.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueHint};

use super::RunArgs;
use crate::ledger::Id;
use crate::units;

#[derive(Args)]
pub struct SubmitArgs {
    /// Append the job's output to this file [default: gpulock-ID.log]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub log: Option<PathBuf>,

    /// Queue a command that fails again, up to this many times
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true,
          value_parser = |text: &str| text.trim().parse::<u32>().context("give a whole number, like 2"))]
    pub retries: u32,

    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
pub struct WaitArgs {
    /// Ids that submit printed
    #[arg(value_name = "ID", required_unless_present = "mine")]
    pub ids: Vec<Id>,

    /// All your submitted jobs, and any that failed and have not been waited for
    #[arg(long, conflicts_with = "ids")]
    pub mine: bool,

    /// Exit 75 after waiting this long
    #[arg(short = 'w', long, value_name = "DUR", value_parser = units::duration, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub struct CancelArgs {
    /// An id, or a pid as status shows it
    #[arg(value_name = "JOB", required_unless_present = "mine", value_parser = JobName::parse)]
    pub jobs: Vec<JobName>,

    /// All your jobs and holds
    #[arg(long, conflicts_with = "jobs")]
    pub mine: bool,

    /// Only those that still wait
    #[arg(long)]
    pub waiting: bool,
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub struct ExtendArgs {
    /// An id, or a pid as status shows it [default: GPULOCK_ID]
    #[arg(value_name = "JOB", value_parser = JobName::parse)]
    pub job: Option<JobName>,

    /// How much to add (30m, 2h)
    #[arg(value_name = "DUR", value_parser = MoreTime::parse, allow_negative_numbers = true)]
    pub more: MoreTime,
}

/// The duration that `extend` is given.
#[derive(Clone, Copy)]
pub struct MoreTime {
    pub time: Duration,
    /// The same word read as a job's name, if it can be. A bare number could be seconds or a pid.
    pub as_job: Option<JobName>,
}

impl MoreTime {
    fn parse(text: &str) -> Result<MoreTime> {
        let as_job = JobName::parse(text).ok();
        match (units::limit(text), as_job) {
            (Err(_), Some(JobName::Id(id))) => bail!("that is a job's id; add the duration: gpulock extend {id} 2h"),
            (time, _) => Ok(MoreTime { time: time?, as_job }),
        }
    }
}

/// How a user names a job on the command line.
#[derive(Clone, Copy)]
pub enum JobName {
    Id(Id),
    Pid(i32),
}

impl JobName {
    fn parse(text: &str) -> Result<JobName> {
        let name = text.parse().map(JobName::Id).or_else(|_| super::parse_pid(text).map(JobName::Pid));
        name.ok().context("give a job's id, which is 12 hex digits, or its pid; `gpulock status --mine` shows both")
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            JobName::Id(id) => id.fmt(f),
            JobName::Pid(pid) => pid.fmt(f),
        }
    }
}
