//! `--after` and `--after-any`, from what was typed to whole ids.

use std::ffi::OsString;

use anyhow::{Context, Result, anyhow, bail};

use crate::cli::{IdList, PipelineArgs, SubmitArgs};
use crate::commands::shared::job_names;
use crate::config::Config;
use crate::ledger::Id;
use crate::record::{Dependencies, JobSpec, Readiness, Records};
use crate::reserve::environment;
use crate::sys::start;
use crate::{job, text};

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

    /// A job cannot be part of one that it follows, or it would end with that. So if this process is in such a job, it
    /// starts anew without that job's id. A process's first variables are what make it part of a job.
    pub fn leave_followed_jobs(&self) -> Result<()> {
        let (within, followed) = (environment::inherited_ids(), self.ids());
        let Some(outermost) = within.iter().rposition(|id| followed.contains(id)) else { return Ok(()) };
        let mut variables: Vec<_> =
            std::env::vars_os().filter(|(name, _)| name != job::ID && name != job::PARENTS).collect();
        if let [id, parents @ ..] = &within[outermost + 1..] {
            variables.push((job::ID.into(), id.to_string().into()));
            variables.extend(
                (!parents.is_empty()).then(|| (job::PARENTS.into(), text::join(parents.iter().rev(), ",").into())),
            );
        }
        let command: Vec<_> = std::env::args_os().collect();
        Err(start::exec_with(start::THIS_PROGRAM.as_ref(), &command, variables.into_iter()))
            .context("cannot start gpulock")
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

/// Fails if the command is an id, as after `--after $a $b`.
pub(super) fn check_ids_are_one_word(args: &SubmitArgs) -> Result<()> {
    let has_ids = !args.pipeline.after.is_empty() || !args.pipeline.after_any.is_empty();
    if let Some(id) = args.run.command.first().and_then(|program| Id::from_name(program.to_str()?)).filter(|_| has_ids)
    {
        bail!(
            "{id} is an id, and stands where the command should\nPut commas between the ids to follow, or quotes around them."
        );
    }
    Ok(())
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
