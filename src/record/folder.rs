//! One user's private folder of records.
//!
//! ```text
//! ID          a record
//! ID.draft    a record whose job is not yet accepted
//! ID.use      the figures of the job's last try
//! live/ID     the supervisor's lifeline. It stays, dead, while the job is parked or `resume` would take it.
//! lock        taken to change a record that has neither a supervisor nor a backlog
//! counted     its time is when the unfinished jobs were last found to be far from too many
//! ```
//!
//! `parking` has the other names.

use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs4::FileExt;
use jiff::Timestamp;
use nix::errno::Errno;
use nix::fcntl::OFlag;

use super::file::{self, NewerFormat};
use super::{JobEnvironment, JobProgress, JobSpec, JobState};
use crate::ledger::{Folder, Id, JobKey, JobMarks, Probe, SupervisorLine};
use crate::sys::procfs::{self, FileId};
use crate::{sys, text};

const LIVE: &str = "live";
pub(super) const LOCK: &str = "lock";

pub struct RecordFolder {
    pub path: PathBuf,
    pub owner: u32,
    /// The same through every path to the folder.
    pub(super) identity: FileId,
    pub(super) files: Folder,
    pub(super) live: Folder,
}

/// A job, as its record shows it now.
#[derive(Clone)]
pub struct Record {
    pub spec: JobSpec,
    /// This allows for a crash, so it may differ from what the file says.
    pub progress: JobProgress,
    pub folder: Rc<RecordFolder>,
    /// The file says otherwise, because the job has crashed, or was cancelled while it had no supervisor.
    pub is_inferred: bool,
    /// When the file was last written.
    pub(super) written: Timestamp,
}

/// A record, or a folder of them, that cannot be used.
#[derive(Clone)]
pub struct RecordProblem {
    pub message: String,
    /// It may be the only trace of a job that has not ended.
    pub may_hide_work: bool,
}

/// Whether the file is this user's, and closed to all others. Only then can nobody else have written it.
fn is_private(metadata: &Metadata, owner: u32) -> bool {
    metadata.uid() == owner && metadata.mode() & 0o077 == 0
}

