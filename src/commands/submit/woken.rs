//! The `submit` that a backlog starts. It has the job's variables, and becomes the job's supervisor.

use std::path::Path;

use anyhow::Result;
use nix::sys::stat::{Mode, umask};

use super::{read_record, with_job};
use crate::batch::{self, backlog::Waking};
use crate::cli::SubmitArgs;
use crate::config::{Config, Flags};
use crate::record::{JobState, OwnRecord};
use crate::sys::fd;

pub(super) fn supervise(flags: Flags, args: &SubmitArgs, path: &Path) -> Result<()> {
    let waking = Waking::receive()?;
    let record = read_record(path)?;
    let mut own = OwnRecord::take_over(&record)?;
    fd::silence_standard_streams();

    let spec = &record.spec;
    umask(Mode::from_bits_truncate(spec.umask));
    let prepared = spec.enter_folder().and_then(|()| Ok((Config::load(flags)?, spec.reopen_log()?)));
    match prepared {
        Ok((config, log)) => {
            with_job(&config, args, spec, None, log.file, |job| batch::supervise_woken(&config, job, own, waking))
        }
        Err(error) => {
            let why = error.to_string().lines().next().unwrap_or_default().to_owned();
            own.progress.stop(JobState::Paused, Some(why));
            own.save()
        }
    }
}
