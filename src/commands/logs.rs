//! `gpulock logs`: prints a submitted job's log as it is, and can follow it.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use super::shared::job_names;
use crate::cli::LogsArgs;
use crate::config::Config;
use crate::record::{JobState, Record, Records};
use crate::report::jobs::resume_hints;
use crate::sys::procfs;
use crate::text;

/// How often a log is read while it is followed. Events for a file do not work on every filesystem.
const POLL: Duration = Duration::from_millis(200);

pub fn logs(config: &Config, args: &LogsArgs) -> Result<()> {
    let records = Records::open(config)?;
    let found = match args.id {
        Some(id) => job_names::find_records(&records, &[id])?.pop(),
        None => records.all()?.records.pop(),
    };
    let mut job = found.context("there is no record of a submitted job\nOnly a job of `gpulock submit` has a log.")?;
    let mut log = open_log(&job)?;
    // The job's state is read before the log, so that the last lines are not missed.
    while copy_rest(&mut log)? && args.follow && job.progress.state.is_active() {
        if job.ends_by(Some(Instant::now() + POLL))? {
            job = job.read_again()?;
        }
    }
    if args.follow && job.progress.state == JobState::Paused && !config.flags.quiet {
        text::say(&format!("job {} is paused\n{}", job.spec.id, resume_hints([&job]).concat()));
    }
    Ok(())
}

fn open_log(job: &Record) -> Result<File> {
    let (id, path) = (job.spec.id, job.spec.log.as_path());
    let shown = text::show_path(path);
    let log = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).map_err(|error| {
        anyhow!("cannot open the log of job {id}, {shown}: {error}\nIt may have been moved or deleted.")
    })?;
    let metadata = log.metadata()?;
    ensure!(metadata.is_file(), "job {id} logs to {shown}, which keeps nothing\nGive a file to --log next time.");
    // Copying a file onto its own end would fill the disk.
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?).metadata()?;
    ensure!(
        procfs::file_id(&output) != procfs::file_id(&metadata),
        "the log of job {id}, {shown}, is also this command's output\nSend the output somewhere else."
    );
    Ok(log)
}

/// Prints what is new in the log. Returns false if our reader has gone.
fn copy_rest(log: &mut File) -> Result<bool> {
    if log.metadata()?.len() < log.stream_position()? {
        // Someone has emptied it.
        log.rewind()?;
    }
    let mut out = io::stdout().lock();
    match io::copy(log, &mut out).and_then(|_| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        copied => copied.map(|()| true).context("cannot copy the log to standard output"),
    }
}
