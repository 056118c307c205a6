//! Which waiters and keepers to wake. To ring a process is to write a byte to its lifeline.

use std::collections::HashSet;

use anyhow::Result;

use crate::ledger::{JobKey, Ledger, QueueEntry, compat};
use crate::plan::planner::Verdict;
use crate::plan::{Observation, Plan};

/// Rings each waiter and keeper that has something to do, unless it is in `rung` already.
///
/// Only the first waiter does this, so that two waiters who see things differently cannot keep each other awake.
pub fn those_due(ledger: &Ledger, seen: &Observation, plan: &Plan, rung: &mut HashSet<JobKey>) -> Result<()> {
    let must_list_blocked = compat::is_any_waiter_0_1(&seen.entries);
    rung.extend(compat::older_first_waiter(&seen.entries));
    for (me, verdict) in plan.verdicts.iter().enumerate() {
        let entry = &seen.entries[plan.entries[me]];
        if let Verdict::Wait(wait) = verdict {
            for holder in wait.preempts.iter().map(|at| &plan.world.holders[*at]) {
                if !holder.is_leaving && rung.insert(holder.key()) {
                    ring_keeper(ledger, seen, holder.key())?;
                }
            }
        }
        let is_due = match (verdict, &entry.label) {
            (Verdict::Wait(wait), Some(label)) => {
                let has_new_kept_gpus = !wait.keeps.is_empty() && !label.state.watches_kept_gpus;
                let blocked = || seen.lastingly_blocked(label, wait, &plan.barred_gpus(me));
                let is_label_outdated = (must_list_blocked && !compat::lists_blocked(label, &blocked()))
                    || (entry.knows_bookings && compat::listed_as_set_aside(label).ne(&plan.set_aside_gpus(seen, me)));
                has_new_kept_gpus || is_label_outdated
            }
            // The waiter can start, or must put its lost label back.
            _ => true,
        };
        if is_due && !compat::is_0_1(&entry.place) && rung.insert(entry.key()) {
            ledger.ring_waiter(&entry.place)?;
        }
    }
    ring_bare_tickets(ledger, &seen.entries, rung)
}

fn ring_keeper(ledger: &Ledger, seen: &Observation, job: JobKey) -> Result<()> {
    match seen.reservations.iter().find(|reservation| reservation.holder.key() == job) {
        Some(reservation) => ledger.ring_keeper(&reservation.holder),
        None => Ok(()),
    }
}

/// Rings the waiters that have no room for a label. They are in nobody else's plan, so they must plan for themselves.
///
/// Of several that want the same, only the first has a chance, so only that one is rung.
fn ring_bare_tickets(ledger: &Ledger, entries: &[QueueEntry], rung: &mut HashSet<JobKey>) -> Result<()> {
    let mut shapes = HashSet::new();
    for entry in entries.iter().filter(|entry| entry.is_awake) {
        let is_first_of_shape = shapes.insert((entry.owner, entry.place.shape));
        if is_first_of_shape && entry.place.is_bare() && rung.insert(entry.key()) {
            ledger.ring_waiter(&entry.place)?;
        }
    }
    Ok(())
}
