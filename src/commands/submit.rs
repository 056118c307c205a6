//! `gpulock submit`: opens the log, hands the job to a supervisor, and prints its id.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Result, anyhow};

use super::run;
use super::shared::launchers;
use crate::batch::{self, BatchJob};
use crate::cli::SubmitArgs;
use crate::config::{Config, Flags};
use crate::ledger::{Id, JobKey, Ledger};
use crate::reserve::{Request, environment};
use crate::sys::systemd;
use crate::text;

pub fn submit(flags: Flags, args: &SubmitArgs) -> Result<()> {
    let config = Config::load(flags)?;
    let id = Id::new()?;
    let ledger = Ledger::create(config.lock_folder())?;
    let path = args.log.clone().unwrap_or_else(|| PathBuf::from(format!("gpulock-{id}.log")));
    let is_new = path.symlink_metadata().is_err();
    let log = File::options().append(true).create(true).open(&path).map_err(|error| {
        anyhow!(
            "cannot open the log {}: {error}\nName another with --log, or --log /dev/null for none.",
            text::show_path(&path)
        )
    })?;
    let job = BatchJob {
        id,
        request: Request::from(&args.run.request),
        retries: args.retries,
        log,
        launch: &|submitted| run::launch(config.flags.clone(), &args.run, Some(submitted)),
    };
    if let Err(error) = batch::start(&config, &ledger, job) {
        if is_new {
            let _ = fs::remove_file(&path);
        }
        return Err(error);
    }
    text::print(&format!("{id}\n"))?;
    if !config.flags.quiet {
        launchers::warn(&args.run);
        let _ = warn_if_nested(&ledger, id);
        warn_if_in_a_service(id);
    }
    Ok(())
}

/// Warns if systemd will kill the job with the service that submitted it. Detaching does not leave the cgroup.
fn warn_if_in_a_service(id: Id) {
    if let Some(service) = systemd::service_that_ends_its_processes() {
        text::say(&format!(
            "job {id} will be killed when the service {service} ends\n\
             Have the service wait for it with `gpulock wait`, or use `gpulock run` there. Or move the job out:\n\
             systemd-run --user --scope gpulock submit ...\n{}",
            systemd::LINGER_ADVICE
        ));
    }
}

/// Warns if the new job is nested in another. A job that submits its successor does not expect both to end together.
fn warn_if_nested(ledger: &Ledger, id: Id) -> Result<()> {
    let outer = environment::inherited_ids();
    if !outer.is_empty()
        && let Some(job) =
            ledger.holders()?.iter().find(|holder| outer.iter().any(|id| holder.key() == JobKey::ours(*id)))
    {
        text::say(&format!(
            "job {id} is part of job {}, and ends if that is ended\n\
             To queue one by itself: env -u GPULOCK_ID -u GPULOCK_PARENTS -u CUDA_VISIBLE_DEVICES gpulock submit",
            job.id
        ));
    }
    Ok(())
}
