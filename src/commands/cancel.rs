//! `gpulock cancel`: takes waiters out of the queue, tells keepers to end running jobs, and deletes bookings.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::shared::ending::{self, RecordFolders};
use super::shared::job_names::{JobName, KnownJobs};
use super::shared::live_jobs::{self, LiveJob, LiveState};
use crate::batch::{older, on_end};
use crate::booking::{BookingFolder, Calendar};
use crate::cli::{CancelArgs, TypedJob};
use crate::config::Config;
use crate::history::History;
use crate::job::JobTracker;
use crate::keeper;
use crate::ledger::{Cause, Holder, Id, IdPrefix, JobEvent, JobKey, Ledger, Order, SupervisorLine};
use crate::record::{JobProgress, JobState, Record, Records};
use crate::{sys, text};

/// A generous time for one flush to the disk.
const FLUSH_TIME: Duration = Duration::from_millis(50);

pub fn cancel(config: &Config, args: &CancelArgs) -> Result<()> {
    let ledger = Ledger::open(config.lock_folder())?;
    // Ask this first, because cancelling frees some inodes.
    let may_miss_some = args.mine && ledger.is_out_of_inodes();
    let chosen = choose(config, &ledger, args)?;
    // The jobs go first, or one of them could start on the GPUs that a drain gives back.
    let cancelled = cancel_jobs(config, &ledger, &chosen.jobs, args.waiting);
    for id in &chosen.bookings {
        BookingFolder::of(config).remove(*id)?;
        ledger.ring_host_queue();
    }
    cancelled?;
    ensure!(
        !may_miss_some,
        "the lock folder had no inodes left, so a `gpulock run` that waits for one was not found\n\
         All other jobs are cancelled. End any such run with Ctrl-C or kill(1)."
    );
    Ok(())
}

/// Cancels one of our own submitted jobs, unless it has ended.
pub fn cancel_own(config: &Config, id: Id) -> Result<()> {
    let ledger = Ledger::open(config.lock_folder())?;
    let mut jobs = live_jobs::list(&ledger, Records::open(config)?.get(id)?.as_slice())?;
    jobs.retain(|job| job.key == JobKey::ours(id));
    cancel_jobs(config, &ledger, &jobs, false)
}

struct Chosen {
    jobs: Vec<LiveJob>,
    bookings: Vec<Id>,
}

/// What the arguments name. Every name is checked here, before anything is changed.
fn choose(config: &Config, ledger: &Ledger, args: &CancelArgs) -> Result<Chosen> {
    // Without its record, a job can still be ended through the lock folder.
    let read_records = || Records::open(config).and_then(|records| Ok((records.unfinished()?.records, records.ids()?)));
    let (unfinished, recorded) =
        read_records().inspect_err(|error| text::say(&format!("{error:#}"))).unwrap_or_default();
    let mut all = live_jobs::list_for(ledger, &unfinished, &args.jobs)?;
    let calendar = if args.jobs.is_empty() || args.waiting { Calendar::default() } else { Calendar::read(config)? };
    let own_bookings: Vec<_> = calendar.keys().filter(|key| key.owner == sys::uid()).map(|key| key.id).collect();
    let known = KnownJobs { live: &all, usable: &own_bookings, unusable: &recorded };
    let names: Vec<_> = args.jobs.iter().map(|typed| known.resolve(*typed)).collect();
    all.extend(recorded_jobs_of_others(config, &all, names.iter().flatten()));
    let mut named = BTreeSet::new();
    let mut bookings = Vec::new();
    for (typed, name) in args.jobs.iter().zip(names) {
        match find_named(&all, &calendar, *typed, name) {
            Ok((jobs, booking)) => {
                named.extend(jobs);
                bookings.extend(booking);
            }
            Err(error) if args.jobs.len() > 1 => bail!("{error}\nNothing was cancelled."),
            Err(error) => return Err(error),
        }
    }
    all.retain(|job| named.contains(&job.key) || (args.mine && job.key.owner == sys::uid()));
    if args.waiting {
        all.retain(|job| !matches!(job.state, LiveState::Running | LiveState::RunningWithoutGpus));
    }
    Ok(Chosen { jobs: all, bookings })
}

