//! What was submitted: all that is needed to run a job again.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::ledger::{Id, Location};

#[derive(Clone, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: Id,
    pub submitted: Timestamp,
    pub command: Vec<Bytes>,
    /// The options, each as `--name` or `--name=value`. Every later release takes these, so they need no format of
    /// their own.
    pub options: Vec<Bytes>,
    /// These two repeat what the options say, so that a reader need not parse those.
    pub note: Option<String>,
    pub preemptible: bool,
    pub folder: Bytes,
    pub umask: u32,
    /// A full path.
    pub log: Bytes,
    /// Who owned the folder, and the folders above it. See [`super::owners_of`].
    pub owners: BTreeSet<u32>,
    /// The same for the log. These users are not trusted with the folder.
    #[serde(default)]
    pub log_owners: BTreeSet<u32>,
    pub pool: PoolPlace,
    /// The jobs that it was submitted in, innermost first.
    pub within: Vec<Id>,
    /// The one of those that had GPUs, which this job divides.
    pub parent: Option<Id>,
    /// See [`super::scheduler_job`].
    pub scheduler_job: Option<String>,
    /// See [`super::container`].
    pub container: Option<String>,
    /// The jobs that must first have succeeded, and those that must first have ended.
    pub after: Vec<Id>,
    pub after_any: Vec<Id>,
    /// A line for `sh`, to run when the job has ended.
    pub on_end: Option<String>,
    /// None if the job needs no GPU, or if only its own process can find its folder and its log.
    pub parking: Option<Parking>,
}

/// What a backlog must know of a job's request, to tell when the job needs a ticket.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Parking {
    /// A hash of the request without its time limit, and of the variables that could give it another meaning.
    pub class: u64,
    /// As in a ticket's name.
    pub priority: i32,
    pub is_next: bool,
    pub time_limit: Option<Duration>,
    pub timeout: Option<Duration>,
}

impl JobSpec {
    /// The jobs that it follows, in either way.
    pub fn dependencies(&self) -> impl Iterator<Item = Id> {
        self.after.iter().chain(&self.after_any).copied()
    }
}

/// Each variable's name and value. It is kept apart from the `JobSpec`, because it is large and seldom needed.
pub type JobEnvironment = Vec<(Bytes, Bytes)>;

/// The queue that a job is in. A user's jobs of all queues have their records in one folder.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolPlace {
    lock_folder: Bytes,
    simulated: bool,
}

impl PoolPlace {
    pub fn of(config: &Config) -> PoolPlace {
        let path = config.lock_folder().path();
        // A folder can have several paths, such as /var/lock and /run/lock. After a reboot, it may not exist.
        let resolve = |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
        let real: PathBuf = path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone()).components().collect();
        PoolPlace { lock_folder: real.into(), simulated: config.source.is_simulated() }
    }

    pub fn location(&self) -> Location<'_> {
        Location { dir: Some(self.lock_folder.as_path()), is_simulated: self.simulated }
    }
}

/// An argument, a path or a variable, which need not be UTF-8.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "StoredBytes", into = "StoredBytes")]
pub struct Bytes(pub OsString);

impl Bytes {
    pub fn as_path(&self) -> &Path {
        Path::new(&self.0)
    }

    pub fn to_text(&self) -> String {
        self.0.to_string_lossy().into_owned()
    }
}

impl AsRef<OsStr> for Bytes {
    fn as_ref(&self) -> &OsStr {
        &self.0
    }
}

impl From<PathBuf> for Bytes {
    fn from(path: PathBuf) -> Bytes {
        Bytes(path.into_os_string())
    }
}

/// `Bytes` in JSON: a string where that can hold them, and otherwise a list of numbers.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredBytes {
    Text(String),
    Numbers(Vec<u8>),
}

impl From<Bytes> for StoredBytes {
    fn from(bytes: Bytes) -> StoredBytes {
        bytes.0.into_string().map_or_else(|other| StoredBytes::Numbers(other.into_vec()), StoredBytes::Text)
    }
}

impl From<StoredBytes> for Bytes {
    fn from(stored: StoredBytes) -> Bytes {
        match stored {
            StoredBytes::Text(text) => Bytes(text.into()),
            StoredBytes::Numbers(numbers) => Bytes(OsString::from_vec(numbers)),
        }
    }
}
