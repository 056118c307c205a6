//! The GPUs themselves: what there is, what is on them, and how people name them.

mod busy;
#[allow(unsafe_code)]
pub mod cuda;
mod driver;
mod links;
pub mod mask;
mod measured;
mod nvml;
#[allow(unsafe_code)]
mod nvml_calls;
mod selector;
mod simulated;
pub mod touch;
mod vendors;
mod work;

use std::fmt;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use busy::BusyRule;
pub use driver::{Driver, DriverError, WhileWaiting};
pub use links::{Link, Links};
pub use measured::MeasuredUse;
pub use nvml::mps_daemon_listens;
pub use selector::Selector;

/// The most GPUs and MIG slices on one host.
pub const MAX_GPUS: usize = 256;
const PROHIBITED: &str = "its compute mode is Prohibited";

/// A GPU's only stable name: numbers change under cgroups, in containers and when a card is lost.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Uuid(String);

impl TryFrom<String> for Uuid {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Uuid, Self::Error> {
        let plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-/".contains(&byte));
        (plain && (1..=64).contains(&text.len())).then_some(Uuid(text)).ok_or("not a GPU's UUID")
    }
}

impl Uuid {
    /// The UUID as part of a file name. Drivers before R470 put slashes in a slice's UUID, so those are replaced.
    pub fn file_stem(&self) -> String {
        self.0.replace('/', "_")
    }

    pub fn from_file_stem(stem: &str) -> Option<Uuid> {
        stem.replace('_', "/").try_into().ok()
    }

    /// Whether the UUID starts with `GPU-` or `MIG-`. On Jetson it does not.
    fn has_prefix(&self) -> bool {
        self.0.starts_with("GPU-") || self.0.starts_with("MIG-")
    }

    /// Whether this looks like a UUID from a driver. That tells a GPU's UUID from the other words in a file name.
    pub fn is_plausible(&self) -> bool {
        self.has_prefix() || self.0.split('-').map(str::len).eq([8, 4, 4, 4, 12])
    }

    /// The UUID for `CUDA_VISIBLE_DEVICES`. CUDA needs a prefix there, even if NVML gives none.
    pub fn for_mask(&self) -> String {
        format!("{}{self}", if self.has_prefix() { "" } else { "GPU-" })
    }

    /// Ignores case. `prefix` may leave out the `GPU-` or `MIG-`.
    fn starts_with(&self, prefix: &str) -> bool {
        let matches = |name: &str| name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
        let name = self.for_mask();
        matches(&name) || matches(&name["GPU-".len()..])
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What can be reserved: a whole card, or one MIG slice of a card.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// The card's number, as nvidia-smi gives it here.
    pub card: usize,
    pub slice: Option<usize>,
    /// A slice's GPU instance and compute instance.
    pub instances: Option<(u32, u32)>,
    /// None on a card that does not answer.
    pub uuid: Option<Uuid>,
    pub card_uuid: Option<Uuid>,
    pub name: Option<String>,
    pub memory: Option<u64>,
    /// The N of the card's /dev/nvidiaN.
    pub minor: Option<u32>,
    /// The card's compute mode allows only one process at a time.
    pub exclusive_process: bool,
    /// Why the GPU cannot be used, if it cannot.
    pub fault: Option<String>,
}

impl Gpu {
    /// The id that users see and type: `CARD`, or `CARD:SLICE`.
    pub fn id(&self) -> String {
        self.slice.map_or_else(|| self.card.to_string(), |slice| format!("{}:{slice}", self.card))
    }

    /// The UUID of each one's card.
    pub fn cards(gpus: &[Gpu]) -> Vec<Uuid> {
        gpus.iter().filter_map(|gpu| gpu.card_uuid.clone()).collect()
    }

    pub fn is_prohibited(&self) -> bool {
        self.fault.as_deref() == Some(PROHIBITED)
    }

