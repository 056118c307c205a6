//! The history: who had which GPU, and when.
//!
//! Each user appends to files of their own. So a file's owner shows whose entries they are, and no lock is needed.

mod entry;
mod figures;
mod file;
mod read;
mod write;

use std::path::PathBuf;

use crate::config::{self, Config};
pub use entry::{HistoryEntry, Outcome, VERSION};
pub use file::is_history_file;

/// The folder for the history of all users, which `setup` makes.
const HOST_DIR: &str = "/var/lib/gpulock";

pub struct History {
    /// Where the files are. A new entry goes to the first folder that takes it.
    folders: Vec<PathBuf>,
    /// Whether `history_dir` in the settings names the folder.
    is_configured: bool,
    /// How the names of this pool's files start.
    prefix: String,
}

impl History {
    pub fn new(config: &Config) -> History {
        let pool = if config.source.is_simulated() { file::SIMULATED_PREFIX } else { file::REAL_PREFIX };
        History {
            folders: config.history_dir.clone().map_or_else(usual_folders, |dir| vec![dir]),
            is_configured: config.history_dir.is_some(),
            prefix: format!("{pool}{VERSION}."),
        }
    }

    pub fn folders(&self) -> &[PathBuf] {
        &self.folders
    }
}

/// The history folder that all users share. It may not exist.
pub fn host_folder(config: &Config) -> PathBuf {
    config.host_history_dir.clone().unwrap_or_else(|| HOST_DIR.into())
}

/// The host's folder if `setup` has made it, and then the user's own folder.
fn usual_folders() -> Vec<PathBuf> {
    let host = Some(PathBuf::from(HOST_DIR)).filter(|dir| dir.is_dir());
    let user = config::user_dirs().and_then(|dirs| Some(dirs.state_dir()?.to_owned()));
    host.into_iter().chain(user).collect()
}
