//! Asks NVML. Any call here can hang forever, so this runs only in the driver's helper.
//!
//! The table says what we conclude when each call fails. "Unsupported" also covers a call that is missing or not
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
//! | Load of the kernels, and any samples | The GPU may have worked | The same |
//! | Load of the encoder or the decoder | The card has none | The GPU may have worked |
//! | Name, minor number, MIG instances, persistence mode, version | Unknown | The same |

use std::collections::HashMap;
use std::path::Path;

use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::nvml_calls::{self as calls, MemoryInfo, ProcessList, optional};
use super::work::WorkReader;
use super::{Detail, Gpu, GpuProcess, Inventory, MAX_GPUS, PROHIBITED, Reading, Usage, Uuid, busy};
use crate::sys;
use crate::sys::procfs::{self, MemoryFiles};
use crate::units::MIB;

/// No CUDA context is smaller than this.
const SMALLEST_CONTEXT: u64 = 64 * MIB;
/// An idle card never has this much memory in use, apart from the driver's own.
const USUAL_CONTEXT: u64 = 256 * MIB;

/// The GPUs that NVML found, with an open handle for each.
pub struct Session<'nvml> {
    pub inventory: Inventory,
    /// Kept from when the GPUs were listed, because one lost card makes every look-up by UUID fail.
    devices: Vec<OpenDevice<'nvml>>,
}

struct OpenDevice<'nvml> {
    uuid: Uuid,
    device: Device<'nvml>,
    /// On GH200 and GB200 the GPU is a NUMA node, and its memory figure is the kernel's.
    is_numa_node: bool,
    /// Jetson and WSL answer with an empty list, whatever runs.
    hides_processes: bool,
    /// A cache of what /proc said about each id that the driver listed last time.
    listed: HashMap<u32, ClientIdentity>,
    work: WorkReader,
}

#[derive(Clone, Copy)]
struct ClientIdentity {
    pid: i32,
    is_mps_server: bool,
}

pub fn start() -> Result<Nvml, String> {
    Nvml::init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 cannot be loaded".to_owned(),
        NvmlError::LibRmVersionMismatch => {
            "its library and kernel module differ in version, which a reboot fixes".to_owned()
        }
        NvmlError::DriverNotLoaded => explain_not_loaded(),
        other => other.to_string(),
    })
}

/// Explains NVML's "driver not loaded". A missing kernel module gives that error, and so does the CUDA toolkit's stub.
fn explain_not_loaded() -> String {
    let stub = "the CUDA toolkit's stub\nTake any `stubs` folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d.";
    if Path::new("/proc/driver/nvidia/version").exists() {
        format!("its kernel module is loaded, so the libnvidia-ml.so.1 that says otherwise must be {stub}")
    } else {
        format!("the driver is not loaded, or the libnvidia-ml.so.1 that was found is {stub}")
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

    /// Adds a whole card, or its slices if it is in MIG mode.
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
            return self.add_gpu(whole, uuid, device, is_numa_node);
        }
        self.inventory.indices_are_stable = false;
        // NVML counts slots, not slices. A slot can be empty, or hidden by a cgroup.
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
                self.add_gpu(slice, uuid_of(&device)?, device, is_numa_node)
            });
            if let Err(error) = added {
                self.inventory.gpus.push(Gpu { fault: Some(lost(error)), ..slice });
            }
        }
        Ok(())
    }

    fn add_gpu(&mut self, gpu: Gpu, uuid: Uuid, device: Device<'nvml>, is_numa_node: bool) -> Result<(), NvmlError> {
        let memory = optional(calls::memory(&device))?.map(|memory| memory.total);
        let clients = optional(calls::processes(&device, ProcessList::Compute))?.unwrap_or_default();
        let files = MemoryFiles::default();
        self.inventory.indices_are_stable &= !clients.iter().any(|(pid, _)| busy::is_mps_server(*pid as i32, &files));
        let name = calls::name(&device);
        let is_jetson = !uuid.has_prefix() || name.as_ref().is_some_and(|name| name.contains("nvgpu"));
        let hides_processes = is_jetson || (gpu.minor.is_none() && Path::new("/dev/dxg").exists());
        self.inventory.gpus.push(Gpu { uuid: Some(uuid.clone()), name, memory, ..gpu });
        let (listed, work) = (HashMap::new(), WorkReader::default());
        self.devices.push(OpenDevice { uuid, device, is_numa_node, hides_processes, listed, work });
        Ok(())
    }

    pub fn read(&mut self, gpus: &[Uuid], detail: Detail) -> Reading {
        let began = sys::uptime();
        let usage: Vec<_> = gpus.iter().map(|uuid| self.usage_of(uuid, detail)).collect();
        if detail.has_work() {
            // A keeper has no use for the numbers, and so leaves other jobs' cards alone.
            return Reading { usage, indices_are_stable: false, taken: began };
        }
        let has_no_mps = |usage: &Usage| !usage.processes.iter().any(|client| client.is_mps_server);
        // A card that was lost during a long wait shifts the numbers of the others.
        let mut others = self.devices.iter().filter(|open| !gpus.contains(&open.uuid));
        let indices_are_stable = self.inventory.indices_are_stable
            && usage.iter().all(|usage| usage.as_ref().is_ok_and(has_no_mps))
            && !mps_daemon_listens()
            && others.all(|open| optional(calls::memory(&open.device)).is_ok());
        Reading { usage, indices_are_stable, taken: sys::uptime() }
    }

    fn usage_of(&mut self, uuid: &Uuid, detail: Detail) -> Result<Usage, String> {
        match self.devices.iter_mut().find(|open| open.uuid == *uuid) {
            Some(open) => open.usage(detail).map_err(lost),
            None => Err("the driver no longer offers it".to_owned()),
        }
    }
}

