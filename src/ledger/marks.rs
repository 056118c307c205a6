//! The marks: what must be known of a reservation even when its label is lost.
//!
//! They are kept in the mode and the times of an empty file, which take no space. The file is private, so another user
//! cannot even `touch` it.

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
/// The mode's bit for a hold.
const HOLD: u32 = 0o100;
/// The mode's bits for why the enclosing reservation was ended. With neither bit, an order to end is a cancel.
const TIME_LIMIT: u32 = 0o010;
const PREEMPTED: u32 = 0o001;
const RECLAIMED: u32 = TIME_LIMIT | PREEMPTED;

/// What a marks file says. Times are uptime.
#[derive(Clone, Copy)]
pub struct Marks {
    pub is_hold: bool,
    /// When the job began. None until it has.
    pub since: Option<Duration>,
    /// The end of the job's time limit.
    pub until: Option<Duration>,
}

impl Marks {
    /// None if this is not a marks file. It may be a label that a stranger has moved here.
    fn from_stat(stat: FileStat) -> Option<Marks> {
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
        Marks::from_stat(fstat(&self.0).ok()?)?.until
    }

    /// Sets when the job began and when its limit ends. None leaves a time as it is.
    pub fn set_times(&self, since: Option<Duration>, until: Option<Duration>) -> nix::Result<()> {
        let [since, until] = [since, until].map(|time| time.map_or(TimeSpec::UTIME_OMIT, TimeSpec::from));
        futimens(&self.0, &until, &since)
    }

    /// Records why the job is about to be ordered to end. A cancel needs no record, and the first cause stays.
    pub fn set_cause(&self, cause: Cause) {
        let bits = match cause {
            Cause::TimeLimit => TIME_LIMIT,
            Cause::Preempted { .. } => PREEMPTED,
            Cause::Reclaimed { .. } => RECLAIMED,
            Cause::Cancelled { .. } => return,
        };
        let mode = self.mode();
        if mode & RECLAIMED == 0 {
            let _ = self.0.set_permissions(Permissions::from_mode(mode | bits));
        }
    }

    /// The true cause of an order to end. `stated` is the cause that came with the order, which anyone can write.
    pub fn true_cause(&self, stated: Option<Cause>) -> Cause {
        match (self.mode() & (TIME_LIMIT | PREEMPTED), stated) {
            (TIME_LIMIT, _) => Cause::TimeLimit,
            (PREEMPTED, Some(cause @ Cause::Preempted { .. })) => cause,
            (PREEMPTED, _) => Cause::Preempted { by: Cause::UNKNOWN_USER },
            (RECLAIMED, Some(cause @ Cause::Reclaimed { .. })) => cause,
            (RECLAIMED, _) => Cause::Reclaimed { by: Cause::UNKNOWN_USER },
            _ => Cause::cancelled(stated),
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
    /// We send it. The turn is ours while this file is open. There is no file if the job has no marks.
    Ours(Option<File>),
    /// Another process sends it.
    Theirs,
}

impl SigtermTurn {
    /// The descriptor that must stay open to keep the turn.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        match self {
            SigtermTurn::Ours(file) => file.as_ref().map(AsFd::as_fd),
            SigtermTurn::Theirs => None,
        }
    }
}

impl Ledger {
    pub fn marks(&self, holder: &Holder) -> Option<Marks> {
        Marks::from_stat(self.held.owned_by(holder.owner).stat_file(&names::marks(holder.id, holder.tag))?)
    }

    /// Tries to become the only process that sends SIGTERM to this job, by locking its marks.
    ///
    /// Two processes that end one job would each send SIGTERM. Many programs take the second for "skip the checkpoint".
    pub fn take_sigterm_turn(&self, holder: &Holder) -> SigtermTurn {
        match self.marks_file(holder) {
            Some(MarksFile(file)) if matches!(try_lock(&file, LockMode::Exclusive), Ok(false)) => SigtermTurn::Theirs,
            marks => SigtermTurn::Ours(marks.map(|marks| marks.0)),
        }
    }

    /// Opens the holder's marks. Only the holder's owner and root can.
    pub(super) fn marks_file(&self, holder: &Holder) -> Option<MarksFile> {
        let file = self.held.owned_by(holder.owner).open_file(&names::marks(holder.id, holder.tag))?;
        Marks::from_stat(fstat(&file).ok()?).map(|_| MarksFile(file))
    }
}
