//! Who had which GPU, and when.
//!
//! Each user appends to files of their own, so a file's owner vouches for its entries and no lock is needed.

mod entry;
mod file;
mod read;
mod write;

use std::path::PathBuf;

use crate::config::{self, Config};
pub use entry::{HistoryEntry, Outcome, VERSION};
pub use file::is_history_file;

pub const HOST_DIR: &str = "/var/lib/gpulock";

pub struct History {
    /// The host's folder once `setup` has made it, and the user's own. New entries go to the first that takes them.
    folders: Vec<PathBuf>,
    /// Whether `history_dir` in the settings names the folder.
    is_configured: bool,
    /// How the names of this pool's files start.
    prefix: String,
}

impl History {
    pub fn new(config: &Config) -> History {
        let pool = if config.source.is_simulated() { file::SIMULATED } else { file::REAL };
        History {
            folders: config.history_dir.clone().map_or_else(usual_folders, |dir| vec![dir]),
            is_configured: config.history_dir.is_some(),
            prefix: format!("{pool}{VERSION}."),
        }
    }
}

fn usual_folders() -> Vec<PathBuf> {
    let host = Some(PathBuf::from(HOST_DIR)).filter(|dir| dir.is_dir());
    let user = config::user_dirs().and_then(|dirs| Some(dirs.state_dir()?.to_owned()));
    host.into_iter().chain(user).collect()
}
