//! What `book` and `drain` both need: what is on a GPU, and the words for it.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::booking::Booking;
use crate::config::Config;
use crate::gpu::{Detail, Driver, Gpu, GpuProcess, Uuid};
use crate::ledger::{Ledger, Reservation};
use crate::sys::{self, procfs};
use crate::{text, units};

/// Why each of these GPUs is in use with no reservation. The processes of the user `excused` do not count.
pub fn outside_use(
    config: &Config,
    ledger: &Ledger,
    driver: &mut Driver,
    gpus: &[Uuid],
    excused: Option<u32>,
) -> Result<BTreeMap<Uuid, String>> {
    let is_excused = |client: &GpuProcess| excused.is_some() && procfs::owner(client.pid) == excused;
    let mut found = plain_flocks(ledger, gpus);
    for (gpu, usage) in gpus.iter().zip(driver.read(gpus, Detail::Busy, &mut || Ok(()))?.usage) {
        let why = usage.ok().and_then(|usage| config.busy.reason(&usage, is_excused));
        found.extend(why.map(|why| (gpu.clone(), format!("busy, {why}"))));
    }
    Ok(found)
}

/// Those of the GPUs that are locked, each with by whom. None of them may have a reservation.
pub fn plain_flocks(ledger: &Ledger, gpus: &[Uuid]) -> BTreeMap<Uuid, String> {
    let describe = |pid: Option<i32>| format!("locked by {}", procfs::describe_if_known(pid));
    ledger.locked_gpus(&gpus.iter().collect::<Vec<_>>()).into_iter().map(|(gpu, pid)| (gpu, describe(pid))).collect()
}

/// Such as `job 5f3a… of alice (python), which has no time limit`.
pub fn describe_job(job: &Reservation) -> String {
    let command = job.label.as_ref().map(|label| format!(" ({})", text::fit_name(&text::escape(&label.job.command))));
    let end = match job.time_left() {
        Some(left) => format!("may run for another {}", units::show_duration(left)),
        None => "has no time limit".to_owned(),
    };
    let user = sys::user_name(job.holder.owner);
    format!("job {} of {user}{}, which {end}", job.holder.id, command.unwrap_or_default())
}

/// Such as `GPU 0,1 from 2026-03-06 14:00 CET until 2026-03-06 15:00 CET (in 2h00m, for 1h00m)`.
///
/// The durations show at once that `--from 14` or `--for 2` was taken as seconds.
pub fn describe_booking(booking: &Booking, all: &[Gpu]) -> String {
    let covered = all.iter().filter(|gpu| gpu.uuid.as_ref().is_some_and(|uuid| booking.covers(uuid)));
    let ids = text::join(covered.map(Gpu::id), ",");
    let gpus = if booking.takes_whole_host { "every GPU".to_owned() } else { format!("GPU {ids}") };
    // Rounded, so that `--from 2h` is not shown as 1h59m.
    let delay = booking.begins_in(Timestamp::now()) + Duration::from_millis(500);
    let start = if delay.as_secs() == 0 { "now".to_owned() } else { format!("in {}", units::show_duration(delay)) };
    let length = booking.ends_in(booking.from).map(|length| format!(", for {}", units::show_duration(length)));
    format!("{gpus} {} ({start}{})", describe_times(booking), length.unwrap_or_default())
}

pub fn describe_times(booking: &Booking) -> String {
    let show = |time: Timestamp| time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M %Z").to_string();
    format!("from {} until {}", show(booking.from), booking.until.map_or("it is cancelled".to_owned(), show))
}
