//! The files of backlogs, in the folder `live`. A *backlog* is one process that looks after many *parked* jobs.
//!
//! ```text
//! backlog.TAG    a backlog's lifeline
//! ID.parked      a second name for that, while it looks after job ID. The job's own lifeline is then dead.
//! socket.HASH    where the backlog of one set of surroundings takes jobs
//! ```
//!
//! A job is handed over in both directions with no gap: the new lifeline is there before the old one goes.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;
use nix::unistd::symlinkat;

use super::RecordFolder;
use crate::ledger::{Id, Probe, SupervisorInbox, SupervisorLine};
use crate::sys::fd::earliest;
use crate::sys::start;

const LIFELINE: &str = "backlog.";
const PARKED: &str = ".parked";
const SOCKET: &str = "socket.";
/// Nothing wakes a process that waits for a parked job, so it looks this often.
const LONGEST_POLL: Duration = Duration::from_millis(200);

fn link_name(id: Id) -> String {
    format!("{id}{PARKED}")
}

impl RecordFolder {
    /// The backlog that looks after the job, if one does.
    pub fn backlog_of(&self, id: Id) -> Result<Option<SupervisorLine>> {
        Ok(match self.live.probe(&link_name(id))? {
            Probe::Alive(lifeline, metadata) if metadata.uid() == self.owner => Some(SupervisorLine(lifeline)),
            _ => None,
        })
    }

    /// Whether the job has a supervisor or a backlog.
    pub fn is_supervised(&self, id: Id) -> Result<bool> {
        // The supervisor is asked for twice, because the job may pass from either to the other meanwhile.
        Ok(self.supervisor_of(id)?.is_some() || self.backlog_of(id)?.is_some() || self.supervisor_of(id)?.is_some())
    }

    /// Sleeps until the job has neither. Returns false if the deadline comes first.
    pub fn supervision_ends_by(&self, id: Id, deadline: Option<Instant>) -> Result<bool> {
        // If the lifeline loses its name, the job has ended. A later one belongs to a rerun.
        let Ok(lifeline) = self.live.open(&id.to_string(), OFlag::O_PATH) else { return Ok(true) };
        let began = Instant::now();
        while self.is_supervised(id)? && lifeline.metadata().is_ok_and(|metadata| metadata.nlink() > 0) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(false);
            }
            if let Some(supervisor) = self.supervisor_of(id)? {
                supervisor.ends_by(deadline);
            } else if let Some(backlog) = self.backlog_of(id)? {
                let pause = (began.elapsed() / 4).clamp(Duration::from_millis(1), LONGEST_POLL);
                backlog.ends_by(earliest([deadline, Some(Instant::now() + pause)]));
            }
        }
        Ok(true)
    }

    /// Opens a job's dead lifeline, and so brings it back to life.
    pub fn revive(&self, id: Id) -> Option<SupervisorInbox> {
        SupervisorInbox::revive(&self.live, id.to_string())
    }

    /// The inode of a job's own lifeline. Whoever queues the job anew replaces that.
    pub fn lifeline_inode(&self, id: Id) -> Option<u64> {
        Some(self.live.stat(&id.to_string()).ok()?.st_ino)
    }

    pub(super) fn unpark(&self, id: Id) {
        self.live.remove(&link_name(id));
    }

    /// The path of a backlog's socket. It goes through our descriptor, because a socket's path must be short.
    pub fn socket_path(&self, surroundings: u64) -> Result<PathBuf> {
        self.short_path(&format!("{SOCKET}{surroundings:016x}"))
    }

    /// A path that starts this very program under this name. Linux names a process after its path's last part.
    pub fn path_of_program_as(&self, name: &CStr) -> PathBuf {
        // It is usually there already.
        let _ = self.files.fd().and_then(|folder| symlinkat(start::THIS_PROGRAM, folder, name));
        self.files.path_of(&name.to_string_lossy())
    }

    fn short_path(&self, name: &str) -> Result<PathBuf> {
        Ok(format!("/proc/self/fd/{}/{name}", self.live.fd()?.as_raw_fd()).into())
    }

    /// The descriptors that a detached process must keep open to go on using the folder.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.files, &self.live].into_iter().filter_map(|folder| folder.fd().ok())
    }

    /// Removes what killed backlogs have left. `names` are those in `live`.
    pub(super) fn remove_dead_backlogs(&self, names: &[String]) -> Result<()> {
        for name in names {
            let is_dead = if name.starts_with(SOCKET) {
                let answer = UnixStream::connect(self.short_path(name)?);
                answer.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
            } else {
                (name.starts_with(LIFELINE) || name.ends_with(PARKED))
                    && matches!(self.live.probe(name)?, Probe::Dead(_))
            };
            if is_dead {
                self.live.remove(name);
            }
        }
        Ok(())
    }
}

/// A backlog's own end of its lifeline. Its descriptor wakes poll when one of its jobs has been marked.
pub struct BacklogLifeline {
    folder: Rc<RecordFolder>,
    inbox: SupervisorInbox,
}

impl BacklogLifeline {
    pub fn new(folder: Rc<RecordFolder>) -> Result<BacklogLifeline> {
        let inbox = SupervisorInbox::publish(&folder.live, format!("{LIFELINE}{}", Id::new()?))?;
        Ok(BacklogLifeline { folder, inbox })
    }

    /// Shows that we look after the job.
    pub fn park(&self, id: Id) -> Result<()> {
        ensure!(self.folder.backlog_of(id)?.is_none(), "job {id} is parked already");
        self.folder.unpark(id);
        let linked = self.folder.live.link(self.inbox.name(), &link_name(id));
        linked.map_err(std::io::Error::from).with_context(|| self.folder.cannot("write"))
    }

    /// Whether the folder still shows that we look after the job.
    pub fn has(&self, id: Id) -> bool {
        self.folder.live.stat(&link_name(id)).is_ok_and(|stat| Some(stat.st_ino) == self.inbox.inode())
    }

    pub fn unpark(&self, id: Id) {
        if self.has(id) {
            self.folder.unpark(id);
        }
    }

    /// Whether its name has gone, so that it can take no more jobs.
    pub fn is_removed(&self) -> bool {
        self.folder.live.stat(self.inbox.name()).is_err()
    }

    pub fn clear_rings(&self) {
        self.inbox.events();
    }
}

impl AsFd for BacklogLifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inbox.as_fd()
    }
}

impl Drop for BacklogLifeline {
    fn drop(&mut self) {
        self.folder.live.remove(self.inbox.name());
    }
}
