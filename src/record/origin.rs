//! Where a job was submitted, and whether it can run again from here.

use anyhow::{Result, bail};

use super::Record;
use crate::ledger::{Id, JobKey};
use crate::sys::procfs;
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

impl Record {
    /// Fails if the job's GPUs were given to another job that is gone. Its mask still names them, but they are not its
    /// own. It also fails across the edge of a container, where the job's paths lead to other files.
    pub fn check_can_run_here(&self) -> Result<()> {
        let spec = &self.spec;
        self.check_is_same_container()?;
        let outer = match (spec.parent, &spec.scheduler_job) {
            (Some(parent), _) if !self.is_still_part_of(parent)? => format!("job {parent}, which is gone"),
            (_, Some(job)) if Some(job) != scheduler_job().as_ref() => format!("a scheduler's job ({job})"),
            _ => return Ok(()),
        };
        let forget =
            if self.is_resumable() { format!(", and drop this one: gpulock cancel {}", spec.id) } else { ".".into() };
        bail!("job {} was part of {outer}, and cannot run without it\nSubmit it anew{forget}", spec.id)
    }

    pub fn check_is_same_container(&self) -> Result<()> {
        let place = match self.spec.container.as_deref() {
            same if same == container().as_deref() => return Ok(()),
            None => "outside any container".to_owned(),
            Some("") => "in a container".to_owned(),
            Some(image) => format!("in the container {}", text::escape(image)),
        };
        bail!("job {} was submitted {place}\nRun this command there.", self.spec.id)
    }

    /// Whether `parent` still has the reservation in which it submitted this job. A later try of it does not count.
    fn is_still_part_of(&self, parent: Id) -> Result<bool> {
        let reservation = self.ledger()?.reservation(JobKey::ours(parent))?;
        Ok(reservation.is_some_and(|it| it.label.is_none_or(|label| label.since <= self.spec.submitted)))
    }
}
