//! Asks NVML. Any call here can hang for good, so this runs only in the driver's helper.
//!
//! The table says what each call's failure is taken to prove. "Unsupported" also covers a call that is missing or not
//! permitted. Where a call has several versions, each is tried.
//!
//! | Call | Unsupported | Any other error |
//! |---|---|---|
//! | Starting NVML, counting the cards | The driver has failed | The same |
//! | A card's handle or UUID | If not permitted, a cgroup hides the card | The card is lost |
//! | MIG mode | MIG is off | The card is lost |
//! | A MIG slot | It is empty or hidden | That slice is lost |
//! | Memory | Unknown | The card is lost |
//! | Compute processes | The GPU is never idle | The card is lost |
//! | MPS clients | With an MPS server there, the GPU is never idle | The same |
//! | Graphics processes | No process is excused as a desktop | The same, and the GPU is not idle |
//! | NUMA node | The memory figure can be trusted | The same |
//! | Compute mode | Default | The same |
//! | Name, minor number, MIG instances, load, persistence mode, version | Unknown | The same |

use std::collections::HashMap;
use std::path::Path;

use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::nvml_calls::{self as calls, List, MemoryInfo, optional};
use super::{Client, Detail, Gpu, Inventory, MAX_GPUS, PROHIBITED, Reading, Usage, Uuid, busy};
use crate::sys;
use crate::sys::procfs::{self, MemoryFiles};
use crate::units::MIB;

/// No CUDA context is smaller than this.
const SMALLEST_CONTEXT: u64 = 64 * MIB;
/// No idle card has this much in use by nobody.
const USUAL_CONTEXT: u64 = 256 * MIB;

pub struct Session<'nvml> {
    pub inventory: Inventory,
    /// Kept from the first walk, because one lost card makes every look-up by UUID fail.
    devices: Vec<OpenDevice<'nvml>>,
}

struct OpenDevice<'nvml> {
    uuid: Uuid,
    device: Device<'nvml>,
    /// On GH200 and GB200 the GPU is a NUMA node, and its memory figure is the kernel's.
    is_numa_node: bool,
    /// Jetson and WSL answer with an empty list, whatever runs.
    hides_processes: bool,
    /// What /proc said of each id in the last list.
    listed: HashMap<u32, Identity>,
}

#[derive(Clone, Copy)]
struct Identity {
    pid: i32,
    is_mps_server: bool,
}

pub fn start() -> Result<Nvml, String> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".to_owned(),
        NvmlError::LibRmVersionMismatch => {
            "its library and kernel module differ in version, which a reboot fixes".to_owned()
        }
        NvmlError::DriverNotLoaded => not_loaded(),
        other => other.to_string(),
    })
}

/// The toolkit's stub gives the same answer as a host with no kernel module.
fn not_loaded() -> String {
    let stub = "the CUDA toolkit's stub\nTake any `stubs` folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d.";
    match Path::new("/proc/driver/nvidia/version").exists() {
        true => format!("its kernel module is loaded, so the libnvidia-ml.so.1 that says otherwise must be {stub}"),
        false => format!("the driver is not loaded, or the libnvidia-ml.so.1 that was found is {stub}"),
    }
}

