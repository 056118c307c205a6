//! The command line. The doc comments here are the help.

mod batches;
mod bookings;
mod help;
mod history;
#[cfg(test)]
mod manual;
mod parse;
mod request;
mod typed;
mod when;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};

use crate::config::Flags;
use crate::gpu::Source;
use crate::ledger::IdPrefix;
use crate::shell::Shell;
use crate::units;
pub use batches::{
    CancelArgs, ExtendArgs, IdList, JobsArgs, JobsFormat, LogsArgs, PipelineArgs, RerunArgs, SubmitArgs, TypedJob,
    WaitArgs,
};
pub use bookings::{BookArgs, DrainArgs};
pub use history::{HistoryArgs, HistoryFormat};
pub use parse::{Parsed, parse};
use request::RequestArgs;

/// Launch a program on a reserved GPU. With no command, show the status.
#[derive(Parser)]
#[command(name = "gpulock", version, args_override_self = true, max_term_width = 110)]
#[command(after_help = "Example:\n  gpulock run -- python train.py")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,

    #[command(flatten)]
    global: GlobalArgs,
}

#[derive(Args)]
struct GlobalArgs {
    /// The lock folder, which everyone must share [env: GPULOCK_DIR] [default: /run/lock/gpulock]
    #[arg(long, global = true, value_name = "PATH", value_hint = ValueHint::DirPath, help_heading = "Every command")]
    dir: Option<PathBuf>,

    /// Use N simulated GPUs and no driver [env: GPULOCK_SIMULATE]
    #[arg(long, global = true, value_name = "N", value_parser = Source::parse_count, help_heading = "Every command")]
    simulate: Option<usize>,

    /// Say nothing about waiting
    #[arg(short, long, global = true, help_heading = "Every command")]
    quiet: bool,
}

impl Cli {
    pub fn flags(&self) -> Flags {
        let GlobalArgs { dir, simulate, quiet } = &self.global;
        Flags { dir: dir.clone(), simulate: *simulate, quiet: *quiet }
    }
}

