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
    processes: RefCell<HashMap<i32, Option<Rc<ProcessInfo>>>>,
    files: Rc<MemoryFiles>,
}

/// One process in the table. All but `id` and `stat` is read from /proc when it is first needed.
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
    /// None if no process has this pid. A thread does not count as a process.
    pub fn get(&self, pid: i32) -> Option<Rc<ProcessInfo>> {
        self.processes.borrow_mut().entry(pid).or_insert_with(|| self.read(pid).map(Rc::new)).clone()
    }

    fn read(&self, pid: i32) -> Option<ProcessInfo> {
        let stat = procfs::stat(pid).filter(|stat| !stat.is_thread)?;
        Some(ProcessInfo {
            id: ProcessId { started: stat.started, pid },
            stat,
            files: self.files.clone(),
            status: OnceCell::new(),
            in_container: OnceCell::new(),
            job_ids: OnceCell::new(),
            lifelines: OnceCell::new(),
        })
    }

    /// The table's reader of `environ` and `cmdline`. Other code can use it too, and so need not start another thread.
    pub fn files(&self) -> &MemoryFiles {
        &self.files
    }

    /// Whether an earlier `get` found a process with this pid.
    pub fn has_seen(&self, pid: i32) -> bool {
        self.processes.borrow().get(&pid).is_some_and(Option::is_some)
    }

    /// The process, its parent, and so on.
    pub fn ancestry(&self, pid: i32) -> impl Iterator<Item = Rc<ProcessInfo>> {
        // A parent that is younger than its child is really another process, which has reused the parent's pid.
        let parent = |child: &Rc<ProcessInfo>| {
            self.get(child.stat.parent).filter(|parent| parent.id.started <= child.id.started)
        };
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

    /// Whether the process is in a container that we are not in. None if we cannot tell.
    pub fn in_container(&self) -> Option<bool> {
        *self.in_container.get_or_init(|| container::contains(self.id.pid))
    }

    /// Whether the process is surely in such a container.
    pub fn is_in_container(&self) -> bool {
        self.in_container() == Some(true)
    }

    /// The reservations that the process's variables name, innermost first. None if we cannot read the variables.
    pub fn job_ids(&self) -> Option<&[Id]> {
        let ids = |variables: Environment| super::ids_in(|name| variables.get(name));
        self.job_ids.get_or_init(|| Environment::of(self.id.pid, &self.files).map(ids)).as_deref()
    }

    /// The job lifelines that the process keeps alive.
    pub fn lifelines(&self) -> &[FileId] {
        self.lifelines.get_or_init(|| procfs::files_open_for_reading(self.id.pid, names::JOB))
    }
}
