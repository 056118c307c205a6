//! `gpulock wait`: waits for submitted jobs, through all their tries.

mod find;
mod stalls;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::batch::older;
use crate::cli::WaitArgs;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::history::History;
use crate::ledger::{JobKey, Ledger};
use crate::record::{JobProgress, JobState, Record, RecordProblem, Records};
use crate::report::jobs::resume_hints;
use crate::sys::fd::earliest;
use crate::{sys, text};
use stalls::{Stall, Stalls};

/// How many failed jobs get a message of their own.
const MAX_NAMED: usize = 10;
/// How often to see whether a job that follows others can still go on.
const STALL_POLL: Duration = Duration::from_secs(1);

/// A job that is waited for.
enum Awaited {
    Recorded(Box<Record>),
    /// It follows a job that will not go on by itself.
    Stalled(Box<Record>, Stall),
    /// It has no record that we can find. See `batch::older`.
    Older(JobKey),
}

impl Awaited {
    fn key(&self) -> JobKey {
        match self {
            Awaited::Recorded(record) | Awaited::Stalled(record, _) => record.key(),
            Awaited::Older(job) => *job,
        }
    }

    fn is_active(&self) -> bool {
        matches!(self, Awaited::Recorded(record) if record.progress.state.is_active())
    }

    fn record(&self) -> Option<&Record> {
        match self {
            Awaited::Recorded(record) | Awaited::Stalled(record, _) => Some(record),
            Awaited::Older(_) => None,
        }
    }

    fn progress(&self) -> Option<&JobProgress> {
        self.record().map(|record| &record.progress)
    }
}

struct Failure {
    status: u8,
    message: String,
}

struct Waiting<'a> {
    config: &'a Config,
    ledger: Ledger,
    deadline: Option<Instant>,
}

pub fn wait(config: &Config, args: &WaitArgs) -> Result<u8> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let waiting = Waiting { config, ledger: Ledger::open(config.lock_folder())?, deadline };
    let (jobs, problems) = if args.mine { waiting.for_mine()? } else { (waiting.for_named(args)?, Vec::new()) };
    let mut failures = waiting.failures(&jobs)?;
    for problem in problems {
        if problem.may_hide_work {
            failures.push(Failure { status: exit::FAILED, message: problem.message });
        } else if !config.flags.quiet {
            text::say(&problem.message);
        }
    }
    if !config.flags.quiet {
        report(&failures, &jobs);
    }
    mark_as_reported(&jobs);
    // With `--conflict-exit-code 0`, a job fails with status 0.
    Ok(failures.iter().map(|failure| failure.status).find(|status| *status != exit::OK).unwrap_or(exit::OK))
}

impl Waiting<'_> {
    fn for_named(&self, args: &WaitArgs) -> Result<Vec<Awaited>> {
        let jobs = find::named(self.config, &self.ledger, &args.jobs)?;
        let mut stalls = Stalls::new(self.config);
        jobs.into_iter().map(|job| self.until_it_stops(job, &mut stalls)).collect()
    }

    fn for_mine(&self) -> Result<(Vec<Awaited>, Vec<RecordProblem>)> {
        let mut stopped: Vec<Awaited> = Vec::new();
        // Look again each time, because a job may submit more.
        loop {
            let (mut jobs, problems) = find::mine(&self.ledger, &Records::open(self.config)?)?;
            // One that we left paused or stalled may have been resumed, and have succeeded since.
            let listed: HashSet<_> = jobs.iter().map(Awaited::key).collect();
            let left = stopped
                .iter()
                .filter_map(Awaited::record)
                .filter(|it| !it.is_finished() && !listed.contains(&it.key()));
            jobs.extend(left.filter_map(|record| Some(Awaited::Recorded(Box::new(record.read_again().ok()?)))));
            let seen: HashMap<_, _> = stopped.iter().map(|job| (job.key(), job.progress())).collect();
            let has_changed = |job: &Awaited| seen.get(&job.key()) != Some(&job.progress());
            // A job that is active and unchanged was stalled. It can go on only if another job has changed.
            if !jobs.iter().any(has_changed) {
                stopped.retain(|job| !matches!(job, Awaited::Stalled(_, Stall::ByOurOwnJob(_))));
                return Ok((stopped, problems));
            }
            jobs.retain(|job| job.is_active() || has_changed(job));
            // A job that has changed was rerun or resumed. Only its last end counts.
            let again: HashSet<_> = jobs.iter().map(Awaited::key).collect();
            stopped.retain(|job| !again.contains(&job.key()));
            let mut stalls = Stalls::new(self.config);
            for job in jobs {
                stopped.push(self.until_it_stops(job, &mut stalls)?);
            }
        }
    }

    /// Sleeps until the job has ended, is paused or is stalled, and returns it as it is then.
    fn until_it_stops(&self, job: Awaited, stalls: &mut Stalls) -> Result<Awaited> {
        let mut record = match job {
            Awaited::Older(key) if older::ends_by(&self.ledger, key, self.deadline)? => return Ok(job),
            Awaited::Older(key) => return Err(self.timed_out(key)),
            Awaited::Recorded(record) | Awaited::Stalled(record, _) => *record,
        };
        while record.progress.state.is_active() {
            let mut next_look = None;
            if record.is_following() {
                let began = Instant::now();
                if let Some(stall) = stalls.find(&record) {
                    return Ok(Awaited::Stalled(Box::new(record), stall));
                }
                // A job can follow thousands, and looking at them must take little of the time.
                next_look = Some(Instant::now() + (began.elapsed() * 100).max(STALL_POLL));
            }
            if !record.ends_by(earliest([self.deadline, next_look]))?
                && self.deadline.is_some_and(|at| Instant::now() >= at)
            {
                return Err(self.timed_out(record.key()));
            }
            record = match record.folder.read(record.spec.id) {
                Ok(Some(record)) => record,
                // It has been deleted since its end, so only the history can tell.
                Ok(None) => return Ok(Awaited::Older(record.key())),
                Err(problem) => bail!(problem.message),
            };
        }
        Ok(Awaited::Recorded(Box::new(record)))
    }

    fn timed_out(&self, job: JobKey) -> anyhow::Error {
        let why = format!("job {} has not ended within the timeout\nIt goes on; see `gpulock jobs`.", job.id);
        Stop::With(exit::NO_GPU, if self.config.flags.quiet { String::new() } else { why }).into()
    }

    fn failures(&self, jobs: &[Awaited]) -> Result<Vec<Failure>> {
        let older: Vec<_> = jobs.iter().filter(|job| matches!(job, Awaited::Older(_))).map(Awaited::key).collect();
        let statuses = older::collect(&self.ledger, &History::new(self.config), &older)?;
        let failure = |job: &Awaited| match job {
            Awaited::Recorded(record) => failure_of(record),
            Awaited::Stalled(record, stall) => {
                Some(Failure { status: exit::FAILED, message: stall.explain(record.spec.id) })
            }
            Awaited::Older(job) => failure_of_older(*job, statuses.get(job).copied()),
        };
        Ok(jobs.iter().filter_map(failure).collect())
    }
}

