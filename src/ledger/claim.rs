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
use super::names::{self, ClaimName, JobLifelineNames};
use super::orders::{Inbox, Order};
use super::ownership::{is_written_only_by_owner, under_a_free_name};
use super::{
    Holder, Id, JobKey, Kind, Ledger, LockMode, Portion, ReservationLabel, compat, folder_error, is_out_of_room,
    label_file, lifeline, taken,
};
use crate::gpu::Uuid;
use crate::sys::procfs::{self, FileId};
use crate::units::WHOLE;
use crate::{sys, text};

/// How deep reservations may nest. This keeps a claim's name within the 255 bytes of a file name.
const MAX_DEPTH: usize = 12;
/// The bytes past which a label that changes often gets a new file.
const LONG_LABEL: u64 = 8 * 1024;

/// What an attempt asks for on one GPU.
#[derive(Clone)]
pub struct Bid {
    pub gpu: Uuid,
    pub portion: Portion,
    /// Parts that must stay unclaimed, as their memory is in use already.
    pub excess: u64,
    pub lock: LockMode,
}

/// The result of an attempt to claim GPUs.
pub enum ClaimResult {
    Won(Box<Claim>),
    /// Another process has this GPU's flock.
    Locked(Uuid),
    /// This GPU's lockfile cannot be used, for the reason given.
    Unlockable(Uuid, String),
    /// We got the locks but withdrew, because the claims would exceed a GPU or the parent takes no more nested runs.
    /// The file is the lifeline of the withdrawn claim.
    Crowded(File),
}

/// Our own reservation. Dropping it only closes our descriptors, and never unlocks.
pub struct Claim {
    pub id: Id,
    pub bids: Vec<Bid>,
    pub label: ReservationLabel,
    files: ClaimFiles,
    locks: Vec<File>,
    /// None if the file could not be made. The job then has no description, but keeps its GPUs.
    label_file: Option<File>,
    inbox: Inbox,
    /// When the job began, as uptime.
    began: Option<Duration>,
}

/// A reservation's lifelines and marks, and their names.
struct ClaimFiles {
    claim_names: Vec<String>,
    job_names: JobLifelineNames,
    /// The keeper's lifeline. Each claim is a name for it.
    keeper_end: File,
    /// The reading end of the job's lifeline, which keeps that lifeline alive. None in the keeper.
    job_end: Option<File>,
    /// The writing end of the job's lifeline, which shows when the job has gone.
    job_watch: File,
    marks_name: String,
    marks: MarksFile,
}

/// A lockfile whose flock we have.
struct GpuLock {
    file: File,
    is_for_share: bool,
}

impl Ledger {
    /// Takes every GPU or none, and never blocks (guarantee 5).
    pub fn claim(
        &self,
        id: Id,
        parent: Option<&Holder>,
        bids: Vec<Bid>,
        label: ReservationLabel,
    ) -> Result<ClaimResult> {
        label.check_size()?;
        let ancestors = parent.map(Holder::lineage).unwrap_or_default();
        ensure!(
            ancestors.len() < MAX_DEPTH,
            "reservations are nested more than {MAX_DEPTH} deep\nRelease one, or nest fewer runs."
        );
        let locks = match self.lock_gpus(ancestors.last().copied(), &bids)? {
            Ok(locks) => locks,
            Err(failure) => return Ok(failure),
        };

        let files = under_a_free_name(|tag| {
            let name = |bid: &Bid| {
                ClaimName { ancestors: ancestors.clone(), id, portion: bid.portion, gpu: bid.gpu.clone(), tag }.text()
            };
            self.publish_claims(bids.iter().map(name).collect(), id, tag, label.kind)
        })?;
        let label_file = self.create_label(&names::reservation_label(id)).ok();

        let mut may_keep = true;
        // The first share on a GPU has locked it exclusively. From now on, other shares may join.
        for lock in locks.iter().filter(|lock| lock.is_for_share) {
            may_keep &= try_lock(&lock.file, LockMode::Shared)?;
        }
        // We list the claims after publishing ours, so of two rivals at least one sees the other. Only this check
        // keeps the shares within the whole GPU, and keeps a deleted lockfile from freeing its GPU.
        let holders = self.holders()?;
        may_keep &= bids.iter().all(|bid| fits(&holders, JobKey::ours(id), &bid.gpu, bid.excess));
        may_keep &= parent.is_none_or(|parent| self.takes_nested_runs(parent));

        let locks = locks.into_iter().map(|lock| lock.file).collect();
        let claim = Claim { id, bids, label, files, locks, label_file, inbox: Inbox::default(), began: None };
        if may_keep {
            claim.write_label();
            return Ok(ClaimResult::Won(Box::new(claim)));
        }
        Ok(ClaimResult::Crowded(claim.release(self)))
    }

