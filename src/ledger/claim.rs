//! Taking GPUs, and giving them back.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::fstat;

use super::lockfile::{try_lock, unlock};
use super::marks::MarksFile;
use super::names::{self, ClaimName};
use super::orders::{Inbox, Order};
use super::ownership::{is_written_only_by_owner, under_a_free_name};
use super::{
    Holder, Id, JobKey, Kind, Ledger, LockMode, Portion, ReservationLabel, compat, is_out_of_room, label_file,
    lifeline, taken, unusable,
};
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
    files: ClaimFiles,
    locks: Vec<File>,
    /// None if it could not be made. That costs the description, not the GPU.
    label_file: Option<File>,
    inbox: Inbox,
    /// When the job began, as uptime.
    began: Option<Duration>,
}

/// A reservation's lifelines and marks, and their names.
struct ClaimFiles {
    claim_names: Vec<String>,
    job_names: [String; 2],
    keeper_end: File,
    /// None in the keeper.
    job_end: Option<File>,
    job_watch: File,
    marks_name: String,
    marks: MarksFile,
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
            let file = match self.lockfile_within(outer.last().copied(), &bid.gpu) {
                Ok(Some(file)) => file,
                Ok(None) => continue,
                // That is the fault of the whole folder, and not of this GPU.
                Err(error) if is_out_of_room(&error) || self.root.is_read_only() => return Err(error),
                Err(error) => return Ok(Claimed::Unlockable(bid.gpu.clone(), text::one_line(&error))),
            };
            if !try_lock(&file, bid.lock)? {
                return Ok(Claimed::Locked(bid.gpu.clone()));
            }
            locks.push((file, bid.portion.shared));
        }

        let files = under_a_free_name(|tag| {
            let name = |bid: &Bid| {
                ClaimName { ancestors: outer.clone(), id, portion: bid.portion, gpu: bid.gpu.clone(), tag }.text()
            };
            self.publish_claims(bids.iter().map(name).collect(), id, tag, label.kind)
        })?;
        let label_file = self.create_label(&names::reservation_label(id)).ok();

        let mut sound = true;
        for (file, _) in locks.iter().filter(|(_, is_shared)| *is_shared) {
            sound &= try_lock(file, LockMode::Shared)?;
        }
        // Publish, then look: of two rivals, at least one sees the other. This alone keeps shares
        // within the whole, and keeps a deleted lockfile from freeing its GPU.
        let holders = self.holders()?;
        sound &= bids.iter().all(|bid| fits(&holders, JobKey::ours(id), &bid.gpu, bid.excess));
        sound &= parent.is_none_or(|parent| self.takes_nested_runs(parent));

        let locks = locks.into_iter().map(|(file, _)| file).collect();
        let claim = Claim { id, bids, label, files, locks, label_file, inbox: Inbox::default(), began: None };
        if sound {
            claim.write_label();
            return Ok(Claimed::Won(Box::new(claim)));
        }
        Ok(Claimed::Crowded(claim.release(self)))
    }

    /// Leaves no claim behind if it fails.
    fn publish_claims(&self, claim_names: Vec<String>, id: Id, tag: Option<Id>, kind: Kind) -> Result<ClaimFiles> {
        let (job_names, marks_name) = (names::job(id, tag), names::marks(id, tag));
        let (first, others) = claim_names.split_first().context("no GPU to claim")?;
        let keeper_end = self.held.publish_lifeline(first, lifeline::MODE)?;
        let make_the_rest = || {
            others.iter().try_for_each(|name| self.held.link(first, name))?;
            let job_end = self.held.make_lifeline(&job_names[0], OFlag::O_RDONLY, lifeline::MODE)?;
            let job_watch = self.held.open(&job_names[0], OFlag::O_WRONLY)?;
            // Now, because later a stranger could have taken the name.
            self.held.link(&job_names[0], &job_names[1])?;
            Ok((job_end, job_watch, MarksFile::create(&self.held, &marks_name, kind)?))
        };
        let (job_end, job_watch, marks) = make_the_rest().map_err(|errno: Errno| {
            job_names.iter().chain(&claim_names).for_each(|name| self.held.owned_by(sys::uid()).remove(name));
            unusable("write in", &self.held.path_of(""), errno)
        })?;
        Ok(ClaimFiles { claim_names, job_names, keeper_end, job_end: Some(job_end), job_watch, marks_name, marks })
    }
}

