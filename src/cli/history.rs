//! The options of `history`. The doc comments here are the options' help.

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::report::history::Grouping;
use crate::{sys, units};

#[derive(Args)]
pub struct HistoryArgs {
    /// Only from this long ago (2h, 7d), or from this date (2026-03-01)
    ///
    /// A date is in local time, and means the start of that day. A time may follow it: "2026-03-01 14:30".
    #[arg(long, value_name = "DUR|DATE", value_parser = parse_time, allow_negative_numbers = true)]
    pub since: Option<Timestamp>,

    /// Only until this long ago, or until the start of this date
    #[arg(long, value_name = "DUR|DATE", value_parser = parse_time, allow_negative_numbers = true)]
    pub until: Option<Timestamp>,

    /// Only this user's jobs
    #[arg(long, value_name = "NAME|UID", value_parser = parse_uid)]
    pub user: Option<u32>,

    /// Sum the GPU-hours and the idle ones, and name the jobs that wasted most
    #[arg(long, ignore_case = true)]
    pub by: Option<Grouping>,

    /// What to print
    #[arg(long, default_value = "table", ignore_case = true, overrides_with = "json")]
    pub format: HistoryFormat,

    /// The same as --format json
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum HistoryFormat {
    Table,
    Json,
    Csv,
}

fn parse_time(text: &str) -> Result<Timestamp> {
    let text = text.trim();
    let ago = || Timestamp::now().checked_sub(units::duration(text).ok()?).ok();
    let local = || TimeZone::system().to_timestamp(text.parse::<DateTime>().ok()?).ok();
    ago()
        .or_else(|| text.parse().ok())
        .or_else(local)
        .context("not a duration up to 3650d, nor a date that exists; write one like 2h, 7d or 2026-03-01")
}

fn parse_uid(text: &str) -> Result<u32> {
    sys::uid_of(text.trim())
        .context("this host has no such user; give a login name, or the uid of an account that is gone")
}
