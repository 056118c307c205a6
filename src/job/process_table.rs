//! What /proc says of each process, read at most once however many jobs ask.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use crate::ledger::{Id, names};
use crate::sys::container;
use crate::sys::process::ProcessId;
use crate::sys::procfs::{self, Environment, FileId, MemoryFiles, Stat, Status};

#[derive(Default)]
pub struct ProcessTable {
    facts: RefCell<HashMap<i32, Option<Rc<ProcessInfo>>>>,
    files: Rc<MemoryFiles>,
}

pub struct ProcessInfo {
    pub id: ProcessId,
    pub stat: Stat,
    files: Rc<MemoryFiles>,
    status: OnceCell<Option<Status>>,
    in_container: OnceCell<Option<bool>>,
    job_ids: OnceCell<Option<Vec<Id>>>,
    lifelines: OnceCell<Vec<FileId>>,
}

impl ProcessTable {
    /// None for a pid that is no process's.
    pub fn get(&self, pid: i32) -> Option<Rc<ProcessInfo>> {
        let read = || {
            let stat = procfs::stat(pid).filter(|stat| !stat.is_thread)?;
            let id = ProcessId { started: stat.started, pid };
            let (status, in_container, job_ids, lifelines) = Default::default();
            Some(Rc::new(ProcessInfo { id, stat, files: self.files.clone(), status, in_container, job_ids, lifelines }))
        };
        self.facts.borrow_mut().entry(pid).or_insert_with(read).clone()
    }

    /// For other reads in the same look, so that they share its thread.
    pub fn files(&self) -> &MemoryFiles {
        &self.files
    }

    pub fn has_seen(&self, pid: i32) -> bool {
        self.facts.borrow().get(&pid).is_some_and(Option::is_some)
    }

    /// The process, its parent, and so on.
    pub fn ancestry(&self, pid: i32) -> impl Iterator<Item = Rc<ProcessInfo>> {
        // A parent that is younger than its child is another process under the same pid.
        let parent =
            |child: &Rc<ProcessInfo>| self.get(child.stat.parent).filter(|up| up.id.started <= child.id.started);
        std::iter::successors(self.get(pid), parent).take(1000)
    }
}

impl ProcessInfo {
    fn status(&self) -> Option<&Status> {
        self.status.get_or_init(|| procfs::status(self.id.pid)).as_ref()
    }

    pub fn owner(&self) -> Option<u32> {
        Some(self.status()?.owner)
    }

    /// None if that cannot be told.
    pub fn in_container(&self) -> Option<bool> {
        *self.in_container.get_or_init(|| container::has(self.id.pid))
    }

    pub fn is_in_container(&self) -> bool {
        self.in_container() == Some(true)
    }

    /// The reservations that its variables name, innermost first. None if we may not look.
    pub fn job_ids(&self) -> Option<&[Id]> {
        let ids = |variables: Environment| super::ids_in(|name| variables.get(name));
        self.job_ids.get_or_init(|| Environment::of(self.id.pid, &self.files).map(ids)).as_deref()
    }

    pub fn lifelines(&self) -> &[FileId] {
        self.lifelines.get_or_init(|| procfs::files_open_for_reading(self.id.pid, names::JOB))
    }
}
