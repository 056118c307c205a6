//! What must be known of a reservation even when its label is lost.
//!
//! It is kept in the mode and the times of an empty file. These take no space, and as the file is private, another
//! user cannot so much as `touch` them.

use std::fs::{File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, fstat, futimens};
use nix::sys::time::TimeSpec;

use super::folder::Folder;
use super::lockfile::try_lock;
use super::timing::as_uptime;
use super::{Cause, Holder, Kind, Ledger, LockMode, names};

const MODE: u32 = 0o1600;
const HOLD: u32 = 0o100;
/// Why the reservation around this one was ended. With neither bit, an order to end is a cancel.
const TIME_LIMIT: u32 = 0o010;
const PREEMPTED: u32 = 0o001;

/// What the file says. Times are uptime.
#[derive(Clone, Copy)]
pub struct Marks {
    pub is_hold: bool,
    /// When the job began. None until it has.
    pub since: Option<Duration>,
    /// The end of its time limit.
    pub until: Option<Duration>,
}

impl Marks {
    /// None for any other file, such as a label that a stranger has moved here.
    fn of(stat: FileStat) -> Option<Marks> {
        (stat.st_mode & 0o7666 == MODE).then(|| Marks {
            is_hold: stat.st_mode & HOLD != 0,
            since: as_uptime(stat.st_mtime, stat.st_mtime_nsec),
            until: as_uptime(stat.st_atime, stat.st_atime_nsec),
        })
    }
}

pub(super) struct MarksFile(File);

impl MarksFile {
    pub fn create(held: &Folder, name: &str, kind: Kind) -> nix::Result<MarksFile> {
        held.create(name, OFlag::O_RDONLY, if kind == Kind::Hold { MODE | HOLD } else { MODE }).map(MarksFile)
    }

    pub fn is_removed(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    pub fn until(&self) -> Option<Duration> {
        Marks::of(fstat(&self.0).ok()?)?.until
    }

    /// None leaves a time as it is.
    pub fn set_times(&self, since: Option<Duration>, until: Option<Duration>) -> nix::Result<()> {
        let [since, until] = [since, until].map(|time| time.map_or(TimeSpec::UTIME_OMIT, TimeSpec::from));
        futimens(&self.0, &until, &since)
    }

    pub fn set_cause(&self, cause: Cause) {
        let bit = match cause {
            Cause::TimeLimit => TIME_LIMIT,
            Cause::Preempted { .. } => PREEMPTED,
            Cause::Cancelled { .. } => return,
        };
        let _ = self.0.set_permissions(Permissions::from_mode(self.mode() | bit));
    }

    /// The true cause of an order to end. `claimed` is the one that came with it, which anyone can write.
    pub fn true_cause(&self, claimed: Option<Cause>) -> Cause {
        match (self.mode() & (TIME_LIMIT | PREEMPTED), claimed) {
            (TIME_LIMIT, _) => Cause::TimeLimit,
            (PREEMPTED, Some(cause @ Cause::Preempted { .. })) => cause,
            (PREEMPTED, _) => Cause::Preempted { by: Cause::UNKNOWN_USER },
            _ => Cause::cancelled(claimed),
        }
    }

    fn mode(&self) -> u32 {
        self.0.metadata().map_or(MODE, |metadata| metadata.mode())
    }
}

impl AsFd for MarksFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Who sends the SIGTERM to a job that has lost its keeper.
pub enum SigtermTurn {
    /// For as long as this file is open. A job that has no marks has none.
    Ours(Option<File>),
    Anothers,
}

impl SigtermTurn {
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            SigtermTurn::Ours(file) => file.as_ref().map(AsFd::as_fd),
            SigtermTurn::Anothers => None,
        }
    }
}

impl Ledger {
    pub fn marks(&self, holder: &Holder) -> Option<Marks> {
        Marks::of(self.held.owned_by(holder.owner).stat_file(&names::marks(holder.id, holder.tag))?)
    }

    /// Two who ended one job would each send SIGTERM, and many programs take a second for "skip the checkpoint".
    pub fn take_sigterm_turn(&self, holder: &Holder) -> SigtermTurn {
        match self.marks_file(holder) {
            Some(MarksFile(file)) if matches!(try_lock(&file, LockMode::Exclusive), Ok(false)) => SigtermTurn::Anothers,
            marks => SigtermTurn::Ours(marks.map(|marks| marks.0)),
        }
    }

    /// For the holder's owner and root.
    pub(super) fn marks_file(&self, holder: &Holder) -> Option<MarksFile> {
        let file = self.held.owned_by(holder.owner).open_file(&names::marks(holder.id, holder.tag))?;
        Marks::of(fstat(&file).ok()?).map(|_| MarksFile(file))
    }
}
