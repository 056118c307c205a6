//! Who has a claim on which GPU, read from the names in `held/` alone.
//!
//! A claim is a name, `LINEAGE.PORTION.UUID`, for the keeper's lifeline. The job has a lifeline too,
//! `ID.job`, and the claim counts while either one is alive.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::lifeline::Probe;
use super::names::{self, ClaimName};
use super::{Id, JobKey, Ledger, Portion};
use crate::gpu::Uuid;

#[derive(Clone, Debug)]
pub struct Holder {
    pub id: Id,
    /// The reservations that it is nested in, outermost first.
    pub ancestors: Vec<Id>,
    /// The nearest of them that still lives. Without one, it holds its GPUs in its own right.
    pub parent: Option<Id>,
    pub owner: u32,
    pub claims: BTreeMap<Uuid, Portion>,
    pub has_keeper: bool,
    /// One of its claims.
    pub(super) name: String,
    pub(super) tag: Option<Id>,
}

impl Holder {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, owner: self.owner }
    }

    pub fn parent_key(&self) -> Option<JobKey> {
        self.parent.map(|id| JobKey { id, owner: self.owner })
    }

    pub(super) fn job_names(&self) -> [String; 2] {
        names::job(self.id, self.tag)
    }

    pub fn lineage(&self) -> Vec<Id> {
        [&self.ancestors[..], &[self.id]].concat()
    }

    pub fn is_within(&self, other: &Holder) -> bool {
        self.owner == other.owner && self.ancestors.contains(&other.id)
    }

    pub fn share(&self) -> Option<f64> {
        Portion::share(self.claims.values().copied())
    }
}

/// The parts of a GPU that are claimed directly under a parent, or at the top.
pub fn taken<'a>(holders: impl IntoIterator<Item = &'a Holder>, parent: Option<JobKey>, gpu: &Uuid) -> u64 {
    let peers = holders.into_iter().filter(|holder| holder.parent_key() == parent);
    peers.filter_map(|holder| holder.claims.get(gpu)).map(|portion| portion.parts).sum()
}

impl Ledger {
    /// Every live holder. What dead ones left is removed on the way.
    pub fn holders(&self) -> Result<Vec<Holder>> {
        let mut found = BTreeMap::new();
        let mut seen = BTreeSet::new();
        // A parent that died after the listing may have left a nested claim that the listing missed.
        for _ in 0..4 {
            let mut all_alive = true;
            for name in self.held.entries()? {
                if seen.insert(name.clone()) {
                    all_alive &= self.examine(name, &mut found)?;
                }
            }
            if all_alive {
                break;
            }
        }
        for name in &seen {
            if names::parent_of_lockfile(name).is_some_and(|id| !found.keys().any(|live: &JobKey| live.id == id)) {
                self.held.remove(name);
            }
        }
        let with_parent = |holder: &Holder| {
            let parent = holder
                .ancestors
                .iter()
                .copied()
                .rfind(|id| *id != holder.id && found.contains_key(&JobKey { id: *id, owner: holder.owner }));
            Holder { parent, ..holder.clone() }
        };
        Ok(found.values().map(with_parent).collect())
    }

    /// The holders nested in a job, at any depth.
    pub fn holders_within(&self, job: JobKey) -> Result<Vec<Holder>> {
        // Most reservations have none, and this is on the way to every hand-off.
        let in_lineage = format!("{}-", job.id);
        if !self.held.names()?.iter().any(|name| name.contains(&in_lineage)) {
            return Ok(Vec::new());
        }
        let mut holders = self.holders()?;
        holders.retain(|holder| holder.ancestors.contains(&job.id) && holder.owner == job.owner);
        Ok(holders)
    }

    /// Adds the name to `found` if it is a live claim. Returns false for a claim that is not.
    fn examine(&self, name: String, found: &mut BTreeMap<JobKey, Holder>) -> Result<bool> {
        let Some(ClaimName { ancestors, id, portion, gpu, tag }) = ClaimName::parse(&name) else { return Ok(true) };
        let (owner, has_keeper) = match self.held.probe(&name)? {
            Probe::Alive(_, metadata) => (metadata.uid(), true),
            Probe::Dead(owner) => (owner, false),
            Probe::Missing => return Ok(false),
        };
        let holder = Holder { id, ancestors, parent: None, owner, claims: BTreeMap::new(), has_keeper, name, tag };
        if !has_keeper && self.job_lifeline(&holder)?.is_none() {
            self.labels.owned_by(owner).remove(&names::reservation_label(id));
            holder.job_names().iter().chain([&holder.name]).for_each(|name| self.held.owned_by(owner).remove(name));
            return Ok(false);
        }
        found.entry(holder.key()).or_insert(holder).claims.insert(gpu, portion);
        Ok(true)
    }

    /// Some while any process of the job still has its end.
    pub fn job_lifeline(&self, holder: &Holder) -> Result<Option<File>> {
        // In this order, because it can lose the first name at any moment, and then has the second.
        let held = self.held.owned_by(holder.owner);
        holder.job_names().iter().find_map(|name| held.lifeline(name).transpose()).transpose()
    }

    pub(super) fn keeper_of(&self, holder: &Holder) -> Result<Option<File>> {
        self.held.owned_by(holder.owner).lifeline(&holder.name)
    }

    /// A descriptor that wakes poll when the holder goes or loses its keeper. None if it has gone.
    pub fn watch(&self, holder: &Holder) -> Result<Option<File>> {
        match self.keeper_of(holder)? {
            None => self.job_lifeline(holder),
            keeper => Ok(keeper),
        }
    }

    /// Counts this process among a reservation's job until the file is closed. None once it takes no more nested runs.
    pub fn join(&self, holder: &Holder) -> Option<File> {
        let [open, _] = holder.job_names();
        self.held.owned_by(holder.owner).join_lifeline(&open).filter(|_| self.takes_nested_runs(holder))
    }

    pub fn takes_nested_runs(&self, holder: &Holder) -> bool {
        let [open, _] = holder.job_names();
        self.held.owned_by(holder.owner).stat_lifeline(&open).is_some()
    }
}