// In the order of the help, which `help.rs` divides into groups.
#[derive(Subcommand)]
pub enum Command {
    /// Reserve GPUs, then become COMMAND
    ///
    /// COMMAND has the same pid, terminal, signals and exit status. Every word from COMMAND on is the command's.
    /// gpulock writes nothing to standard output, and is silent unless it has to wait.
    ///
    /// The job is COMMAND, every process of its owner that carries its GPULOCK_ID or its descriptors, and all that
    /// descend from them. They keep the reservation after COMMAND has ended; it is then lingering. A run inside a
    /// reservation divides that reservation. As PID 1 of a container, gpulock stays, runs COMMAND as its child, and
    /// passes on signals and the exit status.
    Run(RunArgs),
    /// Show the GPUs, who has them, the queue and the bookings
    ///
    /// A GPU is free, reserved, shared, busy or unavailable. If the driver fails, the report says so and the exit
    /// status is still 0. In JSON, what is unknown is null.
    Status(StatusArgs),
    /// Queue COMMAND in the background, and print its id
    ///
    /// The job runs as with run, but detached from the terminal, and with its output in a log. submit returns once the
    /// job has its place, so a loop queues in order.
    /// The job keeps this directory and environment, and gets PYTHONUNBUFFERED=1 unless that is set. It has a record
    /// that only you can read, and that survives a reboot.
    Submit(SubmitArgs),
    /// List your submitted jobs, and how they ended
    ///
    /// A job is waiting, running, paused, ok, failed, time-limit, cancelled, interrupted or skipped. TIME is how long
    /// it has waited, or how long its last try has run. The record of an ended job is kept for 30 days.
    Jobs(JobsArgs),
    /// Print a submitted job's log
    Logs(LogsArgs),
    /// Wait for submitted jobs, and tell whether they failed
    ///
    /// It exits with the status of the first that failed. It waits through retries and preemptions. A job that was
    /// ended counts as 143 if its own status is 0. One that is paused or skipped, follows a paused job, or was
    /// interrupted with no other status, counts as 125.
    Wait(WaitArgs),
    /// Queue ended or paused jobs again, and print their ids
    ///
    /// Each runs under its old id, with the command, directory and environment that it was submitted with, and appends
    /// to its log. An option given here replaces the recorded one. The jobs that were skipped for it follow it again.
    /// With --next and no other option, it also moves a job that still waits.
    Rerun(RerunArgs),
    /// Queue what a reboot or a kill has stopped, and print the ids
    ///
    /// It queues your paused jobs in their old order, and the interrupted ones that are preemptible or have a retry
    /// left. It is safe to repeat.
    Resume {
        /// Have systemd do so for each user, as that user; the service of setup --resume runs this (as root)
        #[arg(long)]
        all_users: bool,
    },
    /// End jobs, running or not, or a booking or a drain
    ///
    /// A running job gets SIGTERM, and SIGKILL after the host's grace (30 s). Only its owner or root may cancel a job
    /// or a booking.
    Cancel(CancelArgs),
    /// Add to a job's time limit
    ///
    /// The sum may not pass the host's max_time_limit, nor run into a booking or a drain. Only its owner or root may
    /// extend a job.
    Extend(ExtendArgs),
    /// Show who had which GPU, and for how long
    History(HistoryArgs),
    /// Reserve GPUs for a process that already runs
    ///
    /// The hold lasts until the process ends or release is called. It prints the variables for the process to set. On
    /// failure, the shell formats print lines that empty CUDA_VISIBLE_DEVICES and make eval fail. The shell can then
    /// try again, on the pool that it had before.
    Hold(HoldArgs),
    /// End a hold or a lingering reservation
    ///
    /// After a hold, it prints shell lines that put the variables back as they were, even if the hold has expired or
    /// failed. Only the owner or root may release. A command that still runs needs --force.
    Release(ReleaseArgs),
    /// Keep GPUs for your jobs at a set time, and print the booking's id
    ///
    /// It takes only GPUs that are sure to be free by then. Otherwise it exits 75, and says what is in the way. Until
    /// the booking begins, others can use them for jobs that end in time, or are preemptible. While it lasts, your jobs
    /// take those GPUs first. It survives a reboot, and cancel ends it.
    Book(BookArgs),
    /// Empty GPUs for maintenance, and print the drain's id (as root)
    ///
    /// It ends only preemptible jobs. Until it begins, a job starts there only if it ends in time, or is preemptible.
    /// Requests wait, and keep their places. Root's own job can still start on a GPU that it names with --devices.
    /// A drain survives a reboot, and cancel ends it. gpulock 0.1 and 0.2 know nothing of it.
    Drain(DrainArgs),
    /// Check this host, and say how to fix what is wrong
    Doctor {
        /// Also reserve each free GPU in turn, and have CUDA confirm that it is the right one
        ///
        /// It also checks that a second request is kept out, and that the card is free afterwards. It exits 1 if a
        /// step fails, 75 if no GPU was free, and 125 on a simulated pool.
        #[arg(long)]
        test: bool,
    },
    /// Make the host's lock and history folders (as root)
    ///
    /// It makes the lock folder, a lockfile for each GPU and the history folder, all owned by root and open to
    /// everyone, and lists them in /etc/tmpfiles.d/gpulock.conf for the next boot. It does not disturb running jobs.
    /// Run it again when the GPUs change.
    Setup(SetupArgs),
    /// Report who is on a GPU that others have reserved (as root)
    ///
    /// It looks once, prints each such process, and tells its user on their terminal, once.
    Guard {
        /// End a process that was first seen at least this long ago
        ///
        /// It gets SIGTERM, and SIGKILL after the host's grace (30 s). In any doubt it is only reported: for example
        /// if it is older than the reservation, is root's, is in a container, or is beside a job that accepted outside
        /// use.
        #[arg(long, value_name = "DUR", value_parser = units::duration, allow_negative_numbers = true)]
        kill_after: Option<Duration>,
    },
    /// Print a shell's completions
    ///
    /// They also complete the command after run, and that command's arguments.
    Completions {
        /// The shell that is to read them
        #[arg(ignore_case = true, required_unless_present = "jobs")]
        shell: Option<CompletionShell>,

        /// Print your jobs' ids instead, as the completions offer them
        #[arg(long, conflicts_with = "shell")]
        jobs: bool,

        /// With --jobs, print your submitted jobs, even those that have ended
        #[arg(long, requires = "jobs")]
        submitted: bool,

        /// With --jobs, print your bookings too
        #[arg(long, requires = "jobs", conflicts_with = "submitted")]
        bookings: bool,
    },
}

