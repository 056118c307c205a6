//! Where a request competes: the lock folder, the reservation that it is nested in, and its pool.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::pool::Pool;
use super::{Request, Requester, environment};
use crate::config::Config;
use crate::gpu::{Gpu, Inventory, mask};
use crate::job::windows;
use crate::ledger::{Holder, Id, Ledger, Place};
use crate::units::WHOLE;
use crate::{sys, text};

pub struct Scope {
    /// As they were read when this was made.
    pub settings: Config,
    pub ledger: Arc<Ledger>,
    pub parent: Option<Holder>,
    pub pool: Pool,
    pub gpus: Vec<Gpu>,
    /// The most that this user may hold, with this request.
    pub max_parts: Option<u64>,
    /// A remark on the mask, for messages. It is usually empty.
    pub mask_hint: String,
    /// Keeps the parent alive meanwhile.
    _joined: Option<File>,
}

impl Scope {
    pub fn new(settings: Config, request: &Request, requester: &Requester, inventory: &Inventory) -> Result<Scope> {
        let ledger = Ledger::create(settings.lock_folder())?;
        ledger.make_lockfiles(&inventory.uuids());
        let (ids, mask) = (environment::inherited_ids(), requester.mask.as_deref());
        let (mut found, mut mask_hint) = (None, String::new());
        if let Some(mask) = mask.filter(|_| !ids.is_empty()) {
            let mut holders = ledger.holders()?;
            holders.retain(|holder| ids.contains(&holder.id) && holder.owner == sys::uid());
            mask_hint = environment::stale_mask_hint(&holders, &ids, mask);
            if let Some(job) =
                ledger.with_labels(holders.clone())?.iter().find(|it| windows::is_opened_from_outside(it))
            {
                holders.retain(|holder| holder.id != job.holder.id);
                mask_hint = format!(
                    "; this window has {}={mask} only because job {} started its server (to use any GPU, unset it)",
                    mask::NAME,
                    job.holder.id
                );
            }
            found = find_parent(&ledger, &ids, &holders, &mask::visible(mask, &inventory.gpus)?);
        }
        let (parent, _joined) = found.unzip();
        let mut inventory = inventory.clone();
        // A parent's GPUs have passed this test, and under --confine their numbers have changed since.
        if parent.is_none() {
            inventory.exclude(&settings.exclude);
        }
        let pool = Pool::resolve(request, &inventory, mask, parent.as_ref());
        let pool = pool.map_err(|error| anyhow!("{error}\n{}", mask_hint.trim_start_matches("; ")))?;
        // A nested run divides what is counted already.
        let max_gpus = settings.rules.max_gpus().filter(|_| parent.is_none() && !request.is_preemptible);
        max_gpus.map_or(Ok(()), |most| check_size(&ledger, &ids, &pool, most))?;
        Ok(Scope {
            max_parts: max_gpus.map(|most| u64::from(most) * WHOLE),
            settings,
            ledger: Arc::new(ledger),
            parent,
            pool,
            gpus: inventory.gpus,
            mask_hint,
            _joined,
        })
    }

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

    /// The settings as they are now, if they have changed for a waiter. A file that is broken changes nothing.
    pub fn changed_settings(&self) -> Option<Config> {
        let (old, new) = (&self.settings, Config::load(self.settings.flags.clone()).ok()?);
        let has_changed = (&old.exclude, old.rules) != (&new.exclude, new.rules);
        has_changed.then(|| Config { exclude: new.exclude, rules: new.rules, ..old.clone() })
    }

    pub fn is_outdated(&self) -> bool {
        !self.ledger.is_intact()
            || self.parent.as_ref().is_some_and(|parent| !self.ledger.takes_nested_runs(parent))
            || self.changed_settings().is_some()
    }
}

/// A request that the cap would keep waiting for good is refused. So is one that would wait for the job that makes it.
fn check_size(ledger: &Ledger, ids: &[Id], pool: &Pool, max_gpus: u32) -> Result<()> {
    let all = if ids.is_empty() { Vec::new() } else { ledger.reservations()? };
    let asking = all.iter().filter(|r| ids.contains(&r.holder.id));
    let held: u64 = asking.map(|r| r.counted_for(sys::uid())).sum();
    let largest = pool.candidates.iter().map(|candidate| candidate.portion.parts).max().unwrap_or(0);
    ensure!(
        held + largest * pool.count as u64 <= u64::from(max_gpus) * WHOLE,
        "cannot ever reserve {}{}: this host's max_gpus_per_user is {max_gpus}\nAsk for fewer, or add --preemptible.",
        text::count(pool.count, "GPU"),
        if held > 0 { " beside this job's own" } else { "" }
    );
    Ok(())
}

/// The reservation that this job is nested in (guarantee 10), and a descriptor of its lifeline.
fn find_parent(ledger: &Ledger, ids: &[Id], holders: &[Holder], visible: &[&Gpu]) -> Option<(Holder, File)> {
    let is_named =
        |holder: &Holder| visible.iter().flat_map(|gpu| &gpu.uuid).any(|uuid| holder.claims.contains_key(uuid));
    let find = |id: &Id| holders.iter().find(|holder| holder.id == *id && is_named(holder));
    ids.iter().filter_map(find).find_map(|parent| Some((parent.clone(), ledger.join(parent)?)))
}
