//! Ending jobs that have GPUs, for `cancel` and `release`, and waiting until they have gone.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::live_jobs;
use crate::config::Config;
use crate::job::{JobProcesses, ProcessTable};
use crate::keeper::{self, GRACE, StandIn};
use crate::ledger::{JobKey, Ledger, Order, Reservation};
use crate::sys::{self, fd, procfs};
use crate::text;

/// How long a keeper gets to answer, beyond any grace for the command.
pub const ANSWER: Duration = Duration::from_secs(10);
/// How long another user's process gets to follow its parent, before we say that it will not.
const FOLLOWING: Duration = Duration::from_secs(2);
/// What a keeper cannot end shows only in its label, which sends no event.
const POLL: Duration = Duration::from_millis(500);

/// Gives each job the order, and returns once all have gone. If one does not go, the others are still waited for.
pub fn end(config: &Config, ledger: &Ledger, jobs: &[JobKey], order: Order) -> Result<()> {
    let mut ending = EndRequest { config, ledger, order, start: Instant::now(), stand_ins: HashMap::new() };
    let all = ledger.reservations()?;
    for job in jobs {
        let family = family(&all, *job);
        // A keeper passes the order on to the runs that are nested in its job.
        family.iter().filter(|r| r.holder.key() == *job).try_for_each(|r| ledger.order(&r.holder, order))?;
        ending.replace_lost_keepers(&family)?;
    }
    let has_namesake = |job: &JobKey| jobs.iter().any(|other| other.id == job.id && other.owner != job.owner);
    let ended: Vec<_> = jobs.iter().map(|job| ending.wait_for(*job, has_namesake(job))).collect();
    ended.into_iter().collect()
}

/// A job's reservation, and those nested in it.
fn family(all: &[Reservation], job: JobKey) -> Vec<&Reservation> {
    all.iter().filter(|r| r.holder.owner == job.owner && r.holder.lineage().contains(&job.id)).collect()
}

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
            // A run's end takes all that is nested in it.
            let is_covered = family.iter().any(|up| lost.holder.is_within(&up.holder) && !self.ledger.is_hold(up));
            let is_due = is_hold || (self.order != Order::Release && !is_covered);
            if is_due && !self.stand_ins.contains_key(&lost.holder.key()) {
                self.stand_ins.insert(lost.holder.key(), StandIn::start(self.config, self.ledger, lost, self.order)?);
            }
        }
        Ok(())
    }

    fn wait_for(&mut self, job: JobKey, has_namesake: bool) -> Result<()> {
        let mut out_of_reach_since = None;
        loop {
            // Asked first, so that what is left afterwards is truly beyond it.
            let has_given_up = self.stand_ins.get(&job).is_some_and(StandIn::has_finished);
            let all = self.ledger.reservations()?;
            let family = family(&all, job);
            let Some(left) = family.iter().min_by_key(|r| r.holder.ancestors.len()) else { return Ok(()) };
            self.replace_lost_keepers(&family)?;
            let is_let_go = self.order == Order::Release && !self.ledger.is_hold(left);
            if left.holder.key() == job && !left.holder.has_keeper && (has_given_up || is_let_go) {
                // The stand-in of another `cancel` may be just behind ours.
                if self.is_still_held_after_a_pause(left)? {
                    return Err(held_without_keeper(self.ledger, left, self.order));
                }
                continue;
            }

            let stand_in = self.stand_ins.get(&left.holder.key());
            let out_of_reach = stand_in.map_or_else(|| left.out_of_reach().to_vec(), StandIn::out_of_reach);
            out_of_reach_since = out_of_reach_since.or(Some(Instant::now())).filter(|_| !out_of_reach.is_empty());
            if out_of_reach_since.is_some_and(|since| since.elapsed() >= FOLLOWING) {
                bail!("job {} keeps its GPUs: {}", job.id, keeper::who_must_end(&out_of_reach, sys::uid()));
            }
            // Of two jobs with one id, one is forged, and may have no keeper that would ever answer.
            let has_grace = self.order != Order::Release && !(has_namesake && left.label.is_none());
            if self.start.elapsed() >= ANSWER + if has_grace { GRACE } else { Duration::ZERO } {
                bail!(
                    "reservation {} of {} has not ended yet\n{}",
                    job.id,
                    sys::user_name(job.owner),
                    silent_keeper(left)
                );
            }
            self.is_still_held_after_a_pause(left)?;
        }
    }

    /// Returns at once if it goes, or loses its keeper.
    fn is_still_held_after_a_pause(&self, reservation: &Reservation) -> Result<bool> {
        let lifeline = self.ledger.watch(&reservation.holder)?;
        Ok(lifeline.is_some_and(|lifeline| !fd::wait(&[lifeline.as_fd()], Some(Instant::now() + POLL))))
    }
}

/// What to do about a keeper that has not done as it was told.
pub fn silent_keeper(reservation: &Reservation) -> String {
    let label =
        reservation.label.as_ref().filter(|label| reservation.holder.has_keeper && label.job.local_pid().is_some());
    let is_stopped = |pid: &i32| procfs::stat(*pid).is_some_and(|it| it.is_stopped && it.name == "gpulock-keeper");
    match label.and_then(|label| label.keeper_pid).filter(is_stopped) {
        Some(pid) => format!("Its keeper is stopped, and will act once it is continued: kill -CONT {pid}"),
        None => "A process may be stuck in the driver, or its gpulock-keeper stopped; see `gpulock status` and ps(1)."
            .to_owned(),
    }
}

fn held_without_keeper(ledger: &Ledger, reservation: &Reservation, order: Order) -> anyhow::Error {
    let (id, table) = (reservation.holder.id, ProcessTable::default());
    let job = JobProcesses::of(ledger, reservation, &table);
    let mut pids = procfs::pids();
    let has_the_lifeline = |pid: &i32| table.get(*pid).is_some_and(|it| job.has_the_lifeline(&it));
    pids.retain(|pid| job.includes(&table, *pid) || has_the_lifeline(pid));
    // Without a keeper, only these keep the GPUs.
    live_jobs::prefer(&mut pids, has_the_lifeline);
    pids.truncate(10);
    let holders = match text::join(pids.iter().map(|pid| procfs::describe(*pid)), ", ") {
        named if named.is_empty() => "processes that cannot be seen from here".to_owned(),
        named => named,
    };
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
