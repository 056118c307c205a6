//! How the cards are wired to each other.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use serde::{Deserialize, Serialize};

use super::Uuid;

/// NVML_NVLINK_MAX_LINKS in nvml.h.
const MAX_NVLINKS: u8 = 36;

/// Between two cards. More is closer in each.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Link {
    pub nvlinks: u8,
    /// From 0 for two sockets to 5 for one board.
    pub pcie: u8,
    pub same_numa_node: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Links {
    gpus: Vec<Uuid>,
    /// Two bytes for each pair, so that 256 cards fit in one small file.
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
    /// For each pair of these GPUs. One that is not known is far from all.
    pub fn among(&self, gpus: &[&Uuid]) -> Vec<Vec<Link>> {
        let indices: Vec<_> = gpus.iter().map(|gpu| self.gpus.iter().position(|known| known == *gpu)).collect();
        let link = |a: Option<usize>, b: Option<usize>| {
            let (low, high) = (a?.min(b?), a?.max(b?));
            let pair = (high * high.saturating_sub(1) / 2 + low) * 2;
            let &[nvlinks, rest] = self.pairs.get(pair..pair + 2).filter(|_| low != high)? else { return None };
            Some(Link { nvlinks, pcie: rest / 2, same_numa_node: rest % 2 == 1 })
        };
        indices.iter().map(|a| indices.iter().map(|b| link(*a, *b).unwrap_or_default()).collect()).collect()
    }

    pub fn has_nvlinks(&self) -> bool {
        self.pairs.iter().step_by(2).any(|nvlinks| *nvlinks > 0)
    }

    /// Any call here can hang. One that fails only makes two cards seem far apart.
    pub(super) fn ask(nvml: &Nvml) -> Links {
        let open = |index| {
            let device = nvml.device_by_index(index).ok()?;
            Some((Uuid::try_from(device.uuid().ok()?).ok()?, index, device))
        };
        let cards: Vec<_> = (0..nvml.device_count().unwrap_or(0)).filter_map(open).collect();
        let address = |pci: nvml_wrapper::struct_wrappers::device::PciInfo| (pci.domain, pci.bus, pci.device);
        let facts = cards.iter().map(|(_, _, device)| {
            // A live link does not show what is at its other end.
            let links = (0..MAX_NVLINKS.into()).map(|link| device.link_wrapper_for(link));
            let live: Vec<_> = links.filter(|link| link.is_active().unwrap_or(false)).collect();
            let far_ends: Vec<_> = live.iter().filter_map(|link| link.remote_pci_info().ok().map(address)).collect();
            (device.pci_info().ok().map(address), !live.is_empty(), far_ends, device.memory_affinity(16, 0).ok())
        });
        let facts: Vec<_> = facts.collect();

        let mut pairs = Vec::new();
        for (high, low) in (0..cards.len()).flat_map(|high| (0..high).map(move |low| (high, low))) {
            let (device, (_, index, other)) = (&cards[high].2, &cards[low]);
            let ((_, has_links, far_ends, node), (address, _, _, other_node)) = (&facts[high], &facts[low]);
            let direct = far_ends.iter().filter(|end| Some(**end) == *address).count() as u8;
            let through_switch = || matches!(device.p2p_status(other, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok));
            let nvlinks = if direct == 0 && *has_links { through_switch().into() } else { direct };
            let pcie = match nvml.device_by_index(*index).and_then(|other| device.topology_common_ancestor(other)) {
                Ok(TopologyLevel::Internal) => 5,
                Ok(TopologyLevel::Single) => 4,
                Ok(TopologyLevel::Multiple) => 3,
                Ok(TopologyLevel::HostBridge) => 2,
                Ok(TopologyLevel::Node) => 1,
                Ok(TopologyLevel::System) | Err(_) => 0,
            };
            pairs.extend([nvlinks, pcie * 2 + u8::from(node.is_some() && node == other_node)]);
        }
        Links { gpus: cards.into_iter().map(|(uuid, ..)| uuid).collect(), pairs }
    }
}
