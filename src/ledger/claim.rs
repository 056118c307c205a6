//! Taking GPUs, and giving them back.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;

use super::lockfile::{try_lock, unlock};
use super::names::{self, ClaimName};
use super::orders::{self, Inbox, Order};
use super::{Holder, Id, Ledger, LockMode, Portion, ReservationLabel, label, taken, unusable};
use crate::gpu::Uuid;
use crate::sys::procfs::{self, FileId};
use crate::units::WHOLE;
use crate::{sys, text};

/// Keeps a claim's name within a file name's 255 bytes.
const DEEPEST: usize = 12;

/// One GPU of an attempt.
#[derive(Clone)]
pub struct Bid {
    pub gpu: Uuid,
    pub portion: Portion,
    /// Parts that must stay unclaimed, as their memory is in use already.
    pub excess: u64,
    pub lock: LockMode,
}

pub enum Claimed {
    Won(Box<Claim>),
    Locked(Uuid),
    /// Its lockfile cannot be used, and why.
    Unlockable(Uuid, String),
    /// The locks were had, but the claims would exceed the GPU, or the parent has closed. With the withdrawn
    /// claim's lifeline.
    Crowded(File),
}

/// Our own reservation. Dropping it closes our descriptors and no more: it never unlocks.
pub struct Claim {
    pub id: Id,
    pub bids: Vec<Bid>,
    pub label: ReservationLabel,
    names: Vec<String>,
    locks: Vec<File>,
    keeper_end: File,
    /// None in the keeper.
    job_end: Option<File>,
    job_watch: File,
    label_file: File,
    inbox: Inbox,
}

impl Ledger {
    /// Takes every GPU or none, and never blocks (guarantee 5).
    pub fn claim(&self, id: Id, parent: Option<&Holder>, bids: Vec<Bid>, label: ReservationLabel) -> Result<Claimed> {
        label.check_size()?;
        let outer = parent.map(Holder::lineage).unwrap_or_default();
        ensure!(
            outer.len() < DEEPEST,
            "reservations are nested more than {DEEPEST} deep\nRelease one, or nest fewer runs."
        );

        // In one order, so that of two overlapping attempts one wins.
        let mut ordered: Vec<_> = bids.iter().collect();
        ordered.sort_by_key(|bid| &bid.gpu);
        let mut locks = Vec::new();
        for bid in &ordered {
            let file = match self.lockfile(outer.last().copied(), &bid.gpu) {
                Ok(file) => file,
                // That is the fault of the whole folder, and not of this GPU.
                Err(error) if self.root.is_read_only() => return Err(error),
                Err(error) => return Ok(Claimed::Unlockable(bid.gpu.clone(), text::one_line(&error))),
            };
            if !try_lock(&file, bid.lock)? {
                return Ok(Claimed::Locked(bid.gpu.clone()));
            }
            locks.push(file);
        }

        let name = |bid: &Bid| ClaimName { ancestors: outer.clone(), id, portion: bid.portion, gpu: bid.gpu.clone() };
        let names: Vec<_> = bids.iter().map(|bid| name(bid).text()).collect();
        let (first, others) = names.split_first().context("no GPU to claim")?;
        let keeper_end = self.held.publish_lifeline(first)?;
        let failed = |errno| unusable("write in", &self.held.path_of(""), errno);
        others.iter().try_for_each(|name| self.held.link(first, name)).map_err(failed)?;
        let job_end = self.held.make_lifeline(&names::job(id), OFlag::O_RDONLY).map_err(failed)?;
        let job_watch = self.held.open(&names::job(id), OFlag::O_WRONLY).map_err(failed)?;
        let label_file = self.create_label(&names::reservation_label(id));
        let label_file = label_file.map_err(|error| unusable("write in", &self.labels.path_of(""), error))?;

        let mut sound = true;
        for (_, file) in ordered.iter().zip(&locks).filter(|(bid, _)| bid.portion.shared) {
            sound &= try_lock(file, LockMode::Shared)?;
        }
        // Publish, then look: of two rivals, at least one sees the other. This alone keeps shares
        // within the whole, and keeps a deleted lockfile from freeing its GPU.
        let holders = self.holders()?;
        sound &= bids.iter().all(|bid| fits(&holders, id, &bid.gpu, bid.excess));
        sound &= outer.last().is_none_or(|parent| self.takes_nested_runs(*parent));

        let claim = Claim {
            id,
            bids,
            label,
            names,
            locks,
            keeper_end,
            job_end: Some(job_end),
            job_watch,
            label_file,
            inbox: Inbox::default(),
        };
        if sound {
            claim.write_label();
            return Ok(Claimed::Won(Box::new(claim)));
        }
        Ok(Claimed::Crowded(claim.release(self)))
    }
}

