//! A submitted job's log: its name, and opening it.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::cli::SubmitArgs;
use crate::ledger::Id;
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

pub(super) fn open(path: &Path, is_new_job: bool) -> Result<File> {
    // A FIFO does not open until it has a reader. `resume` must not wait for that, as it would hold up the other jobs.
    let (flags, option) =
        if is_new_job { (OFlag::empty(), "--log") } else { (OFlag::O_NONBLOCK, "`gpulock rerun --log`") };
    let log = File::options().append(true).create(true).custom_flags(flags.bits()).open(path).map_err(|error| {
        let path = text::show_path(path);
        anyhow!("cannot open the log {path}: {error}\nName another with {option}, or /dev/null for none.")
    })?;
    fcntl(&log, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(log)
}
