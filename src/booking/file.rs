//! The bookings' files. Each has a random name, so nobody can take a name first.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use super::{Booking, VERSION};
use crate::config::Config;
use crate::gpu::MAX_GPUS;
use crate::history;
use crate::ledger::{Id, JobKey, fingerprint};
use crate::{sys, text};

const PREFIX: &str = "booking-";
const SUFFIX: &str = ".json";
/// Enough for every GPU and the longest note.
const LARGEST_FILE: u64 = 32 * 1024;
/// How many files of one user are read. Anyone can make any number.
const MAX_FILES_PER_USER: usize = 200;

pub fn is_booking_file(name: &str) -> bool {
    name.starts_with(PREFIX)
}

/// Whether this owner is root. In a user namespace, that is the namespace's root or the host's.
pub(super) fn is_root(owner: u32) -> bool {
    owner == 0 || owner == sys::root_uid()
}

/// Where the bookings of one pool are.
pub struct BookingFolder {
    path: PathBuf,
    /// How the names of this pool's files start.
    prefix: String,
}

/// One file, as it was read.
pub(super) struct BookingFile {
    pub key: JobKey,
    /// When it was last written, renamed or given another mode. Its owner cannot set this time.
    pub changed: Timestamp,
    pub contents: Result<Booking>,
}

impl BookingFolder {
    pub fn of(config: &Config) -> BookingFolder {
        // Simulated pools all have the same UUIDs, so only their lock folders tell them apart.
        let lock_folder = || PathBuf::from_iter(config.lock_folder().path().components());
        let simulated = || format!("simulated-{:016x}-", fingerprint(&lock_folder().as_os_str()));
        let pool = if config.source.is_simulated() { simulated() } else { String::new() };
        BookingFolder { path: history::host_folder(config), prefix: format!("{PREFIX}{pool}v{VERSION}.") }
    }

    /// Fails unless the folder exists.
    pub fn existing(config: &Config) -> Result<BookingFolder> {
        let folder = BookingFolder::of(config);
        ensure!(
            folder.path.is_dir(),
            "GPUs cannot be set aside without the host's history folder, {}\nRun `sudo gpulock setup` once.",
            text::show_path(&folder.path)
        );
        Ok(folder)
    }

    fn name_of(&self, id: Id) -> String {
        format!("{}{id}{SUFFIX}", self.prefix)
    }

    pub(super) fn path_of(&self, id: Id) -> PathBuf {
        self.path.join(self.name_of(id))
    }

    /// Whether the folder is our root's. The root of a user namespace may be a plain user of the host.
    pub fn obeys_our_root(&self) -> bool {
        sys::root_uid() == 0 || self.path.metadata().is_ok_and(|metadata| metadata.uid() == 0)
    }

    /// Says so if the folder is there but cannot be read.
    pub(super) fn trouble(&self) -> Option<String> {
        let error = fs::read_dir(&self.path).err().filter(|error| error.kind() != io::ErrorKind::NotFound)?;
        Some(format!(
            "cannot read the bookings in {}, so your jobs do not heed them: {error}\nRun `sudo gpulock setup`.",
            text::show_path(&self.path)
        ))
    }

    /// The ids in the files' names. A folder that cannot be read has none, because the history never stops a job.
    pub(super) fn ids(&self) -> Result<Vec<Id>> {
        let id_in = |name: &str| Id::from_name(name.strip_prefix(&self.prefix)?.strip_suffix(SUFFIX)?);
        let entries = unless_shortage(fs::read_dir(&self.path))?.into_iter().flatten().flatten();
        Ok(entries.filter_map(|entry| id_in(entry.file_name().to_str()?)).collect())
    }

