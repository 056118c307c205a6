//! What the kernel says of a reservation. Unlike a label, no user can make it up.

use jiff::Timestamp;
use nix::sys::stat::{FileStat, fstat};

use super::folder::Folder;
use super::names::{self, ClaimName};
use super::{Holder, Ledger, lifeline};
use crate::gpu::Uuid;
use crate::sys::procfs;

impl Ledger {
    /// True until `setup` has given the folders to root.
    pub fn lets_a_user_remove_files(&self) -> bool {
        [&self.root, &self.format, &self.held].iter().any(|folder| folder.owner() != Some(0))
    }

    /// A time from which the claim and the GPU's lockfile have both been there for all to see.
    ///
    /// Renaming or linking a file moves its ctime, and nothing can set that back.
    pub fn in_place_since(&self, holder: &Holder, gpu: &Uuid) -> Option<Timestamp> {
        // Not the holder's first claim, which may be an older one on another GPU.
        let is_it = |name: &String| ClaimName::parse(name).is_some_and(|it| it.id == holder.id && it.gpu == *gpu);
        let claims = self.held.names().ok()?.into_iter().filter(is_it);
        let mut files: Vec<_> =
            claims.filter_map(|name| self.held.owned_by(holder.owner).stat_lifeline(&name)).collect();
        // With another mode, root would see a claim that other users cannot.
        if files.is_empty() || files.iter().any(|stat| stat.st_mode & 0o7777 != lifeline::MODE) {
            return None;
        }
        files.push(self.root.stat(&names::lockfile(gpu)).ok()?);
        // A user who owns a folder can swap it for one prepared earlier. That moves its parent's ctime.
        if self.lets_a_user_remove_files() {
            let stat = |folder: &Folder| fstat(folder.fd().ok()?).ok();
            files.extend([stat(&self.root)?, stat(&self.format)?]);
        }
        let changed = |stat: &FileStat| Timestamp::new(stat.st_ctime, stat.st_ctime_nsec as i32).ok();
        files.iter().map(changed).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// Every process that has the GPU's flock. /proc/locks names only the one that took it, which may be gone.
    pub fn lockers(&self, gpu: &Uuid) -> Vec<i32> {
        let name = names::lockfile(gpu);
        let Ok(stat) = self.root.stat(&name) else { return Vec::new() };
        procfs::pids().into_iter().filter(|pid| procfs::has_flock(*pid, &name, (stat.st_dev, stat.st_ino))).collect()
    }
}
