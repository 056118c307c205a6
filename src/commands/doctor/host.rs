//! What `doctor` finds in the settings, the folders and the system around them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::unistd::{AccessFlags, access};

use super::Finding;
use crate::booking::Calendar;
use crate::config::{self, Config};
use crate::gpu::Inventory;
use crate::history::History;
use crate::ledger::{self, Ledger};
use crate::sys::process::Process;
use crate::sys::systemd::{LINGER_ADVICE, Logind};
use crate::sys::{self, fork, procfs, signals};
use crate::text;

pub fn settings(config: &Config, inventory: &Inventory) -> Finding {
    let files = text::join(config.files.iter().map(|file| file.display()), " and ");
    let unmatched = config
        .exclude
        .iter()
        .find(|selector| !inventory.gpus.is_empty() && !inventory.gpus.iter().any(|gpu| selector.matches(gpu)));
    let host_files = config.files.iter().filter(|file| file.starts_with("/etc")).map(PathBuf::as_path);
    let is_private = |path: &&Path| path.metadata().is_ok_and(|metadata| metadata.mode() & 0o004 == 0);
    if let Some(path) = host_files.chain([Path::new(config::HOST_FOLDER)]).find(is_private).map(Path::display) {
        return Finding::Fail(format!(
            "other users cannot read {path}, so gpulock fails for them\nRun: chmod a+rX {path}"
        ));
    }
    let unknown_users = config.user_tables.iter().filter(|table| sys::uid_of(&table.name).is_none()).map(|table| {
        format!("{} has limits for {}, who is no user here", text::show_path(&table.file), text::quote(&table.name))
    });
    let warnings: Vec<_> = config.warnings.iter().cloned().chain(unknown_users).collect();
    match unmatched {
        Some(selector) => {
            Finding::Warn(format!("exclude names {selector}, which is no GPU here\nCorrect it in {files}."))
        }
        None if !warnings.is_empty() => Finding::Warn(warnings.join("\n")),
        None if files.is_empty() => Finding::Ok("no file, so the defaults".to_owned()),
        None => Finding::Ok(files),
    }
}

