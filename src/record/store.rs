//! Where a user's records are, and lists of them.
//!
//! They are in a private folder, `jobs.UID.HOST`, beside the history or else in the lock folder. A user can have
//! several such folders, as when `setup` has run since the first was made. All of them are read.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::fcntl::OFlag;

use super::{JobEnvironment, JobProgress, JobSpec, OwnRecord, PoolPlace, Record, RecordFolder, RecordProblem};
use crate::config::Config;
use crate::history::History;
use crate::ledger::{self, Id, Ledger};
use crate::{sys, text};

const PREFIX: &str = "jobs.";
/// The most jobs that a user may have that have not ended.
const MAX_UNENDED: usize = 10_000;
/// So many jobs take long to count, and cannot become too many within `COUNT_LASTS`.
const MANY_BUT_FAR_FROM_MAX: Range<usize> = 500..9_000;
const COUNT_LASTS: Duration = Duration::from_millis(500);
const COUNTED: &str = "counted";
/// The most times that one call of `all` lists a folder.
const MAX_LISTINGS: usize = 4;

/// One user's records on this host.
#[derive(Clone)]
pub struct Records {
    pub folders: Vec<Rc<RecordFolder>>,
    /// Why other folders with their name cannot be used.
    problems: Vec<RecordProblem>,
    pool: PoolPlace,
}

/// The jobs of one pool, oldest first.
#[derive(Default)]
pub struct Listing {
    pub records: Vec<Record>,
    pub problems: Vec<RecordProblem>,
    /// How many jobs of other pools were left out, and how many of those `resume` would take.
    elsewhere: usize,
    paused_elsewhere: usize,
}

impl Listing {
    /// Says that `resume` would take jobs of another pool, if it would.
    pub fn paused_elsewhere_hint(&self) -> Option<String> {
        other_pool_hint(self.paused_elsewhere, "paused or interrupted job")
    }

    /// Says that all the user's jobs are of other pools, if they are.
    pub fn all_elsewhere_hint(&self) -> Option<String> {
        other_pool_hint(self.elsewhere, "job").filter(|_| self.records.is_empty())
    }
}

fn other_pool_hint(count: usize, noun: &str) -> Option<String> {
    let jobs = (count > 0).then(|| text::count(count, noun))?;
    Some(format!("{jobs} of yours had another pool of GPUs\nGive the same --simulate or --dir as then."))
}

/// The locks of a user's folders of records, which last until this is dropped.
pub struct FolderLocks(HashMap<PathBuf, fs::File>);

impl FolderLocks {
    pub fn of(&self, folder: &RecordFolder) -> Option<&fs::File> {
        self.0.get(&folder.path)
    }
}

pub fn is_record_folder(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// The name of a user's folder. Hosts often share a home, so each host has its own.
fn usual_name(user: u32) -> Result<String> {
    Ok(format!("{PREFIX}{user}.{}", sys::host_name()?))
}

/// The folders in which a new folder of records may be made, best first.
fn places_to_write(config: &Config) -> Vec<PathBuf> {
    [History::new(config).folders(), &[config.lock_folder().format_folder()]].concat()
}

/// The folders of records in a place, each with the user that its name gives. A place that is closed to us has none.
fn folders_in(place: &Path) -> Result<Vec<(u32, PathBuf)>> {
    let absent = [ErrorKind::NotFound, ErrorKind::PermissionDenied, ErrorKind::NotADirectory];
    let entries = match fs::read_dir(place) {
        Err(error) if absent.contains(&error.kind()) => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot look for jobs' records in {}", text::show_path(place)))?,
    };
    let host = sys::host_name()?;
    let user_in = |name: &str| {
        let mut fields = name.strip_prefix(PREFIX)?.split('.');
        fields.next()?.parse().ok().filter(|_| fields.next() == Some(&host))
    };
    let mut found: Vec<_> =
        entries.flatten().filter_map(|entry| Some((user_in(entry.file_name().to_str()?)?, entry.path()))).collect();
    found.sort();
    Ok(found)
}

fn is_folder_of(user: u32, path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == user)
}

/// Every folder that has the name of a folder of records, with the user in that name.
fn find_folders(config: &Config, user: Option<u32>) -> Result<Vec<(u32, PathBuf)>> {
    let mut places = places_to_write(config);
    // A job may have been submitted with another HOME than ours.
    places.extend(Ledger::open(config.lock_folder()).map(|ledger| ledger.places_of_records(user)).unwrap_or_default());
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    for place in places.iter().filter(|place| seen.insert(place.canonicalize().unwrap_or_else(|_| place.into()))) {
        // One user's link to a broken place must not trouble root.
        let folders = folders_in(place).or_else(|error| if user == Some(sys::uid()) { Err(error) } else { Ok(vec![]) });
        found.extend(folders?.into_iter().filter(|(named, _)| user.is_none_or(|user| user == *named)));
    }
    Ok(found)
}

