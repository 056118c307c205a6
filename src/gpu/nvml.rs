//! Asks NVML. Any call here can hang for good, so this runs only in the driver's helper.

use std::path::Path;

use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Client, Detail, Gpu, Inventory, MAX_GPUS, PROHIBITED, Reading, Usage, Uuid, busy};
use crate::sys;
use crate::sys::nvml::{List, memory, name, processes};

pub struct Session<'nvml> {
    pub inventory: Inventory,
    /// Kept from the first walk, because one lost card makes every look-up by UUID fail.
    devices: Vec<(Uuid, Device<'nvml>)>,
}

pub fn start() -> Result<Nvml, String> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".to_owned(),
        NvmlError::LibRmVersionMismatch => {
            "its library and kernel module differ in version, which a reboot mends".to_owned()
        }
        other => other.to_string(),
    })
}

impl<'nvml> Session<'nvml> {
    pub fn open(nvml: &'nvml Nvml) -> Result<Session<'nvml>, String> {
        let count = nvml.device_count().map_err(|error| error.to_string())?;
        let mut session =
            Session { inventory: Inventory { gpus: Vec::new(), indices_are_stable: true }, devices: Vec::new() };
        let mut card = 0;
        for index in 0..count.min(MAX_GPUS as u32 + 1) {
            match nvml.device_by_index(index).and_then(|device| session.add_card(card, device)) {
                Ok(()) => {}
                // Hidden by a cgroup. Neither CUDA nor nvidia-smi counts it.
                Err(NvmlError::NoPermission | NvmlError::OperatingSystem) => continue,
                Err(error) => {
                    session.inventory.gpus.push(Gpu { card, fault: Some(lost(error)), ..Gpu::default() });
                    session.inventory.indices_are_stable = false;
                }
            }
            card += 1;
        }
        if session.inventory.gpus.len() > MAX_GPUS {
            return Err(format!("it reports more than {MAX_GPUS} GPUs, the most that gpulock handles"));
        }
        Ok(session)
    }

    fn add_card(&mut self, card: usize, device: Device<'nvml>) -> Result<(), NvmlError> {
        let uuid = uuid_of(&device)?;
        let mode = device.compute_mode().ok();
        let whole = Gpu {
            card,
            card_uuid: Some(uuid.clone()),
            minor: device.minor_number().ok(),
            exclusive_process: matches!(mode, Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)),
            fault: (mode == Some(ComputeMode::Prohibited)).then(|| PROHIBITED.to_owned()),
            ..Gpu::default()
        };
        if optional(device.mig_mode())?.is_none_or(|mode| mode.current == 0) {
            return self.add(whole, uuid, device);
        }
        self.inventory.indices_are_stable = false;
        // The count is that of slots, and some of them are empty.
        let slots = (0..device.mig_device_count()?).filter_map(|slot| device.mig_device_by_index(slot).ok());
        let slices: Vec<_> = slots.collect();
        if slices.is_empty() {
            let fault = Some("MIG is on, and no slice is visible".to_owned());
            self.inventory.gpus.push(Gpu { uuid: Some(uuid), name: name(&device), fault, ..whole.clone() });
        }
        for (number, device) in slices.into_iter().enumerate() {
            let slice = Gpu { slice: Some(number), ..whole.clone() };
            if let Err(error) = uuid_of(&device).and_then(|uuid| self.add(slice.clone(), uuid, device)) {
                self.inventory.gpus.push(Gpu { fault: Some(lost(error)), ..slice });
            }
        }
        Ok(())
    }

    fn add(&mut self, gpu: Gpu, uuid: Uuid, device: Device<'nvml>) -> Result<(), NvmlError> {
        let memory = optional(memory(&device))?.map(|(total, _)| total);
        let clients = optional(processes(&device, List::Compute))?.unwrap_or_default();
        self.inventory.indices_are_stable &= !clients.iter().any(|(pid, _)| busy::is_mps_server(*pid as i32));
        self.inventory.gpus.push(Gpu { uuid: Some(uuid.clone()), name: name(&device), memory, ..gpu });
        self.devices.push((uuid, device));
        Ok(())
    }

    pub fn read(&self, gpus: &[Uuid], detail: Detail) -> Reading {
        let usage = gpus.iter().map(|uuid| match self.devices.iter().find(|(known, _)| known == uuid) {
            Some((_, device)) => usage(device, detail).map_err(lost),
            None => Err("the driver no longer offers it".to_owned()),
        });
        let usage: Vec<_> = usage.collect();
        // A card that was lost during a long wait shifts the numbers of the others.
        let mut others = self.devices.iter().filter(|(uuid, _)| !gpus.contains(uuid));
        let indices_are_stable = self.inventory.indices_are_stable
            && usage
                .iter()
                .all(|usage| usage.as_ref().is_ok_and(|on| !on.processes.iter().any(|p| busy::is_mps_server(p.pid))))
            && !mps_daemon_listens()
            && others.all(|(_, device)| optional(memory(device)).is_ok());
        Reading { usage, indices_are_stable, taken: sys::uptime() }
    }
}

fn usage(device: &Device, detail: Detail) -> Result<Usage, NvmlError> {
    let list = |list| optional(processes(device, list)).map(Option::unwrap_or_default);
    let full = detail == Detail::Full;
    let computing = [list(List::Compute)?, list(List::MpsClients)?].concat();
    let drawing = if full || !computing.is_empty() { list(List::Graphics)? } else { Vec::new() };
    let mut processes: Vec<Client> = Vec::new();
    for (pid, memory) in computing.iter().chain(&drawing) {
        if !processes.iter().any(|known| known.pid == *pid as i32) {
            processes.push(Client {
                pid: *pid as i32,
                memory: *memory,
                draws: drawing.iter().any(|(other, _)| other == pid),
            });
        }
    }
    Ok(Usage {
        memory: optional(memory(device))?.map(|(_, used)| used),
        processes,
        utilization: full.then(|| device.utilization_rates().ok()).flatten().map(|rates| rates.gpu),
        persistent: full.then(|| device.is_in_persistent_mode().ok()).flatten(),
    })
}

fn uuid_of(device: &Device) -> Result<Uuid, NvmlError> {
    device.uuid()?.try_into().map_err(|_| NvmlError::Unknown)
}

/// Tells a question that this card or driver cannot answer from a card that is broken.
fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoPermission, NotSupported};
    match result {
        Err(NotSupported | NoPermission | InvalidArg | FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        result => result.map(Some),
    }
}

fn lost(error: NvmlError) -> String {
    format!("the card does not answer: {error}")
}

/// The daemon starts its server only for the first client, and may itself have been given a mask.
fn mps_daemon_listens() -> bool {
    let pipes = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
    Path::new(&pipes).join("control").exists()
}
