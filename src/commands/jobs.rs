//! `gpulock jobs`: lists the user's submitted jobs, or deletes the records of those that have ended.

use std::cell::LazyCell;

use anyhow::{Result, bail};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::shared::job_names;
use crate::cli::{JobsArgs, JobsFormat};
use crate::config::Config;
use crate::gpu::MeasuredUse;
use crate::ledger::{IdPrefix, Ledger, Reservation};
use crate::record::{Dependencies, JobState, Record, Records};
use crate::report::{Screen, jobs};
use crate::text;

pub fn jobs(config: &Config, args: &JobsArgs) -> Result<()> {
    let records = Records::open(config)?;
    if args.clear {
        return clear(config, &records, &args.ids);
    }
    let mut found =
        if args.ids.is_empty() { list(config, &records)? } else { job_names::find_records(&records, &args.ids)? };
    Dependencies::explain(&records, &mut found);
    let hints = if config.flags.quiet { Vec::new() } else { jobs::resume_hints(&found) };
    if args.failed {
        found.retain(|job| job.progress.state.has_failed());
    }

    let reservations = LazyCell::new(|| Ledger::open(config.lock_folder()).and_then(|ledger| ledger.reservations()));
    let figures_of = &|job: &Record| match job.progress.state {
        JobState::Running => figures_so_far(job, reservations.as_deref().ok()?),
        _ => job.progress.started.and_then(|_| job.figures()),
    };
    let is_json = args.json || args.format == JobsFormat::Json;
    let shown = if is_json {
        jobs::json(&found, figures_of)?
    } else if !args.ids.is_empty() {
        jobs::details(&found, figures_of, &TimeZone::system())
    } else if found.is_empty() {
        format!("You have no submitted job{}.\n", if args.failed { " that failed" } else { "" })
    } else {
        let screen = Screen::of_stdout_if_known();
        jobs::table(&found, figures_of, Timestamp::now(), screen, !args.failed) + &jobs::counts(&found, screen)
    };
    text::print(&shown)?;
    for hint in hints {
        text::say(&hint);
    }
    Ok(())
}

fn figures_so_far(job: &Record, reservations: &[Reservation]) -> Option<Vec<MeasuredUse>> {
    let reservation = reservations.iter().find(|reservation| reservation.holder.key() == job.key())?;
    Some(reservation.measurements()?.gpus.clone())
}

/// Every job of this pool. It names the records that cannot be used.
fn list(config: &Config, records: &Records) -> Result<Vec<Record>> {
    if let Ok(ledger) = Ledger::open(config.lock_folder()) {
        for folder in &records.folders {
            let _ = folder.tidy_if_due(&ledger);
        }
    }
    let listing = records.all()?;
    for problem in &listing.problems {
        text::say(&problem.message);
    }
    if let Some(hint) = listing.all_elsewhere_hint().or(listing.paused_elsewhere_hint()).filter(|_| !config.flags.quiet)
    {
        text::say(&hint);
    }
    Ok(listing.records)
}

fn clear(config: &Config, records: &Records, named: &[IdPrefix]) -> Result<()> {
    let known = records.ids()?;
    let find = |prefix: &IdPrefix| prefix.find(known.iter().copied())?.ok_or_else(|| job_names::no_such_id(*prefix));
    let ids = named.iter().map(find).collect::<Result<Vec<_>>>()?;
    let count = records.clear(&Ledger::open(config.lock_folder())?, &ids)?;
    if let Some(id) = records.ids()?.into_iter().find(|id| ids.contains(id)) {
        records.get(id)?;
        let follows_it = |job: &Record| job.progress.follows && job.spec.dependencies().any(|other| other == id);
        if let Some(follower) = records.unfinished()?.records.into_iter().find(follows_it).map(|job| job.spec.id) {
            bail!(
                "job {id} is kept, as job {follower} still follows it\n\
                 Wait for that, or first: gpulock cancel {follower}"
            );
        }
        bail!("job {id} is kept, as it waits, runs or can be resumed\nFirst: gpulock cancel {id}");
    }
    if !config.flags.quiet {
        text::say(&format!("deleted {}; the logs stay", text::count(count, "record")));
    }
    Ok(())
}