#[derive(Args)]
pub struct RunArgs {
    /// Free the GPUs once what COMMAND left running has been off them this long
    #[arg(long, value_name = "DUR", default_value = "10m", value_parser = units::duration, allow_negative_numbers = true)]
    pub linger: Duration,

    /// Close the other GPUs' device nodes to COMMAND
    ///
    /// Its own GPUs are then named by UUID. This needs unprivileged user namespaces, not root. Where the host forbids
    /// them, gpulock fails and does not run the command.
    #[arg(long)]
    pub confine: bool,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,

    #[command(flatten)]
    pub request: RequestArgs,
}

#[derive(Args)]
pub struct HoldArgs {
    /// The process to reserve for; in a shell, $$
    ///
    /// It must be your own, unless you are root. In fish, give $fish_pid.
    #[arg(long, value_parser = parse_pid, allow_negative_numbers = true)]
    pub pid: i32,

    /// End the hold once the process has been off the GPUs this long
    #[arg(long, value_name = "DUR", value_parser = units::limit, allow_negative_numbers = true)]
    pub idle_limit: Option<Duration>,

    /// How to print the variables
    #[arg(long, default_value = "sh", ignore_case = true)]
    pub format: HoldFormat,

    #[command(flatten)]
    pub request: RequestArgs,
}

#[derive(Args)]
pub struct ReleaseArgs {
    /// The reservation [default: GPULOCK_ID]
    pub id: Option<IdPrefix>,

    /// End a running command too: SIGTERM, then SIGKILL after the host's grace (30 s)
    ///
    /// gpulock returns once the GPUs are free.
    #[arg(long)]
    pub force: bool,

    /// How to print the lines that restore the variables
    #[arg(long, default_value = "sh", ignore_case = true)]
    pub format: Shell,
}

#[derive(Args, Default)]
pub struct StatusArgs {
    /// What to print
    #[arg(long, default_value = "table", ignore_case = true, overrides_with = "json")]
    pub format: StatusFormat,

    /// The same as --format json
    #[arg(long)]
    pub json: bool,

    /// Only your own jobs and bookings, each with its id, and the drains
    #[arg(long)]
    pub mine: bool,

    /// Redraw every second; q or Ctrl-C ends it
    #[arg(long)]
    pub watch: bool,
}

#[derive(Args)]
pub struct SetupArgs {
    /// Also hide the GPUs from login shells until they reserve one
    ///
    /// A login shell of sh, csh or fish gets CUDA_VISIBLE_DEVICES=use-gpulock, unless it has that variable already or
    /// is in a scheduler's job.
    #[arg(long)]
    pub hide: bool,

    /// Also install a systemd timer that runs guard every minute, and only warns
    #[arg(long)]
    pub guard: bool,

    /// Also install a systemd service that runs resume at boot, for each user and as that user
    #[arg(long)]
    pub resume: bool,

    /// Only show what would be done; this needs no root
    #[arg(long)]
    pub print: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum HoldFormat {
    Sh,
    Csh,
    Fish,
    Json,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum StatusFormat {
    #[default]
    Table,
    Json,
    Prometheus,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum CompletionShell {
    Bash,
    Zsh,
    Fish,
}

fn parse_pid(text: &str) -> Result<i32> {
    let pid = text.trim().parse().ok().filter(|pid| *pid > 0);
    pid.context("not a process id; in a shell give $$, and in fish $fish_pid")
}