    /// Locks every GPU or none. The inner error is `Locked` or `Unlockable`, for the first GPU that failed.
    fn lock_gpus(&self, parent: Option<Id>, bids: &[Bid]) -> Result<Result<Vec<GpuLock>, ClaimResult>> {
        // Everyone locks in the same order, so that one of two overlapping attempts wins.
        let mut ordered: Vec<_> = bids.iter().collect();
        ordered.sort_by_key(|bid| &bid.gpu);
        let mut locks = Vec::new();
        for bid in ordered {
            let file = match self.lockfile_within(parent, &bid.gpu) {
                Ok(Some(file)) => file,
                Ok(None) => continue,
                // These are faults of the whole folder, and not of this GPU.
                Err(error) if is_out_of_room(&error) || self.root.is_read_only() => return Err(error),
                Err(error) => return Ok(Err(ClaimResult::Unlockable(bid.gpu.clone(), text::one_line(&error)))),
            };
            if !try_lock(&file, bid.lock)? {
                return Ok(Err(ClaimResult::Locked(bid.gpu.clone())));
            }
            locks.push(GpuLock { file, is_for_share: bid.portion.shared });
        }
        Ok(Ok(locks))
    }

    /// Makes the claims, the job's lifeline and the marks. Leaves no claim behind if it fails.
    fn publish_claims(&self, claim_names: Vec<String>, id: Id, tag: Option<Id>, kind: Kind) -> Result<ClaimFiles> {
        let job_names = JobLifelineNames::new(id, tag);
        let marks_name = names::marks(id, tag);
        let (first, others) = claim_names.split_first().context("no GPU to claim")?;
        let keeper_end = self.held.publish_lifeline(first, lifeline::MODE)?;
        let make_the_rest = || {
            for name in others {
                self.held.link(first, name)?;
            }
            let job_end = self.held.make_lifeline(&job_names.open, OFlag::O_RDONLY, lifeline::MODE)?;
            let job_watch = self.held.open(&job_names.open, OFlag::O_WRONLY)?;
            // The second name is made now, because a stranger could take it before it is needed.
            self.held.link(&job_names.open, &job_names.closed)?;
            Ok((job_end, job_watch, MarksFile::create(&self.held, &marks_name, kind)?))
        };
        let (job_end, job_watch, marks) = make_the_rest().map_err(|errno: Errno| {
            for name in job_names.both().into_iter().chain(&claim_names) {
                self.held.owned_by(sys::uid()).remove(name);
            }
            folder_error("write in", &self.held.path_of(""), errno)
        })?;
        Ok(ClaimFiles { claim_names, job_names, keeper_end, job_end: Some(job_end), job_watch, marks_name, marks })
    }
}

/// Whether the job and the other holders with the same parent fit in the GPU, or in the parent's part of it.
fn fits(holders: &[Holder], job: JobKey, gpu: &Uuid, excess: u64) -> bool {
    let find = |job| holders.iter().find(|holder| holder.key() == job);
    let Some(holder) = find(job) else { return false };
    let parent = holder.parent_key().and_then(find);
    let room = parent.and_then(|parent| parent.claims.get(gpu)).map_or(WHOLE, |portion| portion.parts);
    if taken(holders, holder.parent_key(), gpu) + excess > room {
        return false;
    }
    match parent {
        // Joining a parent that has no keeper can revive it just after someone else took its GPU. So the parent must
        // fit too. Comparing the depths makes sure that the recursion ends.
        Some(parent) if !parent.has_keeper => {
            parent.ancestors.len() < holder.ancestors.len() && fits(holders, parent.key(), gpu, 0)
        }
        _ => true,
    }
}

impl Claim {
    pub fn gpus(&self) -> Vec<Uuid> {
        self.bids.iter().map(|bid| bid.gpu.clone()).collect()
    }

    pub fn share(&self) -> Option<f64> {
        Portion::share(self.bids.iter().map(|bid| bid.portion))
    }