/// Whether a holder and its peers stay within what there is of a GPU.
fn fits(holders: &[Holder], id: Id, gpu: &Uuid, excess: u64) -> bool {
    let find = |id| holders.iter().find(|holder| holder.id == id && holder.owner == sys::uid());
    let Some(holder) = holders.iter().find(|holder| holder.id == id) else { return false };
    let parent = holder.parent.and_then(find);
    let room = parent.and_then(|parent| parent.claims.get(gpu)).map_or(WHOLE, |portion| portion.parts);
    // Joining a parent that has no keeper can revive it just after someone else took its GPU.
    taken(holders, holder.parent, gpu) + excess <= room
        && parent.is_none_or(|parent| {
            parent.has_keeper || (parent.ancestors.len() < holder.ancestors.len() && fits(holders, parent.id, gpu, 0))
        })
}

impl Claim {
    pub fn gpus(&self) -> Vec<Uuid> {
        self.bids.iter().map(|bid| bid.gpu.clone()).collect()
    }

    pub fn share(&self) -> Option<f64> {
        Portion::share(self.bids.iter().map(|bid| bid.portion))
    }

    /// What the job holds: enough to keep the GPUs without a keeper.
    pub fn job_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.locks.iter().chain(&self.job_end).map(AsFd::as_fd).collect()
    }

    pub fn keeper_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.locks.iter().chain([&self.keeper_end, &self.job_watch, &self.label_file]).map(AsFd::as_fd).collect()
    }

    /// For the keeper, in which the job's descriptor is closed already.
    pub fn without_job_end(mut self) -> Claim {
        std::mem::forget(self.job_end.take());
        self
    }

    /// Wakes poll when an order may have come.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.keeper_end.as_fd()
    }

    /// Wakes poll once no process holds the job's lifeline.
    pub fn job_watch(&self) -> BorrowedFd<'_> {
        self.job_watch.as_fd()
    }

    pub fn job_has_gone(&self) -> bool {
        sys::fd::is_ready(&self.job_watch)
    }

    pub fn job_lifeline_id(&self) -> Option<FileId> {
        self.job_watch.metadata().ok().map(|metadata| procfs::file_id(&metadata))
    }

    /// Returns whether it had been rung.
    pub fn empty_bell(&mut self) -> bool {
        self.inbox.read(&self.keeper_end)
    }

    pub fn start_time_limit(&mut self, limit: Option<Duration>) {
        self.label.start_time_limit(limit);
        let _ = limit.map(|_| orders::set_deadline(&self.keeper_end, Duration::ZERO));
    }

    /// How much time has been added since the last call.
    pub fn new_extension(&mut self) -> Option<Duration> {
        let (old, new) = (self.label.until_uptime?, orders::deadline(&self.keeper_end)?);
        let more = new.checked_sub(old).filter(|more| !more.is_zero())?;
        let until = self.label.until.and_then(|until| until.checked_add(more).ok());
        self.relabel(|label| (label.until, label.until_uptime) = (until, Some(new)));
        Some(more)
    }

    /// An order to end by force is returned only once.
    pub fn new_order(&mut self) -> Option<Order> {
        self.inbox.new_order(&self.keeper_end)
    }

    pub fn relabel(&mut self, change: impl FnOnce(&mut ReservationLabel)) {
        change(&mut self.label);
        self.write_label();
    }

    /// Without its label, others would take the job for one with no time limit.
    pub fn restore_label(&mut self, ledger: &Ledger) {
        if self.label_file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
            && let Ok(file) = ledger.create_label(&names::reservation_label(self.id))
        {
            self.label_file = file;
            self.write_label();
        }
    }

    fn write_label(&self) {
        // A full disk costs the description, not the GPU.
        let _ = label::append(&self.label_file, &self.label);
    }

    /// Admits no more nested runs. A nested run publishes its claim and then looks for this name, so
    /// one of the two sides always sees the other.
    pub fn close_to_nested_runs(&self, ledger: &Ledger) {
        let name = names::job(self.id);
        if ledger.held.rename(&name, &names::closed_job(self.id)).is_err() {
            ledger.held.remove(&name);
        }
    }

    /// Frees the GPUs, even where other processes still have the descriptors. Returns the lifeline, whose
    /// closing wakes the waiters.
    pub fn release(self, ledger: &Ledger) -> File {
        self.locks.iter().for_each(unlock);
        ledger.labels.remove(&names::reservation_label(self.id));
        ledger.held.remove(&names::job(self.id));
        ledger.held.remove(&names::closed_job(self.id));
        self.bids.iter().for_each(|bid| ledger.held.remove(&names::nested_lockfile(self.id, &bid.gpu)));
        self.names.iter().for_each(|name| ledger.held.remove(name));
        self.keeper_end
    }
}
