//! Where a job was submitted, and whether it can run again from here.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::{JobSpec, Record};
use crate::ledger::{Id, JobKey};
use crate::sys::{self, procfs};
use crate::{config, text};

/// The variables that name a scheduler's job.
const SCHEDULER_VARIABLES: [&str; 4] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "_CONDOR_JOB_AD"];

/// The scheduler's job that this process is in, as `NAME=value`.
pub fn scheduler_job() -> Option<String> {
    SCHEDULER_VARIABLES.into_iter().find_map(|name| Some(format!("{name}={}", config::variable(name)?)))
}

/// The container that this process is in: Apptainer's image, or an empty name for any other kind.
pub fn container() -> Option<String> {
    let image = ["APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"].into_iter().find_map(config::variable);
    image.or_else(|| procfs::in_container().then(String::new))
}

/// The users who own a file or folder on the way to a path. Any of them can change what the path leads to.
pub fn owners_of(path: &Path) -> BTreeSet<u32> {
    owners_along(path).into_iter().map(|(_, owner)| owner).collect()
}

/// Each file and folder on the way to a path, with its owner.
fn owners_along(path: &Path) -> Vec<(PathBuf, u32)> {
    let steps = path.ancestors().map(Path::to_owned);
    let targets: Vec<_> = steps.clone().filter_map(|step| step.canonicalize().ok()).collect();
    let all = steps.chain(targets.iter().flat_map(|target| target.ancestors()).map(Path::to_owned));
    let with_owner = |step: PathBuf| step.symlink_metadata().ok().map(|metadata| (step, metadata.uid()));
    all.collect::<BTreeSet<_>>().into_iter().filter_map(with_owner).collect()
}

/// Fails if a step of the path belongs to anyone but these users, root or us.
fn check_owners(path: &Path, known: &BTreeSet<u32>, remedy: &str) -> Result<()> {
    let is_known = |owner: &u32| [0, sys::uid()].contains(owner) || known.contains(owner);
    let Some((step, owner)) = owners_along(path).into_iter().find(|(_, owner)| !is_known(owner)) else { return Ok(()) };
    bail!("{} now belongs to {}\n{remedy}", text::show_path(&step), sys::user_name(owner))
}

impl JobSpec {
    /// Fails unless the job's folder and its log's are there, and in the same hands as when it was submitted.
    ///
    /// A reboot empties /tmp. Anyone can then make a folder with the old name, and put their own program in it.
    pub fn check_paths(&self) -> Result<()> {
        let (folder, log) = (self.folder.as_path(), self.log.as_path());
        let exists = |folder: &Path| folder.try_exists().unwrap_or(true);
        ensure!(exists(folder), "its folder {} has been deleted\nPut it back first.", text::show_path(folder));
        check_owners(folder, &self.owners, "If that is right, submit the job anew.")?;

        let remedy = format!("Give it another log: gpulock rerun {} --log FILE", self.id);
        let log_folder = log.parent().unwrap_or(log);
        ensure!(exists(log_folder), "its log's folder {} does not exist\n{remedy}", text::show_path(log_folder));
        // The folder's owners can change what the job does in any case.
        check_owners(log, &(&self.owners | &self.log_owners), &remedy)
    }
}

impl Record {
    /// Fails if the job's GPUs were given to another job that is gone. Its mask still names them, but they are not its
    /// own. It also fails across the edge of a container, where the job's paths lead to other files.
    pub fn check_can_run_here(&self) -> Result<()> {
        let spec = &self.spec;
        if spec.container != container() {
            let place = match spec.container.as_deref() {
                None => "outside any container".to_owned(),
                Some("") => "in a container".to_owned(),
                Some(image) => format!("in the container {}", text::escape(image)),
            };
            bail!("job {} was submitted {place}\nRun this command there.", spec.id);
        }
        let outer = match (spec.parent, &spec.scheduler_job) {
            (Some(parent), _) if !self.is_still_part_of(parent)? => format!("job {parent}, which is gone"),
            (_, Some(job)) if Some(job) != scheduler_job().as_ref() => format!("a scheduler's job ({job})"),
            _ => return Ok(()),
        };
        let forget =
            if self.is_resumable() { format!(", and drop this one: gpulock cancel {}", spec.id) } else { ".".into() };
        bail!("job {} was part of {outer}, and cannot run without it\nSubmit it anew{forget}", spec.id)
    }

    /// Whether `resume` would queue the job, if it were run here.
    pub fn can_be_resumed_here(&self) -> bool {
        self.is_resumable() && self.check_can_run_here().is_ok()
    }

    /// Whether `parent` still has the reservation in which it submitted this job. A later try of it does not count.
    fn is_still_part_of(&self, parent: Id) -> Result<bool> {
        let reservation = self.ledger()?.reservation(JobKey::ours(parent))?;
        Ok(reservation.is_some_and(|it| it.label.is_none_or(|label| label.since <= self.spec.submitted)))
    }
}
