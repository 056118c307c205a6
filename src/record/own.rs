//! A record as its supervisor holds it.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use anyhow::{Context, Result};
use nix::fcntl::OFlag;

use super::{JobEnvironment, JobProgress, JobSpec, Record, RecordFolder, file};
use crate::ledger::{Id, SupervisorInbox};

/// The mode of a record. The sticky bit stops systemd-tmpfiles from deleting it when it is old.
pub(super) const MODE: u32 = 0o1600;

pub(super) const DRAFT: &str = ".draft";

/// It begins as a draft, which no reader sees. The first `save` makes it the job's record, in place of any earlier one.
pub struct OwnRecord {
    pub id: Id,
    pub progress: JobProgress,
    pub inbox: SupervisorInbox,
    pub folder: Rc<RecordFolder>,
    file: File,
    is_draft: bool,
}

impl OwnRecord {
    /// Makes the job's lifeline and the draft. For a job that has a record already, the caller holds the folder's lock.
    pub fn draft(
        folder: Rc<RecordFolder>,
        spec: &JobSpec,
        environment: &JobEnvironment,
        progress: JobProgress,
    ) -> Result<OwnRecord> {
        let id = spec.id;
        let contents = file::encode(&progress, spec, environment)?;
        let inbox = SupervisorInbox::publish(&folder.live, id.to_string())?;
        let name = draft_name(id);
        folder.files.remove(&name);
        let write = || -> io::Result<File> {
            let mut file = folder.files.create(&name, OFlag::O_WRONLY, MODE)?;
            file.write_all(contents.as_bytes())?;
            Ok(file)
        };
        let file = write().inspect_err(|_| folder.clean_up_after(id)).with_context(|| folder.cannot("write"))?;
        Ok(OwnRecord { id, progress, inbox, folder, file, is_draft: true })
    }

    /// Takes over a record as it is, with its lifeline. The caller holds the folder's lock, or has the job from a backlog.
    pub fn take_over(record: &Record) -> Result<OwnRecord> {
        let (id, folder) = (record.spec.id, record.folder.clone());
        let inbox = folder.revive(id).context("its lifeline has been deleted")?;
        let (file, _) = folder.open_file(id, OFlag::O_WRONLY)?.context("its record has been deleted")?;
        Ok(OwnRecord { id, progress: record.progress.clone(), inbox, folder, file, is_draft: false })
    }

    /// Writes the progress of a record that is no draft. A power cut may undo that.
    pub fn save_unflushed(&self) -> Result<()> {
        file::write_progress(&self.file, &self.progress).with_context(|| self.folder.cannot("write"))
    }

    /// Writes the progress, and returns once a power cut can no longer undo that.
    pub fn save(&mut self) -> Result<()> {
        self.write().with_context(|| self.folder.cannot("write"))
    }

    fn write(&mut self) -> io::Result<()> {
        file::write_progress(&self.file, &self.progress)?;
        self.file.sync_data()?;
        if self.is_draft {
            // `cancel` finds a paused job by its lifeline.
            nix::unistd::fsync(self.folder.live.fd()?)?;
            self.folder.files.rename(&draft_name(self.id), &self.id.to_string())?;
            self.is_draft = false;
            nix::unistd::fsync(self.folder.files.fd()?)?;
        }
        Ok(())
    }

    /// For a job that was refused after all: puts back the progress that it had, or deletes a new job's record.
    pub fn take_back(&mut self, before: Option<&JobProgress>) {
        match before {
            None => self.folder.files.remove(&self.id.to_string()),
            Some(_) if self.is_draft => {}
            Some(before) => {
                // The new spec stays, and may name jobs to follow.
                self.progress = JobProgress { follows: before.follows || self.progress.follows, ..before.clone() };
                let _ = self.save();
            }
        }
    }

    /// Ends the supervision. From now on, another process may start the job again.
    pub fn close(self) {
        self.folder.clean_up_after(self.id);
    }

    /// The descriptors that a detached process must keep open to go on using the record.
    pub fn fds(&self) -> Vec<BorrowedFd<'_>> {
        self.folder.fds().chain([self.file.as_fd(), self.inbox.as_fd()]).collect()
    }
}

fn draft_name(id: Id) -> String {
    format!("{id}{DRAFT}")
}

impl RecordFolder {
    /// Removes what a supervisor had beside the job's record: a draft, and a lifeline that is no longer needed.
    pub fn clean_up_after(self: &Rc<Self>, id: Id) {
        self.files.remove(&draft_name(id));
        self.unlist_if_finished(id);
    }
}
