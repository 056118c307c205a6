//! Why a waiter waits, in one short line. The table, the waiting line and the refusal all take it from here.
//!
//! It gives the one cause that tells the user most. `status` shows all the rest, GPU by GPU.

use std::collections::BTreeSet;
use std::time::Duration;

use unicode_width::UnicodeWidthStr;

use super::planner::{Choice, Verdict, WaitVerdict, WorldBooking, WorldWaiter};
use super::{Observation, Plan};
use crate::gpu::{Gpu, Uuid};
use crate::ledger::{QueueEntry, Reservation, Stage, TicketLabel};
use crate::{sys, text, units};

pub const DRIVER_TROUBLE: &str = "the NVIDIA driver does not answer";

/// In terminal columns.
const LONGEST_REASON: usize = 120;
/// A longer list of GPUs is given as their number.
const LONGEST_GPU_LIST: usize = 16;

/// Says why a waiter waits. `at` is its index in `seen.entries`. `gpus` are used to name GPUs by number.
pub fn reason(seen: &Observation, plan: &Plan, at: usize, gpus: &[Gpu]) -> String {
    let entry = &seen.entries[at];
    let verdict = plan.entries.binary_search(&at).ok().map(|me| (&plan.world.waiters[me], &plan.verdicts[me]));
    let words = match (&entry.label, verdict) {
        (Some(label), _) if label.state.has_driver_trouble => DRIVER_TROUBLE.to_owned(),
        (Some(label), Some((_, Verdict::Wait(wait)))) if wait.is_over_cap => over_cap(label, wait),
        (Some(label), Some((waiter, Verdict::Wait(wait)))) => {
            Causes { seen, plan, gpus, label, waiter, wait }.main_cause()
        }
        (None, _) if entry.place.is_bare() => "the lock folder has no room for its description".to_owned(),
        (_, Some(_)) => "it is about to start".to_owned(),
        (_, None) => "it is stopped, so others pass it".to_owned(),
    };
    text::fit(&words, LONGEST_REASON)
}

/// Why a free GPU is not handed out.
pub fn kept_for(entry: &QueueEntry) -> String {
    match &entry.label {
        Some(label) => {
            format!("kept for {}, who waits for {}", name_waiter(entry), text::count(label.want.count, "GPU"))
        }
        None => format!("kept for {}", name_waiter(entry)),
    }
}

fn over_cap(label: &TicketLabel, wait: &WaitVerdict) -> String {
    let most = label.terms.as_ref().and_then(|terms| terms.max_parts).unwrap_or(0) / units::WHOLE;
    if wait.is_behind_own_request {
        format!("an earlier job of this user goes first, because max_gpus_per_user is {most}")
    } else {
        format!("this user would go over max_gpus_per_user, which is {most}; --preemptible jobs do not count")
    }
}

/// What keeps one waiter from its GPUs.
struct Causes<'a> {
    seen: &'a Observation,
    plan: &'a Plan,
    gpus: &'a [Gpu],
    label: &'a TicketLabel,
    waiter: &'a WorldWaiter,
    wait: &'a WaitVerdict,
}

