//! `gpulock cancel`: takes waiters out of the queue, and tells keepers to end running jobs.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use super::shared::ending::{self, KEEPER_TIMEOUT};
use super::shared::live_jobs::{self, LiveState};
use crate::cli::CancelArgs;
use crate::config::Config;
use crate::keeper::GRACE;
use crate::ledger::{Cause, Holder, JobEvent, JobKey, Ledger, Order};
use crate::sys;

pub fn cancel(config: &Config, args: &CancelArgs) -> Result<()> {
    let ledger = Ledger::open(config.lock_folder())?;
    // Ask this first, because cancelling frees some inodes.
    let may_miss_some = args.mine && ledger.is_out_of_inodes();
    cancel_listed(config, &ledger, args)?;
    ensure!(
        !may_miss_some,
        "the lock folder had no inodes left, so a `gpulock run` that waits for one was not found\n\
         All other jobs are cancelled. End any such run with Ctrl-C or kill(1)."
    );
    Ok(())
}

fn cancel_listed(config: &Config, ledger: &Ledger, args: &CancelArgs) -> Result<()> {
    let chosen = choose(ledger, args)?;
    let cause = Cause::Cancelled { by: Some(sys::uid()) };
    // A job publishes each step, and then looks whether it is cancelled. We mark it cancelled, and then look for its
    // next step. So at least one side sees the other.
    for job in &chosen {
        ledger.cancel_submission(*job)?;
    }
    let waiters = cancel_tickets(ledger, &chosen, cause)?;
    if args.waiting {
        return Ok(());
    }

    let running: Vec<_> = ledger.holders()?.iter().map(Holder::key).filter(|job| chosen.contains(job)).collect();
    // Each remaining job uses no GPU, or is between two tries.
    let rest: Vec<_> = chosen.iter().filter(|job| !waiters.contains(job) && !running.contains(job)).collect();
    for job in &rest {
        ledger.tell_supervisor(**job, JobEvent::Ended(cause));
    }
    let deadline = Instant::now() + GRACE + KEEPER_TIMEOUT;
    ending::end(config, ledger, &running, Order::Force(cause))?;
    for job in rest {
        ensure!(
            ledger.wait_for_submission(*job, Some(deadline))?,
            "job {} has not ended yet\nIts gpulock-submit process may be stopped; see ps(1).",
            job.id
        );
    }
    Ok(())
}

/// The jobs that the arguments name. Every name is checked here, before anything is changed.
fn choose(ledger: &Ledger, args: &CancelArgs) -> Result<BTreeSet<JobKey>> {
    let all = live_jobs::list_for(ledger, &args.jobs)?;
    let mut chosen = Vec::new();
    for name in &args.jobs {
        match live_jobs::find(&all, *name) {
            Ok(found) => chosen.extend(found),
            Err(error) if args.mine || args.jobs.len() > 1 => bail!("{error}\nNothing was cancelled."),
            Err(error) => return Err(error),
        }
    }
    if args.mine {
        chosen.extend(all.iter().filter(|job| job.key.owner == sys::uid()));
    }
    if args.waiting {
        chosen.retain(|job| job.state != LiveState::Running);
    }
    Ok(chosen.iter().map(|job| job.key).collect())
}

/// Cancels the tickets of these jobs, and returns the jobs that had one.
fn cancel_tickets(ledger: &Ledger, jobs: &BTreeSet<JobKey>, cause: Cause) -> Result<BTreeSet<JobKey>> {
    let mut waiters = BTreeSet::new();
    // Twice, because a ticket can change its name after we list it and before we open it.
    for _ in 0..2 {
        // From the back, because a waiter that leaves may let the waiters behind it start.
        for place in ledger.all_places()?.iter().rev() {
            if let Some(ticket) = ledger.ticket(place)?.filter(|ticket| jobs.contains(&ticket.key())) {
                ticket.cancel(cause)?;
                waiters.insert(ticket.key());
            }
        }
    }
    Ok(waiters)
}
