//! A reservation's measured use, as the tables show it.

use super::grid::{Cell, Ink};
use crate::gpu::MeasuredUse;
use crate::text;

/// With less utilisation than this, in percent, a GPU has hardly been used.
const HARDLY_USED: f64 = 1.0;

/// The cells for the columns USE and PEAK. They are empty for a job that was not measured.
pub fn cells(used: Option<&[MeasuredUse]>) -> [Cell; 2] {
    let Some(used) = used else { return Default::default() };
    let percents = || used.iter().filter_map(|gpu| gpu.utilization);
    let range = percents().reduce(f64::min).zip(percents().reduce(f64::max)).map(|(least, most)| {
        let (least, most) = (show_percent(least), show_percent(most));
        if least == most { format!("{most}%") } else { format!("{least}-{most}%") }
    });
    [Cell::known(range), Cell::known(used.iter().filter_map(|gpu| gpu.peak_memory_mib).max().map(show_memory))]
}

/// Says so if a job has worked on only some of its GPUs.
pub fn unused_remark(used: Option<&[MeasuredUse]>) -> Option<Cell> {
    let used = used?;
    let worked_on = used.iter().filter(|gpu| gpu.utilization.is_none_or(|percent| percent >= HARDLY_USED)).count();
    let remark = format!("(used {worked_on} of {})", text::count(used.len(), "GPU"));
    (1..used.len()).contains(&worked_on).then(|| Cell::new(remark).ink(Ink::Yellow))
}

/// All the figures of one GPU, on a line.
pub fn describe(gpu: &MeasuredUse) -> String {
    format!(
        "{}%, peak {}, idle {}",
        gpu.utilization.map_or("?".to_owned(), show_percent),
        gpu.peak_memory_mib.map_or("?".to_owned(), show_memory),
        crate::units::show_duration(std::time::Duration::from_secs(gpu.idle_seconds as u64)),
    )
}

/// Only a GPU that has done nothing shows 0.
fn show_percent(percent: f64) -> String {
    if percent > 0.0 && percent < 1.0 { format!("{percent:.1}") } else { format!("{percent:.0}") }
}

/// Rounded up, and in a form that `--share` takes.
fn show_memory(mib: u64) -> String {
    if mib < 1024 { format!("{mib}MiB") } else { format!("{:.1}GiB", (mib as f64 / 102.4).ceil() / 10.0) }
}

#[cfg(test)]
mod tests {
    use super::show_memory;
    use crate::units::{self, MIB};

    #[test]
    fn a_peak_can_be_typed_as_a_share_that_holds_it() {
        for mib in [1, 1023, 1024, 1025, 20000, 81559] {
            let share = units::size(&show_memory(mib)).unwrap();
            assert!((mib * MIB..(mib + 103) * MIB).contains(&share), "{mib}");
        }
    }
}
