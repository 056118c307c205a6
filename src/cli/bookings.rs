//! The options of `book` and `drain`. The doc comments here are the options' help.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use jiff::Timestamp;

use super::request::{Devices, parse_count, parse_note};
use super::when;
use crate::gpu::Selector;
use crate::reserve::{Count, Request};
use crate::units;

#[derive(Args)]
pub struct BookArgs {
    /// How many GPUs: a number, or all [default: 1]
    #[arg(short, long, value_name = "N|all", value_parser = parse_count_to_book, allow_negative_numbers = true)]
    gpus: Option<Count>,

    /// These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them
    #[arg(short, long, value_name = "LIST", value_parser = Devices::parse)]
    devices: Option<Devices>,

    /// Only GPUs whose name contains TEXT, in any case
    #[arg(long, value_name = "TEXT")]
    model: Option<String>,

    /// How long the booking lasts (90m, 2h)
    #[arg(long = "for", value_name = "DUR", value_parser = parse_length, allow_hyphen_values = true)]
    pub length: Duration,

    #[command(flatten)]
    pub common: SetAsideArgs,
}

#[derive(Args)]
pub struct DrainArgs {
    /// Only these GPUs (0,2 or 0-3 or UUIDs) [default: every GPU]
    #[arg(short, long, value_name = "LIST", value_parser = Devices::parse)]
    devices: Option<Devices>,

    /// How long the drain lasts (90m, 2h) [default: until it is cancelled]
    #[arg(long = "for", value_name = "DUR", value_parser = parse_length, allow_hyphen_values = true)]
    pub length: Option<Duration>,

    /// Return only once the drain has begun and its GPUs are empty
    ///
    /// Outside use and plain flock(1) count too. It exits 75 if the drain ends or is cancelled first. Ctrl-C leaves the
    /// drain in place.
    #[arg(long)]
    pub wait: bool,

    #[command(flatten)]
    pub common: SetAsideArgs,
}

#[derive(Args)]
pub struct SetAsideArgs {
    /// When it begins: 2h from now, 14:00, or "2026-03-06 14:00" [default: now]
    ///
    /// A time is local, and with no date it is the next such time. An offset may follow a date and time, as in
    /// "2026-10-25 02:30+02:00".
    #[arg(long, value_name = "WHEN", value_parser = when::parse, allow_hyphen_values = true)]
    pub from: Option<Timestamp>,

    /// A few words for status, and for those who must wait
    #[arg(long, value_name = "TEXT", value_parser = OsStringValueParser::new().try_map(parse_note), allow_hyphen_values = true)]
    pub note: Option<String>,
}

impl BookArgs {
    /// The GPUs that are wanted, as a job would ask for them.
    pub fn request(&self) -> Request {
        Request {
            count: Devices::count(self.devices.as_ref(), self.gpus),
            devices: Devices::list(self.devices.as_ref()),
            model: self.model.clone(),
            ..Request::default()
        }
    }
}

impl DrainArgs {
    /// Empty for every GPU.
    pub fn devices(&self) -> Vec<Selector> {
        Devices::list(self.devices.as_ref())
    }
}

fn parse_count_to_book(text: &str) -> Result<Count> {
    let count = parse_count(text)?;
    ensure!(count != Count::Exactly(0), "book 1 GPU or more");
    Ok(count)
}

fn parse_length(text: &str) -> Result<Duration> {
    ensure!(!text.trim().starts_with('-'), "it would end before it begins; write a length like 90m or 2h");
    units::limit(text)
}