/// The users who have records on this host. It reads none of them.
pub fn users_with_records(config: &Config) -> Result<BTreeSet<u32>> {
    let folders = find_folders(config, None)?.into_iter();
    Ok(folders.filter(|(user, path)| is_folder_of(*user, path)).map(|(user, _)| user).collect())
}

impl RecordFolder {
    fn has_just_had_room(&self) -> bool {
        let time =
            self.files.open(COUNTED, OFlag::O_RDONLY).ok().and_then(|file| file.metadata().ok()?.modified().ok());
        time.is_some_and(|time| time.elapsed().is_ok_and(|age| age < COUNT_LASTS))
    }

    fn note_room(&self) {
        self.files.remove(COUNTED);
        let _ = self.files.create(COUNTED, OFlag::O_WRONLY, 0o600);
    }
}

impl Records {
    /// Our own records.
    pub fn open(config: &Config) -> Result<Records> {
        Records::of_user(config, sys::uid())
    }

    /// Only the records in this folder.
    pub fn in_folder(config: &Config, folder: Rc<RecordFolder>) -> Records {
        Records { folders: vec![folder], problems: Vec::new(), pool: PoolPlace::of(config) }
    }

    /// Only root can read another user's records, and must not change them.
    pub fn of_user(config: &Config, user: u32) -> Result<Records> {
        let mut records = Records { folders: Vec::new(), problems: Vec::new(), pool: PoolPlace::of(config) };
        for (_, path) in find_folders(config, Some(user))? {
            match RecordFolder::open(path.clone(), user) {
                // A place can be mounted twice.
                Ok(folder) if records.folders.iter().any(|known| known.identity == folder.identity) => {}
                Ok(folder) => records.folders.push(Rc::new(folder)),
                Err(error) => {
                    let message = format!("the records in {} are passed over: {error:#}", text::show_path(&path));
                    records.problems.push(RecordProblem { message, may_hide_work: is_folder_of(user, &path) });
                }
            }
        }
        Ok(records)
    }

    /// Adds the folders that have been made since these were opened.
    pub fn add_new_folders(&mut self, config: &Config) {
        for folder in Records::open(config).map(|records| records.folders).unwrap_or_default() {
            if self.folders.iter().all(|known| known.identity != folder.identity) {
                self.folders.push(folder);
            }
        }
    }

    /// The other users' records that we can read. Only root can read any.
    pub fn of_others(config: &Config) -> Vec<Records> {
        let users = if sys::uid() == 0 { users_with_records(config).unwrap_or_default() } else { BTreeSet::new() };
        users.into_iter().filter(|user| *user != 0).filter_map(|user| Records::of_user(config, user).ok()).collect()
    }

    /// The ids of the jobs of every pool.
    pub fn ids(&self) -> Result<Vec<Id>> {
        Ok(self.folders.iter().map(|folder| folder.ids()).collect::<Result<Vec<_>>>()?.concat())
    }

    /// The ids of the jobs of every pool that have not ended, can be resumed, or are being submitted. There may be more.
    pub fn unfinished_ids(&self) -> Result<Vec<Id>> {
        Ok(self.folders.iter().map(|folder| folder.unfinished_ids()).collect::<Result<Vec<_>>>()?.concat())
    }

    /// A job of any pool. Fails if its record cannot be used.
    pub fn get(&self, id: Id) -> Result<Option<Record>> {
        let found = self.folders.iter().find_map(|folder| folder.read(id).transpose());
        found.transpose().map_err(|problem| anyhow!(problem.message))
    }

    /// The error for a job that was not found. If a folder of ours cannot be used, that is the likely cause.
    pub fn explain_missing(&self, error: anyhow::Error) -> anyhow::Error {
        let problem = self.problems.iter().find(|problem| problem.may_hide_work);
        problem.map_or(error, |problem| anyhow!(problem.message.clone()))
    }

    pub fn is_of_this_pool(&self, record: &Record) -> bool {
        record.spec.pool == self.pool
    }

    /// Every job of this pool.
    pub fn all(&self) -> Result<Listing> {
        self.list(RecordFolder::ids)
    }

    /// The jobs of this pool that have not ended, or can be resumed. The cost does not grow with the ended ones.
    pub fn unfinished(&self) -> Result<Listing> {
        let mut listing = self.list(RecordFolder::unfinished_ids)?;
        listing.records.retain(|record| record.progress.state.is_active() || record.is_resumable());
        Ok(listing)
    }

