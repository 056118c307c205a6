//! `gpulock doctor`: a line for each thing that can go wrong, with its remedy.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::unistd::{AccessFlags, access};

use crate::config::{self, Config, Flags};
use crate::gpu::{Detail, Driver, Gpu, Inventory, mask};
use crate::history::History;
use crate::ledger::Ledger;
use crate::{exit, sys, text};

enum Finding {
    Ok(String),
    /// gpulock works, but not as well as it could. Lines after the first are the remedy.
    Warn(String),
    Fail(String),
}

impl From<Result<Finding>> for Finding {
    fn from(result: Result<Finding>) -> Finding {
        result.unwrap_or_else(|error| Finding::Fail(format!("{error:#}")))
    }
}

pub fn doctor(flags: Flags) -> Result<u8> {
    let findings =
        Config::load(flags).map_or_else(|error| vec![("settings", Err(error).into())], |config| examine(&config));
    let mut out = String::new();
    for (topic, finding) in &findings {
        let (verdict, words) = match finding {
            Finding::Ok(words) => ("ok", words),
            Finding::Warn(words) => ("warn", words),
            Finding::Fail(words) => ("FAIL", words),
        };
        let words = text::join(words.lines().map(text::inert), &format!("\n{:19}", ""));
        out += &format!("{verdict:<4}  {topic:<11}  {words}\n");
    }
    text::print(&out)?;
    Ok(if findings.iter().any(|(_, finding)| matches!(finding, Finding::Fail(_))) { exit::UNHEALTHY } else { exit::OK })
}

fn examine(config: &Config) -> Vec<(&'static str, Finding)> {
    let mut driver = config.driver();
    let mut findings = Vec::new();
    let inventory = match driver.inventory(&mut || Ok(())) {
        Ok(mut inventory) => {
            inventory.exclude(&config.exclude);
            findings.push(("driver", cards(config, &inventory)));
            findings.push(("mask", visible(&inventory).into()));
            findings.push(("mode", compute_mode(&inventory)));
            findings.push(("persistence", persistence(&mut driver, &inventory).into()));
            inventory
        }
        Err(error) => {
            findings.push(("driver", Err(error).into()));
            Inventory::default()
        }
    };
    findings.push(("settings", settings(config, &inventory)));
    findings.push(("folder", folder(config, &inventory).into()));
    findings.push(("history", history(config)));
    findings.push(("container", container(config)));
    findings.push(("slurm", slurm()));
    findings
}

fn ids<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> String {
    text::join(gpus.into_iter().map(Gpu::id), ",")
}

fn cards(config: &Config, inventory: &Inventory) -> Finding {
    let usable = inventory.gpus.iter().filter(|gpu| gpu.usable().is_some()).count();
    let summary = text::count(usable, if config.source.is_simulated() { "simulated GPU" } else { "usable GPU" });
    let faults = text::join(
        inventory.gpus.iter().filter_map(|gpu| Some(format!("\nGPU {}: {}", gpu.id(), gpu.fault.as_ref()?))),
        "",
    );
    let remedy = "See `nvidia-smi`, `dmesg`, and exclude in the settings.";
    match usable {
        0 => Finding::Fail(format!("{summary}{faults}\n{remedy}")),
        _ if faults.is_empty() => Finding::Ok(summary),
        _ => Finding::Warn(format!("{summary}{faults}\n{remedy}")),
    }
}

