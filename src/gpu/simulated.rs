//! Numbered GPUs with no driver behind them. They are always idle.

use super::{Gpu, Inventory, Reading, Usage, Uuid};
use crate::sys;

pub fn inventory(count: usize) -> Inventory {
    let gpu = |card| {
        // No real UUID spells "sim", so these never share a lockfile with a real card.
        let uuid = Some(Uuid(format!("GPU-{card:08x}-0000-0000-0000-000000000sim")));
        let name = Some("Simulated GPU".to_owned());
        Gpu { card, card_uuid: uuid.clone(), uuid, name, memory: Some(80 << 30), ..Gpu::default() }
    };
    Inventory { gpus: (0..count).map(gpu).collect(), indices_are_stable: true, driver: None }
}

pub fn reading(count: usize) -> Reading {
    let idle = Usage { memory: Some(0), utilization: Some(0), ..Usage::default() };
    Reading { usage: vec![Ok(idle); count], indices_are_stable: true, taken: sys::uptime() }
}