fn failure_of(record: &Record) -> Option<Failure> {
    let progress = &record.progress;
    let status = progress.status_for_wait();
    let why = progress.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
    let what = match (progress.state, &progress.reason) {
        (JobState::Ok, _) => return None,
        (JobState::Failed, _) => format!("failed with status {}{why}", exit::describe(status)),
        (JobState::TimeLimit, _) => "was ended at its time limit".to_owned(),
        (JobState::Paused, _) => format!("is paused{why}"),
        (JobState::Skipped, Some(reason)) => {
            return Some(Failure {
                status,
                message: format!(
                    "job {} was skipped: {reason}\n`gpulock jobs --failed` shows what to rerun.",
                    record.spec.id
                ),
            });
        }
        (JobState::Cancelled, Some(reason)) if reason.starts_with("cancelled") => format!("was {reason}"),
        (state, _) => format!("was {state}{why}"),
    };
    let log = text::escape(&record.spec.log.to_text());
    Some(Failure { status, message: format!("job {} {what}\nIts log is {log}", record.spec.id) })
}

fn failure_of_older(job: JobKey, status: Option<u8>) -> Option<Failure> {
    let what = match status {
        Some(exit::OK) => return None,
        Some(status) => format!("failed with status {status}"),
        None if job.owner != sys::uid() => "has gone with no status: it was killed, or only its owner has that".into(),
        None => "has gone with no status, as when it is killed outright".into(),
    };
    Some(Failure { status: status.unwrap_or(exit::FAILED), message: format!("job {} {what}", job.id) })
}

fn records_in(jobs: &[Awaited]) -> impl Iterator<Item = &Record> {
    jobs.iter().filter_map(|job| if let Awaited::Recorded(record) = job { Some(&**record) } else { None })
}

fn report(failures: &[Failure], jobs: &[Awaited]) {
    for failure in failures.iter().take(MAX_NAMED) {
        text::say(&failure.message);
    }
    if failures.len() > MAX_NAMED {
        text::say(&format!("{} more did not succeed; see `gpulock jobs`", failures.len() - MAX_NAMED));
    }
    for hint in resume_hints(records_in(jobs)) {
        text::say(&hint);
    }
}

/// Notes in our own failed jobs' records that their owner knows, so that the next `wait --mine` leaves them out.
///
/// An error is ignored, as the only harm is a second report.
fn mark_as_reported(jobs: &[Awaited]) {
    for record in records_in(jobs).filter(|it| it.is_unreported_failure() && it.key().owner == sys::uid()) {
        if let Ok(_lock) = record.folder.lock()
            && record.read_again().is_ok_and(|now| now.progress == record.progress)
        {
            let _ = record.change(|progress| progress.reported = true);
        }
    }
}