fn visible(inventory: &Inventory) -> Result<Finding> {
    let Some(value) = mask::inherited() else {
        return Ok(Finding::Ok(format!("{} is not set, so every GPU is in the pool", mask::NAME)));
    };
    let shown = mask::visible(&value, &inventory.gpus)?;
    let summary = format!("{}={value:?} makes the pool {}", mask::NAME, ids(shown.iter().copied()));
    let entries: Vec<_> = value.split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect();
    let is_uuid = |entry: &&str| entry.starts_with(char::is_alphabetic);
    let models: BTreeSet<_> = inventory.gpus.iter().flat_map(|gpu| &gpu.name).collect();
    Ok(if shown.iter().all(|gpu| gpu.usable().is_none()) {
        Finding::Fail(format!("{summary}, and none of those is usable\nUnset it, or name other GPUs."))
    } else if entries.len() > shown.len() || !entries.iter().all(|entry| is_uuid(entry) || entry.parse::<u32>().is_ok())
    {
        Finding::Warn(format!(
            "{summary}\nCUDA reads no ranges, and stops at an entry that it does not know. Write it like 0,1,2."
        ))
    } else if models.len() > 1
        && !entries.iter().all(is_uuid)
        && config::variable("CUDA_DEVICE_ORDER").as_deref() != Some("PCI_BUS_ID")
    {
        Finding::Warn(format!(
            "{summary}\nOn mixed cards, CUDA alone counts fastest first. Export CUDA_DEVICE_ORDER=PCI_BUS_ID."
        ))
    } else {
        Finding::Ok(summary)
    })
}

fn compute_mode(inventory: &Inventory) -> Finding {
    let prohibited = ids(inventory.gpus.iter().filter(|gpu| gpu.is_prohibited()));
    let exclusive = ids(inventory.gpus.iter().filter(|gpu| gpu.exclusive_process));
    let problems = [
        (prohibited, "Prohibited, so never handed out"),
        (exclusive, "exclusive-process, so shares need MPS and --touch is not kept"),
    ];
    let problems = text::join(
        problems
            .iter()
            .filter(|(ids, _)| !ids.is_empty())
            .map(|(ids, what)| format!("compute mode of GPU {ids}: {what}\n")),
        "",
    );
    match problems.is_empty() {
        true => Finding::Ok("the compute mode is Default".to_owned()),
        false => Finding::Warn(format!("{problems}To change it: sudo nvidia-smi -i N -c DEFAULT")),
    }
}

fn persistence(driver: &mut Driver, inventory: &Inventory) -> Result<Finding> {
    let usage = driver.read(&inventory.uuids(), Detail::Full, &mut || Ok(()))?.usage;
    let modes: Vec<_> = usage.iter().flatten().filter_map(|usage| usage.persistent).collect();
    Ok(match (modes.is_empty(), modes.contains(&false)) {
        (true, _) => Finding::Ok("these GPUs report no persistence mode".to_owned()),
        (_, false) => Finding::Ok("persistence mode is on".to_owned()),
        (_, true) => Finding::Warn("persistence mode is off, so each launch can take seconds\nRun nvidia-persistenced, or: sudo nvidia-smi -pm 1".to_owned()),
    })
}

fn settings(config: &Config, inventory: &Inventory) -> Finding {
    let files = text::join(config.files.iter().map(|file| file.display()), " and ");
    let idle = config
        .exclude
        .iter()
        .find(|selector| !inventory.gpus.is_empty() && !inventory.gpus.iter().any(|gpu| selector.matches(gpu)));
    match idle {
        Some(selector) => {
            Finding::Warn(format!("exclude names {selector}, which is no GPU here\nCorrect it in {files}."))
        }
        None if files.is_empty() => Finding::Ok("no file, so the defaults".to_owned()),
        None => Finding::Ok(files),
    }
}

