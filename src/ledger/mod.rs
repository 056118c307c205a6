//! The lock folder, and the only code that takes locks. docs/protocol.md gives its format.
//!
//! Everyone can write to the folder, so nothing in it is trusted (invariant 12).

mod claim;
mod folder;
mod holders;
mod id;
mod label;
mod lifeline;
mod lockfile;
mod orders;
mod queue;
mod reservations;

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

pub use claim::{Attempt, Bid, Claim};
pub use holders::{Holder, Portion, taken};
pub use id::Id;
pub use label::{JobLabel, Kind, ReservationLabel, TicketLabel, Variables, Want};
pub use lockfile::{LOCKFILE_MODE, LockMode};
pub use orders::{Cause, Order};
pub use queue::{HEARTBEAT, Place, Ticket, Waiter};
pub use reservations::{DRIVER_STEP, Reservation, SHORT_STEP, Stage};

use crate::config::{Config, HOST_DIR};
use crate::sys;
use folder::Folder;

/// The folder that holds everything but the lockfiles. Its name is the format's version.
const FORMAT: &str = "v1";
const PARTS: [&str; 3] = ["held", "queue", "labels"];

pub struct Ledger {
    root: Folder,
    held: Folder,
    queue: Folder,
    labels: Folder,
}

impl Ledger {
    pub fn path(config: &Config) -> PathBuf {
        match &config.dir {
            Some(dir) => dir.clone(),
            // Not TMPDIR, which differs between a login shell and cron.
            None if config.source.is_simulated() => format!("/tmp/gpulock-simulated-{}", sys::uid()).into(),
            None => HOST_DIR.into(),
        }
    }

    /// The lock folder and the folders in it, parents first.
    pub fn folders(config: &Config) -> Vec<PathBuf> {
        let root = Ledger::path(config);
        let format = root.join(format_name(config));
        [root, format.clone()].into_iter().chain(PARTS.map(|part| format.join(part))).collect()
    }

    /// Whether gpulock would give this name to something directly in the lock folder.
    pub fn is_own_name(name: &str) -> bool {
        lockfile::gpu_of(name).is_some() || name.strip_suffix("-simulated").unwrap_or(name) == FORMAT
    }

    /// For looking. What does not exist yet reads as empty.
    pub fn open(config: &Config) -> Result<Ledger> {
        Ledger::reach(config, false)
    }

    pub fn create(config: &Config) -> Result<Ledger> {
        Ledger::reach(config, true)
    }

    fn reach(config: &Config, create: bool) -> Result<Ledger> {
        let path = Ledger::path(config);
        let root = Folder::root(&path, create)?;
        if let Some(kind) = root.network_filesystem() {
            bail!(
                "the lock folder {} is on a network filesystem ({kind}), but must describe this host alone\n{REMEDIES}",
                path.display()
            );
        }
        if config.dir.is_none() && config.source.is_simulated() && root.owner().is_some_and(|uid| uid != sys::uid()) {
            bail!("{} belongs to another user\nName a folder of your own with --dir.", path.display());
        }
        let format = root.child(&format_name(config), create)?;
        let [held, queue, labels] = PARTS.map(|part| format.child(part, create));
        Ok(Ledger { root, held: held?, queue: queue?, labels: labels? })
    }

    /// Gives the folders to root: a folder's owner can delete everyone's files in it.
    pub fn give_to_root(&self, config: &Config) -> Result<()> {
        let format = self.root.child(&format_name(config), false)?;
        [&self.root, &format, &self.held, &self.queue, &self.labels].into_iter().try_for_each(Folder::give_to_root)
    }

    /// What a detached process must keep to go on using the ledger.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        [&self.root, &self.held, &self.queue, &self.labels].into_iter().filter_map(|folder| folder.fd().ok()).collect()
    }
}

/// Makes a folder that every user can write to, and root owns.
pub fn make_host_folder(path: &Path) -> Result<()> {
    Folder::root(path, true)?.give_to_root()
}

fn format_name(config: &Config) -> String {
    format!("{FORMAT}{}", if config.source.is_simulated() { "-simulated" } else { "" })
}

const REMEDIES: &str =
    "Run `sudo gpulock setup` once, or set GPULOCK_DIR to one local folder that every user of this host uses.";

pub fn unusable(action: &str, path: &Path, error: impl Into<std::io::Error>) -> anyhow::Error {
    use nix::errno::Errno;
    let error: std::io::Error = error.into();
    let remedy = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOSPC | Errno::EDQUOT) => "Free some space on that filesystem.",
        Some(Errno::EMFILE | Errno::ENFILE) => "Raise `ulimit -n`.",
        Some(Errno::EROFS) => {
            "Make it writable here: in a container, mount it without `:ro`; in a systemd unit, list it in ReadWritePaths."
        }
        _ => REMEDIES,
    };
    anyhow!("cannot {action} {}: {error}\n{remedy}", path.display())
}