    /// The descriptors that the job holds. They are enough to keep the GPUs without a keeper.
    pub fn job_fds(&self) -> Vec<BorrowedFd<'_>> {
        self.locks.iter().chain(&self.files.job_end).map(AsFd::as_fd).collect()
    }

    /// The descriptors that the keeper holds.
    pub fn keeper_fds(&self) -> Vec<BorrowedFd<'_>> {
        let lifelines = [&self.files.keeper_end, &self.files.job_watch];
        let files = self.locks.iter().chain(lifelines).chain(&self.label_file);
        files.map(AsFd::as_fd).chain([self.files.marks.as_fd()]).collect()
    }

    /// Forgets the job's end of its lifeline. For the keeper, in which that descriptor is closed already.
    pub fn without_job_end(mut self) -> Claim {
        std::mem::forget(self.files.job_end.take());
        self
    }

    /// A descriptor that wakes poll when an order may have come.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.files.keeper_end.as_fd()
    }

    /// A descriptor that wakes poll once no process holds the job's lifeline.
    pub fn job_watch(&self) -> BorrowedFd<'_> {
        self.files.job_watch.as_fd()
    }

    /// Whether no process holds the job's lifeline any more.
    pub fn job_has_gone(&self) -> bool {
        sys::fd::is_ready(&self.files.job_watch)
    }

    pub fn job_lifeline_id(&self) -> Option<FileId> {
        self.files.job_watch.metadata().ok().map(|metadata| procfs::file_id(&metadata))
    }

    /// Reads what was written to the keeper's lifeline. Returns whether anyone had rung.
    pub fn was_rung(&mut self) -> bool {
        self.inbox.read(&self.files.keeper_end)
    }

    /// Notes that the job begins now, and starts its time limit.
    pub fn begin(&mut self, limit: Option<Duration>) {
        self.began = Some(sys::uptime());
        self.label.start_time_limit(limit);
        self.write_times_to_marks();
    }

    fn write_times_to_marks(&self) {
        let _ = self.files.marks.set_times(self.began, self.label.until_uptime);
    }

    /// Takes over a later end of the time limit, if `extend` has set one. Returns the time added since the last call.
    pub fn new_extension(&mut self) -> Option<Duration> {
        let old = self.label.until_uptime?;
        let marked = self.files.marks.until();
        let new = marked.max(compat::end_sent_to(&self.files.keeper_end))?;
        let more = new.checked_sub(old).filter(|more| !more.is_zero())?;
        // Write the marks only if they are behind. Otherwise this could undo an extension that has come meanwhile.
        if marked < Some(new) {
            let _ = self.files.marks.set_times(None, Some(new));
        }
        let until = self.label.until.and_then(|until| until.checked_add(more).ok());
        self.relabel(|label| {
            label.until = until;
            label.until_uptime = Some(new);
        });
        Some(more)
    }

    /// The order that the keeper has been given, if any. An order to end by force is returned only once.
    pub fn new_order(&mut self) -> Option<Order> {
        self.inbox.new_order(&self.files.keeper_end, &self.files.marks)
    }

    /// Changes the label, and writes it to its file.
    pub fn relabel(&mut self, change: impl FnOnce(&mut ReservationLabel)) {
        change(&mut self.label);
        self.write_label();
    }

    /// Replaces the label's file in one step if it has grown long. So `append` need not empty it under a reader.
    pub fn shorten_label(&mut self, ledger: &Ledger) {
        let name = names::reservation_label(self.id);
        let is_long = |file: &File| file.metadata().is_ok_and(|metadata| metadata.len() > LONG_LABEL);
        if self.label_file.as_ref().is_some_and(is_long)
            && self.is_label_intact(ledger, &name)
            && let Ok(file) = ledger.replace_label(&name, self.id, &self.label)
        {
            self.label_file = Some(file);
        }
    }

    /// Puts back the marks and the label, if others have removed or swapped them or there was no room for them.
    pub fn repair(&mut self, ledger: &Ledger) {
        self.repair_marks(ledger);
        self.repair_label(ledger);
    }

    fn repair_marks(&mut self, ledger: &Ledger) {
        if self.files.marks.is_removed()
            && let Ok(marks) = MarksFile::create(&ledger.held, &self.files.marks_name, self.label.kind)
        {
            self.files.marks = marks;
            self.write_times_to_marks();
        }
    }

    fn repair_label(&mut self, ledger: &Ledger) {
        let name = names::reservation_label(self.id);
        if self.is_label_intact(ledger, &name) {
            return;
        }
        // Empty the old file, or someone could move it back once it is outdated.
        if let Some(old) = self.label_file.take() {
            let _ = old.set_len(0);
        }
        self.label_file = ledger.create_label(&name).ok();
        self.write_label();
    }

    /// Whether our label's file has contents, can be written only by us, and still has its name.
    fn is_label_intact(&self, ledger: &Ledger, name: &str) -> bool {
        let Some(ours) = self.label_file.as_ref().and_then(|file| fstat(file).ok()) else { return false };
        ours.st_size > 0
            && is_written_only_by_owner(&ours)
            && ledger.labels.stat(name).is_ok_and(|named| named.st_ino == ours.st_ino)
    }

    fn write_label(&self) {
        if let Some(file) = &self.label_file {
            let _ = label_file::append(file, &self.label);
        }
    }

    /// Opens another reading end of the job's lifeline. None once the reservation takes no more nested runs.
    pub fn join(&self, ledger: &Ledger) -> Option<File> {
        ledger.held.owned_by(sys::uid()).join_lifeline(&self.files.job_names.open)
    }

    /// Takes no more nested runs, by removing the first name of the job's lifeline.
    ///
    /// A nested run publishes its claim and then looks for that name, so one of the two sides always sees the other.
    pub fn close_to_nested_runs(&self, ledger: &Ledger) {
        ledger.held.owned_by(sys::uid()).remove(&self.files.job_names.open);
    }

    /// Frees the GPUs, even if other processes still have the descriptors.
    ///
    /// Returns the keeper's lifeline. Closing it wakes the waiters.
    pub fn release(self, ledger: &Ledger) -> File {
        for lock in &self.locks {
            unlock(lock);
        }
        ledger.labels.remove(&names::reservation_label(self.id));
        for name in self.files.job_names.both() {
            ledger.held.remove(name);
        }
        ledger.held.remove(&self.files.marks_name);
        for bid in &self.bids {
            ledger.held.remove(&names::nested_lockfile(self.id, &bid.gpu));
        }
        for name in &self.files.claim_names {
            ledger.held.remove(name);
        }
        self.files.keeper_end
    }
}
