//! The options that make up a request. The doc comments here are the options' help.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

use crate::exit;
use crate::gpu::{self, Selector};
use crate::reserve::{Count, OutsideUse, Request, TouchMode};
use crate::text::LONGEST_NOTE;
use crate::units::{self, Share};

#[derive(Args)]
#[command(next_help_heading = "Request")]
pub struct RequestArgs {
    /// How many GPUs: a number, or all [default: 1]
    ///
    /// A job gets all of them at once, and the set that is best connected.
    #[arg(short, long, value_name = "N|all", value_parser = parse_count, allow_negative_numbers = true)]
    gpus: Option<Count>,

    /// These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them
    ///
    /// The ids are those that status shows. They must be within CUDA_VISIBLE_DEVICES, if that is set.
    #[arg(short, long, value_name = "LIST", value_parser = Devices::parse)]
    devices: Option<Devices>,

    /// Only GPUs whose name contains TEXT, in any case
    #[arg(long, value_name = "TEXT")]
    model: Option<String>,

    /// Only GPUs with this much memory in total, free or not (40G); see --free-memory
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    min_memory: Option<u64>,

    /// Part of each GPU: 0.25, 1/3, 25% or 10G
    #[arg(short, long, value_name = "AMOUNT", value_parser = Share::parse, allow_negative_numbers = true)]
    share: Option<Share>,

    /// A share of this size on any GPU that has so much free, even beside use outside gpulock (20G)
    #[arg(long, value_name = "SIZE", value_parser = parse_free_memory, conflicts_with = "share", allow_hyphen_values = true)]
    free_memory: Option<Share>,

    /// Exit 75 rather than wait
    #[arg(long, overrides_with = "timeout")]
    nonblock: bool,

    /// Exit 75 after waiting this long (90, 10m, 1h30m)
    #[arg(short = 'w', long, value_name = "DUR", value_parser = units::duration, allow_negative_numbers = true)]
    timeout: Option<Duration>,

    /// Exit with this status in place of 75
    #[arg(short = 'E', long, value_name = "N", value_parser = |text: &str| text.trim().parse::<u8>().context("give a status from 0 to 255"))]
    conflict_exit_code: Option<u8>,

    /// Higher is served first; may be negative
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true,
          value_parser = |text: &str| text.trim().parse::<i32>().context("give a whole number, like 5 or -1"))]
    priority: i32,

    /// Go before your other waiting jobs of this priority; it costs other users no turn
    #[arg(long)]
    next: bool,

    /// Go last, use any idle GPU, and be ended as soon as that lets another job start
    #[arg(long)]
    preemptible: bool,

    /// End the job, or the hold, after this long; a short job may then start sooner
    ///
    /// The time counts from the grant. The job gets SIGTERM, and SIGKILL after the host's grace (30 s).
    /// A hold's process is not ended.
    #[arg(long, value_name = "DUR", value_parser = units::limit, allow_negative_numbers = true)]
    time_limit: Option<Duration>,

    /// Once its GPUs have done no work for this long, be ended as soon as that lets another job start
    ///
    /// The host's reclaim_after applies if it is shorter. A hold ends only while none of its processes is on the GPUs.
    /// Shares, nested runs, MIG slices and simulated GPUs are not measured, and so are never reclaimed.
    #[arg(long, value_name = "DUR", value_parser = units::limit, allow_negative_numbers = true)]
    reclaim_after: Option<Duration>,

    /// Take a GPU despite use outside gpulock, the emptiest first
    #[arg(long)]
    ignore_busy: bool,

    /// Open a tiny CUDA context, so that nvidia-smi shows the GPU taken
    ///
    /// With keep, the context lasts as long as the reservation. With once, it is closed before the command starts.
    #[arg(long, value_name = "HOW", num_args = 0..=1, require_equals = true, default_missing_value = "keep", ignore_case = true)]
    touch: Option<TouchArg>,

    /// Put UUIDs in CUDA_VISIBLE_DEVICES
    #[arg(long)]
    uuid: bool,

    /// A few words for status and history
    #[arg(long, value_name = "TEXT", value_parser = OsStringValueParser::new().try_map(parse_note), allow_hyphen_values = true)]
    note: Option<String>,
}

impl From<&RequestArgs> for Request {
    fn from(args: &RequestArgs) -> Request {
        Request {
            count: Devices::count(args.devices.as_ref(), args.gpus),
            devices: Devices::list(args.devices.as_ref()),
            model: args.model.clone(),
            min_memory: args.min_memory,
            share: args.share.or(args.free_memory),
            timeout: if args.nonblock { Some(Duration::ZERO) } else { args.timeout },
            refusal_status: args.conflict_exit_code.unwrap_or(exit::NO_GPU),
            priority: args.priority,
            is_next: args.next,
            is_preemptible: args.preemptible,
            time_limit: args.time_limit,
            reclaim_after: args.reclaim_after,
            outside_use: if args.free_memory.is_some() {
                OutsideUse::Fitted
            } else if args.ignore_busy {
                OutsideUse::Ignored
            } else {
                OutsideUse::Avoided
            },
            touch: args.touch.map(|how| if how == TouchArg::Keep { TouchMode::Keep } else { TouchMode::Once }),
            as_uuids: args.uuid,
            note: args.note.clone(),
        }
    }
}

fn parse_free_memory(text: &str) -> Result<Share> {
    let bytes = units::size(text)?;
    ensure!(bytes > 0, "must be more than 0; write a size like 500M or 20G");
    Ok(Share::Bytes(bytes))
}

pub(super) fn parse_note(text: OsString) -> Result<String> {
    let note = text.to_string_lossy().into_owned();
    ensure!(note.len() <= LONGEST_NOTE, "it is {} bytes long, and the most is {LONGEST_NOTE}; shorten it", note.len());
    Ok(note)
}

pub(super) fn parse_count(text: &str) -> Result<Count> {
    if text.trim().eq_ignore_ascii_case("all") {
        return Ok(Count::All);
    }
    let count = text.trim().parse().ok().context("give a number of GPUs, or all; to name GPUs, use --devices")?;
    ensure!(count <= gpu::MAX_GPUS, "the most is {}", gpu::MAX_GPUS);
    Ok(Count::Exactly(count))
}

/// The value of `--devices`. clap would take a bare `Vec` for an option that is given several times.
#[derive(Clone)]
pub(super) struct Devices(Vec<Selector>);

impl Devices {
    pub fn parse(text: &str) -> Result<Devices> {
        Selector::parse_list(text).map(Devices)
    }

    pub fn list(devices: Option<&Devices>) -> Vec<Selector> {
        devices.map(|devices| devices.0.clone()).unwrap_or_default()
    }

    /// How many GPUs `--devices` and `--gpus` ask for together.
    pub fn count(devices: Option<&Devices>, gpus: Option<Count>) -> Count {
        gpus.unwrap_or(if devices.is_some() { Count::EachListed } else { Count::default() })
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum TouchArg {
    Keep,
    Once,
}
