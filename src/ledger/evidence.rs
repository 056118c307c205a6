//! What the kernel says of a reservation. A user can forge a label, but not this.

use jiff::Timestamp;
use nix::sys::stat::{FileStat, fstat};

use super::folder::Folder;
use super::names::{self, ClaimName};
use super::{Holder, Ledger, lifeline};
use crate::gpu::Uuid;
use crate::sys::procfs;

impl Ledger {
    /// Whether a user owns one of the folders, and so can remove others' files. True until `setup` has run.
    pub fn lets_a_user_remove_files(&self) -> bool {
        [&self.root, &self.format, &self.held].iter().any(|folder| folder.owner() != Some(0))
    }

    /// A time since which everyone could see both the holder's claim on the GPU and the GPU's lockfile.
    ///
    /// It is their latest ctime. Renaming or linking a file moves its ctime, and nothing can set that back.
    pub fn in_place_since(&self, holder: &Holder, gpu: &Uuid) -> Option<Timestamp> {
        // Find the claim on this GPU. `holder.name` may be an older claim on another GPU.
        let is_the_claim =
            |name: &String| ClaimName::parse(name).is_some_and(|claim| claim.id == holder.id && claim.gpu == *gpu);
        let claims = self.held.names().ok()?.into_iter().filter(is_the_claim);
        let mut files: Vec<_> =
            claims.filter_map(|name| self.held.owned_by(holder.owner).stat_lifeline(&name)).collect();
        // With another mode, root would see a claim that other users cannot.
        if files.is_empty() || files.iter().any(|stat| stat.st_mode & 0o7777 != lifeline::MODE) {
            return None;
        }
        files.push(self.root.stat(&names::lockfile(gpu)).ok()?);
        // A user who owns a folder can swap it for one prepared earlier. The swap moves the parent folder's ctime.
        if self.lets_a_user_remove_files() {
            let stat = |folder: &Folder| fstat(folder.fd().ok()?).ok();
            files.extend([stat(&self.root)?, stat(&self.format)?]);
        }
        let ctime = |stat: &FileStat| Timestamp::new(stat.st_ctime, stat.st_ctime_nsec as i32).ok();
        files.iter().map(ctime).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// Every process that has the GPU's flock. /proc/locks names only the process that took it, which may be gone.
    pub fn flock_pids(&self, gpu: &Uuid) -> Vec<i32> {
        let name = names::lockfile(gpu);
        let Ok(stat) = self.root.stat(&name) else { return Vec::new() };
        procfs::pids().into_iter().filter(|pid| procfs::has_flock(*pid, &name, (stat.st_dev, stat.st_ino))).collect()
    }
}
