//! How much of a GPU's memory is in use beyond what its shares account for.

use super::observe::Observation;
use crate::gpu::{BusyRule, Usage, Uuid};
use crate::job::{Census, Job};
use crate::ledger::{Excess, Ledger};
use crate::units::WHOLE;

/// Each share counts as the more of its size and its use. Use that cannot be traced to a share is counted
/// on top of them all, which errs towards waiting. `excused` is a process whose use is the request's own.
pub fn excess(
    ledger: &Ledger,
    seen: &Observation,
    (gpu, total): (&Uuid, u64),
    usage: &Usage,
    rule: &BusyRule,
    excused: Option<i32>,
) -> Excess {
    let as_parts =
        |bytes: u64| (u128::from(bytes) * u128::from(WHOLE) / u128::from(total.max(1))).min(WHOLE.into()) as u64;
    let (census, mut overuse) = (Census::default(), 0);
    let (own, mut untraced): (Vec<_>, Vec<_>) = usage.processes.iter().partition(|client| Some(client.pid) == excused);
    let mut traced: u64 = own.iter().filter_map(|client| client.memory).sum();
    for reservation in &seen.reservations {
        let Some(portion) = reservation.holder.claims.get(gpu).filter(|_| !untraced.is_empty()) else { continue };
        let job = Job::of(ledger, reservation, &census);
        let its =
            untraced.extract_if(.., |it| reservation.touch_pids().contains(&it.pid) || job.includes(&census, it.pid));
        let bytes: u64 = its.filter_map(|client| client.memory).sum();
        traced += bytes;
        overuse += as_parts(bytes).saturating_sub(portion.parts);
    }
    let other = usage.live_memory().or(usage.memory).unwrap_or(0).saturating_sub(traced);
    Excess { overuse, other: if other > rule.memory { as_parts(other) } else { 0 } }
}