impl<'nvml> Session<'nvml> {
    pub fn open(nvml: &'nvml Nvml) -> Result<Session<'nvml>, String> {
        let count = nvml.device_count().map_err(|error| error.to_string())?;
        let inventory =
            Inventory { gpus: Vec::new(), indices_are_stable: true, driver: nvml.sys_driver_version().ok() };
        let mut session = Session { inventory, devices: Vec::new() };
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
        let is_numa_node = device.numa_node_id().is_ok();
        let whole = Gpu {
            card,
            card_uuid: Some(uuid.clone()),
            minor: device.minor_number().ok(),
            exclusive_process: matches!(mode, Some(ComputeMode::ExclusiveProcess | ComputeMode::ExclusiveThread)),
            fault: (mode == Some(ComputeMode::Prohibited)).then(|| PROHIBITED.to_owned()),
            ..Gpu::default()
        };
        if optional(device.mig_mode())?.is_none_or(|mode| mode.current == 0) {
            return self.add(whole, uuid, device, is_numa_node);
        }
        self.inventory.indices_are_stable = false;
        // The count is that of slots. Some are empty, and a cgroup hides others.
        let slots = (0..device.mig_device_count()?).map(|slot| optional(device.mig_device_by_index(slot)));
        let slices: Vec<_> =
            slots.filter_map(Result::transpose).filter(|slot| !matches!(slot, Err(NvmlError::NotFound))).collect();
        if slices.is_empty() {
            let fault = Some("MIG is on, and no slice is visible".to_owned());
            self.inventory.gpus.push(Gpu { uuid: Some(uuid), name: calls::name(&device), fault, ..whole.clone() });
        }
        for (number, device) in slices.into_iter().enumerate() {
            let slice = Gpu { slice: Some(number), ..whole.clone() };
            let added = device.and_then(|device| {
                let slice = Gpu { instances: calls::instances(&device), ..slice.clone() };
                self.add(slice, uuid_of(&device)?, device, is_numa_node)
            });
            if let Err(error) = added {
                self.inventory.gpus.push(Gpu { fault: Some(lost(error)), ..slice });
            }
        }
        Ok(())
    }

    fn add(&mut self, gpu: Gpu, uuid: Uuid, device: Device<'nvml>, is_numa_node: bool) -> Result<(), NvmlError> {
        let memory = optional(calls::memory(&device))?.map(|memory| memory.total);
        let clients = optional(calls::processes(&device, List::Compute))?.unwrap_or_default();
        let files = MemoryFiles::default();
        self.inventory.indices_are_stable &= !clients.iter().any(|(pid, _)| busy::is_mps_server(*pid as i32, &files));
        let name = calls::name(&device);
        let is_jetson = !uuid.has_prefix() || name.as_ref().is_some_and(|name| name.contains("nvgpu"));
        let hides_processes = is_jetson || (gpu.minor.is_none() && Path::new("/dev/dxg").exists());
        self.inventory.gpus.push(Gpu { uuid: Some(uuid.clone()), name, memory, ..gpu });
        self.devices.push(OpenDevice { uuid, device, is_numa_node, hides_processes, listed: HashMap::new() });
        Ok(())
    }

    pub fn read(&mut self, gpus: &[Uuid], detail: Detail) -> Reading {
        let usage = gpus.iter().map(|uuid| match self.devices.iter_mut().find(|handle| handle.uuid == *uuid) {
            Some(handle) => handle.usage(detail).map_err(lost),
            None => Err("the driver no longer offers it".to_owned()),
        });
        let usage: Vec<_> = usage.collect();
        let has_no_mps = |usage: &Usage| !usage.processes.iter().any(|client| client.is_mps_server);
        // A card that was lost during a long wait shifts the numbers of the others.
        let mut others = self.devices.iter().filter(|handle| !gpus.contains(&handle.uuid));
        let indices_are_stable = self.inventory.indices_are_stable
            && usage.iter().all(|usage| usage.as_ref().is_ok_and(has_no_mps))
            && !mps_daemon_listens()
            && others.all(|handle| optional(calls::memory(&handle.device)).is_ok());
        Reading { usage, indices_are_stable, taken: sys::uptime() }
    }
}

impl OpenDevice<'_> {
    /// Whether to doubt an empty list. Some drivers list nothing to a container, so there the memory must vouch for it.
    fn could_have_a_context(&self, memory: Option<&MemoryInfo>) -> bool {
        match procfs::in_container() {
            true => memory.is_none_or(|memory| memory.used >= SMALLEST_CONTEXT),
            false => !self.is_numa_node && memory.is_some_and(|it| it.used >= it.overhead + USUAL_CONTEXT),
        }
    }

    fn usage(&mut self, detail: Detail) -> Result<Usage, NvmlError> {
        let (device, full) = (&self.device, detail == Detail::Full);
        let compute = optional(calls::processes(device, List::Compute))?;
        // These two only add to the picture, so their failure does not make the card a lost one.
        let mps_clients = calls::processes(device, List::MpsClients).ok();
        let computing: Vec<_> = compute.iter().chain(&mps_clients).flatten().collect();
        let drawing = optional(calls::processes(device, List::Graphics));
        let (hides_drawing, drawing) = (drawing.is_err(), drawing.ok().flatten().unwrap_or_default());

        let (known, files) = (std::mem::take(&mut self.listed), MemoryFiles::default());
        let mut processes: Vec<Client> = Vec::new();
        for (id, memory) in computing.into_iter().chain(&drawing) {
            let identity = known.get(id).copied().unwrap_or_else(|| identify(*id, &files));
            self.listed.insert(*id, identity);
            let (Identity { pid, is_mps_server }, draws) = (identity, drawing.iter().any(|(other, _)| other == id));
            if !processes.iter().any(|client| client.pid == pid) {
                processes.push(Client { pid, memory: *memory, draws, is_mps_server });
            }
        }

        let memory = optional(calls::memory(device))?;
        let hidden_by_mps = mps_clients.is_none() && processes.iter().any(|client| client.is_mps_server);
        let is_wrongly_empty = processes.is_empty() && self.could_have_a_context(memory.as_ref());
        Ok(Usage {
            memory: memory.map(|memory| memory.used),
            counts_old_pages: self.is_numa_node,
            may_hide_processes: compute.is_none()
                || self.hides_processes
                || hidden_by_mps
                || hides_drawing
                || is_wrongly_empty,
            processes,
            utilization: full.then(|| device.utilization_rates().ok()).flatten().map(|rates| rates.gpu),
            persistent: full.then(|| device.is_in_persistent_mode().ok()).flatten(),
        })
    }
}

/// Some drivers list the thread that made the context.
fn identify(id: u32, files: &MemoryFiles) -> Identity {
    let pid = procfs::status(id as i32).map_or(id as i32, |status| status.process);
    Identity { pid, is_mps_server: busy::is_mps_server(pid, files) }
}

fn uuid_of(device: &Device) -> Result<Uuid, NvmlError> {
    device.uuid()?.try_into().map_err(|_| NvmlError::Unknown)
}

fn lost(error: NvmlError) -> String {
    format!("the card does not answer: {error}")
}

/// The daemon starts its server only for the first client, and may itself have been given a mask.
pub fn mps_daemon_listens() -> bool {
    let pipes = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
    Path::new(&pipes).join("control").exists()
}