pub fn rules(config: &Config) -> Finding {
    let mut rules = config.rules.describe();
    for table in config.tables_of(sys::uid()) {
        rules += &format!("\nThis includes [user.{}] in {}.", text::escape(&table.name), text::show_path(&table.file));
    }
    // A number with no unit is seconds, though hours may be meant.
    if config.rules.bounds.reclaim_after.is_some_and(|limit| limit < Duration::from_secs(60)) {
        return Finding::Warn(format!(
            "{rules}\nWith reclaim_after under a minute, jobs are ended while they start up. Write it like \"2h\"."
        ));
    }
    Finding::Ok(rules)
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

pub fn folder(config: &Config, inventory: &Inventory) -> Result<Finding> {
    const SETUP: &str = "Run `sudo gpulock setup`, or have everyone set one GPULOCK_DIR.";
    let ledger = Ledger::open(config.lock_folder())?;
    let path = config.lock_folder().path();
    // Skip the lock folder itself and its `v1`. Jobs write in the folders below them.
    for dir in config.lock_folder().folders().iter().skip(2).map(|(dir, _)| nearest_existing(dir)) {
        access(dir, AccessFlags::W_OK | AccessFlags::X_OK)
            .map_err(|errno| ledger::folder_error("write in", dir, errno))?;
    }
    let name = path.display();
    let Ok(metadata) = path.metadata() else { return Ok(Finding::Ok(format!("{name} will be made on first use"))) };
    let is_wrongly_sticky =
        |(dir, mode): &&(PathBuf, u32)| dir.metadata().is_ok_and(|metadata| metadata.mode() & !mode & 0o1000 != 0);
    for gpu in inventory.uuids() {
        ledger.check_lockfile(&gpu)?;
    }
    let is_full =
        nix::sys::statvfs::statvfs(&path).is_ok_and(|space| space.blocks() > 0 && space.blocks_available() == 0);
    Ok(if is_full {
        Finding::Fail(format!(
            "{name} has no space left, so jobs run with no description and may lose their turn\nFree some on that filesystem."
        ))
    } else if config.source.is_simulated() {
        Finding::Ok(name.to_string())
    } else if metadata.mode() & 0o1007 != 0o1007 {
        Finding::Warn(format!(
            "{name} has mode {:o}, where 1777 lets every user in and keeps their files safe\n{SETUP}",
            metadata.mode() & 0o7777
        ))
    } else if let Some((dir, _)) = config.lock_folder().folders().iter().find(is_wrongly_sticky) {
        Finding::Warn(format!(
            "{} is sticky, so the labels of one user's killed waiters can fill it for the others\nRun `sudo gpulock setup`.",
            dir.display()
        ))
    } else if metadata.uid() != sys::root_uid() {
        Finding::Warn(format!(
            "{name} belongs to {}, who can delete everyone's files in it\nRun `sudo gpulock setup`.",
            sys::user_name(metadata.uid())
        ))
    } else if std::fs::read_to_string("/proc/sys/fs/protected_hardlinks").is_ok_and(|value| value.trim() == "0") {
        Finding::Warn(format!(
            "fs.protected_hardlinks is off, so a user can give others' files in {name} further names\n\
             Run: sudo sysctl fs.protected_hardlinks=1"
        ))
    } else {
        Finding::Ok(name.to_string())
    })
}

pub fn history(config: &Config) -> Finding {
    match History::new(config).check_writable() {
        Ok(dir) => Finding::Ok(dir.display().to_string()),
        Err(error) => Finding::Warn(format!(
            "{error:#}, so jobs may run unrecorded\nFree some space, or run `sudo gpulock setup`; check any history_dir in the settings."
        )),
    }
}

pub fn bookings(config: &Config) -> Result<Finding> {
    let calendar = Calendar::read(config)?;
    let drains = calendar.bookings.iter().filter(|booking| booking.is_drain).count();
    let counts = [text::count(calendar.bookings.len() - drains, "booking"), text::count(drains, "drain")];
    Ok(calendar.warning(config).map_or_else(|| Finding::Ok(counts.join(" and ")), Finding::Warn))
}

pub fn container(config: &Config) -> Finding {
    if is_gvisor() {
        return Finding::Warn(
            "under gVisor, whose locks stay in the sandbox: even a shared lock folder excludes nobody outside\n\
             Reserve on the host, around the command that starts the sandbox."
                .to_owned(),
        );
    }
    let marked =
        ["/.dockerenv", "/run/.containerenv", "/.singularity.d"].iter().any(|marker| Path::new(marker).exists());
    if !marked && (!procfs::in_container() || sys::container::host_is_wsl()) {
        return Finding::Ok("not in a container".to_owned());
    }
    let path = config.lock_folder().path();
    match mount_from_outside(&path) {
        Some(point) => Finding::Ok(format!("in a container, with {point} mounted from outside")),
        None => Finding::Warn(format!(
            "in a container, and {0} does not look like the host's, so jobs outside are not kept apart\n\
             Share it: docker run -v {1}:{0} ...",
            path.display(),
            ledger::HOST_LOCK_FOLDER
        )),
    }
}

fn is_gvisor() -> bool {
    // Every version of gVisor gives this date for its kernel.
    std::fs::read_to_string("/proc/version")
        .is_ok_and(|version| version.contains("gvisor") || version.contains("Sun Jan 10 15:06:54 PST 2016"))
}

/// The mount point that the path is under, if that mount seems to come from outside the container.
fn mount_from_outside(path: &Path) -> Option<String> {
    let real = nearest_existing(path).canonicalize().unwrap_or_default();
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let mounts = mounts.lines().filter_map(|line| line.split(' ').nth(3).zip(line.split(' ').nth(4)));
    let (root, point) = mounts
        .filter(|(_, point)| real.starts_with(point.replace(r"\040", " ")))
        .max_by_key(|(_, point)| point.len())?;
    // A folder from the host is a mount of part of a filesystem. The container's own mounts are whole filesystems.
    (point != "/" && (root != "/" || real == Path::new(point))).then(|| point.to_owned())
}

/// Checks that orphans are reaped, by leaving one. This matters because each job's keeper is an orphan.
pub fn init() -> Result<Finding> {
    let orphan = fork::detach(c"gpulock-orphan", fork::KeptFds::of([]), || {})?;
    let start = Instant::now();
    // Some inits collect only once a second.
    while start.elapsed() < Duration::from_millis(2500) {
        if procfs::stat(orphan).is_none() {
            return Ok(Finding::Ok("processes that end are collected".to_owned()));
        }
        std::thread::sleep(start.elapsed() / 4);
    }
    let reaper = procfs::stat(orphan).map_or(1, |stat| stat.parent);
    Ok(Finding::Warn(format!(
        "PID {reaper} ({}) does not reap orphans, so each job leaves zombies behind\n\
         Start the container with an init, as `docker run --init` does.",
        procfs::stat(reaper).map(|stat| stat.name).unwrap_or_default()
    )))
}

pub fn logout(logind: &Logind) -> Finding {
    if !logind.kills_processes_of(&sys::user_name(sys::uid())) {
        return Finding::Ok("submitted jobs outlive a logout".to_owned());
    }
    Finding::Warn(format!(
        "logind kills a user's processes at logout, submitted jobs included\n\
         Set KillUserProcesses=no in logind.conf, or submit with: systemd-run --user --scope gpulock submit ...\n\
         {LINGER_ADVICE}"
    ))
}

pub fn shared_memory(logind: &Logind) -> Finding {
    if !logind.removes_shared_memory_of(&sys::user_name(sys::uid())) {
        return Finding::Ok("jobs keep their shared memory after a logout".to_owned());
    }
    Finding::Warn(
        "logind deletes a user's shared memory at their last logout, which breaks running data loaders\n\
         Root can set RemoveIPC=no in /etc/systemd/logind.conf, and then restart systemd-logind."
            .to_owned(),
    )
}

pub fn hidden_processes() -> Finding {
    if !procfs::hides_processes() {
        return Finding::Ok("users can see each other's processes".to_owned());
    }
    Finding::Warn(
        "/proc is mounted with hidepid, so another user's idle MPS server makes its GPU look busy\n\
         So do their ignore_processes. Root can mount /proc with gid=GROUP, and add the GPUs' users to that group."
            .to_owned(),
    )
}

/// Checks that the kernel still tells a process's exit status after its parent has reaped it, as a shell does a job.
pub fn outcomes() -> Result<Finding> {
    signals::set_ignored(Signal::SIGCHLD, false);
    let Some(child) = fork::fork()? else { fork::exit(7) };
    let process = Process::open(child.as_raw());
    fork::reap(child)?;
    Ok(match process.and_then(|process| process.exit_status()) {
        Some(7) => Finding::Ok("the history has each job's exit status".to_owned()),
        _ => Finding::Warn(
            "before Linux 6.15 only a command's parent learns its exit status, so for `gpulock run` the history\n\
             says that the outcome is unknown. Use `gpulock submit`, whose outcomes are always recorded."
                .to_owned(),
        ),
    })
}

pub fn slurm() -> Finding {
    let conf = config::variable("SLURM_CONF").map(PathBuf::from);
    let usual = ["/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"].map(|dir| Path::new(dir).join("slurm.conf"));
    let Some(conf) = conf.into_iter().chain(usual).find(|conf| conf.exists()) else {
        return match config::variable("SLURM_JOB_ID") {
            Some(_) => Finding::Warn(
                "in a Slurm job, but its settings cannot be found\n\
                 See whether `scontrol show config` has ConstrainDevices=yes."
                    .to_owned(),
            ),
            None => Finding::Ok("no Slurm here".to_owned()),
        };
    };
    let cgroup = std::fs::read_to_string(conf.with_file_name("cgroup.conf")).unwrap_or_default().to_lowercase();
    let mut lines = cgroup.lines().map(|line| line.split('#').next().unwrap_or_default().replace([' ', '\t', '"'], ""));
    if lines.any(|line| line.contains("constraindevices=yes")) {
        return Finding::Ok("ConstrainDevices is on".to_owned());
    }
    Finding::Warn(
        "Slurm runs without ConstrainDevices, so any job can open any GPU\n\
         Start every GPU job with `gpulock run`, or set ConstrainDevices=yes in cgroup.conf."
            .to_owned(),
    )
}
