//! A submitted job's log: its name, and opening it.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use crate::cli::SubmitArgs;
use crate::ledger::Id;
use crate::record::OpenLog;
use crate::text;

/// The log of a new job. The path may be relative.
pub(super) fn as_typed(args: &SubmitArgs, id: Id) -> PathBuf {
    args.log.as_deref().map_or_else(|| format!("gpulock-{id}.log").into(), |log| with_id(log, id))
}

/// A log's path from the root. It does not lead through `..`, as the folder that it was typed in may be deleted.
pub fn full_path(path: &Path) -> Result<PathBuf> {
    let full = std::path::absolute(path).context("cannot use that --log")?;
    let resolve = |start: &Path| Some(start.canonicalize().ok()?.join(full.strip_prefix(start).ok()?));
    Ok(full.ancestors().find(|start| start.ends_with("..")).and_then(resolve).unwrap_or(full))
}

/// Replaces `%j` in a path with the id, and `%%` with `%`.
pub fn with_id(path: &Path, id: Id) -> PathBuf {
    let mut rest = path.as_os_str().as_bytes();
    let mut out = Vec::new();
    loop {
        let (piece, after) = match rest {
            [b'%', b'j', after @ ..] => (id.to_string().into_bytes(), after),
            [b'%', b'%', after @ ..] => (vec![b'%'], after),
            [byte, after @ ..] => (vec![*byte], after),
            [] => return OsString::from_vec(out).into(),
        };
        out.extend(piece);
        rest = after;
    }
}

/// Opens a new job's log.
pub(super) fn open(path: &Path) -> Result<OpenLog> {
    let made = path.symlink_metadata().is_err().then(|| path.to_owned());
    let file = File::options().append(true).create(true).open(path).map_err(|error| {
        let path = text::show_path(path);
        anyhow!("cannot open the log {path}: {error}\nName another with --log, or /dev/null for none.")
    })?;
    Ok(OpenLog { file, made })
}
