//! Who has a claim on which GPU, read from the names in `held/` alone.
//!
//! A claim is a name, `LINEAGE.PORTION.UUID`, for the keeper's lifeline. The job has a lifeline too,
//! `ID.job`. The claim counts while either lifeline is alive.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

use super::lifeline::Probe;
use super::names::{self, ClaimName, JobLifelineNames};
use super::{Id, JobKey, Ledger, Portion};
use crate::gpu::Uuid;

/// The most times that one call of `holders` lists the folder.
const MAX_LISTINGS: usize = 4;

/// A live reservation, as its claims show it.
#[derive(Clone, Debug)]
pub struct Holder {
    pub id: Id,
    /// The reservations that it is nested in, outermost first.
    pub ancestors: Vec<Id>,
    /// The nearest ancestor that still lives. With None, the holder has its GPUs in its own right.
    pub parent: Option<Id>,
    pub owner: u32,
    pub claims: BTreeMap<Uuid, Portion>,
    pub has_keeper: bool,
    /// The name of one of its claims.
    pub(super) name: String,
    /// The random tag in its files' names, if someone else had taken a usual name.
    pub(super) tag: Option<Id>,
}

impl Holder {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, owner: self.owner }
    }

    pub fn parent_key(&self) -> Option<JobKey> {
        self.parent.map(|id| JobKey { id, owner: self.owner })
    }

    pub(super) fn job_names(&self) -> JobLifelineNames {
        JobLifelineNames::new(self.id, self.tag)
    }

    /// The ids of its ancestors, outermost first, and then its own id.
    pub fn lineage(&self) -> Vec<Id> {
        [&self.ancestors[..], &[self.id]].concat()
    }

    /// Whether this holder is nested in `other`, at any depth.
    pub fn is_within(&self, other: &Holder) -> bool {
        self.owner == other.owner && self.ancestors.contains(&other.id)
    }

    pub fn share(&self) -> Option<f64> {
        Portion::share(self.claims.values().copied())
    }
}

/// The parts of a GPU that the direct children of `parent` have claimed. With None, those of holders with no parent.
pub fn taken<'a>(holders: impl IntoIterator<Item = &'a Holder>, parent: Option<JobKey>, gpu: &Uuid) -> u64 {
    let peers = holders.into_iter().filter(|holder| holder.parent_key() == parent);
    peers.filter_map(|holder| holder.claims.get(gpu)).map(|portion| portion.parts).sum()
}

fn nearest_live_ancestor(holder: &Holder, live: &BTreeMap<JobKey, Holder>) -> Option<Id> {
    let is_live = |id: Id| live.contains_key(&JobKey { id, owner: holder.owner });
    holder.ancestors.iter().copied().rfind(|id| *id != holder.id && is_live(*id))
}

impl Ledger {
    /// Every live holder. Removes the files that dead holders left.
    pub fn holders(&self) -> Result<Vec<Holder>> {
        let mut live = BTreeMap::new();
        let mut seen = BTreeSet::new();
        // List again after finding a dead claim. A parent that died after the listing may have left a nested claim
        // that the listing missed.
        for _ in 0..MAX_LISTINGS {
            let mut all_alive = true;
            for name in self.held.list_and_sweep()? {
                if seen.insert(name.clone())
                    && let Some(claim) = ClaimName::parse(&name)
                {
                    all_alive &= self.add_if_alive(name, claim, &mut live)?;
                }
            }
            if all_alive {
                break;
            }
        }
        // Remove the nested lockfiles, marks and extensions of reservations that have gone.
        for name in &seen {
            if names::reservation_of_lock_name(name).is_some_and(|id| !live.keys().any(|job| job.id == id)) {
                self.held.remove(name);
            }
        }
        Ok(live
            .values()
            .map(|holder| Holder { parent: nearest_live_ancestor(holder, &live), ..holder.clone() })
            .collect())
    }

    /// The holders nested in a job, at any depth.
    pub fn holders_within(&self, job: JobKey) -> Result<Vec<Holder>> {
        // Check the names first. Most reservations have no nested holder, and every hand-off waits for this call.
        let in_lineage = format!("{}-", job.id);
        if !self.held.names()?.iter().any(|name| name.contains(&in_lineage)) {
            return Ok(Vec::new());
        }
        let mut holders = self.holders()?;
        holders.retain(|holder| holder.ancestors.contains(&job.id) && holder.owner == job.owner);
        Ok(holders)
    }

    /// Adds a live claim to its holder in `live`, and removes the files of a dead claim. Returns whether it is alive.
    fn add_if_alive(&self, name: String, claim: ClaimName, live: &mut BTreeMap<JobKey, Holder>) -> Result<bool> {
        let ClaimName { ancestors, id, portion, gpu, tag } = claim;
        let (owner, has_keeper) = match self.held.probe(&name)? {
            Probe::Alive(_, metadata) => (metadata.uid(), true),
            Probe::Dead(owner) => (owner, false),
            Probe::Missing => return Ok(false),
        };
        let holder = Holder { id, ancestors, parent: None, owner, claims: BTreeMap::new(), has_keeper, name, tag };
        if !has_keeper && self.job_lifeline(&holder)?.is_none() {
            self.labels.owned_by(owner).remove(&names::reservation_label(id));
            for name in holder.job_names().both() {
                self.held.owned_by(owner).remove(name);
            }
            self.held.owned_by(owner).remove(&holder.name);
            return Ok(false);
        }
        live.entry(holder.key()).or_insert(holder).claims.insert(gpu, portion);
        Ok(true)
    }

    /// The writing end of the job's lifeline. None once no process of the job has the reading end.
    pub fn job_lifeline(&self, holder: &Holder) -> Result<Option<File>> {
        let held = self.held.owned_by(holder.owner);
        let names = holder.job_names();
        // In this order, because the lifeline can lose its first name at any moment, and then has the second.
        match held.lifeline(&names.open)? {
            None => held.lifeline(&names.closed),
            lifeline => Ok(lifeline),
        }
    }

    /// The writing end of the keeper's lifeline. None if the keeper has gone.
    pub fn keeper_of(&self, holder: &Holder) -> Result<Option<File>> {
        self.held.owned_by(holder.owner).lifeline(&holder.name)
    }

    /// A descriptor that wakes poll when the holder goes or loses its keeper. None if the holder has gone.
    pub fn watch(&self, holder: &Holder) -> Result<Option<File>> {
        match self.keeper_of(holder)? {
            None => self.job_lifeline(holder),
            keeper => Ok(keeper),
        }
    }

    /// Makes this process a part of the holder's job until the file is closed.
    ///
    /// None once the holder takes no more nested runs.
    pub fn join(&self, holder: &Holder) -> Option<File> {
        let open = holder.job_names().open;
        self.held.owned_by(holder.owner).join_lifeline(&open).filter(|_| self.takes_nested_runs(holder))
    }

    /// Whether a run may still nest in the holder. It may while the job's lifeline has its first name.
    pub fn takes_nested_runs(&self, holder: &Holder) -> bool {
        let open = holder.job_names().open;
        self.held.owned_by(holder.owner).stat_lifeline(&open).is_some()
    }
}