/// The jobs and the booking that one argument names. `name` is what it is among the jobs and our own bookings.
///
/// A stranger can give a booking the id of a job, or the reverse. That hides neither from its owner or from root.
fn find_named(
    all: &[LiveJob],
    calendar: &Calendar,
    typed: TypedJob,
    name: Result<JobName>,
) -> Result<(Vec<JobKey>, Option<Id>)> {
    let id = match &name {
        Ok(JobName::Id(id)) => Some(*id),
        _ => None,
    };
    let jobs = name.and_then(|name| live_jobs::find(all, name)).map(|jobs| jobs.iter().map(|job| job.key).collect());
    // Another user's booking is found by a short id only if no job could be meant.
    let fits_no_job = |prefix: &IdPrefix| jobs.is_err() && !all.iter().any(|job| prefix.matches(job.key.id));
    let id = match typed.prefix.filter(fits_no_job) {
        Some(prefix) if id.is_none() && sys::uid() == 0 => prefix.find(calendar.keys().map(|key| key.id))?,
        _ => id,
    };
    match calendar.keys().find(|key| Some(key.id) == id) {
        Some(booking) if [0, booking.owner].contains(&sys::uid()) => Ok((jobs.unwrap_or_default(), Some(booking.id))),
        Some(JobKey { id, owner }) if jobs.is_err() => {
            bail!(
                "{id} is a booking or a drain, and belongs to {}\nOnly they, or root, can cancel it.",
                sys::user_name(owner)
            )
        }
        _ => Ok((jobs?, None)),
    }
}

/// For root: the jobs with these ids that only their owners' records show. A `known` job of that id may be forged.
///
/// The records themselves are left out. Root must not write them, nor signal the processes that they name.
fn recorded_jobs_of_others<'a>(
    config: &Config,
    known: &[LiveJob],
    names: impl Iterator<Item = &'a JobName>,
) -> Vec<LiveJob> {
    let others = LazyCell::new(|| Records::of_others(config));
    let ids = names.filter_map(|name| if let JobName::Id(id) = name { Some(*id) } else { None });
    let records = ids.flat_map(|id| others.iter().filter_map(move |records| records.get(id).ok().flatten()));
    let is_new = |record: &Record| !record.is_finished() && known.iter().all(|job| job.key != record.key());
    records.filter(is_new).map(|record| LiveJob::bare(record.key(), LiveState::Submitted)).collect()
}

/// With `spare_running`, a job that has started since it was chosen runs on, but is not tried again.
fn cancel_jobs(config: &Config, ledger: &Ledger, jobs: &[LiveJob], spare_running: bool) -> Result<()> {
    let cause = Cause::Cancelled { by: Some(sys::uid()) };
    cancel_in_records(config, jobs, cause, Record::is_resumable)?;
    // A job publishes each step, and then looks whether it is cancelled. We mark it cancelled, and then look for its
    // next step. So at least one side sees the other.
    let mut folders = RecordFolders::new(config);
    ending::mark_cancelled(&mut folders, ledger, &jobs.iter().map(|job| job.key).collect::<Vec<_>>())?;
    let keys: BTreeSet<_> = jobs.iter().map(|job| job.key).collect();
    cancel_tickets(ledger, &keys, cause)?;
    let running: Vec<_> = ledger.holders()?.iter().map(Holder::key).filter(|job| keys.contains(job)).collect();
    let deadline = Instant::now() + ending::forced_end_timeout(config);
    if !spare_running {
        for job in jobs.iter().filter(|job| job.state != LiveState::Waiting && !running.contains(&job.key)) {
            end_without_gpus(config, ledger, job, cause)?;
        }
        ending::end(config, ledger, &running, Order::Force(cause))?;
    }

    // Once we return, the records must say that the jobs are cancelled.
    let is_spared = |job: &LiveJob| spare_running && (running.contains(&job.key) || runs_by_its_record(job));
    for job in jobs.iter().filter(|job| job.key.owner == sys::uid() || job.state == LiveState::Submitted) {
        // A backlog flushes each job's record in turn.
        let deadline = deadline + FLUSH_TIME * jobs.len() as u32;
        ensure!(
            is_spared(job) || supervision_ends_by(&mut folders, ledger, job, deadline)?,
            "job {} has not ended yet\nIts gpulock-submit process may be stopped; see ps(1).",
            job.key.id
        );
    }
    // These had lost their supervisor, which would have recorded that.
    cancel_in_records(config, jobs, cause, |record| {
        record.is_inferred || matches!(record.progress.state, JobState::Paused | JobState::Interrupted)
    })
}