/// Whether a holder and its peers stay within what there is of a GPU.
fn fits(holders: &[Holder], job: JobKey, gpu: &Uuid, excess: u64) -> bool {
    let find = |job| holders.iter().find(|holder| holder.key() == job);
    let Some(holder) = find(job) else { return false };
    let parent = holder.parent_key().and_then(find);
    let room = parent.and_then(|parent| parent.claims.get(gpu)).map_or(WHOLE, |portion| portion.parts);
    // Joining a parent that has no keeper can revive it just after someone else took its GPU.
    taken(holders, holder.parent_key(), gpu) + excess <= room
        && parent.is_none_or(|parent| {
            parent.has_keeper
                || (parent.ancestors.len() < holder.ancestors.len() && fits(holders, parent.key(), gpu, 0))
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
        self.locks.iter().chain(&self.files.job_end).map(AsFd::as_fd).collect()
    }

    pub fn keeper_fds(&self) -> Vec<BorrowedFd<'_>> {
        let lifelines = [&self.files.keeper_end, &self.files.job_watch];
        let files = self.locks.iter().chain(lifelines).chain(&self.label_file);
        files.map(AsFd::as_fd).chain([self.files.marks.as_fd()]).collect()
    }

    /// For the keeper, in which the job's descriptor is closed already.
    pub fn without_job_end(mut self) -> Claim {
        std::mem::forget(self.files.job_end.take());
        self
    }

    /// Wakes poll when an order may have come.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.files.keeper_end.as_fd()
    }

    /// Wakes poll once no process holds the job's lifeline.
    pub fn job_watch(&self) -> BorrowedFd<'_> {
        self.files.job_watch.as_fd()
    }

    pub fn job_has_gone(&self) -> bool {
        sys::fd::is_ready(&self.files.job_watch)
    }

    pub fn job_lifeline_id(&self) -> Option<FileId> {
        self.files.job_watch.metadata().ok().map(|metadata| procfs::file_id(&metadata))
    }

    /// Returns whether it had been rung.
    pub fn empty_bell(&mut self) -> bool {
        self.inbox.read(&self.files.keeper_end)
    }

    /// Notes that the job begins now, and starts its time limit.
    pub fn begin(&mut self, limit: Option<Duration>) {
        self.began = Some(sys::uptime());
        self.label.start_time_limit(limit);
        self.mark_times();
    }

    fn mark_times(&self) {
        let _ = self.files.marks.set_times(self.began, self.label.until_uptime);
    }

    /// How much time has been added since the last call.
    pub fn new_extension(&mut self) -> Option<Duration> {
        let (old, marked) = (self.label.until_uptime?, self.files.marks.until());
        let new = marked.max(compat::end_sent_to(&self.files.keeper_end))?;
        let more = new.checked_sub(old).filter(|more| !more.is_zero())?;
        // Only if the marks are behind. Otherwise this could undo an extension that has come meanwhile.
        if marked < Some(new) {
            let _ = self.files.marks.set_times(None, Some(new));
        }
        let until = self.label.until.and_then(|until| until.checked_add(more).ok());
        self.relabel(|label| (label.until, label.until_uptime) = (until, Some(new)));
        Some(more)
    }

    /// An order to end by force is returned only once.
    pub fn new_order(&mut self) -> Option<Order> {
        self.inbox.new_order(&self.files.keeper_end, &self.files.marks)
    }

    pub fn relabel(&mut self, change: impl FnOnce(&mut ReservationLabel)) {
        change(&mut self.label);
        self.write_label();
    }

    /// Puts back what others have removed or swapped, and what there was no room for.
    pub fn repair(&mut self, ledger: &Ledger) {
        if self.files.marks.is_removed()
            && let Ok(marks) = MarksFile::create(&ledger.held, &self.files.marks_name, self.label.kind)
        {
            self.files.marks = marks;
            self.mark_times();
        }
        let name = names::reservation_label(self.id);
        let ours = self.label_file.as_ref().and_then(|file| fstat(file).ok());
        let ours = ours.filter(|stat| stat.st_size > 0 && is_written_only_by_owner(stat));
        if ours.is_some_and(|ours| ledger.labels.stat(&name).is_ok_and(|named| named.st_ino == ours.st_ino)) {
            return;
        }
        // Or the old one could be moved back once it is outdated.
        if let Some(old) = self.label_file.take() {
            let _ = old.set_len(0);
        }
        self.label_file = ledger.create_label(&name).ok();
        self.write_label();
    }

    fn write_label(&self) {
        if let Some(file) = &self.label_file {
            let _ = label_file::append(file, &self.label);
        }
    }

    /// A further descriptor of the job's lifeline. None once it takes no more nested runs.
    pub fn join(&self, ledger: &Ledger) -> Option<File> {
        ledger.held.owned_by(sys::uid()).join_lifeline(&self.files.job_names[0])
    }

    /// Admits no more nested runs. A nested run publishes its claim and then looks for this name, so
    /// one of the two sides always sees the other.
    pub fn close_to_nested_runs(&self, ledger: &Ledger) {
        ledger.held.owned_by(sys::uid()).remove(&self.files.job_names[0]);
    }

    /// Frees the GPUs, even where other processes still have the descriptors. Returns the lifeline, whose
    /// closing wakes the waiters.
    pub fn release(self, ledger: &Ledger) -> File {
        self.locks.iter().for_each(unlock);
        ledger.labels.remove(&names::reservation_label(self.id));
        self.files.job_names.iter().chain([&self.files.marks_name]).for_each(|name| ledger.held.remove(name));
        self.bids.iter().for_each(|bid| ledger.held.remove(&names::nested_lockfile(self.id, &bid.gpu)));
        self.files.claim_names.iter().for_each(|name| ledger.held.remove(name));
        self.files.keeper_end
    }
}