    /// Reads the files that have these ids. One that has gone is left out.
    pub(super) fn read(&self, ids: &[Id]) -> Result<Vec<BookingFile>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let Ok(folder) = unless_shortage(File::open(&self.path))? else { return Ok(Vec::new()) };
        let (host, root) = (sys::host_name()?, sys::root_uid());
        let mut counts: BTreeMap<u32, usize> = BTreeMap::new();
        let mut files = Vec::with_capacity(ids.len());
        for id in ids.iter().copied() {
            let opened = unless_shortage(open(&folder, &self.name_of(id)))?;
            let metadata = opened.as_ref().map_or_else(|_| self.path_of(id).symlink_metadata(), File::metadata);
            let Ok(metadata) = metadata else { continue };
            let key = JobKey { id, owner: metadata.uid() };
            let count = *counts.entry(key.owner).and_modify(|count| *count += 1).or_insert(1);
            let contents = if count > MAX_FILES_PER_USER && !is_root(key.owner) {
                Err(anyhow::anyhow!("its owner has too many such files"))
            } else {
                opened.context("it cannot be read").and_then(|file| parse(file, &metadata, id))
            };
            let contents = contents.map(|it| Booking {
                owner: key.owner,
                is_owner_unknown: root != 0 && key.owner == root,
                is_of_this_host: it.host == host,
                ..it
            });
            let changed = Timestamp::new(metadata.ctime(), metadata.ctime_nsec() as i32).unwrap_or_default();
            files.push(BookingFile { key, changed, contents });
        }
        Ok(files)
    }

    /// Writes a booking, so that others see all of it or nothing. It survives a power cut only after `flush`.
    pub fn publish(&self, booking: &Booking) -> Result<()> {
        let line = text::json(booking)?;
        let write = || {
            let mut draft = tempfile::Builder::new().prefix(&format!("{PREFIX}draft.")).tempfile_in(&self.path)?;
            draft.write_all(line.as_bytes())?;
            draft.as_file().set_permissions(Permissions::from_mode(0o644))?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(self.path_of(booking.id)).map(drop).map_err(|error| error.error)
        };
        write().map_err(|error| self.cannot_write(error))
    }

    /// Removes a booking for good. One that has gone already is no error.
    pub fn remove(&self, id: Id) -> Result<()> {
        match fs::remove_file(self.path_of(id)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                bail!("cannot delete {}: {error}\nDelete it with `sudo rm -r`.", text::show_path(&self.path_of(id)))
            }
            _ => self.flush(),
        }
    }

    pub fn flush(&self) -> Result<()> {
        File::open(&self.path).and_then(|folder| folder.sync_all()).map_err(|error| self.cannot_write(error))
    }

    fn cannot_write(&self, error: io::Error) -> anyhow::Error {
        let path = text::show_path(&self.path);
        anyhow::anyhow!("cannot write in {path}: {error}\nFree some space there, or run `sudo gpulock setup`.")
    }
}

/// Follows no link, and does not block on a FIFO.
fn open(folder: &File, name: &str) -> io::Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
    Ok(openat(folder, name, flags, Mode::empty())?.into())
}

/// Fails for a lack of descriptors or memory, which must not let a job past a drain. Other errors are passed on.
fn unless_shortage<T>(result: io::Result<T>) -> Result<io::Result<T>> {
    match result {
        Err(error)
            if matches!(
                error.raw_os_error().map(Errno::from_raw),
                Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM)
            ) =>
        {
            bail!("cannot read the bookings: {error}\nRaise `ulimit -n`, or try again.")
        }
        result => Ok(result),
    }
}

/// The error says why the file is no booking. It repeats nothing of the contents.
fn parse(mut file: File, metadata: &Metadata, id: Id) -> Result<Booking> {
    const DAMAGED: &str = "it is damaged";
    ensure!(metadata.is_file() && metadata.len() <= LARGEST_FILE, DAMAGED);
    ensure!(metadata.mode() & 0o022 == 0, "others can write it");
    let mut bytes = vec![0; metadata.len() as usize];
    file.read_exact(&mut bytes).context("it cannot be read")?;
    let booking: Booking =
        str::from_utf8(&bytes).ok().and_then(|text| serde_json::from_str(text).ok()).context(DAMAGED)?;
    let has_gpus = (1..=MAX_GPUS).contains(&booking.gpus.len()) || booking.takes_whole_host;
    let has_bounds = booking.until.is_some() && !booking.takes_whole_host;
    ensure!(booking.v == VERSION && booking.id == id && has_gpus && booking.from < booking.end(), DAMAGED);
    let has_short_note = booking.note.as_ref().is_none_or(|note| note.len() <= text::LONGEST_NOTE);
    ensure!((booking.is_drain || has_bounds) && has_short_note, DAMAGED);
    ensure!(!booking.is_drain || is_root(metadata.uid()), "only root can drain");
    Ok(booking)
}