    /// Its UUID, if it can be handed out.
    pub fn usable(&self) -> Option<&Uuid> {
        self.uuid.as_ref().filter(|_| self.fault.is_none())
    }
}

/// All the GPUs that the driver shows to this process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub gpus: Vec<Gpu>,
    /// Whether CUDA numbers the GPUs as nvidia-smi does. False with MIG, MPS or a lost card.
    pub indices_are_stable: bool,
    /// The driver's version.
    pub driver: Option<String>,
}

impl Inventory {
    /// Marks the selected GPUs as unusable. They stay in the list.
    pub fn exclude(&mut self, selectors: &[Selector]) {
        for gpu in self.gpus.iter_mut().filter(|gpu| selectors.iter().any(|selector| selector.matches(gpu))) {
            gpu.fault.get_or_insert_with(|| "excluded in the settings".to_owned());
        }
    }

    pub fn uuids(&self) -> Vec<Uuid> {
        self.gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect()
    }

    pub fn find(&self, uuid: &Uuid) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid.as_ref() == Some(uuid))
    }

    pub fn mark_faulty(&mut self, uuid: &Uuid, fault: String) {
        if let Some(gpu) = self.gpus.iter_mut().find(|gpu| gpu.uuid.as_ref() == Some(uuid)) {
            gpu.fault = Some(fault);
        }
    }
}

/// What is on one GPU now.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// Bytes in use.
    pub memory: Option<u64>,
    /// On this GPU, `memory` stays high after a process has ended.
    pub counts_old_pages: bool,
    pub processes: Vec<GpuProcess>,
    /// If true, a process can be on the GPU and not in `processes`. The list then cannot prove that the GPU is idle.
    pub may_hide_processes: bool,
    /// In percent. Read only for [`Detail::Full`].
    pub utilization: Option<u32>,
    /// Whether persistence mode is on. Read only for [`Detail::Full`].
    pub persistent: Option<bool>,
    /// Read only if the [`Detail`] asks for it.
    pub work: Option<Work>,
}

/// What a GPU has done since the same helper last read it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Work {
    /// The mean in percent of the kernels, the encoder or the decoder, whichever was busiest.
    pub utilization: Option<f64>,
    /// It is certain that none of them worked.
    pub was_idle: bool,
    /// The driver gave the present rate and the samples of each.
    pub is_complete: bool,
    /// False for the helper's first reading, and after a suspend or a step of the clock.
    pub follows_last: bool,
}

impl Usage {
    /// The memory that is really in use, as far as we can tell.
    pub fn live_memory(&self) -> Option<u64> {
        if self.counts_old_pages { self.processes.iter().map(|client| client.memory).sum() } else { self.memory }
    }
}

/// A process on a GPU.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuProcess {
    pub pid: i32,
    pub memory: Option<u64>,
    /// The process is in the driver's list of graphics processes.
    pub draws: bool,
    pub is_mps_server: bool,
}

/// How much to ask the driver about each GPU.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Detail {
    /// Enough to tell whether the GPU is busy.
    Busy,
    /// Its work and its memory. The processes are left out where the memory figure will do.
    Work,
    BusyAndWork,
    /// All that `status` shows.
    Full,
}

impl Detail {
    fn has_work(self) -> bool {
        matches!(self, Detail::Work | Detail::BusyAndWork)
    }
}

/// The driver's answer about the use of some GPUs.
#[derive(Serialize, Deserialize)]
pub struct Reading {
    /// For each GPU asked about, in order: its usage, or why it does not answer.
    pub usage: Vec<Result<Usage, String>>,
    pub indices_are_stable: bool,
    /// When the reading was taken, as uptime. For a reading of work, when it began.
    pub taken: std::time::Duration,
}

/// Where the GPUs come from: the real driver, or a simulation of this many.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Nvml,
    Simulated(usize),
}

impl Source {
    pub fn is_simulated(self) -> bool {
        self != Source::Nvml
    }

    /// Parses a number of GPUs to simulate.
    pub fn parse_count(text: &str) -> Result<usize> {
        let count = text.trim().parse().ok().filter(|count| (1..=MAX_GPUS).contains(count));
        count.with_context(|| {
            format!("{} is not a number of GPUs; give one from 1 to {MAX_GPUS}", crate::text::quote(text))
        })
    }
}
