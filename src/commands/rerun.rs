//! `gpulock rerun` and `gpulock resume`: queue recorded jobs again.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::setup;
use super::shared::{job_names, services};
use super::submit::after::After;
use super::submit::log;
use crate::batch::again::{self, Again, Parker};
use crate::batch::backlog::UNPARKED;
use crate::cli::RerunArgs;
use crate::config::{Config, Flags};
use crate::ledger::{DRIVER_STEP, Id};
use crate::record::{self, Dependencies, FolderLocks, JobState, Listing, Readiness, Record, Records};
use crate::{exit, sys, text};

const NEXT: &str = "--next";

pub fn rerun(config: &Config, args: &RerunArgs) -> Result<u8> {
    let records = Records::open(config)?;
    let locks = records.lock()?;
    let after = After::find(&records, &args.pipeline)?;
    let options: Vec<_> = args.typed.0.iter().cloned().chain(after.options()).collect();
    let is_moved = |job: &Record| job.progress.state == JobState::Waiting && options == [NEXT] && args.log.is_none();
    let (mut jobs, left_out) = if args.failed {
        runnable(records.all()?, |record| record.progress.state.has_failed())
    } else {
        let jobs = job_names::find_records(&records, &args.ids)?;
        for job in jobs.iter().filter(|job| !is_moved(job)) {
            let checked = check_does_not_wait(job)
                .and_then(|()| again::check_is_over(job))
                .and_then(|()| job.check_can_run_here());
            checked.map_err(|error| if jobs.len() > 1 { anyhow!("{error}\nNothing was queued.") } else { error })?;
        }
        (jobs, 0)
    };
    let moved: Vec<_> = jobs.extract_if(.., |job| is_moved(job)).collect();
    let named: HashSet<_> = jobs.iter().map(|job| job.spec.id).collect();
    if let Some(id) = records.find_upstream(&after.ids(), &named) {
        bail!(
            "job {id} would then follow itself, in a circle of jobs\nNothing was queued. `gpulock jobs ID` shows what a job follows."
        );
    }
    for job in &mut jobs {
        // This is only for their order. Their records change when they are queued.
        job.spec.after = after.success.clone().unwrap_or(std::mem::take(&mut job.spec.after));
        job.spec.after_any = after.any_end.clone().unwrap_or(std::mem::take(&mut job.spec.after_any));
    }
    jobs.extend(skipped_for(&named, records.all()?.records));
    records.check_room_for(jobs.iter().filter(|job| job.progress.state.has_ended()).count())?;

    for job in &moved {
        move_to_front(job)?;
        text::print(&format!("{}\n", job.spec.id))?;
    }
    for job in jobs.iter().filter(|job| options == [NEXT] && job.progress.state == JobState::Ok && !config.flags.quiet)
    {
        text::say(&format!("job {} had already succeeded, and runs again", job.spec.id));
    }
    let mut statuses = Vec::new();
    for job in record::in_order_of_dependency(jobs) {
        if named.contains(&job.spec.id) {
            let log = args.log.as_ref().map(|log| log::full_path(&log::with_id(log, job.spec.id))).transpose()?;
            let log = log.map(|log| [OsString::from("--log"), log.into()].join("=".as_ref()));
            statuses.push(queue(&job, Again::Rerun, &[&options[..], log.as_slice()].concat(), &locks)?);
        } else if !matches!(Dependencies::new(&records).readiness(&job.spec), Readiness::SkippedFor(_)) {
            statuses.push(match job.check_can_run_here() {
                Ok(()) => queue(&job, Again::Rerun, &[], &locks)?,
                Err(error) => exit::report(error),
            });
        }
    }
    let status = conclude(config, &statuses, "rerun ...");
    Ok(if status == exit::OK && left_out > 0 { exit::FAILED } else { status })
}

fn check_does_not_wait(job: &Record) -> Result<()> {
    let id = job.spec.id;
    ensure!(
        job.progress.state != JobState::Waiting,
        "job {id} still waits or runs\n\
         To change it, first: gpulock cancel {id}. To only move it forward: gpulock rerun --next {id}"
    );
    Ok(())
}