impl OpenDevice<'_> {
    /// Whether enough memory is in use to doubt an empty list of processes.
    ///
    /// Some drivers list no processes to a container. So in a container, only a low memory figure proves a GPU idle.
    fn could_have_a_context(&self, memory: Option<&MemoryInfo>) -> bool {
        if procfs::in_container() {
            memory.is_none_or(|memory| memory.used >= SMALLEST_CONTEXT)
        } else {
            !self.is_numa_node && memory.is_some_and(|memory| memory.used >= memory.overhead + USUAL_CONTEXT)
        }
    }

    fn usage(&mut self, detail: Detail) -> Result<Usage, NvmlError> {
        let device = &self.device;
        let work = detail.has_work().then(|| self.work.read(device));
        if detail == Detail::Work
            && !self.is_numa_node
            && let Some(memory) = optional(calls::memory(device))?
        {
            return Ok(Usage { memory: Some(memory.used), may_hide_processes: true, work, ..Usage::default() });
        }
        let compute = optional(calls::processes(device, ProcessList::Compute))?;
        // The MPS and graphics lists only add detail, so the card is not lost if they fail.
        let mps_clients = calls::processes(device, ProcessList::MpsClients).ok();
        let computing: Vec<_> = compute.iter().chain(&mps_clients).flatten().collect();
        let drawing = optional(calls::processes(device, ProcessList::Graphics));
        let hides_drawing = drawing.is_err();
        let drawing = drawing.ok().flatten().unwrap_or_default();

        let known = std::mem::take(&mut self.listed);
        let files = MemoryFiles::default();
        let mut processes: Vec<GpuProcess> = Vec::new();
        for (id, memory) in computing.into_iter().chain(&drawing) {
            let identity = known.get(id).copied().unwrap_or_else(|| identify(*id, &files));
            self.listed.insert(*id, identity);
            let ClientIdentity { pid, is_mps_server } = identity;
            let draws = drawing.iter().any(|(other, _)| other == id);
            if !processes.iter().any(|client| client.pid == pid) {
                processes.push(GpuProcess { pid, memory: *memory, draws, is_mps_server });
            }
        }

        let memory = optional(calls::memory(device))?;
        let hidden_by_mps = mps_clients.is_none() && processes.iter().any(|client| client.is_mps_server);
        let is_wrongly_empty = processes.is_empty() && self.could_have_a_context(memory.as_ref());
        let is_full = detail == Detail::Full;
        Ok(Usage {
            memory: memory.map(|memory| memory.used),
            counts_old_pages: self.is_numa_node,
            may_hide_processes: compute.is_none()
                || self.hides_processes
                || hidden_by_mps
                || hides_drawing
                || is_wrongly_empty,
            processes,
            utilization: if is_full { device.utilization_rates().ok().map(|rates| rates.gpu) } else { None },
            persistent: if is_full { device.is_in_persistent_mode().ok() } else { None },
            work,
        })
    }
}

/// Finds the process for an id in the driver's list. Some drivers list the id of the thread that made the context.
fn identify(id: u32, files: &MemoryFiles) -> ClientIdentity {
    let pid = procfs::status(id as i32).map_or(id as i32, |status| status.process);
    ClientIdentity { pid, is_mps_server: busy::is_mps_server(pid, files) }
}

fn uuid_of(device: &Device) -> Result<Uuid, NvmlError> {
    device.uuid()?.try_into().map_err(|_| NvmlError::Unknown)
}

fn lost(error: NvmlError) -> String {
    format!("the card does not answer: {error}")
}

/// Whether an MPS control daemon has its pipe here.
///
/// The daemon may have a mask of its own, which changes how CUDA numbers the GPUs. The driver's lists need not show
/// MPS yet, because the daemon starts its server only for the first client.
pub fn mps_daemon_listens() -> bool {
    let pipes = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or_else(|| "/tmp/nvidia-mps".into());
    Path::new(&pipes).join("control").exists()
}