impl Causes<'_> {
    fn main_cause(&self) -> String {
        // First comes a cause that the user can act on, and then a cause that may not pass by itself.
        self.advice()
            .or_else(|| self.jobs_to_preempt())
            .or_else(|| self.booked())
            .or_else(|| self.obstacle())
            .or_else(|| self.held_by(self.seen.reservations.iter()))
            .or_else(|| self.kept().map(|(gpus, other)| format!("{gpus} {}", kept_for(other))))
            .unwrap_or_else(|| "the waiters ahead of it are taking the GPUs".to_owned())
    }

    /// The GPUs that have room but are kept for an earlier waiter, as "GPU 1 is", and that waiter.
    fn kept(&self) -> Option<(String, &QueueEntry)> {
        let (_, first) = self.wait.kept_for.first()?;
        let kept = self.wait.kept_for.iter().filter(|(_, other)| other == first);
        let gpus = self.gpus_are(kept.map(|(gpu, _)| &self.plan.gpus[*gpu]));
        Some((gpus, &self.seen.entries[self.plan.entries[*first]]))
    }

    /// The booking that is most in the way. One on a GPU that is taken anyway counts only if it leaves too few GPUs.
    fn booked(&self) -> Option<String> {
        let full = self.full_gpus();
        let with_bar =
            |choice: &Choice| Some((&self.plan.gpus[choice.gpu], *self.plan.world.bar(self.waiter, choice.gpu)?));
        let mut barred: Vec<(&Uuid, WorldBooking)> = self.waiter.choices.iter().filter_map(with_bar).collect();
        if self.waiter.choices.len() - barred.len() >= self.waiter.count {
            barred.retain(|(gpu, _)| !full.contains(gpu) || self.seen.holders_of(gpu).all(Reservation::gives_way));
        }
        // If the waiter could start at once, name the booking that the advice would keep it clear of.
        let now = self.seen.now;
        let is_in_vain = |it: &WorldBooking| {
            self.wait.would_start_with.is_some_and(|window| it.is_drain_in_force(now) || it.window(now) < window)
        };
        let (_, first) =
            barred.iter().min_by_key(|(gpu, it)| (is_in_vain(it), full.contains(gpu), it.from, it.user))?;
        let gpus = self.gpus_are(barred.iter().filter(|(_, it)| it.index == first.index).map(|(gpu, _)| *gpu));
        Some(format!("{gpus} {}", self.seen.calendar.bookings[first.index].describe(self.seen.clock)))
    }

    /// Names the options that would start this waiter at once on kept or booked GPUs, because it would give them back
    /// in time.
    fn advice(&self) -> Option<String> {
        let window = self.wait.would_start_with?;
        let kept = self.kept().map(|(gpus, other)| format!("{gpus} kept for {}", name_waiter(other)));
        let cause = kept.or_else(|| self.booked())?;
        let is_short_job = self.label.terms.as_ref().is_some_and(|terms| terms.short_job == window);
        // `short_job` is a fixed length. Any other window ends at a set time, so it shrinks while the user types.
        let limit = if is_short_job { window } else { window - (window / 3).min(Duration::from_secs(30)) };
        let options = if limit < Duration::from_secs(1) {
            "--preemptible".to_owned()
        } else {
            format!("--time-limit {} or less, or --preemptible", units::show_duration(limit))
        };
        Some(with_ending(&cause, &format!("; it would start now with {options}")))
    }

    fn jobs_to_preempt(&self) -> Option<String> {
        let keys: Vec<_> = self.wait.preempts.iter().map(|at| self.plan.world.holders[*at].key()).collect();
        self.held_by(self.seen.reservations.iter().filter(|reservation| keys.contains(&reservation.holder.key())))
    }

    /// The first obstacle, and how many other wanted GPUs are not free either.
    fn obstacle(&self) -> Option<String> {
        let wanted = &self.label.want.gpus;
        let first = wanted.iter().find_map(|gpu| self.seen.obstacle(self.label, gpu))?;
        let full = self.full_gpus();
        let is_blocked = |gpu: &&Uuid| self.seen.obstacle(self.label, gpu).is_some() || full.contains(gpu);
        let others = match wanted.iter().filter(|gpu| **gpu != first.gpu).filter(is_blocked).count() {
            0 => String::new(),
            1 => "; 1 other GPU is not free".to_owned(),
            count => format!("; {count} other GPUs are not free"),
        };
        Some(with_ending(&format!("{} {}", self.gpus_are([&first.gpu]), text::escape(&first.why)), &others))
    }

    /// The wanted GPUs that have too little room left. A share may fit beside a holder.
    fn full_gpus(&self) -> Vec<&Uuid> {
        let mut full = Vec::new();
        for choice in &self.waiter.choices {
            let gpu = &self.plan.gpus[choice.gpu];
            if self.seen.taken(gpu) + choice.parts + choice.excess > self.plan.world.capacities[choice.gpu] {
                full.push(gpu);
            }
        }
        full
    }

    /// Describes the reservations that are in the way: one in full, or a summary of several.
    fn held_by<'r>(&self, reservations: impl Iterator<Item = &'r Reservation>) -> Option<String> {
        let full = self.full_gpus();
        let holds = |reservation: &Reservation, gpu: &Uuid| reservation.holder.claims.contains_key(gpu);
        let holders: Vec<_> = reservations.filter(|it| full.iter().any(|gpu| holds(it, gpu))).collect();
        let gpus = self.gpus_are(full.into_iter().filter(|gpu| holders.iter().any(|it| holds(it, gpu))));
        match holders[..] {
            [] => None,
            [holder] => Some(format!("{gpus} held by {}", describe_holder(holder))),
            _ => Some(format!("{gpus} held by {}", describe_holders(&holders))),
        }
    }

    /// "GPU 0 is", "GPUs 0,1 are" or "12 GPUs are".
    fn gpus_are<'u>(&self, uuids: impl IntoIterator<Item = &'u Uuid>) -> String {
        let id = |uuid: &Uuid| match self.gpus.iter().find(|gpu| gpu.uuid.as_ref() == Some(uuid)) {
            Some(gpu) => gpu.id(),
            None => format!("{:.12}", uuid.to_string()),
        };
        let ids: Vec<_> = uuids.into_iter().map(id).collect();
        let list = ids.join(",");
        match ids.len() {
            1 => format!("GPU {list} is"),
            _ if list.len() <= LONGEST_GPU_LIST => format!("GPUs {list} are"),
            count => format!("{count} GPUs are"),
        }
    }
}

