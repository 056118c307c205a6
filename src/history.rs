//! Who had which GPU, and when. docs/reporting.md gives the format.
//!
//! Each user appends to files of their own, so a file's owner vouches for its entries and no lock is needed.

mod read;

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::{Deserialize, Serialize};

use crate::config::{self, Config};
use crate::gpu::Uuid;
use crate::ledger::Id;
use crate::sys;
use crate::units::MIB;
pub use read::LARGEST_READ;

pub const HOST_DIR: &str = "/var/lib/gpulock";
pub const VERSION: u32 = 1;
/// A file this large is set aside, and a new one begun.
const FILE_SIZE: u64 = 8 * MIB;
/// A user's oldest files are deleted to keep those set aside within this.
const KEPT_SIZE: u64 = 64 * MIB;

/// Written once at the grant, and again with `ended`.
#[derive(Serialize, Deserialize)]
pub struct HistoryEntry {
    #[serde(rename = "v")]
    pub version: u32,
    pub id: Id,
    pub parent: Option<Id>,
    pub command: String,
    pub note: Option<String>,
    pub gpus: Vec<Uuid>,
    /// The GPUs' ids, as the job saw them.
    pub ids: Vec<String>,
    pub share: Option<f64>,
    pub queued: Timestamp,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(default, deserialize_with = "known_outcome", skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<u8>,
    /// When its keeper last knew it to run. `History::begin` writes it.
    #[serde(skip_serializing)]
    pub last_seen: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Ok,
    Failed,
    TimeLimit,
    Cancelled,
    Preempted,
}

impl Outcome {
    pub fn of_status(status: u8) -> Outcome {
        if status == 0 { Outcome::Ok } else { Outcome::Failed }
    }
}

/// One that a later version has added must not cost the whole entry.
fn known_outcome<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Outcome>, D::Error> {
    serde_json::Value::deserialize(input).map(|value| Outcome::deserialize(value).ok())
}

/// The line that was written at a job's grant.
pub struct FirstLine {
    file: File,
    /// Where the value of `last_seen` is.
    offset: u64,
}

impl FirstLine {
    /// In place, as a line for each beat would crowd out other jobs.
    pub fn set_last_seen(&self, time: Timestamp) {
        let _ = self.file.write_all_at(fixed_width(time).as_bytes(), self.offset);
    }
}

fn fixed_width(time: Timestamp) -> String {
    format!("{time:.9}")
}

pub fn is_history_file(name: &str) -> bool {
    name.ends_with(".jsonl") && (name.starts_with("history-v") || name.starts_with("simulated-v"))
}

pub struct History {
    /// The host's folder once `setup` has made it, and the user's own. New entries go to the first that takes them.
    pub folders: Vec<PathBuf>,
    is_configured: bool,
    /// How the files' names start. A simulated pool has its own.
    prefix: &'static str,
}

impl History {
    pub fn new(config: &Config) -> History {
        let prefix = if config.source.is_simulated() { "simulated-v1." } else { "history-v1." };
        let host = Some(PathBuf::from(HOST_DIR)).filter(|dir| dir.is_dir());
        let usual = || host.into_iter().chain(config::user_dirs().and_then(|dirs| Some(dirs.state_dir()?.to_owned())));
        let folders = config.history_dir.clone().map_or_else(|| usual().collect(), |dir| vec![dir]);
        History { folders, is_configured: config.history_dir.is_some(), prefix }
    }

    /// Writes a job's first line. A history that cannot be written is no reason to trouble a job.
    pub fn begin(&self, entry: &HistoryEntry) -> Option<FirstLine> {
        let (fields, time) = (serde_json::to_string(entry).ok()?, fixed_width(entry.started));
        let mut file = self.append(&format!(r#"{},"last_seen":"{time}"}}"#, fields.strip_suffix('}')?))?;
        let offset = file.stream_position().ok()?.checked_sub((time.len() + "\"}\n".len()) as u64)?;
        // With O_APPEND, Linux appends even a write that names its place.
        fcntl(&file, FcntlArg::F_SETFL(OFlag::empty())).ok().map(|_| FirstLine { file, offset })
    }

    pub fn end(&self, entry: &HistoryEntry) {
        serde_json::to_string(entry).ok().and_then(|line| self.append(&line));
    }

    /// The folder that the next entry would go to, or why it would not take it. It leaves nothing behind.
    pub fn check_writable(&self) -> Result<&Path> {
        let takes_entry = |dir: &Path| {
            let path = dir.join(format!("{}.jsonl", self.stem()?));
            if path.symlink_metadata().is_ok_and(|metadata| is_own(&path, &metadata)) {
                open_own(&path)?;
            }
            tempfile::tempfile_in(dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir))?.write_all(b"\n")
        };
        let first = self.folders.first().context("there is no home folder for it")?;
        takes_entry(first).with_context(|| format!("cannot write in {}", first.display()))?;
        Ok(first)
    }

    pub fn append(&self, line: &str) -> Option<File> {
        self.folders.iter().find_map(|dir| self.append_in(dir, line).ok())
    }

    fn stem(&self) -> io::Result<String> {
        // Hosts often share a home over NFS, where appends from two of them can overwrite each other.
        let host = nix::unistd::gethostname()?.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        Ok(format!("{}{}.{host}", self.prefix, sys::uid()))
    }

    /// The file to append to.
    fn open_current(&self, dir: &Path, stem: &str) -> io::Result<((File, fs::Metadata), PathBuf)> {
        let usual = dir.join(format!("{stem}.jsonl"));
        if let Ok(opened) = open_own(&usual) {
            return Ok((opened, usual));
        }
        fs::create_dir_all(dir)?;
        match open_own(&usual) {
            // Whoever had the name may have given it up already, only to take it again.
            Err(_) if !usual.symlink_metadata().is_ok_and(|metadata| is_own(&usual, &metadata)) => {
                let spare = self.spare_file(dir, stem)?;
                Ok((open_own(&spare)?, spare))
            }
            opened => Ok((opened?, usual)),
        }
    }

    /// For when someone else has taken the usual name. Nobody can guess this one.
    fn spare_file(&self, dir: &Path, stem: &str) -> io::Result<PathBuf> {
        let spare = format!("{stem}.spare-");
        let is_spare = |path: &Path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&spare));
        match self.files(dir)?.into_iter().find(|(path, metadata)| is_spare(path) && is_own(path, metadata)) {
            Some((path, _)) => Ok(path),
            None => Ok(dir.join(format!("{spare}{}.jsonl", Id::new().map_err(io::Error::other)?))),
        }
    }

