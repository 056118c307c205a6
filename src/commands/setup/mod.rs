//! `gpulock setup`: makes the host's folders. It replaces no lockfile, so running jobs keep their locks.

mod extras;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::cli::SetupArgs;
use crate::config::Config;
use crate::ledger::{self, LOCKFILE_MODE, Ledger};
use crate::{history, sys, text};

const TMPFILES: &str = "/etc/tmpfiles.d/gpulock.conf";

pub fn setup(config: &Config, args: &SetupArgs) -> Result<()> {
    ensure!(
        !config.source.is_simulated(),
        "a simulated pool needs no setup\nLeave out --simulate and GPULOCK_SIMULATE."
    );
    ensure!(
        args.print || sys::uid() == 0,
        "setup needs root\nRun `sudo gpulock setup`; `gpulock setup --print` shows what it would do."
    );
    let gpus = config.driver().inventory(&mut || Ok(())).map(|inventory| inventory.uuids()).unwrap_or_else(|error| {
        let cause = error.to_string();
        text::say(&format!(
            "{}\nOnly the lockfiles that exist are set up; run setup again once the driver works.",
            cause.lines().next().unwrap_or_default()
        ));
        Ledger::open(config.lock_folder()).and_then(|ledger| ledger.lockfiles()).unwrap_or_default()
    });
    let history_dir = config.history_dir.clone().unwrap_or_else(|| history::HOST_DIR.into());
    check_is_ours(&config.lock_folder().path())?;
    check_is_ours(&history_dir)?;
    let folders = config.lock_folder().folders().into_iter().chain([(history_dir.clone(), 0o1777)]);
    let lockfiles = gpus.iter().map(|gpu| config.lock_folder().path().join(ledger::names::lockfile(gpu)));
    let rules = text::join(
        folders.map(|(path, mode)| rule('d', path, mode)).chain(lockfiles.map(|path| rule('f', path, LOCKFILE_MODE))),
        "",
    );
    let mut files = if args.hide { extras::hide() } else { Vec::new() };
    if args.guard {
        let program = extras::program()?;
        match extras::check_only_root_can_change(&program) {
            Err(error) if args.print => text::say(&format!("setup would refuse: {error:#}")),
            checked => checked?,
        }
        files.extend(extras::guard(config, &program));
    }
    if args.print {
        let files = text::join(files.iter().map(|(path, text)| format!("\n# It would write {path}:\n{text}")), "");
        return text::print(&format!(
            "# Setup would make these, and list them in {TMPFILES} for the next boot.\n{rules}{files}"
        ))
        .map(drop);
    }

    let ledger = Ledger::create(config.lock_folder())?;
    ledger.give_to_root()?;
    gpus.iter().try_for_each(|gpu| ledger.give_lockfile_to_root(gpu))?;
    ledger::make_host_folder(&history_dir)?;
    save(Path::new(TMPFILES), &format!("# Written by `gpulock setup`. Run it again when the GPUs change.\n{rules}"))
        .with_context(|| {
            format!("the folders are ready, but will not return after a reboot: cannot write {TMPFILES}")
        })?;
    for (path, text) in &files {
        save(Path::new(path), text).with_context(|| format!("the folders are ready, but cannot write {path}"))?;
    }
    if !config.flags.quiet {
        let files = text::join(files.iter().map(|(path, _)| format!("# Wrote {path}\n")), "");
        text::print(&format!("# These are in place, and listed in {TMPFILES} for the next boot.\n{rules}{files}"))?;
    }
    if args.guard { extras::start_timer() } else { Ok(()) }
}

/// A setting like `history_dir = "/var/log"` must not open that folder to everyone.
fn check_is_ours(folder: &Path) -> Result<()> {
    let is_open = folder.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o1777 == 0o1777);
    let mut names = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    let is_ours =
        |name: &str| Ledger::is_own_name(name) || (history::is_history_file(name) && name.ends_with(".jsonl"));
    match names.find(|name| !is_open && !is_ours(name)) {
        Some(name) => bail!(
            "{0} holds other files, such as {name:?}, and setup would let every user write in it\nName a folder for gpulock alone, such as {0}/gpulock.",
            folder.display()
        ),
        None => Ok(()),
    }
}

/// A line of tmpfiles.d(5).
fn rule(kind: char, path: PathBuf, mode: u32) -> String {
    let path = text::escape(&path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"));
    let quote = if path.contains([' ', '\'', '\\']) { "\"" } else { "" };
    format!("{kind} {quote}{path}{quote} {mode:o} root root -\n")
}

fn save(path: &Path, text: &str) -> std::io::Result<()> {
    // Whatever root's umask, every user's shell must be able to read it.
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
    }
    fs::write(path, text)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
}