/// The jobs among `all` that were skipped and follow one of these, at any remove. They stay in their order.
fn skipped_for(named: &HashSet<Id>, mut all: Vec<Record>) -> Vec<Record> {
    all.retain(|job| job.progress.state == JobState::Skipped && !named.contains(&job.spec.id));
    let mut followers: HashMap<Id, Vec<Id>> = HashMap::new();
    for job in &all {
        for id in &job.spec.after {
            followers.entry(*id).or_default().push(job.spec.id);
        }
    }
    let mut found = HashSet::new();
    let mut next: Vec<_> = named.iter().copied().collect();
    while let Some(id) = next.pop() {
        next.extend(followers.remove(&id).unwrap_or_default().into_iter().filter(|id| found.insert(*id)));
    }
    all.retain(|job| found.contains(&job.spec.id));
    all
}

/// Puts a waiting job before its user's others, and waits briefly until its label says so.
fn move_to_front(job: &Record) -> Result<()> {
    let (id, asked_at) = (job.spec.id, sys::uptime());
    ensure!(job.folder.mark_moved(id), "job {id} no longer waits\n`gpulock jobs {id}` says what has become of it.");
    let ledger = job.ledger()?;
    let deadline = Instant::now() + DRIVER_STEP;
    let is_in_queue = |job: Record| job.progress.state == JobState::Waiting && !job.is_following();
    while Instant::now() < deadline && job.read_again().is_ok_and(is_in_queue) {
        if ledger.ticket_label(job.key()).is_some_and(|label| label.next_since() >= Some(asked_at)) {
            break;
        }
        if let Some(ticket) = ledger.ticket_of(job.key())? {
            ticket.ring();
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

pub fn resume(flags: Flags, all_users: bool) -> Result<u8> {
    if all_users {
        return setup::resume_for_every_user(&Config::load_for_host(flags)?).map(|()| exit::OK);
    }
    let config = Config::load(flags)?;
    let records = Records::open(&config)?;
    let locks = records.lock()?;
    // A job that cannot run here is no fault of `resume`, which is safe to repeat from anywhere.
    let (mut jobs, _) = runnable(records.all()?, Record::is_resumable);
    jobs.sort_by_key(|job| job.progress.queued);
    let mut parker = Parker::new(&config);
    let mut statuses = Vec::new();
    let mut queued = 0;
    for job in &jobs {
        let status = if queued >= UNPARKED && parker.resume(job).unwrap_or(false) {
            text::print(&format!("{}\n", job.spec.id))?;
            exit::OK
        } else {
            let next = job.folder.marks(job.spec.id).moved_at.map(|_| NEXT.into());
            queue(job, Again::Resume, next.as_slice(), &locks)?
        };
        queued += usize::from(status == exit::OK);
        statuses.push(status);
    }
    Ok(conclude(&config, &statuses, "resume"))
}

/// The jobs that are wanted and can run, and how many cannot. It names those, and the records that cannot be used.
fn runnable(listing: Listing, is_wanted: fn(&Record) -> bool) -> (Vec<Record>, usize) {
    for message in listing.problems.iter().map(|problem| &problem.message).chain(&listing.paused_elsewhere_hint()) {
        text::say(message);
    }
    let can_run = |job: &Record| job.check_can_run_here().inspect_err(|why| text::say(&why.to_string())).is_ok();
    let (jobs, left_out): (Vec<_>, Vec<_>) = listing.records.into_iter().filter(is_wanted).partition(can_run);
    (jobs, left_out.len())
}

/// Queues one job, and returns the exit status of that. A job that is refused stops no other.
fn queue(job: &Record, how: Again, options: &[OsString], locks: &FolderLocks) -> Result<u8> {
    let lock = locks.of(&job.folder).context("the records' folders have changed; try again")?;
    Ok(again::queue(job, how, options, lock).unwrap_or_else(exit::report))
}

/// Returns the status of the first refusal. `command` is how the jobs were queued.
fn conclude(config: &Config, statuses: &[u8], command: &str) -> u8 {
    if statuses.contains(&exit::OK) && !config.flags.quiet {
        services::warn_if_jobs_end_with_it("these jobs", command);
    }
    statuses.iter().copied().find(|status| *status != exit::OK).unwrap_or(exit::OK)
}
