//! `gpulock setup`: makes the host's folders. It replaces no lockfile, so running jobs keep their locks.

mod extras;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::cli::SetupArgs;
use crate::config::Config;
use crate::gpu::Uuid;
use crate::ledger::{self, LOCKFILE_MODE, Ledger};
use crate::{booking, history, record, sys, text};
pub use extras::resume_for_every_user;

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
    let gpus = find_gpus(config);
    let history_dir = history::host_folder(config);
    check_is_ours(&config.lock_folder().path())?;
    check_is_ours(&history_dir)?;
    let rules = tmpfiles_rules(config, &history_dir, &gpus);
    let files = extra_files(config, args)?;
    if args.print {
        let files = text::join(files.iter().map(|(path, text)| format!("\n# It would write {path}:\n{text}")), "");
        text::print(&format!(
            "# Setup would make these, and list them in {TMPFILES} for the next boot.\n{rules}{files}"
        ))?;
        return Ok(());
    }

    let ledger = Ledger::create(config.lock_folder())?;
    ledger.give_to_root()?;
    for gpu in &gpus {
        ledger.give_lockfile_to_root(gpu)?;
    }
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
    if args.resume {
        extras::enable_resume()?;
    }
    if args.guard { extras::start_timer() } else { Ok(()) }
}

/// The GPUs that the driver lists. If the driver fails, the GPUs that already have a lockfile.
fn find_gpus(config: &Config) -> Vec<Uuid> {
    match config.driver().inventory(&mut || Ok(())) {
        Ok(inventory) => inventory.uuids(),
        Err(error) => {
            let cause = error.to_string();
            text::say(&format!(
                "{}\nOnly the lockfiles that exist are set up; run setup again once the driver works.",
                cause.lines().next().unwrap_or_default()
            ));
            Ledger::open(config.lock_folder()).and_then(|ledger| ledger.lockfiles()).unwrap_or_default()
        }
    }
}

/// The files that `--hide`, `--guard` and `--resume` ask for.
fn extra_files(config: &Config, args: &SetupArgs) -> Result<extras::FilesToWrite> {
    let mut files = if args.hide { extras::hide_files() } else { Vec::new() };
    if args.guard {
        files.extend(extras::guard_files(config, &program_for_services(args, "--guard")?));
    }
    if args.resume {
        files.extend(extras::resume_files(config, &program_for_services(args, "--resume")?));
    }
    Ok(files)
}

/// Our own path, for the services that this option installs.
fn program_for_services(args: &SetupArgs, option: &str) -> Result<PathBuf> {
    let program = extras::own_path()?;
    match extras::check_only_root_can_change(&program, option) {
        Err(error) if args.print => text::say(&format!("setup would refuse: {error:#}")),
        checked => checked?,
    }
    Ok(program)
}

/// Fails if the folder holds files that are not gpulock's, unless it is open to everyone already.
///
/// A setting like `history_dir = "/var/log"` must not open that folder to everyone.
fn check_is_ours(folder: &Path) -> Result<()> {
    let is_open = folder.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o1777 == 0o1777);
    let mut names = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned());
    let is_ours = |name: &str| {
        Ledger::is_own_name(name)
            || record::is_record_folder(name)
            || booking::is_booking_file(name)
            || (history::is_history_file(name) && name.ends_with(".jsonl"))
    };
    match names.find(|name| !is_open && !is_ours(name)) {
        Some(name) => bail!(
            "{0} holds other files, such as {name:?}, and setup would let every user write in it\nName a folder for gpulock alone, such as {0}/gpulock.",
            folder.display()
        ),
        None => Ok(()),
    }
}

/// The lines of tmpfiles.d(5) that make the folders and lockfiles at boot.
fn tmpfiles_rules(config: &Config, history_dir: &Path, gpus: &[Uuid]) -> String {
    let mut rules = String::new();
    for (folder, mode) in config.lock_folder().folders() {
        rules += &tmpfiles_rule('d', &folder, mode);
    }
    rules += &tmpfiles_rule('d', history_dir, 0o1777);
    for gpu in gpus {
        rules += &tmpfiles_rule('f', &config.lock_folder().path().join(ledger::names::lockfile(gpu)), LOCKFILE_MODE);
    }
    rules
}

fn tmpfiles_rule(kind: char, path: &Path, mode: u32) -> String {
    format!("{kind} {} {mode:o} root root -\n", extras::systemd_word(path, &[]))
}

/// Writes a file, and makes any missing folders above it.
fn save(path: &Path, text: &str) -> std::io::Result<()> {
    // Whatever root's umask, every user's shell must be able to read the file.
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        fs::create_dir(folder)?;
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
    }
    fs::write(path, text)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o644))
}
