//! Gives a job that has been submitted to a backlog, or to a supervisor of its own.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Result, bail};

use super::NAME;
use super::backlog::{self, Handover, Waking};
use super::one_try::Inheritance;
use super::supervisor::{Starter, Supervisor};
use super::verdict::TryError;
use crate::config::Config;
use crate::exit::Stop;
use crate::ledger::Ledger;
use crate::record::{JobProgress, JobSpec, OwnRecord};
use crate::reserve::Submitted;
use crate::sys::channel::Channel;
use crate::sys::signals::InheritedSignals;
use crate::sys::{self, fork};

/// A job to submit.
pub struct BatchJob<'a> {
    pub spec: &'a JobSpec,
    /// The progress in the record that the job has already. None for a new job.
    pub before: Option<&'a JobProgress>,
    pub wants_no_gpu: bool,
    /// All the retries that its options give.
    pub retries: u32,
    pub log: File,
    /// Fails if a try would be refused at once.
    pub check: &'a dyn Fn() -> Result<()>,
    /// Makes one try: reserves GPUs and becomes the command. Returns only if the command does not start.
    pub launch: &'a dyn Fn(Submitted) -> Result<u8>,
}

/// Returns once the job is *accepted*: it runs or has its place, and its record is on the disk. If it is refused, the
/// draft is deleted.
pub fn start(config: &Config, job: BatchJob, mut record: OwnRecord) -> Result<()> {
    match park_if_it_can_wait(config, &job, &mut record) {
        Ok(true) => Ok(()),
        Ok(false) => start_supervisor(config, job, record),
        Err(error) => {
            record.take_back(job.before);
            record.close();
            Err(error)
        }
    }
}

/// Returns whether a backlog has taken the job.
fn park_if_it_can_wait(config: &Config, job: &BatchJob, record: &mut OwnRecord) -> Result<bool> {
    let follows = record.progress.follows;
    // A job that will not wait must be refused at once, and by its own try.
    let can_wait = job.spec.parking.is_some_and(|it| !it.is_next && it.timeout != Some(Duration::ZERO));
    if !follows && (!can_wait || !backlog::is_queue_deep(config)) {
        return Ok(false);
    }
    (job.check)()?;
    record.save()?;
    let handover = Handover::new(config, job.spec, InheritedSignals::present()?);
    if follows {
        return handover.park(record, sys::uptime()).map(|()| true);
    }
    // A job can do without a backlog, but not without a process.
    handover.offer(record).or_else(|error| if sys::is_shortage(&error) { Err(error) } else { Ok(false) })
}

fn start_supervisor(config: &Config, job: BatchJob, record: OwnRecord) -> Result<()> {
    let (id, folder) = (record.id, record.folder.clone());
    let before = job.before;
    let (from_supervisor, to_submitter) = Channel::pair().inspect_err(|_| folder.clean_up_after(id))?;
    // After an error there may still be a supervisor, if only the process that forked it was killed.
    let detached = detach(config, job, record, to_submitter);
    match from_supervisor.receive::<Result<(), TryError>>() {
        Some(Ok(())) => Ok(()),
        Some(Err(error)) => bail!(Stop::With(error.status, error.message)),
        // If it has changed the record, the job is not lost, and the user must learn its id.
        None if matches!(folder.read(id), Ok(Some(record)) if Some(&record.progress) != before) => Ok(()),
        None => {
            // If this fails, the lifeline beside the record must stay, as it leads a later tidying to the other.
            if Ledger::open(config.lock_folder()).and_then(|ledger| ledger.forget_submissions(|it| it == id)).is_ok() {
                folder.clean_up_after(id);
            }
            detached?;
            bail!("the job's gpulock-submit process was killed before it answered\nSee `gpulock jobs`, and try again.")
        }
    }
}

fn detach(config: &Config, job: BatchJob, record: OwnRecord, to_submitter: Channel) -> Result<()> {
    let inheritance = Inheritance::of_this_process(InheritedSignals::present()?)?;
    let own_fds = [job.log.as_fd(), inheritance.working_dir.as_fd(), to_submitter.as_fd()];
    let kept_fds = fork::KeptFds::of(own_fds.into_iter().chain(record.fds()));
    // In this process the closure is only dropped, which closes our copies of the descriptors.
    fork::detach(NAME, kept_fds, move || {
        Supervisor::run(config, job, record, inheritance, Starter::Submitter(to_submitter), sys::uptime());
    })?;
    Ok(())
}

/// Makes this process, which a backlog has started, the supervisor of its job. Returns once the job has stopped.
pub fn supervise_woken(config: &Config, job: BatchJob, record: OwnRecord, waking: Waking) -> Result<()> {
    let inheritance = Inheritance::of_this_process(waking.order.signals)?;
    fork::take_name(NAME);
    Supervisor::run(config, job, record, inheritance, Starter::Backlog(waking.to_backlog), waking.order.arrival);
    Ok(())
}
