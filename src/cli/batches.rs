//! The arguments of the commands for jobs in the background. The doc comments here are the help.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum, ValueHint};

use super::typed::TypedOptions;
use super::{RequestArgs, RunArgs};
use crate::ledger::{Id, IdPrefix};
use crate::units;

#[derive(Args)]
pub struct SubmitArgs {
    #[command(flatten)]
    pub typed: TypedOptions,

    /// Append the job's output to this file; %j is the id, and %% is % [default: gpulock-%j.log]
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub log: Option<PathBuf>,

    /// Queue a command that fails again, up to this many times
    ///
    /// The first retry waits 0.1 s, and each next one twice as long, up to a minute.
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true, value_parser = parse_retries)]
    pub retries: u32,

    #[command(flatten)]
    pub pipeline: PipelineArgs,

    // The record of a job that is queued again, or woken. These three are no part of the interface.
    #[arg(long, hide = true)]
    pub wake: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub rerun: Option<PathBuf>,
    #[arg(long, hide = true)]
    pub resume: Option<PathBuf>,

    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Args)]
pub struct PipelineArgs {
    /// Start once these jobs of yours have succeeded; if one does not, this one is skipped
    ///
    /// Put commas between the ids, or repeat the option. none stands for no job. Until then, the job has no
    /// place in the queue.
    #[arg(long, value_name = "IDS", value_parser = IdList::parse)]
    pub after: Vec<IdList>,

    /// Start once these jobs of yours have ended, in any way
    #[arg(long, value_name = "IDS", value_parser = IdList::parse)]
    pub after_any: Vec<IdList>,

    /// A line for sh, run when the job has ended
    ///
    /// It gets GPULOCK_JOB, GPULOCK_STATE, GPULOCK_EXIT_STATUS and GPULOCK_LOG. It holds no GPU, writes to the job's
    /// log, and is ended after a minute. Without this option, submit takes the line from GPULOCK_ON_END.
    #[arg(long, value_name = "COMMAND")]
    pub on_end: Option<String>,
}

/// The value of `--after` or `--after-any`.
#[derive(Clone)]
pub struct IdList(pub Vec<IdPrefix>);

impl IdList {
    fn parse(text: &str) -> Result<IdList> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(IdList(Vec::new()));
        }
        let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        let ids = words.map(str::parse).collect::<Result<Vec<_>>>()?;
        // An empty variable is the usual sign of an earlier `submit` that failed.
        ensure!(!ids.is_empty(), "it is empty; give the ids that `gpulock submit` printed, or none");
        Ok(IdList(ids))
    }
}

#[derive(Args)]
pub struct JobsArgs {
    /// Show these jobs in full
    #[arg(value_name = "ID")]
    pub ids: Vec<IdPrefix>,

    /// Only those that ended in any state but ok and cancelled
    #[arg(long)]
    pub failed: bool,

    /// What to print
    #[arg(long, default_value = "table", ignore_case = true, overrides_with = "json")]
    pub format: JobsFormat,

    /// The same as --format json
    #[arg(long)]
    pub json: bool,

    /// Delete the records of your ended jobs, or of those named, but not their logs
    ///
    /// It keeps those that resume would queue, and those that a job still follows.
    #[arg(long, conflicts_with_all = ["failed", "format", "json"])]
    pub clear: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum JobsFormat {
    Table,
    Json,
}

#[derive(Args)]
pub struct LogsArgs {
    /// The job [default: your newest]
    pub id: Option<IdPrefix>,

    /// Go on printing through all its tries, until the job has ended
    #[arg(short, long)]
    pub follow: bool,
}

// The defaults of `run` do not apply. The recorded options do.
#[derive(Args)]
#[command(mut_args = |arg| if arg.get_action().takes_values() { arg.hide_default_value(true) } else { arg })]
pub struct RerunArgs {
    #[command(flatten)]
    pub typed: TypedOptions,

