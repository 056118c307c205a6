//! Why a waiter waits, in one line. The table, the waiting line and the refusal all take it from here.

use std::time::Duration;

use super::planner::{Verdict, WaitVerdict};
use super::{Observation, Plan};
use crate::gpu::{Gpu, Uuid};
use crate::ledger::{QueueEntry, Reservation, Stage};
use crate::{sys, text, units};

const MAX_NAMED: usize = 4;
pub const DRIVER_TROUBLE: &str = "the NVIDIA driver does not answer it";

/// `at` is the waiter's index among the entries. `gpus` are those that have a number here.
pub fn reason(seen: &Observation, plan: &Plan, at: usize, gpus: &[Gpu]) -> String {
    let entry = &seen.entries[at];
    let verdict = plan.entries.binary_search(&at).ok().map(|at| &plan.verdicts[at]);
    let (label, wait) = match (&entry.label, verdict) {
        (Some(label), _) if label.watch.has_driver_trouble => return DRIVER_TROUBLE.to_owned(),
        (Some(label), Some(Verdict::Wait(wait))) if wait.is_over_cap => {
            let most = label.terms.as_ref().and_then(|terms| terms.max_parts).unwrap_or(0) / units::WHOLE;
            let why = match wait.is_behind_own_request {
                true => "an earlier request of its user goes first, as both would pass",
                false => "its user would have more than",
            };
            return format!("{why} max_gpus_per_user, which is {most}; --preemptible jobs do not count");
        }
        (Some(label), Some(Verdict::Wait(wait))) => (label, wait),
        (None, _) if entry.place.is_bare() => return "the lock folder has no room for its description".to_owned(),
        (_, Some(_)) => return "it is about to start".to_owned(),
        (_, None) => return "it is stopped, so others pass it".to_owned(),
    };
    let name = |uuids: &mut dyn Iterator<Item = &Uuid>| {
        let id = |uuid: &Uuid| gpus.iter().find(|gpu| gpu.uuid.as_ref() == Some(uuid)).map(Gpu::id);
        let ids = uuids.map(|uuid| id(uuid).unwrap_or_else(|| format!("{:.12}", uuid.to_string())));
        format!("GPU {}", text::join(ids, ","))
    };
    let wanted = &label.want.gpus;

    let obstacles = wanted.iter().filter_map(|gpu| seen.obstacle(label, gpu));
    let obstacles: Vec<_> = obstacles.collect();
    let first_of = |r: &Reservation| wanted.iter().position(|gpu| r.holder.claims.contains_key(gpu));
    let mut holders: Vec<_> = seen.reservations.iter().filter_map(|r| Some((first_of(r)?, r))).collect();
    holders.sort_by_key(|(first, r)| (*first, r.holder.id));

    let blocked =
        obstacles.iter().map(|it| format!("{} is {}", name(&mut [&it.gpu].into_iter()), text::escape(&it.why)));
    let held = holders.iter().map(|(_, r)| {
        let its = name(&mut wanted.iter().filter(|gpu| r.holder.claims.contains_key(gpu)));
        format!("{its} is held by {}", describe_holder(r))
    });
    let mut parts: Vec<_> = blocked.chain(held).take(MAX_NAMED).collect();
    let more = obstacles.len() + holders.len() - parts.len();
    parts.extend((more > 0).then(|| format!("{more} more in `gpulock status`")));
    if let Some((_, first)) = wait.kept_for.first() {
        let its = name(&mut wait.kept_for.iter().filter(|(_, other)| other == first).map(|(gpu, _)| &plan.gpus[*gpu]));
        parts.push(format!(
            "{its} is {}{}",
            kept_for(&seen.entries[plan.entries[*first]]),
            hint(wait, label.terms.as_ref().map_or(Duration::ZERO, |terms| terms.short_job))
        ));
    }
    if parts.is_empty() { "the waiters ahead of it are taking the GPUs".to_owned() } else { parts.join("; ") }
}

pub fn kept_for(entry: &QueueEntry) -> String {
    let user = sys::user_name(entry.owner);
    match &entry.label {
        Some(label) => {
            format!("kept for {user} (pid {}), who waits for {}", label.job.pid, text::count(label.want.count, "GPU"))
        }
        None => format!("kept for {user}"),
    }
}

fn hint(wait: &WaitVerdict, short_job: Duration) -> String {
    // A gap that ends at a set time shrinks while the advice is being typed.
    let lasting = |window: Duration| {
        if window == short_job { window } else { window - (window / 3).min(Duration::from_secs(30)) }
    };
    match wait.would_start_with.map(lasting) {
        None => String::new(),
        Some(limit) if limit < Duration::from_secs(1) => "; it would start now with --preemptible".to_owned(),
        Some(limit) => {
            format!("; it would start now with --time-limit {} or less, or --preemptible", units::show_duration(limit))
        }
    }
}

fn describe_holder(reservation: &Reservation) -> String {
    let user = sys::user_name(reservation.holder.owner);
    let Some(label) = &reservation.label else { return user };
    let command = text::fit(&text::escape(&label.job.command), 30);
    match reservation.stage {
        _ if !reservation.out_of_reach().is_empty() => {
            format!("{user} ({command}, which is over but for another user's process; see `gpulock status`)")
        }
        _ if label.is_leaving => format!("{user} ({command}, pid {}, which has been told to end)", label.job.pid),
        _ if reservation.is_preemptible() => {
            format!("{user} ({command}, pid {}, which gives way to a job that waits)", label.job.pid)
        }
        Stage::Lingering => {
            format!("{user} (lingering after {command}, pid {}; id {})", label.job.pid, reservation.holder.id)
        }
        _ => format!("{user} ({command}, pid {})", label.job.pid),
    }
}
