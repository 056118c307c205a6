//! The snapshot in Prometheus's text format, for node_exporter's textfile collector.

use std::collections::BTreeMap;

use super::snapshot::{GpuState, GpuStatus, ReservationState, Snapshot};
use crate::text;
use crate::units::MIB;

type Sample = (String, f64);

pub fn render(snapshot: &Snapshot) -> String {
    let gpu_labels = |gpu: &GpuStatus| {
        let uuid = gpu.uuid.as_ref().map(ToString::to_string).unwrap_or_default();
        format!("{},{}", label("gpu", &gpu.id), label("uuid", &uuid))
    };
    // A value that is unknown has no sample.
    let per_gpu = |value: &dyn Fn(&GpuStatus) -> Option<f64>| {
        snapshot.gpus.iter().filter_map(|gpu| Some((gpu_labels(gpu), value(gpu)?))).collect()
    };
    let single = |value: f64| vec![(String::new(), value)];
    let flag = |set: bool| f64::from(u8::from(set));
    let bytes = |mib: Option<u64>| Some(mib? as f64 * MIB as f64);

    let states = snapshot.gpus.iter().flat_map(|gpu| {
        GpuState::ALL
            .map(|state| (format!("{},{}", gpu_labels(gpu), label("state", state.into())), flag(gpu.state == state)))
    });
    let names = snapshot
        .gpus
        .iter()
        .map(|gpu| (format!("{},{}", gpu_labels(gpu), label("name", gpu.name.as_deref().unwrap_or_default())), 1.0));
    let outsiders = |gpu: &GpuStatus| {
        let each = gpu.processes.iter().map(|process| process.outside.map(u32::from));
        Some(each.sum::<Option<u32>>().filter(|_| gpu.uuid.is_some())?.into())
    };
    let in_state =
        |state, name| (label("state", name), snapshot.reservations.iter().filter(|r| r.state == state).count() as f64);
    let mut by_user = BTreeMap::new();
    for reservation in snapshot.reservations.iter().filter(|reservation| reservation.parent.is_none()) {
        *by_user.entry(label("user", &reservation.user)).or_default() +=
            reservation.gpus.len() as f64 * reservation.share.unwrap_or(1.0);
    }
    let waits = snapshot.queue.iter().map(|waiter| snapshot.now.duration_since(waiter.since).as_secs());

    let gauges: [(&str, &str, Vec<Sample>); 11] = [
        ("driver_up", "Whether the NVIDIA driver answered.", single(flag(snapshot.driver_error.is_none()))),
        ("gpu_info", "Always 1; the labels describe the GPU.", names.collect()),
        ("gpu_state", "1 for the state that the GPU is in, and 0 for the others.", states.collect()),
        ("gpu_memory_total_bytes", "The GPU's memory.", per_gpu(&|gpu| bytes(gpu.memory_total_mib))),
        ("gpu_memory_used_bytes", "The GPU's memory in use.", per_gpu(&|gpu| bytes(gpu.memory_used_mib))),
        (
            "gpu_utilization_ratio",
            "The GPU's load, from 0 to 1.",
            per_gpu(&|gpu| Some(f64::from(gpu.utilization?) / 100.0)),
        ),
        ("gpu_outside_processes", "Processes on the GPU without a reservation of it.", per_gpu(&outsiders)),
        (
            "reservations",
            "Reservations, nested ones included.",
            vec![in_state(ReservationState::Running, "running"), in_state(ReservationState::Lingering, "lingering")],
        ),
        (
            "reserved_gpus",
            "GPUs that a user has reserved; a share counts as its fraction.",
            by_user.into_iter().collect(),
        ),
        ("queue_length", "Requests that are waiting.", single(snapshot.queue.len() as f64)),
        (
            "queue_longest_wait_seconds",
            "How long the oldest request has waited.",
            single(waits.max().unwrap_or(0).max(0) as f64),
        ),
    ];
    let mut out = String::new();
    for (name, help, samples) in gauges.iter().filter(|(_, _, samples)| !samples.is_empty()) {
        out += &format!("# HELP gpulock_{name} {help}\n# TYPE gpulock_{name} gauge\n");
        for (labels, value) in samples {
            let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
            out += &format!("gpulock_{name}{labels} {value}\n");
        }
    }
    out
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", text::escape(value).replace('\\', r"\\").replace('"', "\\\""))
}