/// Joins two texts. If they are too long for a reason, the first is cut.
fn with_ending(start: &str, ending: &str) -> String {
    text::fit(start, LONGEST_REASON.saturating_sub(ending.width())) + ending
}

fn name_user(uid: u32) -> String {
    text::fit_name(&sys::user_name(uid))
}

fn name_waiter(entry: &QueueEntry) -> String {
    match entry.label.as_ref().filter(|_| !entry.is_parked()) {
        Some(label) => format!("{} (pid {})", name_user(entry.owner), label.job.pid),
        None => name_user(entry.owner),
    }
}

fn describe_holder(reservation: &Reservation) -> String {
    let user = name_user(reservation.holder.owner);
    let Some(label) = &reservation.label else { return user };
    let command = text::fit_name(&text::escape(&label.job.command));
    let pid = label.job.pid;
    if !reservation.out_of_reach().is_empty() {
        format!("{user} ({command}, kept by another user's process; see `gpulock status`)")
    } else if label.is_leaving {
        format!("{user} ({command}, pid {pid}, told to end)")
    } else if reservation.is_preemptible() {
        format!("{user} ({command}, pid {pid}, preemptible)")
    } else if reservation.gives_way() {
        format!("{user} ({command}, pid {pid}, idle)")
    } else if reservation.stage == Stage::Lingering {
        format!("{user} (lingering after {command}, pid {pid}; id {})", reservation.holder.id)
    } else {
        format!("{user} ({command}, pid {pid})")
    }
}

fn describe_holders(holders: &[&Reservation]) -> String {
    let owners: BTreeSet<_> = holders.iter().map(|reservation| reservation.holder.owner).collect();
    let users = match owners.len() {
        ..=2 => text::join(owners.into_iter().map(name_user), " and "),
        count => text::count(count, "user"),
    };
    let mut remarks = Vec::new();
    for (count, word) in [
        (holders.iter().filter(|holder| holder.is_preemptible()).count(), "preemptible"),
        (holders.iter().filter(|holder| holder.reclaimable_since().is_some()).count(), "idle"),
        (holders.iter().filter(|holder| holder.stage == Stage::Lingering).count(), "lingering"),
    ] {
        if count > 0 {
            remarks.push(format!("{count} {word}"));
        }
    }
    let remarks = if remarks.is_empty() { String::new() } else { format!(" ({})", remarks.join(", ")) };
    format!("{} of {users}{remarks}", text::count(holders.len(), "job"))
}
