//! One file of the history. The host's folder is open to everyone, so a name in it may be anything at all.

use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use serde::de::DeserializeOwned;

use crate::sys;
use crate::units::MIB;

/// Limits on reading, because anyone can make an endless file or an endless line.
const MAX_READ: u64 = 256 * MIB;
const MAX_LINE: u64 = MIB;

/// How the files' names start, for real GPUs and for a simulated pool. The format's version follows.
pub(super) const REAL_PREFIX: &str = "history-v";
pub(super) const SIMULATED_PREFIX: &str = "simulated-v";

pub fn is_history_file(name: &str) -> bool {
    name.starts_with(REAL_PREFIX) || name.starts_with(SIMULATED_PREFIX)
}

/// A file as it was when its folder was listed.
pub struct HistoryFile {
    pub path: PathBuf,
    pub owner: u32,
    pub(super) metadata: Metadata,
}

impl HistoryFile {
    /// The history files in a folder.
    pub(super) fn all_in(dir: &Path) -> io::Result<Vec<HistoryFile>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(dir)?.flatten() {
            if is_history_file(&entry.file_name().to_string_lossy())
                && let Ok(metadata) = entry.metadata()
            {
                files.push(HistoryFile { path: entry.path(), owner: metadata.uid(), metadata });
            }
        }
        Ok(files)
    }

    pub(super) fn has_prefix(&self, prefix: &str) -> bool {
        self.path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
    }

    /// Whether the file is left unread, because others could have written it.
    pub(super) fn is_untrusted(&self) -> bool {
        self.metadata.is_file() && !is_trusted(&self.path, &self.metadata)
    }

    /// Each line that begins with `prefix` and is the JSON of a `T`. There are none if the file cannot be trusted.
    pub fn lines<T: DeserializeOwned>(&self, prefix: &'static str) -> impl Iterator<Item = T> + use<T> {
        let opened = open_plain(File::options().read(true), &self.path).ok();
        let trusted = opened.filter(|(_, metadata)| metadata.uid() == self.owner && is_trusted(&self.path, metadata));
        let readers = trusted.map(|(file, _)| BufReader::with_capacity(1 << 16, file.take(MAX_READ)));
        readers.into_iter().flat_map(move |reader| parse_lines(reader, prefix))
    }
}

/// Parses each line that begins with `prefix` as JSON. A damaged line is skipped, and spoils no other.
pub(super) fn parse_lines<T: DeserializeOwned>(mut input: impl BufRead, prefix: &str) -> impl Iterator<Item = T> {
    let mut line = Vec::new();
    std::iter::from_fn(move || {
        loop {
            line.clear();
            if input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line).ok()? == 0 {
                return None;
            }
            if line != b"\n"
                && line.starts_with(prefix.as_bytes())
                && let Ok(text) = str::from_utf8(&line)
                && let Ok(value) = serde_json::from_str(text)
            {
                return Some(value);
            }
        }
    })
}

/// A history file of our own that is open for appending.
pub(super) struct OwnHistoryFile {
    pub file: File,
    /// As it was when the file was opened.
    pub metadata: Metadata,
    pub path: PathBuf,
}

/// Opens a file of our own to append to, and makes it if it is missing.
pub(super) fn open_own(path: &Path) -> io::Result<OwnHistoryFile> {
    let (file, metadata) = open_plain(File::options().append(true).create(true).mode(0o644), path)?;
    if !is_own(path, &metadata) {
        return Err(io::Error::other(format!("{} is not this user's own file", path.display())));
    }
    Ok(OwnHistoryFile { file, metadata, path: path.to_owned() })
}

/// Whether the file is our own, so that we may append to it.
///
/// A file with a second name may be some other file of ours that a stranger has linked here. A file with the sticky bit
/// is a label that a stranger has moved here.
pub(super) fn is_own(path: &Path, metadata: &Metadata) -> bool {
    metadata.is_file()
        && metadata.uid() == sys::uid()
        && metadata.nlink() == 1
        && !is_sticky(metadata)
        && is_trusted(path, metadata)
}

/// Whether we can trust that the file's owner wrote its contents.
///
/// If others may write a file, a stranger can fill it and then link it or move it into a shared folder. Such a mode is
/// still allowed for a file with one name outside a shared folder, because some filesystems give it to every file.
fn is_trusted(path: &Path, metadata: &Metadata) -> bool {
    let is_in_shared_folder = || path.parent().and_then(|dir| dir.metadata().ok()).is_some_and(|dir| is_sticky(&dir));
    metadata.mode() & 0o022 == 0 || (metadata.nlink() == 1 && !is_in_shared_folder())
}

fn is_sticky(metadata: &Metadata) -> bool {
    metadata.mode() & 0o1000 != 0
}

/// Opens a plain file, and fails for any other kind. Follows no link, and does not block on a FIFO.
fn open_plain(options: &mut fs::OpenOptions, path: &Path) -> io::Result<(File, Metadata)> {
    let file = options.custom_flags((OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK).bits()).open(path)?;
    let metadata = file.metadata()?;
    if metadata.is_file() { Ok((file, metadata)) } else { Err(io::ErrorKind::InvalidInput.into()) }
}
