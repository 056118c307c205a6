//! The snapshot in Prometheus's text format, for node_exporter's textfile collector.

use std::collections::BTreeMap;

use super::snapshot::{GpuState, GpuStatus, ReservationState, ReservationStatus, Snapshot};
use crate::text;
use crate::units::MIB;

/// The labels, separated by commas, and the value.
type Sample = (String, f64);

pub fn render(snapshot: &Snapshot) -> String {
    [
        gauge("driver_up", "Whether the NVIDIA driver answered.", single(flag(snapshot.driver_error.is_none()))),
        gauge("gpu_info", "Always 1; the labels describe the GPU.", gpu_names(snapshot)),
        gauge("gpu_state", "1 for the state that the GPU is in, and 0 for the others.", gpu_states(snapshot)),
        gauge("gpu_memory_total_bytes", "The GPU's memory.", per_gpu(snapshot, |gpu| bytes(gpu.memory_total_mib))),
        gauge("gpu_memory_used_bytes", "The GPU's memory in use.", per_gpu(snapshot, |gpu| bytes(gpu.memory_used_mib))),
        gauge("gpu_utilization_ratio", "The GPU's load, from 0 to 1.", per_gpu(snapshot, load)),
        gauge(
            "gpu_outside_processes",
            "Processes on the GPU without a reservation of it.",
            per_gpu(snapshot, outsiders),
        ),
        gauge("reservations", "Reservations, nested ones included.", reservations_by_state(snapshot)),
        gauge(
            "reserved_gpus",
            "GPUs that a user has reserved; a share counts as its fraction.",
            per_user(snapshot, reserved_gpus),
        ),
        gauge(
            "idle_reserved_gpus",
            "Whole GPUs that a user has reserved, and that do no work.",
            per_user(snapshot, idle_gpus),
        ),
        gauge("queue_length", "Requests that are waiting.", single(snapshot.queue.len() as f64)),
        gauge("queue_longest_wait_seconds", "How long the oldest request has waited.", single(longest_wait(snapshot))),
        gauge("bookings", "Bookings and drains that have not ended.", bookings_by_kind(snapshot)),
        gauge("booked_gpus", "GPUs that are booked for a user now.", booked_gpus(snapshot)),
        gauge(
            "gpu_drained",
            "Whether the GPU is drained now, empty or not.",
            per_gpu(snapshot, |gpu| is_drained(snapshot, gpu)),
        ),
    ]
    .concat()
}

/// The lines of one metric. A metric with no samples has no lines.
fn gauge(name: &str, help: &str, samples: Vec<Sample>) -> String {
    if samples.is_empty() {
        return String::new();
    }
    let mut out = format!("# HELP gpulock_{name} {help}\n# TYPE gpulock_{name} gauge\n");
    for (labels, value) in samples {
        let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
        out += &format!("gpulock_{name}{labels} {value}\n");
    }
    out
}

fn single(value: f64) -> Vec<Sample> {
    vec![(String::new(), value)]
}

/// A sample for each GPU whose value is known.
fn per_gpu(snapshot: &Snapshot, value: impl Fn(&GpuStatus) -> Option<f64>) -> Vec<Sample> {
    snapshot.gpus.iter().filter_map(|gpu| Some((gpu_labels(gpu), value(gpu)?))).collect()
}

fn gpu_names(snapshot: &Snapshot) -> Vec<Sample> {
    let name = |gpu: &GpuStatus| label("name", gpu.name.as_deref().unwrap_or_default());
    snapshot.gpus.iter().map(|gpu| (format!("{},{}", gpu_labels(gpu), name(gpu)), 1.0)).collect()
}

fn gpu_states(snapshot: &Snapshot) -> Vec<Sample> {
    let mut samples = Vec::new();
    for gpu in &snapshot.gpus {
        for state in GpuState::ALL {
            samples.push((format!("{},{}", gpu_labels(gpu), label("state", state.into())), flag(gpu.state == state)));
        }
    }
    samples
}

fn load(gpu: &GpuStatus) -> Option<f64> {
    Some(f64::from(gpu.utilization?) / 100.0)
}

/// How many processes are outside use. None if any process is in doubt, or if the card does not answer.
fn outsiders(gpu: &GpuStatus) -> Option<f64> {
    let count: Option<u32> = gpu.processes.iter().map(|process| process.outside.map(u32::from)).sum();
    count.filter(|_| gpu.uuid.is_some()).map(f64::from)
}

fn reservations_by_state(snapshot: &Snapshot) -> Vec<Sample> {
    let count = |state| snapshot.reservations.iter().filter(|r| r.state == state).count() as f64;
    vec![
        (label("state", "running"), count(ReservationState::Running)),
        (label("state", "lingering"), count(ReservationState::Lingering)),
    ]
}

/// A sum for each user, over the reservations that have a value.
fn per_user(snapshot: &Snapshot, value: impl Fn(&ReservationStatus) -> Option<f64>) -> Vec<Sample> {
    sum_by_user(snapshot.reservations.iter().filter_map(|reservation| Some((&reservation.user, value(reservation)?))))
}

fn sum_by_user<'a>(values: impl Iterator<Item = (&'a String, f64)>) -> Vec<Sample> {
    let mut by_user = BTreeMap::new();
    for (user, value) in values {
        *by_user.entry(label("user", user)).or_default() += value;
    }
    by_user.into_iter().collect()
}

fn reserved_gpus(reservation: &ReservationStatus) -> Option<f64> {
    reservation.parent.is_none().then(|| reservation.gpus.len() as f64 * reservation.share.unwrap_or(1.0))
}

fn idle_gpus(reservation: &ReservationStatus) -> Option<f64> {
    reservation.used.is_some().then_some(reservation.idle_gpus.len() as f64)
}

fn longest_wait(snapshot: &Snapshot) -> f64 {
    let seconds = snapshot.queue.iter().map(|waiter| snapshot.now.duration_since(waiter.since).as_secs());
    seconds.max().unwrap_or(0).max(0) as f64
}

fn bookings_by_kind(snapshot: &Snapshot) -> Vec<Sample> {
    let drains = snapshot.bookings.iter().filter(|booking| booking.user.is_none()).count();
    vec![(label("kind", "booking"), (snapshot.bookings.len() - drains) as f64), (label("kind", "drain"), drains as f64)]
}

fn booked_gpus(snapshot: &Snapshot) -> Vec<Sample> {
    let begun = snapshot.bookings.iter().filter(|booking| booking.from <= snapshot.now);
    sum_by_user(begun.filter_map(|booking| Some((booking.user.as_ref()?, booking.gpus.len() as f64))))
}

fn is_drained(snapshot: &Snapshot, gpu: &GpuStatus) -> Option<f64> {
    let uuid = gpu.uuid.as_ref()?;
    Some(flag(
        snapshot.bookings.iter().any(|it| it.user.is_none() && it.from <= snapshot.now && it.gpus.contains(uuid)),
    ))
}

fn flag(is_set: bool) -> f64 {
    f64::from(u8::from(is_set))
}

fn bytes(mib: Option<u64>) -> Option<f64> {
    Some(mib? as f64 * MIB as f64)
}

fn gpu_labels(gpu: &GpuStatus) -> String {
    let uuid = gpu.uuid.as_ref().map(ToString::to_string).unwrap_or_default();
    format!("{},{}", label("gpu", &gpu.id), label("uuid", &uuid))
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", text::escape(value).replace('\\', r"\\").replace('"', "\\\""))
}