    fn append_in(&self, dir: &Path, line: &str) -> io::Result<File> {
        let stem = self.stem()?;
        let ((mut file, metadata), path) = self.open_current(dir, &stem)?;
        if metadata.len() == 0 {
            // Whatever the umask, others can read the host's history.
            file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
        }
        // One write, so that entries never interleave. The first line break ends a line that a crash tore.
        file.write_all(format!("\n{line}\n").as_bytes())?;
        if metadata.len() >= FILE_SIZE {
            // The new name is unique, so two who do this at once overwrite nothing.
            let aside = dir.join(format!("{stem}.{}.jsonl", Id::new().map_err(io::Error::other)?));
            let _ = fs::rename(&path, aside).and_then(|()| self.prune(dir));
        }
        Ok(file)
    }

    fn files(&self, dir: &Path) -> io::Result<Vec<(PathBuf, fs::Metadata)>> {
        let ours =
            fs::read_dir(dir)?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(self.prefix));
        Ok(ours.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect())
    }

    /// A file that is not read, because others could have written it.
    pub fn untrusted_file(&self) -> Option<PathBuf> {
        let mut files = self.folders.iter().flat_map(|dir| self.files(dir).unwrap_or_default());
        files.find(|(path, metadata)| metadata.is_file() && !is_owners_word(path, metadata)).map(|(path, _)| path)
    }

    fn prune(&self, dir: &Path) -> io::Result<()> {
        let mut files = self.files(dir)?;
        files.retain(|(_, metadata)| metadata.uid() == sys::uid());
        files.sort_by_key(|(_, metadata)| std::cmp::Reverse(metadata.modified().ok()));
        let mut size = 0;
        for (path, metadata) in files {
            size += metadata.len();
            if size > KEPT_SIZE {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

/// With a second name, it may be some other file of ours that a stranger has linked here. With the sticky bit, it is
/// a label that a stranger has moved here.
fn is_own(path: &Path, metadata: &fs::Metadata) -> bool {
    metadata.is_file()
        && metadata.uid() == sys::uid()
        && metadata.nlink() == 1
        && !is_sticky(metadata)
        && is_owners_word(path, metadata)
}

/// A stranger can fill a file that others may write, and link it, or move it into a shared folder. Elsewhere such a
/// mode is allowed, as some filesystems give it to every file.
fn is_owners_word(path: &Path, metadata: &fs::Metadata) -> bool {
    let is_in_shared_folder = || path.parent().and_then(|dir| dir.metadata().ok()).is_some_and(|dir| is_sticky(&dir));
    metadata.mode() & 0o022 == 0 || (metadata.nlink() == 1 && !is_in_shared_folder())
}

fn is_sticky(metadata: &fs::Metadata) -> bool {
    metadata.mode() & 0o1000 != 0
}

/// None for a file that its owner does not vouch for.
pub fn open_to_read(path: &Path) -> Option<(File, fs::Metadata)> {
    open_plain(File::options().read(true), path).ok().filter(|(_, metadata)| is_owners_word(path, metadata))
}

fn open_own(path: &Path) -> io::Result<(File, fs::Metadata)> {
    let (file, metadata) = open_plain(File::options().append(true).create(true).mode(0o644), path)?;
    if !is_own(path, &metadata) {
        return Err(io::Error::other(format!("{} is not this user's own file", path.display())));
    }
    Ok((file, metadata))
}

/// The host's folder is open to everyone, so a name in it may be a link or a FIFO.
fn open_plain(options: &mut fs::OpenOptions, path: &Path) -> io::Result<(File, fs::Metadata)> {
    let file = options.custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() { Ok((file, metadata)) } else { Err(io::ErrorKind::InvalidInput.into()) }
}
