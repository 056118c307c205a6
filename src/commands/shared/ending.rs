//! Ending jobs that have GPUs, for `cancel` and `release`, and waiting until they have gone.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::live_jobs;
use crate::config::Config;
use crate::job::{JobProcesses, ProcessTable};
use crate::keeper::{self, StandIn};
use crate::ledger::{JobKey, Ledger, Order, Reservation};
use crate::record::{RecordFolder, Records};
use crate::rules::Rules;
use crate::sys::{self, fd, procfs};
use crate::text;

/// How long a keeper gets to answer, beyond any grace for the command.
pub const KEEPER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a process that the keeper may not signal gets to end with its parent, before we report it.
const OUT_OF_REACH_TIMEOUT: Duration = Duration::from_secs(2);
/// How often to look again. Only a keeper's label shows the processes that it cannot end, and a label sends no event.
const POLL: Duration = Duration::from_millis(500);

/// How long a forced end may take. A job that began before `grace` was set, or under an older release, has the default.
pub fn forced_end_timeout(config: &Config) -> Duration {
    config.rules.grace.max(Rules::default().grace) + KEEPER_TIMEOUT
}

/// Users' folders of records, each user's opened only once.
pub struct RecordFolders<'a> {
    config: &'a Config,
    opened: HashMap<u32, Vec<Rc<RecordFolder>>>,
}

impl<'a> RecordFolders<'a> {
    pub fn new(config: &'a Config) -> RecordFolders<'a> {
        RecordFolders { config, opened: HashMap::new() }
    }

    /// Empty if they cannot be opened. Without its records, a job can still be ended through the lock folder.
    pub fn of(&mut self, owner: u32) -> &[Rc<RecordFolder>] {
        let open = || Records::of_user(self.config, owner).map(|records| records.folders).unwrap_or_default();
        self.opened.entry(owner).or_insert_with(open)
    }
}

/// Marks the submitted jobs among these as cancelled, so that no retry and no `resume` starts them again.
pub fn mark_cancelled(folders: &mut RecordFolders, ledger: &Ledger, jobs: &[JobKey]) -> Result<()> {
    // From the back, so that no job is woken or skipped for the end of an earlier one.
    for job in jobs.iter().rev() {
        let mut is_marked = false;
        for folder in folders.of(job.owner) {
            is_marked |= folder.mark_cancelled(job.id);
        }
        if !is_marked && let Some(supervisor) = ledger.supervisor_of(*job)? {
            supervisor.cancel(false)?;
        }
    }
    Ok(())
}

/// Gives each job the order, and returns once all have gone. If one does not go, the others are still waited for.
pub fn end(config: &Config, ledger: &Ledger, jobs: &[JobKey], order: Order) -> Result<()> {
    let mut ending = EndRequest { config, ledger, order, start: Instant::now(), stand_ins: HashMap::new() };
    let all = ledger.reservations()?;
    for job in jobs {
        let family = family(&all, *job);
        // A keeper passes the order on to the runs that are nested in its job.
        for reservation in family.iter().filter(|r| r.holder.key() == *job) {
            ledger.order(&reservation.holder, order)?;
        }
        ending.replace_lost_keepers(&family)?;
    }
    let shares_its_id = |job: &JobKey| jobs.iter().any(|other| other.id == job.id && other.owner != job.owner);
    let ended: Vec<_> = jobs.iter().map(|job| ending.wait_for(*job, shares_its_id(job))).collect();
    ended.into_iter().collect()
}

/// A job's reservation, and those nested in it.
fn family(all: &[Reservation], job: JobKey) -> Vec<&Reservation> {
    all.iter().filter(|r| r.holder.owner == job.owner && r.holder.lineage().contains(&job.id)).collect()
}

/// An order that has been given to some jobs, with the stand-ins that we started for their lost keepers.
struct EndRequest<'a> {
    config: &'a Config,
    ledger: &'a Ledger,
    order: Order,
    start: Instant,
    stand_ins: HashMap<JobKey, StandIn>,
}