impl RecordFolder {
    /// Makes a folder for our own records. It may exist already. The caller must then open it, which checks it.
    pub(super) fn make(path: &Path) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            // A power cut must not lose the folder, or the folders that were made for it.
            made => made.inspect(|()| {
                for parent in path.ancestors().skip(1) {
                    let _ = File::open(parent).and_then(|parent| parent.sync_all());
                }
            }),
        }
    }

    pub fn open(path: PathBuf, owner: u32) -> Result<RecordFolder> {
        let open_private = |path: &Path| -> Result<(Folder, FileId)> {
            let folder = Folder::existing(path.to_owned())?;
            let metadata = File::from(folder.fd()?.try_clone_to_owned()?).metadata()?;
            ensure!(metadata.uid() == owner, "it belongs to {}", sys::user_name(metadata.uid()));
            ensure!(
                is_private(&metadata, owner),
                "other users can open it\nIf they have changed nothing, mend it with `chmod -R go=`."
            );
            Ok((folder, procfs::file_id(&metadata)))
        };
        let (files, identity) = open_private(&path)?;
        if owner == sys::uid() && files.stat(LIVE).is_err() {
            nix::sys::stat::mkdirat(files.fd()?, LIVE, nix::sys::stat::Mode::S_IRWXU)
                .or_else(|errno| if errno == Errno::EEXIST { Ok(()) } else { Err(errno) })?;
        }
        let (live, _) = open_private(&path.join(LIVE))?;
        Ok(RecordFolder { path, owner, identity, files, live })
    }

    pub(super) fn ids(&self) -> Result<Vec<Id>> {
        ids_in(&self.files)
    }

    /// The jobs that have not ended, and those that can be resumed. There may be a few more.
    pub(super) fn unfinished_ids(&self) -> Result<Vec<Id>> {
        ids_in(&self.live)
    }

    /// The job's supervisor, if it has one.
    pub fn supervisor_of(&self, id: Id) -> Result<Option<SupervisorLine>> {
        Ok(match self.live.probe(&id.to_string())? {
            Probe::Alive(lifeline, _) => Some(SupervisorLine(lifeline)),
            _ => None,
        })
    }

    /// Marks a job as cancelled, so that neither its supervisor nor `resume` starts it. This needs no lock, and does not
    /// write the record, so root can do it too. Returns false if the job has no lifeline here that can be marked.
    pub fn mark_cancelled(&self, id: Id) -> bool {
        let is_parked = matches!(self.backlog_of(id), Ok(Some(_)));
        self.mark(id, |lifeline| lifeline.cancel(is_parked))
    }

    /// Marks a job to go before its user's others. Returns false as `mark_cancelled` does.
    pub fn mark_moved(&self, id: Id) -> bool {
        self.mark(id, SupervisorLine::move_to_front)
    }

    fn mark(&self, id: Id, set: impl FnOnce(&SupervisorLine) -> Result<()>) -> bool {
        let lifeline = SupervisorLine::even_if_dead(&self.live, &id.to_string(), self.owner);
        let is_set = lifeline.is_some_and(|lifeline| set(&lifeline).is_ok());
        // A backlog takes a job, and then reads its marks. So it sees the mark, or we see it.
        if let Ok(Some(backlog)) = self.backlog_of(id) {
            backlog.ring();
        }
        is_set
    }

    pub fn marks(&self, id: Id) -> JobMarks {
        self.live.stat(&id.to_string()).map(|stat| JobMarks::of(&stat)).unwrap_or_default()
    }

    /// Opens a record's file. None if there is none.
    pub(super) fn open_file(&self, id: Id, access: OFlag) -> Result<Option<(File, Metadata)>> {
        let file = match self.files.open(&id.to_string(), access) {
            Err(Errno::ENOENT) => return Ok(None),
            Err(errno @ (Errno::EACCES | Errno::ELOOP | Errno::ENXIO)) => {
                bail!("it is not your own file: {}", errno.desc())
            }
            file => file.map_err(io::Error::from)?,
        };
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a plain file");
        ensure!(metadata.uid() == self.owner, "it belongs to {}", sys::user_name(metadata.uid()));
        ensure!(is_private(&metadata, self.owner), "other users can open it; `chmod go=` mends that");
        Ok(Some((file, metadata)))
    }

    /// Reads a record as it is stored. None if there is none.
    pub(super) fn read_stored(self: &Rc<Self>, id: Id) -> Result<Option<Record>> {
        let Some((file, metadata)) = self.open_file(id, OFlag::O_RDONLY)? else { return Ok(None) };
        let progress = file::read_progress(&file)?;
        let (spec, _) = file::read_spec(&file, metadata.len())?;
        ensure!(spec.id == id, "it is that of job {}", spec.id);
        let written = Timestamp::try_from(metadata.modified()?)?;
        Ok(Some(Record { spec, progress, folder: self.clone(), is_inferred: false, written }))
    }

    /// Reads a record, and allows for a crash. None if there is none.
    pub fn read(self: &Rc<Self>, id: Id) -> Result<Option<Record>, RecordProblem> {
        let record = self.read_after_crash(id).map_err(|error| self.problem(id, &error))?;
        Ok(record.map(|mut record| {
            if record.is_resumable() && self.marks(id).is_cancelled {
                record.progress = JobProgress { state: JobState::Cancelled, reason: None, ..record.progress };
                record.is_inferred = true;
            }
            record
        }))
    }

    /// Like `read`, but it fails if there is no record.
    pub fn read_existing(self: &Rc<Self>, id: Id) -> Result<Record> {
        let record = self.read(id).map_err(|problem| anyhow!(problem.message))?;
        record.with_context(|| {
            format!("the record of job {id} has been deleted\n`gpulock history` may say how it ended.")
        })
    }

    fn read_after_crash(self: &Rc<Self>, id: Id) -> Result<Option<Record>> {
        let mut stored = self.read_stored(id)?;
        while let Some(record) = stored.as_ref().filter(|record| record.progress.state.is_active())
            && !record.is_alive()?
        {
            // The job may have ended properly, or been resumed, since we read it.
            let again = self.read_stored(id)?;
            if again.as_ref().is_some_and(|again| again.progress == record.progress) {
                return Ok(Some(Record {
                    progress: record.progress.after_crash(),
                    is_inferred: true,
                    ..record.clone()
                }));
            }
            stored = again;
        }
        Ok(stored)
    }

    fn problem(&self, id: Id, error: &anyhow::Error) -> RecordProblem {
        let remedy = if error.is::<NewerFormat>() {
            "Use that gpulock.".to_owned()
        } else {
            format!("To delete it: gpulock jobs --clear {id}")
        };
        let path = text::escape(&self.files.path_of(&id.to_string()).to_string_lossy());
        RecordProblem {
            message: format!("the record of job {id} is passed over: {error:#}\nIt is {path}. {remedy}"),
            may_hide_work: self.live.stat(&id.to_string()).is_ok(),
        }
    }

    /// Takes the folder's lock, and waits for it if need be. Closing the file gives it back.
    pub fn lock(&self) -> Result<File> {
        let file = self.lock_file()?;
        FileExt::lock(&file).with_context(|| self.cannot("lock"))?;
        Ok(file)
    }

    /// Takes the folder's lock, unless another process has it.
    pub fn try_lock(&self) -> Result<Option<File>> {
        let file = self.lock_file()?;
        Ok(FileExt::try_lock(&file).is_ok().then_some(file))
    }

    pub(super) fn lock_file(&self) -> Result<File> {
        // NFS locks only a file that is open for writing.
        let made = self.files.create(LOCK, OFlag::O_RDWR, 0o1600);
        let file = made.or_else(|_| self.files.open(LOCK, OFlag::O_RDWR));
        file.map_err(io::Error::from).with_context(|| self.cannot("lock"))
    }

    pub fn cannot(&self, action: &str) -> String {
        format!("cannot {action} the jobs' records in {}", text::show_path(&self.path))
    }

    /// Removes a job's dead lifeline, unless `resume` would take the job. Nobody else may be starting the job.
    pub(super) fn unlist_if_finished(self: &Rc<Self>, id: Id) {
        if self.read_stored(id).is_ok_and(|record| record.is_none_or(|record| record.is_finished())) {
            // In this order, because a `rerun` can begin once the lifeline has gone.
            self.unpark(id);
            self.live.remove(&id.to_string());
        }
    }
}

