//! Where a request competes: the lock folder, the reservation that it is nested in, and its pool.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};

use super::pool::Pool;
use super::{Request, environment};
use crate::config::Config;
use crate::gpu::{Gpu, Inventory, mask};
use crate::job::windows;
use crate::ledger::{Holder, Id, Ledger, Place};
use crate::units::WHOLE;
use crate::{sys, text};

pub struct Scope {
    /// The settings as they were when this scope was made.
    pub settings: Config,
    pub ledger: Arc<Ledger>,
    /// The reservation that the request is nested in.
    pub parent: Option<Holder>,
    pub pool: Pool,
    /// All of the host's GPUs, including those outside the pool.
    pub gpus: Vec<Gpu>,
    /// The most that this user may hold, including this request. None if no cap applies.
    pub max_parts: Option<u64>,
    /// A remark on CUDA_VISIBLE_DEVICES, to append to messages. It is usually empty.
    pub mask_hint: String,
    /// The jobs that we are in, and that take no more nested runs. We wait until their keepers have freed the GPUs.
    closed_jobs: Vec<Holder>,
    /// Keeps the parent alive while we wait.
    _parent_lifeline: Option<File>,
}

impl Scope {
    pub fn new(settings: Config, request: &Request, mask: Option<&str>, inventory: &Inventory) -> Result<Scope> {
        let ledger = Ledger::create(settings.lock_folder())?;
        ledger.make_lockfiles(&inventory.uuids());
        let ids = environment::inherited_ids();
        let mut found = None;
        let mut closed_jobs = Vec::new();
        let mut mask_hint = String::new();
        if !ids.is_empty()
            && let Some(mask) = mask
        {
            let (holders, hint) = possible_parents(&ledger, &ids, mask)?;
            mask_hint = hint;
            (found, closed_jobs) = find_parent(&ledger, &ids, &holders, &mask::visible(mask, &inventory.gpus)?);
        }
        // Nothing would end such a job, and it may be waiting for us.
        if let Some(Holder { id, .. }) = closed_jobs.iter().find(|job| !job.has_keeper) {
            bail!(
                "this is part of job {id}, which was being ended, and has lost its keeper\n\
                 No more runs can start in it. End it with: gpulock cancel {id}"
            );
        }
        let (parent, _parent_lifeline) = found.unzip();
        let mut inventory = inventory.clone();
        // A parent's GPUs were not excluded when it took them. And under --confine, their numbers have changed since.
        if parent.is_none() {
            inventory.exclude(&settings.exclude);
        }
        let pool = Pool::resolve(request, &inventory, mask, parent.as_ref());
        let pool = pool.map_err(|error| anyhow!("{error}\n{}", mask_hint.trim_start_matches("; ")))?;
        // A nested run divides its parent's GPUs, which already count towards the cap.
        let max_gpus = settings.rules.max_gpus().filter(|_| parent.is_none() && !request.is_preemptible);
        if let Some(max_gpus) = max_gpus {
            check_fits_cap(&ledger, &ids, &pool, max_gpus)?;
        }
        Ok(Scope {
            max_parts: max_gpus.map(|most| u64::from(most) * WHOLE),
            settings,
            ledger: Arc::new(ledger),
            parent,
            pool,
            gpus: inventory.gpus,
            mask_hint,
            closed_jobs,
            _parent_lifeline,
        })
    }

    /// The request's time limit, after the host's rules are applied.
    pub fn time_limit(&self, request: &Request) -> Option<Duration> {
        let nested_after = self.parent.as_ref().map(|parent| self.ledger.time_since_outermost_grant(parent));
        self.settings.rules.time_limit(request.time_limit, nested_after)
    }

    pub fn parent_id(&self) -> Option<Id> {
        self.parent.as_ref().map(|parent| parent.id)
    }

    /// The places in the queue that we compete in.
    pub fn places(&self) -> Result<Vec<Place>> {
        self.ledger.places(self.parent.as_ref().map(Holder::key))
    }

    /// Whether the lock folder, the parent or the settings have changed, so that a new scope is needed.
    pub fn is_outdated(&self) -> bool {
        !self.ledger.is_intact()
            || self.parent.as_ref().is_some_and(|parent| !self.ledger.takes_nested_runs(parent))
            || self.has_changed_unannounced()
    }

    /// Whether something has changed of which nobody tells us: the settings, or a closed job has lost its keeper.
    pub fn has_changed_unannounced(&self) -> bool {
        self.closed_jobs.iter().any(|job| matches!(self.ledger.keeper_of(job), Ok(None)))
            || self.settings.if_changed().is_some()
    }
}

/// Refuses a request that max_gpus_per_user would keep waiting for ever.
///
/// The jobs that make the request (`ids`) count too, because they may not end before it is served.
fn check_fits_cap(ledger: &Ledger, ids: &[Id], pool: &Pool, max_gpus: u32) -> Result<()> {
    let all = if ids.is_empty() { Vec::new() } else { ledger.reservations()? };
    let asking = all.iter().filter(|r| ids.contains(&r.holder.id));
    let held: u64 = asking.map(|r| r.parts_towards_cap(sys::uid())).sum();
    let largest = pool.candidates.iter().map(|candidate| candidate.portion.parts).max().unwrap_or(0);
    ensure!(
        held + largest * pool.count as u64 <= u64::from(max_gpus) * WHOLE,
        "cannot ever reserve {}{}: this host's max_gpus_per_user is {max_gpus}\nAsk for fewer, or add --preemptible.",
        text::count(pool.count, "GPU"),
        if held > 0 { " beside this job's own" } else { "" }
    );
    Ok(())
}

/// Our user's live reservations among `ids`, and the text for [`Scope::mask_hint`].
///
/// A job is left out if we have its variables only by accident: we run in a later window of a server that it started.
fn possible_parents(ledger: &Ledger, ids: &[Id], mask: &str) -> Result<(Vec<Holder>, String)> {
    let mut holders = ledger.holders()?;
    holders.retain(|holder| ids.contains(&holder.id) && holder.owner == sys::uid());
    let mut hint = environment::stale_mask_hint(&holders, ids, mask);
    let reservations = ledger.with_labels(holders.clone())?;
    if let Some(job) = reservations.iter().find(|job| windows::is_opened_from_outside(job)) {
        holders.retain(|holder| holder.id != job.holder.id);
        hint = format!(
            "; this window has {} only because job {} started its server (to use any GPU, unset it)",
            mask::show(mask),
            job.holder.id
        );
    }
    Ok((holders, hint))
}

/// The reservation that this job is nested in (guarantee 10), with a descriptor of its lifeline. Also returns the
/// reservations that were passed over because they take no more nested runs.
fn find_parent(
    ledger: &Ledger,
    ids: &[Id],
    holders: &[Holder],
    visible: &[&Gpu],
) -> (Option<(Holder, File)>, Vec<Holder>) {
    let has_visible_gpu =
        |holder: &Holder| visible.iter().flat_map(|gpu| &gpu.uuid).any(|uuid| holder.claims.contains_key(uuid));
    let find = |id: &Id| holders.iter().find(|holder| holder.id == *id && has_visible_gpu(holder));
    let mut closed = Vec::new();
    for holder in ids.iter().filter_map(find) {
        match ledger.join(holder) {
            Some(lifeline) => return (Some((holder.clone(), lifeline)), closed),
            None => closed.push(holder.clone()),
        }
    }
    (None, closed)
}
