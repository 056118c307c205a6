//! `gpulock history`.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::cli::{self, HistoryFormat};
use crate::config::Config;
use crate::history::History;
use crate::ledger::{Ledger, Reservation};
use crate::report::Screen;
use crate::report::history::{HistoryReport, LiveReservation, Query};
use crate::text;

pub fn history(config: &Config, args: &cli::HistoryArgs) -> Result<()> {
    let format = if args.json { HistoryFormat::Json } else { args.format };
    let from = args.since.unwrap_or(Timestamp::MIN);
    let until = args.until.unwrap_or(Timestamp::MAX);
    ensure!(
        from < until,
        "--since must be earlier than --until\nA date means the start of that day. For one day, give the next day as --until."
    );
    // The reservations only tell a running job from a job whose keeper was killed. So a broken lock folder is no error.
    let reservations =
        Ledger::open(config.lock_folder()).and_then(|ledger| ledger.settled_reservations()).unwrap_or_default();
    let query = Query { from, until, by: args.by, as_json: format == HistoryFormat::Json };
    let mut report = HistoryReport::new(query, reservations.iter().map(live).collect(), Timestamp::now());

    // How far back to read each user's files. A job that still runs may have its only line in an old file.
    let written_since = |owner: u32| {
        let starts = reservations.iter().map(live).filter(|live| live.owner == owner).map(|live| live.since);
        args.user.is_none_or(|user| user == owner).then(|| starts.fold(from, Timestamp::min))
    };
    let untrusted = History::new(config).scan(written_since, |owner, entry| report.add(owner, entry))?;
    if let Some(path) = untrusted.filter(|_| !config.flags.quiet) {
        text::say(&format!(
            "{} is left out, because other users can write to it\n\
             If its entries are true, its owner or root can bring them back with `chmod go-w`.",
            text::escape(&path.to_string_lossy())
        ));
    }

    let shown = match (format, args.by) {
        (HistoryFormat::Json, _) => return report.write_json(text::print),
        (HistoryFormat::Csv, _) => report.csv()?,
        (HistoryFormat::Table, Some(by)) => report.bars(by, &TimeZone::system(), Screen::of_stdout()),
        (HistoryFormat::Table, None) => report.list(&TimeZone::system(), Screen::of_stdout()),
    };
    text::print(&shown)?;
    Ok(())
}

fn live(reservation: &Reservation) -> LiveReservation {
    let since = reservation.label.as_ref().map_or(Timestamp::MIN, |label| label.since);
    LiveReservation { owner: reservation.holder.owner, id: reservation.holder.id, since }
}
