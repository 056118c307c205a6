//! What `doctor` finds in the driver, the cards and the mask.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Finding;
use crate::config::{self, Config};
use crate::gpu::{self, Detail, Driver, Gpu, Inventory, Usage, mask};
use crate::text;

fn ids<'a>(gpus: impl IntoIterator<Item = &'a Gpu>) -> String {
    text::join(gpus.into_iter().map(Gpu::id), ",")
}

pub fn cards(config: &Config, inventory: &Inventory) -> Finding {
    let usable = inventory.gpus.iter().filter(|gpu| gpu.usable().is_some()).count();
    let mut summary = text::count(usable, if config.source.is_simulated() { "simulated GPU" } else { "usable GPU" });
    if let Some(version) = &inventory.driver {
        summary += &format!(", driver {version}");
    }
    let faults = text::join(
        inventory.gpus.iter().filter_map(|gpu| Some(format!("\nGPU {}: {}", gpu.id(), gpu.fault.as_ref()?))),
        "",
    );
    let remedy = "See `nvidia-smi`, `dmesg`, and exclude in the settings.";
    if usable == 0 {
        Finding::Fail(format!("{summary}{faults}\n{remedy}"))
    } else if faults.is_empty() {
        Finding::Ok(summary)
    } else {
        Finding::Warn(format!("{summary}{faults}\n{remedy}"))
    }
}

/// Checks that an inherited CUDA_VISIBLE_DEVICES names usable GPUs, and that CUDA will read it as it was meant.
pub fn visible(inventory: &Inventory, usage: &[(&Gpu, Usage)]) -> Result<Finding> {
    let Some(value) = mask::inherited() else {
        return Ok(Finding::Ok(format!("{} does not limit the pool, so every GPU is in it", mask::NAME)));
    };
    let shown = mask::visible(&value, &inventory.gpus)?;
    let summary = format!("{} makes the pool {}", mask::show(&value), ids(shown.iter().copied()));
    let entries: Vec<_> = value.split(',').map(str::trim).filter(|entry| !entry.is_empty()).collect();
    let is_uuid = |entry: &&str| entry.starts_with(char::is_alphabetic);
    let has_mps_server = usage.iter().flat_map(|(_, usage)| &usage.processes).any(|client| client.is_mps_server);
    let models: BTreeSet<_> = inventory.gpus.iter().flat_map(|gpu| &gpu.name).collect();
    Ok(if shown.iter().all(|gpu| gpu.usable().is_none()) {
        Finding::Fail(format!("{summary}, and none of those is usable\nUnset it, or name other GPUs."))
    } else if entries.len() > shown.len() || !entries.iter().all(|entry| is_uuid(entry) || entry.parse::<u32>().is_ok())
    {
        Finding::Warn(format!(
            "{summary}\nCUDA reads no ranges, and stops at an entry that it does not know. Write it like 0,1,2."
        ))
    } else if !entries.iter().all(is_uuid) && (has_mps_server || gpu::mps_daemon_listens()) {
        Finding::Warn(format!(
            "{summary}\nUnder MPS, CUDA may count only the daemon's GPUs, so these numbers may be meant for other \
             cards. Name them by UUID."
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

pub fn compute_mode(inventory: &Inventory) -> Finding {
    let prohibited = ids(inventory.gpus.iter().filter(|gpu| gpu.is_prohibited()));
    let exclusive = ids(inventory.gpus.iter().filter(|gpu| gpu.exclusive_process));
    let mut problems = String::new();
    if !prohibited.is_empty() {
        problems += &format!("compute mode of GPU {prohibited}: Prohibited, so never handed out\n");
    }
    if !exclusive.is_empty() {
        problems += &format!(
            "compute mode of GPU {exclusive}: exclusive-process, so shares need MPS and --touch is not kept\n"
        );
    }
    if problems.is_empty() {
        Finding::Ok("the compute mode is Default".to_owned())
    } else {
        Finding::Warn(format!("{problems}To change it: sudo nvidia-smi -i N -c DEFAULT"))
    }
}

pub fn persistence(usage: &[(&Gpu, Usage)]) -> Finding {
    let modes: Vec<_> = usage.iter().filter_map(|(_, usage)| usage.persistent).collect();
    if modes.is_empty() {
        Finding::Ok("these GPUs report no persistence mode".to_owned())
    } else if modes.contains(&false) {
        Finding::Warn(
            "persistence mode is off, so each launch can take seconds\n\
             Run nvidia-persistenced, or: sudo nvidia-smi -pm 1"
                .to_owned(),
        )
    } else {
        Finding::Ok("persistence mode is on".to_owned())
    }
}

/// Finds the GPUs that are busy with memory that no listed process has. They would stay busy for ever.
pub fn memory(config: &Config, usage: &[(&Gpu, Usage)]) -> Finding {
    let stuck = usage.iter().filter(|(_, usage)| {
        !usage.processes.iter().any(|client| config.busy.is_busy_with(client))
            && config.busy.reason(usage, |_| false).is_some()
    });
    match stuck.clone().filter_map(|(_, usage)| usage.live_memory()).max() {
        None => Finding::Ok("no GPU is busy through memory alone".to_owned()),
        Some(bytes) => Finding::Warn(format!(
            "GPU {} is busy: up to {} MiB is in use, and no job that the driver lists has it\n\
             It may be a job outside this container. If it is normal here, as on WSL2 or a desktop,\n\
             put this in /etc/gpulock.toml: busy_memory = \"{}G\"",
            ids(stuck.map(|(gpu, _)| *gpu)),
            bytes >> 20,
            bytes / 1_000_000_000 + 2
        )),
    }
}

pub fn processes(usage: &[(&Gpu, Usage)]) -> Finding {
    let unlisted = ids(usage.iter().filter(|(_, usage)| usage.may_hide_processes).map(|(gpu, _)| *gpu));
    if unlisted.is_empty() {
        return Finding::Ok("the driver lists what runs on each GPU".to_owned());
    }
    Finding::Warn(format!(
        "the driver may not list what runs on GPU {unlisted}, so --linger and --idle-limit cannot free it\n\
         Jobs started without gpulock may go unseen too. Start every job with gpulock, and give holds a --time-limit."
    ))
}

/// Checks that the driver can show a GPU to be idle.
pub fn measuring(config: &Config, inventory: &Inventory, driver: &mut Driver) -> Result<Finding> {
    let cards = inventory.gpus.iter().filter(|gpu| gpu.slice.is_none() && !config.source.is_simulated());
    let (cards, uuids): (Vec<_>, Vec<_>) = cards.filter_map(|gpu| Some((gpu, gpu.usable()?.clone()))).unzip();
    if cards.is_empty() {
        return Ok(Finding::Ok("only real, whole GPUs are measured, and there are none".to_owned()));
    }
    let usage = driver.read(&uuids, Detail::Work, &mut || Ok(()))?.usage;
    let is_complete = |usage: &Usage| usage.work.is_some_and(|work| work.is_complete);
    let unclear = cards.into_iter().zip(usage).filter(|(_, usage)| !usage.as_ref().is_ok_and(is_complete));
    let unclear = ids(unclear.map(|(gpu, _)| gpu));
    if unclear.is_empty() {
        return Ok(Finding::Ok("the driver shows how much each GPU works".to_owned()));
    }
    Ok(Finding::Warn(format!(
        "the driver gives no samples of the work on GPU {unclear}, so no job there is idle or reclaimed\n\
         Use time limits instead. `nvidia-smi -q -d UTILIZATION` shows what the driver has."
    )))
}
