//! The lock folder, and the only code that takes locks. docs/protocol.md gives its format.
//!
//! Everyone can write to the folder, so nothing in it is trusted (guarantee 12).

mod backlogs;
mod cause;
mod claim;
pub mod compat;
mod evidence;
mod expired;
mod extension;
mod folder;
mod holders;
mod id;
mod label;
mod label_file;
mod lifeline;
mod lockfile;
mod marks;
mod measurements;
pub mod names;
mod obstacle;
mod orders;
mod own_ticket;
mod ownership;
mod placeholder;
mod portion;
mod queue;
mod queue_entry;
mod record_links;
mod reservations;
mod submissions;
mod timing;
mod turns;
mod wiring;

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};

pub use backlogs::{BacklogList, ParkedJob};
pub use cause::Cause;
pub use claim::{Bid, Claim, ClaimResult};
pub use folder::Folder;
pub use holders::{Holder, taken};
pub use id::{Id, IdPrefix, JobKey};
pub use label::{JobLabel, Kind, ReservationLabel, Terms, TicketLabel, TimeLimit, Variables, WaitState, Want};
pub use lifeline::Probe;
pub use lockfile::{LOCKFILE_MODE, LockMode};
pub use marks::SigtermTurn;
pub use measurements::{LONGEST_READING_PAUSE, Measurements};
pub use names::{Place, fingerprint};
pub use obstacle::{Excess, Obstacle, ObstacleKind, busy_rule_id};
pub use orders::Order;
pub use own_ticket::OwnTicket;
pub use placeholder::Placeholder;
pub use portion::Portion;
pub use queue::Ticket;
pub use queue_entry::QueueEntry;
pub use reservations::{Reservation, Stage};
pub use submissions::{JobEvent, JobMarks, SupervisorInbox, SupervisorLine};
pub use timing::{BRIEF_WAIT, DRIVER_STEP, HEARTBEAT, SHORT_STEP, STALE, StepWait};
pub use turns::Turn;

use crate::{sys, text};
use folder::{IfMissing, STICKY};

/// The folders inside the format's folder, each with its mode.
///
/// `labels` is not sticky. Labels take space, so anyone may remove those of a dead process. No guarantee needs a label.
const SUBFOLDERS: [(&str, u32); 4] = [("held", STICKY), ("queue", STICKY), ("submitted", STICKY), ("labels", 0o777)];

pub const HOST_LOCK_FOLDER: &str = "/run/lock/gpulock";

/// Where the lock folder is.
pub struct Location<'a> {
    /// None for the default.
    pub dir: Option<&'a Path>,
    pub is_simulated: bool,
}

impl Location<'_> {
    pub fn path(&self) -> PathBuf {
        match self.dir {
            Some(dir) => dir.to_owned(),
            // Not TMPDIR, which differs between a login shell and cron.
            None if self.is_simulated => format!("/tmp/gpulock-simulated-{}", sys::uid()).into(),
            None => HOST_LOCK_FOLDER.into(),
        }
    }

    /// `v1` or `v1-simulated`, in the lock folder.
    pub fn format_folder(&self) -> PathBuf {
        self.path().join(names::format(self.is_simulated))
    }

    /// The lock folder and the folders in it, parents first, each with its mode.
    pub fn folders(&self) -> Vec<(PathBuf, u32)> {
        let root = self.path();
        let format = self.format_folder();
        let subfolders = SUBFOLDERS.map(|(name, mode)| (format.join(name), mode));
        [(root, STICKY), (format, STICKY)].into_iter().chain(subfolders).collect()
    }
}

/// An open lock folder. The other files of this module add their methods to it.
pub struct Ledger {
    root: Folder,
    /// `v1`, or `v1-simulated`. The folders below are inside it.
    format: Folder,
    held: Folder,
    queue: Folder,
    submitted: Folder,
    labels: Folder,
}

impl Ledger {
    /// Whether gpulock would give this name to something directly in the lock folder.
    pub fn is_own_name(name: &str) -> bool {
        names::gpu_of_lockfile(name).is_some() || [true, false].map(names::format).iter().any(|format| format == name)
    }

