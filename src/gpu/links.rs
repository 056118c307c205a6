//! How the cards are wired to each other.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::Uuid;

/// NVML_NVLINK_MAX_LINKS in nvml.h.
const MAX_NVLINKS: u8 = 36;

/// The connection between two cards. In each field, a higher value means that the cards are closer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Link {
    pub nvlinks: u8,
    /// From 0 for two sockets to 5 for one board.
    pub pcie: u8,
    pub same_numa_node: bool,
}

/// The link between each pair of cards on the host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Links {
    gpus: Vec<Uuid>,
    /// Two bytes for each pair, so that 256 cards fit in one small file. The first is `nvlinks`, and the second is
    /// `pcie * 2 + same_numa_node`. The pairs come in the order (1, 0), (2, 0), (2, 1), (3, 0) and so on.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pairs: Vec<u8>,
}

fn to_text<S: serde::Serializer>(bytes: &[u8], output: S) -> Result<S::Ok, S::Error> {
    STANDARD.encode(bytes).serialize(output)
}

fn from_text<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(String::deserialize(input)?).map_err(serde::de::Error::custom)
}

impl Links {
    /// A matrix of the links between these GPUs. A GPU that is not known counts as far from all the others.
    pub fn among(&self, gpus: &[&Uuid]) -> Vec<Vec<Link>> {
        let indices: Vec<_> = gpus.iter().map(|gpu| self.gpus.iter().position(|known| known == *gpu)).collect();
        let link = |a: Option<usize>, b: Option<usize>| self.between(a?, b?);
        indices.iter().map(|a| indices.iter().map(|b| link(*a, *b).unwrap_or_default()).collect()).collect()
    }

    /// The link between two cards, given by their positions in `gpus`.
    fn between(&self, a: usize, b: usize) -> Option<Link> {
        if a == b {
            return None;
        }
        let (low, high) = (a.min(b), a.max(b));
        let start = (high * (high - 1) / 2 + low) * 2;
        let &[nvlinks, rest] = self.pairs.get(start..start + 2)? else { return None };
        Some(Link { nvlinks, pcie: rest / 2, same_numa_node: rest % 2 == 1 })
    }

    pub fn has_nvlinks(&self) -> bool {
        self.pairs.iter().step_by(2).any(|nvlinks| *nvlinks > 0)
    }

    /// Reads the links from NVML. Any call here can hang. A call that fails only makes two cards seem far apart.
    pub(super) fn ask(nvml: &Nvml) -> Links {
        let mut gpus = Vec::new();
        let mut devices = Vec::new();
        for index in 0..nvml.device_count().unwrap_or(0) {
            if let Ok(device) = nvml.device_by_index(index)
                && let Ok(uuid) = device.uuid()
                && let Ok(uuid) = Uuid::try_from(uuid)
            {
                gpus.push(uuid);
                devices.push((index, device));
            }
        }
        let cards: Vec<_> = devices.into_iter().map(|(index, device)| WiredCard::read(index, device)).collect();

        let mut pairs = Vec::new();
        for (position, card) in cards.iter().enumerate() {
            for earlier in &cards[..position] {
                let link = card.link_to(earlier, nvml);
                pairs.extend([link.nvlinks, link.pcie * 2 + u8::from(link.same_numa_node)]);
            }
        }
        Links { gpus, pairs }
    }
}

#[derive(Clone, Copy, PartialEq)]
struct PciAddress {
    domain: u32,
    bus: u32,
    device: u32,
}

impl PciAddress {
    fn of(pci: PciInfo) -> PciAddress {
        PciAddress { domain: pci.domain, bus: pci.bus, device: pci.device }
    }
}

/// One card, and what NVML says about its wiring.
struct WiredCard<'nvml> {
    /// NVML's number for the card.
    index: u32,
    device: Device<'nvml>,
    address: Option<PciAddress>,
    has_active_nvlinks: bool,
    /// The address at the other end of each active NVLink, where NVML gives one.
    far_ends: Vec<PciAddress>,
    /// The NUMA nodes that are nearest to the card, as a bit mask.
    numa_nodes: Option<Vec<std::ffi::c_ulong>>,
}

impl<'nvml> WiredCard<'nvml> {
    fn read(index: u32, device: Device<'nvml>) -> WiredCard<'nvml> {
        // An active link can lead to a switch as well as to a card, so we also ask what is at its other end.
        let links = (0..MAX_NVLINKS.into()).map(|link| device.link_wrapper_for(link));
        let active: Vec<_> = links.filter(|link| link.is_active().unwrap_or(false)).collect();
        let far_ends = active.iter().filter_map(|link| link.remote_pci_info().ok().map(PciAddress::of)).collect();
        let has_active_nvlinks = !active.is_empty();
        let address = device.pci_info().ok().map(PciAddress::of);
        let numa_nodes = device.memory_affinity(16, 0).ok();
        WiredCard { index, device, address, has_active_nvlinks, far_ends, numa_nodes }
    }

    fn link_to(&self, other: &WiredCard, nvml: &Nvml) -> Link {
        let direct = self.far_ends.iter().filter(|end| Some(**end) == other.address).count() as u8;
        let nvlinks = if direct == 0 && self.has_active_nvlinks {
            // A path through a switch counts as one link.
            matches!(self.device.p2p_status(&other.device, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok)).into()
        } else {
            direct
        };
        let ancestor = nvml.device_by_index(other.index).and_then(|other| self.device.topology_common_ancestor(other));
        let pcie = match ancestor {
            Ok(TopologyLevel::Internal) => 5,
            Ok(TopologyLevel::Single) => 4,
            Ok(TopologyLevel::Multiple) => 3,
            Ok(TopologyLevel::HostBridge) => 2,
            Ok(TopologyLevel::Node) => 1,
            Ok(TopologyLevel::System) | Err(_) => 0,
        };
        Link { nvlinks, pcie, same_numa_node: self.numa_nodes.is_some() && self.numa_nodes == other.numa_nodes }
    }
}