    fn list(&self, ids_in: fn(&RecordFolder) -> Result<Vec<Id>>) -> Result<Listing> {
        let mut listing = Listing { problems: self.problems.clone(), ..Listing::default() };
        let mut seen = HashSet::new();
        // List again after reading. A job that we have read as ended may have submitted another meanwhile.
        for _ in 0..MAX_LISTINGS {
            let count_before = seen.len();
            for folder in &self.folders {
                for id in ids_in(folder)?.into_iter().filter(|id| seen.insert(*id)) {
                    match folder.read(id) {
                        Ok(Some(record)) if self.is_of_this_pool(&record) => listing.records.push(record),
                        Ok(Some(record)) => {
                            listing.elsewhere += 1;
                            listing.paused_elsewhere += usize::from(record.is_resumable());
                        }
                        Ok(None) => {}
                        Err(problem) => listing.problems.push(problem),
                    }
                }
            }
            if seen.len() == count_before {
                break;
            }
        }
        listing.records.sort_unstable_by_key(|record| (record.spec.submitted, record.spec.id));
        Ok(listing)
    }

    /// Whether a paused job is among the first `most` that are unfinished. The cost has that bound.
    pub fn has_paused_among(&self, most: usize) -> bool {
        self.folders.iter().any(|folder| {
            let names = folder.live.first_names(most).unwrap_or_default();
            let ids = names.iter().filter_map(|name| Id::from_name(name));
            let mut unsupervised = ids.filter(|id| matches!(folder.is_supervised(*id), Ok(false)));
            let is_paused = |record: Record| self.is_of_this_pool(&record) && record.is_resumable();
            unsupervised.any(|id| folder.read(id).ok().flatten().is_some_and(is_paused))
        })
    }

    /// Fails if the user may not have this many more jobs that have not ended.
    pub fn check_room_for(&self, more: usize) -> Result<()> {
        let has_not_ended = |id: &&Id| self.get(**id).ok().flatten().is_some_and(|it| !it.progress.state.has_ended());
        if more == 1 && self.folders.iter().any(|folder| folder.has_just_had_room()) {
            return Ok(());
        }
        // The names alone usually show that there is room.
        let ids = self.unfinished_ids()?;
        if let Some(folder) = self.folders.first().filter(|_| MANY_BUT_FAR_FROM_MAX.contains(&(ids.len() + more))) {
            folder.note_room();
        }
        ensure!(
            ids.len() + more <= MAX_UNENDED || ids.iter().filter(has_not_ended).count() + more <= MAX_UNENDED,
            "you may have at most {MAX_UNENDED} jobs that have not ended\n\
             Wait for some, or cancel them; `gpulock jobs` lists them."
        );
        Ok(())
    }

    /// Takes the lock of every folder.
    pub fn lock(&self) -> Result<FolderLocks> {
        // Everyone locks in the same order, whatever order they found the folders in.
        let mut folders: Vec<_> = self.folders.iter().collect();
        folders.sort_by_key(|folder| folder.identity);
        let locks = folders.into_iter().map(|folder| Ok((folder.path.clone(), folder.lock()?)));
        locks.collect::<Result<_>>().map(FolderLocks)
    }

    /// Begins a new job's record in the first place that can keep one.
    ///
    /// A full disk is no reason to take the next place, because the last one does not survive a reboot.
    pub fn draft(
        &self,
        config: &Config,
        spec: &JobSpec,
        environment: &JobEnvironment,
        progress: &JobProgress,
    ) -> Result<OwnRecord> {
        let mut failure = anyhow!("there is no folder for it");
        for place in places_to_write(config) {
            let draft = |folder| OwnRecord::draft(folder, spec, environment, progress.clone());
            match self.folder_in(&place).and_then(draft) {
                Ok(record) => return Ok(record),
                Err(error) if ledger::is_out_of_room(&error) => return Err(error),
                Err(error) if sys::is_shortage(&error) => {
                    let place = text::show_path(&place);
                    return Err(anyhow!(
                        "cannot record the job in {place}: {}\nFree some space there.",
                        error.root_cause()
                    ));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure.context("cannot record the job"))
    }

    /// Our folder in this place. It is made if there is none.
    fn folder_in(&self, place: &Path) -> Result<Rc<RecordFolder>> {
        if let Some(folder) = self.folders.iter().find(|folder| folder.path.parent() == Some(place)) {
            return Ok(folder.clone());
        }
        let user = sys::uid();
        let mut path = place.join(usual_name(user)?);
        fs::create_dir_all(place)?;
        RecordFolder::make(&path)?;
        if !is_folder_of(user, &path) {
            // A stranger has taken the name. Nobody can take a random one first.
            path = place.join(format!("{}.{}", usual_name(user)?, Id::new()?));
            RecordFolder::make(&path)?;
        }
        // Some filesystems cannot keep a folder private. Only an empty folder is removed.
        let folder = RecordFolder::open(path.clone(), user).inspect_err(|_| drop(fs::remove_dir(&path)))?;
        Ok(Rc::new(folder))
    }
}
