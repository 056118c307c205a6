//! `gpulock history`.

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::cli;
use crate::config::Config;
use crate::history::History;
use crate::ledger::Ledger;
use crate::report::Screen;
use crate::report::history::Report;
use crate::text;

pub fn history(config: &Config, args: &cli::History) -> Result<()> {
    // Only to tell a job that runs from one whose keeper was killed, so a broken lock folder is no obstacle.
    let live = Ledger::open(config).and_then(|ledger| ledger.settled_reservations()).unwrap_or_default();
    let live: Vec<_> = live.iter().map(|reservation| reservation.holder.id).collect();
    let entries = History::new(config).read()?;
    let report = Report::new(entries, &live, Timestamp::now(), args.since);
    let shown = match (args.json, args.by) {
        (true, by) => text::json(&report.json(by))?,
        (false, Some(by)) => report.bars(by, Screen::of_stdout()),
        (false, None) => report.list(&TimeZone::system(), Screen::of_stdout()),
    };
    text::print(&shown).map(drop)
}