/// Returns false if the job still has a supervisor or a backlog at the deadline.
fn supervision_ends_by(folders: &mut RecordFolders, ledger: &Ledger, job: &LiveJob, deadline: Instant) -> Result<bool> {
    for folder in folders.of(job.key.owner) {
        if !folder.supervision_ends_by(job.key.id, Some(deadline))? {
            return Ok(false);
        }
    }
    Ok(ledger.supervisor_of(job.key)?.is_none_or(|supervisor| supervisor.ends_by(Some(deadline))))
}

fn runs_by_its_record(job: &LiveJob) -> bool {
    let now = job.record.as_ref().and_then(|record| record.read_again().ok());
    now.is_some_and(|record| record.progress.state == JobState::Running)
}

/// The lifeline beside a job's record comes first, because the one in the lock folder may have been removed.
fn supervisor_of(ledger: &Ledger, job: &LiveJob) -> Result<Option<SupervisorLine>> {
    match job.record.as_ref().map(|record| record.folder.supervisor_of(job.key.id)).transpose()?.flatten() {
        None => ledger.supervisor_of(job.key),
        found => Ok(found),
    }
}

/// Ends a job that has no claim, and so no keeper to tell. That is its supervisor's task, or else ours.
fn end_without_gpus(config: &Config, ledger: &Ledger, job: &LiveJob, cause: Cause) -> Result<()> {
    if let Some(supervisor) = supervisor_of(ledger, job)? {
        supervisor.tell(JobEvent::Ended(cause));
    } else if let Some(processes) = job.record.as_ref().and_then(Record::processes) {
        keeper::end_without_gpus(&mut JobTracker::of(processes), None, cause, config.rules.grace);
    }
    Ok(())
}

/// Writes `cancelled` in the records of those jobs that pass the test, so that `resume` leaves them alone.
fn cancel_in_records(config: &Config, jobs: &[LiveJob], cause: Cause, is_due: fn(&Record) -> bool) -> Result<()> {
    let mut lines = on_end::LineQueue::default();
    let if_due = |record: &Record| record.read_again().ok().filter(is_due);
    let cancelled = jobs.iter().filter_map(|job| if_due(job.record.as_ref()?)).try_for_each(|record| {
        let _lock = record.folder.lock()?;
        let Some(record) = if_due(&record) else { return Ok(()) };
        let mut ended = JobProgress { reported: true, ..record.progress.clone() };
        ended.stop(JobState::Cancelled, Some(cause.to_string()));
        record.change(|progress| *progress = ended.clone())?;
        older::write_result(&History::new(config), record.spec.id, &ended);
        // A supervisor that recorded an end for good has run the line already.
        if (record.is_inferred || record.is_resumable()) && record.check_is_same_container().is_ok() {
            lines.add(&record, &ended);
        }
        Ok(())
    });
    // Even after an error, the jobs before it have ended.
    if let Err(error) = lines.finish_in_background() {
        text::say(&format!("the jobs' --on-end lines do not run: {error:#}"));
    }
    cancelled
}

fn cancel_tickets(ledger: &Ledger, jobs: &BTreeSet<JobKey>, cause: Cause) -> Result<()> {
    // Twice, because a ticket can change its name after we list it and before we open it.
    for _ in 0..2 {
        // From the back, because a waiter that leaves may let the waiters behind it start.
        for place in ledger.all_places()?.iter().rev() {
            if let Some(ticket) = ledger.ticket(place)?.filter(|ticket| jobs.contains(&ticket.key())) {
                ticket.cancel(cause)?;
            }
        }
    }
    Ok(())
}
