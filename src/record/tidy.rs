//! Deletes the records of ended jobs. It never deletes a log.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use fs4::FileExt;
use jiff::{SignedDuration, Timestamp};

use super::figures::{FIGURES, figures_name};
use super::file::NewerFormat;
use super::own::DRAFT;
use super::{Record, RecordFolder, Records};
use crate::ledger::{Id, Ledger};

const KEPT_FOR: SignedDuration = SignedDuration::from_hours(30 * 24);
const MAX_KEPT: usize = 10_000;
/// Tidying reads every record, so it is not done at the end of every job.
const TIDY_EVERY: Duration = Duration::from_secs(600);

impl RecordFolder {
    /// Deletes the records that are too old or too many, and what crashes have left. It does nothing if that was done
    /// a short while ago, or if the folder is locked.
    pub fn tidy_if_due(self: &Rc<Self>, ledger: &Ledger) -> Result<()> {
        // The lock's own time says when that was.
        let lock = self.lock_file()?;
        let is_recent = lock.metadata()?.modified()?.elapsed().is_ok_and(|age| age < TIDY_EVERY);
        if is_recent || FileExt::try_lock(&lock).is_err() {
            return Ok(());
        }
        lock.set_modified(SystemTime::now())?;
        self.remove_leftovers(ledger)?;
        let mut ended = Vec::new();
        let all: Vec<_> = self.ids()?.into_iter().filter_map(|id| self.read(id).ok().flatten()).collect();
        let followed = still_followed(&all);
        for record in all.into_iter().filter(|it| it.progress.state.has_ended() && !followed.contains(&it.spec.id)) {
            if record.is_inferred {
                // Its 30 days begin now, however long it had run.
                record.change(|_| ())?;
            } else {
                ended.push(record);
            }
        }
        self.delete(ledger, expired(ended, Timestamp::now()).iter().map(|record| record.spec.id).collect())?;
        Ok(())
    }

    /// Removes the drafts and lifelines of jobs whose supervisor was killed before they were accepted, and the figures
    /// of records that have gone.
    fn remove_leftovers(self: &Rc<Self>, ledger: &Ledger) -> Result<()> {
        self.remove_dead_backlogs(&self.live.list_and_sweep()?)?;
        let names = self.files.names()?;
        let ids_with = |suffix| names.iter().filter_map(move |name| Id::from_name(name.strip_suffix(suffix)?));
        let recorded: HashSet<_> = ids_with("").collect();
        let unrecorded = ids_with(FIGURES).filter(|id| !recorded.contains(id));
        let mut ids: HashSet<_> = ids_with(DRAFT).chain(unrecorded).chain(self.unfinished_ids()?).collect();
        ids.retain(|id| matches!(self.is_supervised(*id), Ok(false)));
        for id in &ids {
            self.clean_up_after(*id);
        }
        ids.retain(|id| matches!(self.read_stored(*id), Ok(None)));
        self.delete(ledger, ids)?;
        Ok(())
    }

    /// Deletes these records, unless the job has a supervisor. Returns how many. The caller holds the lock.
    fn delete(self: &Rc<Self>, ledger: &Ledger, mut ids: HashSet<Id>) -> Result<usize> {
        ids.retain(|id| matches!(self.is_supervised(*id), Ok(false)));
        ledger.forget_submissions(|id| ids.contains(&id))?;
        for id in &ids {
            self.files.clear_away(&id.to_string());
            self.files.remove(&figures_name(*id));
            self.clean_up_after(*id);
        }
        Ok(ids.len())
    }
}

/// The jobs whose ends some of these have yet to act on.
fn still_followed(jobs: &[Record]) -> HashSet<Id> {
    jobs.iter()
        .filter(|job| job.progress.follows && !job.is_finished())
        .flat_map(|job| job.spec.dependencies())
        .collect()
}

/// The ended jobs that are no longer kept.
fn expired(mut ended: Vec<Record>, now: Timestamp) -> Vec<Record> {
    let end_of = |record: &Record| record.progress.ended.unwrap_or(record.written);
    let mut old: Vec<_> = ended.extract_if(.., |record| now.duration_since(end_of(record)) > KEPT_FOR).collect();
    // Successes go first, or `wait --mine` could miss a failure early in a long sweep.
    ended.sort_by_key(|record| Reverse((record.is_unreported_failure(), end_of(record))));
    old.extend(ended.drain(MAX_KEPT.min(ended.len())..));
    old
}

impl Records {
    /// Deletes the records of this pool's ended jobs, and the records that are damaged. Returns how many.
    ///
    /// It keeps those that `resume` would take, and those that a job still follows. If there are `ids`, it deletes only
    /// those, of any pool.
    pub fn clear(&self, ledger: &Ledger, ids: &[Id]) -> Result<usize> {
        let _locks = self.lock()?;
        let unfinished: Vec<_> =
            self.unfinished_ids()?.into_iter().filter_map(|id| self.get(id).ok().flatten()).collect();
        let followed = still_followed(&unfinished);
        let mut count = 0;
        for folder in &self.folders {
            // An error of the system says nothing about the file.
            let is_damage = |error: anyhow::Error| !error.is::<NewerFormat>() && !error.is::<std::io::Error>();
            let is_over = |record: Record| record.is_finished() && (!ids.is_empty() || self.is_of_this_pool(&record));
            let can_go = |id: &Id| match folder.read(*id) {
                Ok(record) => record.is_some_and(is_over) && !followed.contains(id),
                Err(_) => folder.read_stored(*id).is_err_and(is_damage),
            };
            folder.remove_leftovers(ledger)?;
            let chosen = folder.ids()?.into_iter().filter(|id| ids.is_empty() || ids.contains(id));
            count += folder.delete(ledger, chosen.filter(can_go).collect())?;
        }
        Ok(count)
    }
}
