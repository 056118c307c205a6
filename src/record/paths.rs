//! Finds a job's folder and log again, if they are in the same hands as when it was submitted.
//!
//! A reboot empties /tmp. Anyone can then make a folder with the old name, and put their own program in it. A step of
//! a path that is missing is never taken as safe, because it can be made a moment later.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::JobSpec;
use crate::sys::procfs::file_id;
use crate::{sys, text};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// The way to a file, as the kernel goes it.
#[derive(Default)]
struct Route {
    /// Each folder, link and file on the way, with its owner. Any of those users can change where the way leads.
    steps: Vec<(PathBuf, u32)>,
    /// The step that could not be taken.
    gap: Option<Gap>,
}

struct Gap {
    path: PathBuf,
    is_last_step: bool,
    error: io::Error,
}

impl Route {
    /// `path` must be a full path.
    fn to(path: &Path) -> Route {
        let mut route = Route::default();
        let mut reached = PathBuf::new();
        let mut rest = path.to_owned();
        let mut links = 0;
        loop {
            let mut names = rest.components();
            let Some(name) = names.next() else { return route };
            let (path, after) = (reached.join(name), names.as_path().to_owned());
            match route.take_step(&path, links) {
                Ok(None) => (reached, rest) = (path, after),
                Ok(Some(target)) => {
                    links += 1;
                    rest = target.join(after);
                }
                Err(error) => {
                    route.gap = Some(Gap { path, is_last_step: after.as_os_str().is_empty(), error });
                    return route;
                }
            }
        }
    }

    /// Returns the target if the step is a link.
    fn take_step(&mut self, path: &Path, links_so_far: usize) -> io::Result<Option<PathBuf>> {
        let metadata = path.symlink_metadata()?;
        self.steps.push((path.to_owned(), metadata.uid()));
        match metadata.is_symlink() {
            true if links_so_far == MAX_LINKS => Err(Errno::ELOOP.into()),
            true => path.read_link().map(Some),
            false => Ok(None),
        }
    }

    /// Fails if a step belongs to anyone but these users, root or us.
    fn check_owners(&self, known: &BTreeSet<u32>, remedy: &str) -> Result<()> {
        let is_known = |owner: &u32| [0, sys::uid()].contains(owner) || known.contains(owner);
        let Some((step, owner)) = self.steps.iter().find(|(_, owner)| !is_known(owner)) else { return Ok(()) };
        bail!("{} now belongs to {}\n{remedy}", text::show_path(step), sys::user_name(*owner))
    }
}

/// The users who own a step on the way to a full path.
pub fn owners_of(path: &Path) -> BTreeSet<u32> {
    Route::to(path).steps.into_iter().map(|(_, owner)| owner).collect()
}

pub struct OpenLog {
    pub file: File,
    /// Its path, if the file is new.
    pub made: Option<PathBuf>,
}

impl JobSpec {
    /// Fails unless another process could find this one's folder and this log by their recorded paths.
    pub fn check_can_be_reopened(&self, log: &File) -> Result<()> {
        let leads_to = |path: &Path, file: io::Result<Metadata>| matches!((path.metadata(), file), (Ok(found), Ok(file)) if file_id(&found) == file_id(&file));
        let (folder, path) = (self.folder.as_path(), self.log.as_path());
        ensure!(
            leads_to(folder, Path::new(".").metadata()),
            "this folder cannot be reached as {}\nChange to one that can.",
            text::show_path(folder)
        );
        // What /proc shows, as through /dev/stdout, differs from one process to the next.
        let is_same_for_all = Route::to(path).steps.iter().all(|(step, _)| !step.starts_with("/proc"));
        let is_lasting = log.metadata()?.is_file() || leads_to(Path::new("/dev/null"), log.metadata());
        ensure!(
            is_same_for_all && is_lasting && leads_to(path, log.metadata()),
            "the log {} cannot be opened again later\nGive --log a plain file, or /dev/null.",
            text::show_path(path)
        );
        Ok(())
    }

    /// Opens the job's log by its recorded path, unless that has passed into other hands.
    pub fn reopen_log(&self) -> Result<OpenLog> {
        let made = self.check_log()?;
        let path = self.log.as_path();
        let mut options = File::options();
        // A FIFO does not open until it has a reader. `resume` must not wait for that, as it would hold up other jobs.
        options.append(true).create_new(made.is_some()).custom_flags(OFlag::O_NONBLOCK.bits());
        let file = options.open(made.as_deref().unwrap_or(path)).map_err(|error| {
            let path = text::show_path(path);
            anyhow!(
                "cannot open the log {path}: {error}\nName another with `gpulock rerun --log`, or /dev/null for none."
            )
        })?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        Ok(OpenLog { file, made })
    }

    /// Changes to the job's folder. Fails unless that is there, and has no new owner.
    pub fn enter_folder(&self) -> Result<()> {
        let folder = self.folder.as_path();
        let route = Route::to(folder);
        route.check_owners(&self.owners, "If that is right, submit the job anew.")?;
        let shown = text::show_path(folder);
        let entered = match route.gap.map(|gap| gap.error) {
            None => std::env::set_current_dir(folder),
            Some(error) if error.kind() == ErrorKind::NotFound => {
                bail!("its folder {shown} has been deleted or moved\nPut it back first.")
            }
            Some(error) => Err(error),
        };
        entered.map_err(|error| anyhow!("cannot enter its folder {shown}: {error}\nMend that first."))
    }

    /// Fails unless the log's folder is there, and the log has no new owner.
    ///
    /// If the log is missing, this returns where it belongs. The caller must make a new file there, or fail.
    fn check_log(&self) -> Result<Option<PathBuf>> {
        let route = Route::to(self.log.as_path());
        let remedy = format!("Give it another log: gpulock rerun {} --log FILE", self.id);
        // The folder's owners can change what the job does in any case.
        route.check_owners(&(&self.owners | &self.log_owners), &remedy)?;
        let Some(Gap { path, is_last_step, error }) = route.gap else { return Ok(None) };
        match error.kind() {
            ErrorKind::NotFound if is_last_step => Ok(Some(path)),
            ErrorKind::NotFound => bail!("its log's folder {} does not exist\n{remedy}", text::show_path(&path)),
            _ => bail!("cannot open the log {}: {error}\n{remedy}", text::show_path(self.log.as_path())),
        }
    }
}