fn is_writable(path: &Path) -> bool {
    access(path, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}

fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

fn folder(config: &Config, inventory: &Inventory) -> Result<Finding> {
    const SETUP: &str = "Run `sudo gpulock setup`, or have everyone set one GPULOCK_DIR.";
    let (ledger, path) = (Ledger::open(config)?, Ledger::path(config));
    if let Some(closed) =
        Ledger::folders(config).iter().skip(2).map(|dir| nearest_existing(dir)).find(|dir| !is_writable(dir))
    {
        return Ok(Finding::Fail(format!("cannot write in {}\n{SETUP}", closed.display())));
    }
    let name = path.display();
    let Ok(metadata) = path.metadata() else { return Ok(Finding::Ok(format!("{name} will be made on first use"))) };
    inventory.uuids().iter().try_for_each(|gpu| ledger.check_lockfile(gpu))?;
    Ok(if nix::sys::statvfs::statvfs(&path).is_ok_and(|space| space.blocks() > 0 && space.blocks_available() == 0) {
        Finding::Fail(format!("{name} has no space left\nFree some on that filesystem."))
    } else if config.source.is_simulated() {
        Finding::Ok(name.to_string())
    } else if metadata.mode() & 0o1007 != 0o1007 {
        Finding::Warn(format!(
            "{name} has mode {:o}, where 1777 lets every user in and keeps their files safe\n{SETUP}",
            metadata.mode() & 0o7777
        ))
    } else if metadata.uid() != sys::root_uid() {
        Finding::Warn(format!(
            "{name} belongs to {}, who can delete everyone's files in it\nRun `sudo gpulock setup`.",
            sys::user_name(metadata.uid())
        ))
    } else {
        Finding::Ok(name.to_string())
    })
}

fn history(config: &Config) -> Finding {
    match History::new(config).folders().first() {
        Some(dir) if is_writable(nearest_existing(dir)) => Finding::Ok(dir.display().to_string()),
        _ => Finding::Warn(
            "no folder for it can be written, so jobs run unrecorded\nRun `sudo gpulock setup`, and check any history_dir in the settings."
                .to_owned(),
        ),
    }
}

fn container(config: &Config) -> Finding {
    let marked =
        ["/.dockerenv", "/run/.containerenv", "/.singularity.d"].iter().any(|marker| Path::new(marker).exists());
    if !marked && !sys::procfs::in_container() {
        return Finding::Ok("not in a container".to_owned());
    }
    let path = Ledger::path(config);
    // A folder from the host is a mount of part of a filesystem. The container's own are whole filesystems.
    let real = nearest_existing(&path).canonicalize().unwrap_or_default();
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let mounts = mounts.lines().filter_map(|line| line.split(' ').nth(3).zip(line.split(' ').nth(4)));
    let mount =
        mounts.filter(|(_, point)| real.starts_with(point.replace(r"\040", " "))).max_by_key(|(_, point)| point.len());
    match mount {
        Some((root, point)) if point != "/" && (root != "/" || real == Path::new(point)) => {
            Finding::Ok(format!("in a container, with {point} mounted from outside"))
        }
        _ => Finding::Warn(format!(
            "in a container, and {0} does not look like the host's, so jobs outside are not kept apart\n\
             Share it: docker run -v {1}:{0} ...",
            path.display(),
            config::HOST_DIR
        )),
    }
}

fn slurm() -> Finding {
    let conf = config::variable("SLURM_CONF").map(PathBuf::from);
    let usual = ["/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"].map(|dir| Path::new(dir).join("slurm.conf"));
    let Some(conf) = conf.into_iter().chain(usual).find(|conf| conf.exists()) else {
        return match config::variable("SLURM_JOB_ID") {
            Some(_) => Finding::Warn("in a Slurm job, but its settings cannot be found\nSee whether `scontrol show config` has ConstrainDevices=yes.".to_owned()),
            None => Finding::Ok("no Slurm here".to_owned()),
        };
    };
    let cgroup = std::fs::read_to_string(conf.with_file_name("cgroup.conf")).unwrap_or_default().to_lowercase();
    let mut lines = cgroup.lines().map(|line| line.split('#').next().unwrap_or_default().replace([' ', '\t', '"'], ""));
    match lines.any(|line| line.contains("constraindevices=yes")) {
        true => Finding::Ok("ConstrainDevices is on".to_owned()),
        false => Finding::Warn(
            "Slurm runs without ConstrainDevices, so any job can open any GPU\n\
             Start every GPU job with `gpulock run`, or set ConstrainDevices=yes in cgroup.conf."
                .to_owned(),
        ),
    }
}
