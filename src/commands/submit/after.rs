//! `--after` and `--after-any`, from what was typed to whole ids.

use std::ffi::OsString;

use anyhow::{Result, anyhow};

use crate::cli::{IdList, PipelineArgs};
use crate::commands::shared::job_names;
use crate::config::Config;
use crate::ledger::Id;
use crate::record::{Dependencies, JobSpec, Readiness, Records};
use crate::text;

/// Linux allows one argument 128 KiB.
const IDS_PER_OPTION: usize = 1000;

/// The jobs to follow. None for an option that was not given.
pub struct After {
    pub success: Option<Vec<Id>>,
    pub any_end: Option<Vec<Id>>,
}

impl After {
    /// Fails unless each id is that of one of our own submitted jobs.
    pub fn find(records: &Records, args: &PipelineArgs) -> Result<After> {
        let find = |lists: &[IdList]| {
            let prefixes: Vec<_> = lists.iter().flat_map(|list| list.0.iter().copied()).collect();
            let found = job_names::find_records(records, &prefixes);
            let found = found.map_err(|error| anyhow!("cannot follow that job: {error}"))?;
            Ok::<_, anyhow::Error>((!lists.is_empty()).then(|| found.iter().map(|job| job.spec.id).collect()))
        };
        Ok(After { success: find(&args.after)?, any_end: find(&args.after_any)? })
    }

    /// For options that come from a record. Their ids are whole, but those jobs may have been deleted.
    pub fn recorded(args: &PipelineArgs) -> After {
        let whole = |lists: &[IdList]| {
            (!lists.is_empty()).then(|| lists.iter().flat_map(|list| &list.0).filter_map(|id| id.whole()).collect())
        };
        After { success: whole(&args.after), any_end: whole(&args.after_any) }
    }

    pub fn ids(&self) -> Vec<Id> {
        self.success.iter().chain(&self.any_end).flatten().copied().collect()
    }

    /// The same as options, for a record.
    pub fn options(&self) -> Vec<OsString> {
        let mut options = Vec::new();
        for (name, ids) in [("after", &self.success), ("after-any", &self.any_end)] {
            let Some(ids) = ids else { continue };
            options.extend(ids.chunks(IDS_PER_OPTION).map(|ids| format!("--{name}={}", text::join(ids, ",")).into()));
            options.extend(ids.is_empty().then(|| format!("--{name}=none").into()));
        }
        options
    }
}

/// Whether the job cannot join the queue yet. It warns if the job never will.
pub(super) fn must_follow(config: &Config, records: &Records, spec: &JobSpec) -> bool {
    let mut dependencies = Dependencies::new(records);
    let readiness = dependencies.readiness(spec);
    if let (Readiness::SkippedFor(other), false) = (&readiness, config.flags.quiet) {
        let why = dependencies.why_skipped(*other);
        text::say(&format!("job {} will be skipped: {why}\nIt follows again after: gpulock rerun {other}", spec.id));
    }
    readiness != Readiness::Ready
}