    /// Opens the lock folder, and creates nothing. A folder that does not exist yet reads as empty.
    pub fn open(location: Location) -> Result<Ledger> {
        Ledger::open_or_create(location, IfMissing::ReadAsEmpty)
    }

    /// Opens the lock folder, and creates the folders that are missing.
    pub fn create(location: Location) -> Result<Ledger> {
        Ledger::open_or_create(location, IfMissing::Create)
    }

    fn open_or_create(location: Location, if_missing: IfMissing) -> Result<Ledger> {
        let path = location.path();
        let root = Folder::root(&path, if_missing)?;
        if let Some(kind) = root.network_filesystem() {
            bail!(
                "the lock folder {} is on a network filesystem ({kind}), but must describe this host alone\n{REMEDIES}",
                path.display()
            );
        }
        if location.dir.is_none() && location.is_simulated && root.owner().is_some_and(|uid| uid != sys::uid()) {
            bail!("{} belongs to another user\nName a folder of your own with --dir.", path.display());
        }
        let format = root.child(&names::format(location.is_simulated), STICKY, if_missing)?;
        let [held, queue, submitted, labels] = SUBFOLDERS.map(|(name, mode)| format.child(name, mode, if_missing));
        Ok(Ledger { root, format, held: held?, queue: queue?, submitted: submitted?, labels: labels? })
    }

    /// Makes root the owner of the folders, because a folder's owner can delete everyone's files in it.
    pub fn give_to_root(&self) -> Result<()> {
        self.folders().into_iter().try_for_each(Folder::give_to_root)
    }

    /// Whether all of the folders still exist.
    pub fn is_intact(&self) -> bool {
        self.folders().into_iter().all(Folder::exists)
    }

    /// Whether the filesystem may have too few inodes for a claim. A waiter may then have no ticket.
    pub fn is_out_of_inodes(&self) -> bool {
        self.root.free_inodes().is_some_and(|free| free < 16)
    }

    /// The descriptors that a detached process must keep open to go on using the ledger.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.folders().into_iter().filter_map(|folder| folder.fd().ok()).collect()
    }

    fn folders(&self) -> [&Folder; 6] {
        [&self.root, &self.format, &self.held, &self.queue, &self.submitted, &self.labels]
    }
}

/// Makes a folder that every user can write to, and root owns.
pub fn make_host_folder(path: &Path) -> Result<()> {
    Folder::root(path, IfMissing::Create)?.give_to_root()
}

const REMEDIES: &str =
    "Run `sudo gpulock setup` once, or set GPULOCK_DIR to one local folder that every user of this host uses.";

/// The error for a failed `action` on a path in the lock folder. Its second line says what to do.
pub fn folder_error(action: &str, path: &Path, error: impl Into<std::io::Error>) -> anyhow::Error {
    use nix::errno::Errno;
    let error: std::io::Error = error.into();
    let cause = format!("cannot {action} {}: {error}", text::show_path(path));
    let remedy = match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOSPC | Errno::EDQUOT) => return OutOfRoom(cause).into(),
        Some(Errno::EMFILE | Errno::ENFILE) => "Raise `ulimit -n`.",
        Some(Errno::EROFS) => {
            "Make it writable here: in a container, mount it without `:ro`; in a systemd unit, list it in ReadWritePaths."
        }
        _ => REMEDIES,
    };
    anyhow!("{cause}\n{remedy}")
}

/// The error for a full filesystem or a used-up quota.
#[derive(Debug)]
struct OutOfRoom(String);

impl std::fmt::Display for OutOfRoom {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}\nFree some space on that filesystem.", self.0)
    }
}

impl std::error::Error for OutOfRoom {}

/// Whether the error says that the lock folder's filesystem is full, or that a quota is used up.
pub fn is_out_of_room(error: &anyhow::Error) -> bool {
    error.is::<OutOfRoom>()
}
