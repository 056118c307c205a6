//! `gpulock cancel`: takes waiters out of the queue, and has keepers end running jobs.

use std::collections::BTreeSet;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::jobs::{self, State};
use super::release;
use crate::cli::Cancel;
use crate::config::Config;
use crate::keeper::GRACE;
use crate::ledger::{Cause, Id, Ledger, Note, Order};
use crate::sys;

pub fn cancel(config: &Config, args: &Cancel) -> Result<()> {
    let ledger = Ledger::open(config)?;
    let all = jobs::list(&ledger)?;
    // Every name is checked before anything is changed.
    let named = args.jobs.iter().map(|name| jobs::find(&all, *name)).collect::<Result<Vec<_>>>()?;
    let mine = all.iter().filter(|job| args.mine && job.owner == sys::uid());
    let chosen = named.into_iter().flatten().chain(mine).filter(|job| !args.waiting || job.state != State::Running);
    let ids: BTreeSet<(Id, u32)> = chosen.map(|job| (job.id, job.owner)).collect();
    let cause = Cause::Cancelled { by: Some(sys::uid()) };

    // A job publishes each step and then looks for these marks, and we mark and then look. So one sees the other.
    ids.iter().try_for_each(|(id, _)| ledger.cancel_submission(*id))?;
    let mut waiters = BTreeSet::new();
    // From the back, as one that leaves may make room for those behind it.
    for place in ledger.all_places()?.iter().rev() {
        if let Some(ticket) = ledger.ticket(place)?.filter(|ticket| ids.contains(&(place.id, ticket.owner))) {
            ticket.cancel(cause)?;
            waiters.insert(place.id);
        }
    }
    if args.waiting {
        return Ok(());
    }

    let mut running = ledger.reservations()?;
    running.retain(|r| ids.contains(&(r.holder.id, r.holder.owner)));
    running.iter().try_for_each(|r| ledger.order(&r.holder, Order::Force(cause)))?;
    // What is left has no GPU, or is between two tries.
    let rest =
        ids.iter().map(|(id, _)| *id).filter(|id| !waiters.contains(id) && !running.iter().any(|r| r.holder.id == *id));
    let rest: Vec<_> = rest.inspect(|id| ledger.tell_submission(*id, Note::Ended(cause))).collect();

    let deadline = Instant::now() + GRACE + release::ANSWER;
    for id in rest {
        ensure!(
            ledger.wait_for_submission(id, Some(deadline))?,
            "job {id} has not ended yet\nIts gpulock-submit process may be stopped; see ps(1)."
        );
    }
    let ended: Vec<_> = running.iter().map(|r| release::wait_for_the_end(&ledger, &r.holder, deadline)).collect();
    ended.into_iter().collect()
}