    /// Ids that submit printed
    #[arg(value_name = "ID", required_unless_present = "failed")]
    pub ids: Vec<IdPrefix>,

    /// All your jobs that jobs --failed lists
    #[arg(long, conflicts_with = "ids")]
    pub failed: bool,

    /// Append the output to this file from now on; %j is the id, and %% is %
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub log: Option<PathBuf>,

    #[command(flatten)]
    pub pipeline: PipelineArgs,

    // These are only checked here. They reach the job through `typed`.
    /// Queue a command that fails again, up to this many times
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = parse_retries)]
    retries: Option<u32>,

    #[command(flatten)]
    request: RequestArgs,
}

#[derive(Args)]
pub struct WaitArgs {
    /// An id that submit printed, or a pid as status shows it
    #[arg(value_name = "JOB", required_unless_present = "mine", value_parser = TypedJob::parse)]
    pub jobs: Vec<TypedJob>,

    /// All your submitted jobs, the paused ones, and any that failed and have not been waited for
    ///
    /// Inside a job that has GPUs, only those that this job submitted.
    #[arg(long, conflicts_with = "jobs")]
    pub mine: bool,

    /// Exit 75 after waiting this long
    #[arg(short = 'w', long, value_name = "DUR", value_parser = units::duration, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub struct CancelArgs {
    /// The id of a job, a booking or a drain, or a pid as status shows it
    #[arg(value_name = "JOB", required_unless_present = "mine", value_parser = TypedJob::parse)]
    pub jobs: Vec<TypedJob>,

    /// All your jobs and holds, but no booking or drain
    #[arg(long, conflicts_with = "jobs")]
    pub mine: bool,

    /// Only those that still wait, or are paused
    #[arg(long)]
    pub waiting: bool,
}

#[derive(Args)]
#[command(allow_missing_positional = true)]
pub struct ExtendArgs {
    /// An id, or a pid as status shows it [default: GPULOCK_ID]
    #[arg(value_name = "JOB", value_parser = TypedJob::parse)]
    pub job: Option<TypedJob>,

    /// How much to add (30m, 2h)
    #[arg(value_name = "DUR", value_parser = MoreTime::parse, allow_negative_numbers = true)]
    pub more: MoreTime,
}

/// The duration that `extend` is given.
#[derive(Clone, Copy)]
pub struct MoreTime {
    pub time: Duration,
    /// The same word read as a job's name, if it can be. A bare number could be seconds or a pid.
    pub as_job: Option<TypedJob>,
}

impl MoreTime {
    fn parse(text: &str) -> Result<MoreTime> {
        let as_job = TypedJob::parse(text).ok();
        match (units::limit(text), as_job) {
            (Err(_), Some(TypedJob { prefix: Some(id), pid: None })) => {
                bail!("that is a job's id; add the duration: gpulock extend {id} 2h")
            }
            (time, _) => Ok(MoreTime { time: time?, as_job }),
        }
    }
}

/// How a user names a job on the command line. A number could be a pid, or the start of an id.
#[derive(Clone, Copy)]
pub struct TypedJob {
    pub prefix: Option<IdPrefix>,
    pub pid: Option<i32>,
}

impl TypedJob {
    fn parse(text: &str) -> Result<TypedJob> {
        let prefix = text.parse::<IdPrefix>().ok();
        let pid = super::parse_pid(text).ok().filter(|_| prefix.and_then(IdPrefix::whole).is_none());
        ensure!(
            prefix.is_some() || pid.is_some(),
            "give a job's id, which is 12 hex digits, its first 4 or more, or the job's pid; `gpulock status --mine` \
             shows both"
        );
        Ok(TypedJob { prefix, pid })
    }

    pub fn whole_id(self) -> Option<Id> {
        self.prefix?.whole()
    }
}

fn parse_retries(text: &str) -> Result<u32> {
    text.trim().parse().context("give a whole number, like 2")
}