fn ids_in(folder: &Folder) -> Result<Vec<Id>> {
    Ok(folder.names()?.iter().filter_map(|name| Id::from_name(name)).collect())
}

impl Record {
    pub fn key(&self) -> JobKey {
        JobKey { id: self.spec.id, owner: self.folder.owner }
    }

    /// Whether the job is one for `resume`.
    pub fn is_resumable(&self) -> bool {
        self.progress.is_resumable(self.spec.preemptible)
    }

    /// Whether the job has ended, and `resume` would not take it.
    pub fn is_finished(&self) -> bool {
        self.progress.state.has_ended() && !self.is_resumable()
    }

    /// Whether the job went wrong, and its owner has not been told.
    pub fn is_unreported_failure(&self) -> bool {
        self.progress.state.has_ended() && self.progress.state != JobState::Ok && !self.progress.reported
    }

    /// The record as it is by now. Fails if it can no longer be read.
    pub fn read_again(&self) -> Result<Record> {
        self.folder.read_existing(self.spec.id)
    }

    pub fn environment(&self) -> Result<JobEnvironment> {
        let read = || {
            let (file, metadata) = self.folder.open_file(self.spec.id, OFlag::O_RDONLY)?.context("it has gone")?;
            file::read_environment(&file, metadata.len())
        };
        read().map_err(|error| anyhow!(self.folder.problem(self.spec.id, &error).message))
    }

    /// Changes the progress of a job that is not active. The caller has read the record under the folder's lock.
    pub fn change(&self, change: impl FnOnce(&mut JobProgress)) -> Result<()> {
        let mut progress = self.progress.clone();
        change(&mut progress);
        let id = self.spec.id;
        if let Some((file, _)) = self.folder.open_file(id, OFlag::O_WRONLY)? {
            let written = file::write_progress(&file, &progress).and_then(|()| file.sync_data());
            written.with_context(|| self.folder.cannot("write"))?;
        }
        if !self.folder.is_supervised(id)? {
            self.folder.unlist_if_finished(id);
        }
        Ok(())
    }
}
