//! Finds which vendors' cards a host has, without NVIDIA's driver.

use std::fs;
use std::path::Path;

// PCI vendor ids.
const NVIDIA: &str = "0x10de";
const AMD: &str = "0x1002";
/// The PCI classes of display controllers, and of accelerators that have no display.
const CARD_CLASSES: [&str; 2] = ["0x03", "0x12"];

pub(super) fn has_only_amd_cards() -> bool {
    let devices = fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten();
    let field = |device: &fs::DirEntry, name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
    let cards = devices.filter(|device| CARD_CLASSES.iter().any(|class| field(device, "class").starts_with(class)));
    let vendors: Vec<_> = cards.map(|card| field(&card, "vendor")).collect();
    // A container may show only the device node.
    let has = |vendor: &str, node: &str| vendors.iter().any(|found| found.trim() == vendor) || Path::new(node).exists();
    has(AMD, "/dev/kfd") && !has(NVIDIA, "/dev/nvidiactl")
}