impl EndRequest<'_> {
    fn replace_lost_keepers(&mut self, family: &[&Reservation]) -> Result<()> {
        for lost in family.iter().filter(|r| !r.holder.has_keeper) {
            let is_hold = self.ledger.is_hold(lost);
            // Ending a run also ends all that is nested in it.
            let ends_with_outer_run =
                family.iter().any(|outer| lost.holder.is_within(&outer.holder) && !self.ledger.is_hold(outer));
            let needs_stand_in = is_hold || (self.order != Order::Release && !ends_with_outer_run);
            if needs_stand_in && !self.stand_ins.contains_key(&lost.holder.key()) {
                self.stand_ins.insert(lost.holder.key(), StandIn::start(self.config, self.ledger, lost, self.order)?);
            }
        }
        Ok(())
    }

    /// Waits until a job and all that is nested in it have gone. `shares_its_id` says that another user's job with the
    /// same id is being ended too.
    fn wait_for(&mut self, job: JobKey, shares_its_id: bool) -> Result<()> {
        let mut out_of_reach_since = None;
        loop {
            // Ask this first. Whatever we then still find is something that the stand-in could not end.
            let has_given_up = self.stand_ins.get(&job).is_some_and(StandIn::has_finished);
            let all = self.ledger.reservations()?;
            let family = family(&all, job);
            let Some(outermost) = family.iter().min_by_key(|r| r.holder.ancestors.len()) else { return Ok(()) };
            self.replace_lost_keepers(&family)?;
            // Without --force, nothing will end a run that has lost its keeper.
            let is_released_run = self.order == Order::Release && !self.ledger.is_hold(outermost);
            if outermost.holder.key() == job && !outermost.holder.has_keeper && (has_given_up || is_released_run) {
                // The stand-in of another `cancel` may be just behind ours.
                if self.is_still_held_after_a_pause(outermost)? {
                    return Err(held_without_keeper(self.ledger, outermost, self.order));
                }
                continue;
            }

            let out_of_reach = match self.stand_ins.get(&outermost.holder.key()) {
                Some(stand_in) => stand_in.out_of_reach(),
                None => outermost.out_of_reach().to_vec(),
            };
            if out_of_reach.is_empty() {
                out_of_reach_since = None;
            } else if out_of_reach_since.is_none() {
                out_of_reach_since = Some(Instant::now());
            }
            if out_of_reach_since.is_some_and(|since| since.elapsed() >= OUT_OF_REACH_TIMEOUT) {
                bail!("job {} keeps its GPUs: {}", job.id, keeper::who_must_end(&out_of_reach, sys::uid()));
            }
            // Of two jobs with one id, one is forged, and may have no keeper that would ever answer.
            let has_grace = self.order != Order::Release && !(shares_its_id && outermost.label.is_none());
            let timeout = if has_grace { forced_end_timeout(self.config) } else { KEEPER_TIMEOUT };
            if self.start.elapsed() >= timeout {
                bail!(
                    "reservation {} of {} has not ended yet\n{}",
                    job.id,
                    sys::user_name(job.owner),
                    advice_for_silent_keeper(outermost)
                );
            }
            self.is_still_held_after_a_pause(outermost)?;
        }
    }

    /// Sleeps for `POLL`, and returns true. Returns false at once if the reservation ends, or loses its keeper.
    fn is_still_held_after_a_pause(&self, reservation: &Reservation) -> Result<bool> {
        let lifeline = self.ledger.watch(&reservation.holder)?;
        Ok(lifeline.is_some_and(|lifeline| !fd::wait(&[lifeline.as_fd()], Some(Instant::now() + POLL))))
    }
}

/// What a user can do about a keeper that has not answered.
pub fn advice_for_silent_keeper(reservation: &Reservation) -> String {
    let label =
        reservation.label.as_ref().filter(|label| reservation.holder.has_keeper && label.job.local_pid().is_some());
    let is_stopped =
        |pid: &i32| procfs::stat(*pid).is_some_and(|stat| stat.is_stopped && stat.name == "gpulock-keeper");
    match label.and_then(|label| label.keeper_pid).filter(is_stopped) {
        Some(pid) => format!("Its keeper is stopped, and will act once it is continued: kill -CONT {pid}"),
        None => "A process may be stuck in the driver, or its gpulock-keeper stopped; see `gpulock status` and ps(1)."
            .to_owned(),
    }
}

/// The error for a reservation that has lost its keeper. It names the processes that still keep the GPUs.
fn held_without_keeper(ledger: &Ledger, reservation: &Reservation, order: Order) -> anyhow::Error {
    let id = reservation.holder.id;
    let table = ProcessTable::default();
    let job = JobProcesses::of(ledger, reservation, &table);
    let mut pids = procfs::pids();
    let holds_lifeline = |pid: &i32| table.get(*pid).is_some_and(|process| job.holds_lifeline(&process));
    pids.retain(|pid| job.includes(&table, *pid) || holds_lifeline(pid));
    // Without a keeper, only the processes that have the job's lifeline keep the GPUs.
    live_jobs::prefer(&mut pids, holds_lifeline);
    pids.truncate(10);
    let mut holders = text::join(pids.iter().map(|pid| procfs::describe(*pid)), ", ");
    if holders.is_empty() {
        holders = "processes that cannot be seen from here".to_owned();
    }
    let remedy = match order {
        Order::Release => format!("Only their end frees the GPUs. To end them: gpulock release --force {id}"),
        Order::Force(_) if pids.is_empty() => {
            format!("Root, outside any container, can find them with: gpulock cancel {id}")
        }
        Order::Force(_) => format!(
            "gpulock spares another user's process, and a tmux or screen server that has later windows.\n\
             Their own user, or root, can end them, with those windows: kill {}",
            text::join(&pids, " ")
        ),
    };
    anyhow!("reservation {id} has lost its keeper, and is held by {holders}\n{remedy}")
}
