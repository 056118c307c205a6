//! `gpulock cancel`: takes waiters out of the queue, and has keepers end running jobs.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};

use super::shared::ending::{self, ANSWER};
use super::shared::live_jobs::{self, LiveState};
use crate::cli::CancelArgs;
use crate::config::Config;
use crate::keeper::GRACE;
use crate::ledger::{Cause, Holder, JobEvent, JobKey, Ledger, Order};
use crate::sys;

pub fn cancel(config: &Config, args: &CancelArgs) -> Result<()> {
    let ledger = Ledger::open(config.lock_folder())?;
    // Asked first, as what we cancel frees some.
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
    let all = live_jobs::list_for(ledger, &args.jobs)?;
    // Every name is checked before anything is changed.
    let named = args.jobs.iter().map(|name| live_jobs::find(&all, *name)).collect::<Result<Vec<_>>>();
    let has_others = args.mine || args.jobs.len() > 1;
    let named = named.map_err(|error| if has_others { anyhow!("{error}\nNothing was cancelled.") } else { error })?;
    let mine = all.iter().filter(|job| args.mine && job.key.owner == sys::uid());
    let chosen = named.into_iter().flatten().chain(mine).filter(|job| !args.waiting || job.state != LiveState::Running);
    let chosen: BTreeSet<JobKey> = chosen.map(|job| job.key).collect();
    let cause = Cause::Cancelled { by: Some(sys::uid()) };

    // A job publishes each step and then looks for these marks, and we mark and then look. So one sees the other.
    chosen.iter().try_for_each(|job| ledger.cancel_submission(*job))?;
    let mut waiters = BTreeSet::new();
    // Twice, as a ticket can change its name between the listing and the look.
    for _ in 0..2 {
        // From the back, as one that leaves may make room for those behind it.
        for place in ledger.all_places()?.iter().rev() {
            if let Some(ticket) = ledger.ticket(place)?.filter(|ticket| chosen.contains(&ticket.key())) {
                ticket.cancel(cause)?;
                waiters.insert(ticket.key());
            }
        }
    }
    if args.waiting {
        return Ok(());
    }

    let running: Vec<_> = ledger.holders()?.iter().map(Holder::key).filter(|job| chosen.contains(job)).collect();
    // What is left has no GPU, or is between two tries.
    let rest: Vec<_> = chosen.iter().filter(|job| !waiters.contains(job) && !running.contains(job)).collect();
    rest.iter().for_each(|job| ledger.tell_supervisor(**job, JobEvent::Ended(cause)));
    let deadline = Instant::now() + GRACE + ANSWER;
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
