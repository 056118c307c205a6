//! What a job asks for. The doc comments here are the options' help.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};

use crate::gpu::{self, Selector};
use crate::units::{self, Share};

const LONGEST_NOTE: usize = 500;

#[derive(Args)]
#[command(next_help_heading = "Request")]
pub struct Request {
    /// How many GPUs: a number, or all [default: 1]
    #[arg(short, long, value_name = "N|all", value_parser = Count::parse, allow_negative_numbers = true)]
    pub gpus: Option<Count>,

    /// These GPUs (0,2 or 0-3 or UUIDs); with --gpus, that many of them
    #[arg(short, long, value_name = "LIST", value_parser = |text: &str| Selector::parse_list(text).map(Devices))]
    pub devices: Option<Devices>,

    /// Only GPUs whose name contains TEXT, in any case
    #[arg(long, value_name = "TEXT")]
    pub model: Option<String>,

    /// Only GPUs with at least this much memory in total (40G)
    #[arg(long, value_name = "SIZE", value_parser = units::size)]
    pub min_memory: Option<u64>,

    /// Part of each GPU: 0.25, 1/3, 25% or 10G
    #[arg(short, long, value_name = "AMOUNT", value_parser = Share::parse, allow_negative_numbers = true)]
    pub share: Option<Share>,

    /// Exit 75 rather than wait
    #[arg(long, overrides_with = "timeout")]
    pub nonblock: bool,

    /// Exit 75 after waiting this long (90, 10m, 1h30m)
    #[arg(short = 'w', long, value_name = "DUR", value_parser = units::duration, allow_negative_numbers = true)]
    pub timeout: Option<Duration>,

    /// Exit with this status in place of 75
    #[arg(short = 'E', long, value_name = "N", value_parser = |text: &str| text.trim().parse::<u8>().context("give a status from 0 to 255"))]
    pub conflict_exit_code: Option<u8>,

    /// Higher is served first; may be negative
    #[arg(long, value_name = "N", default_value = "0", allow_negative_numbers = true,
          value_parser = |text: &str| text.trim().parse::<i32>().context("give a whole number, like 5 or -1"))]
    pub priority: i32,

    /// End the job, or the hold, after this long
    #[arg(long, value_name = "DUR", value_parser = units::limit, allow_negative_numbers = true)]
    pub time_limit: Option<Duration>,

    /// Take a GPU despite use outside gpulock
    #[arg(long)]
    pub ignore_busy: bool,

    /// Open a tiny CUDA context, so that nvidia-smi shows the GPU taken
    #[arg(long, value_name = "HOW", num_args = 0..=1, require_equals = true, default_missing_value = "keep", ignore_case = true)]
    pub touch: Option<TouchMode>,

    /// Put UUIDs in CUDA_VISIBLE_DEVICES
    #[arg(long)]
    pub uuid: bool,

    /// A few words for status and history
    #[arg(long, value_name = "TEXT", value_parser = Note, allow_hyphen_values = true)]
    pub note: Option<String>,
}

impl Request {
    /// None is for ever.
    pub fn patience(&self) -> Option<Duration> {
        if self.nonblock { Some(Duration::ZERO) } else { self.timeout }
    }

    pub fn wants_no_gpu(&self) -> bool {
        self.gpus == Some(Count::Exactly(0))
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Count {
    Exactly(usize),
    All,
}

impl Count {
    fn parse(text: &str) -> Result<Count> {
        if text.trim().eq_ignore_ascii_case("all") {
            return Ok(Count::All);
        }
        let count = text.trim().parse().ok().context("give a number of GPUs, or all; to name GPUs, use --devices")?;
        ensure!(count <= gpu::MAX_GPUS, "the most is {}", gpu::MAX_GPUS);
        Ok(Count::Exactly(count))
    }
}

#[derive(Clone)]
pub struct Devices(pub Vec<Selector>);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TouchMode {
    Keep,
    Once,
}

/// Refuses a long note without repeating it, as clap's own message would.
#[derive(Clone)]
struct Note;

impl clap::builder::TypedValueParser for Note {
    type Value = String;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        note: &std::ffi::OsStr,
    ) -> Result<String, clap::Error> {
        let note = note.to_string_lossy().into_owned();
        if note.len() > LONGEST_NOTE {
            let message = format!("--note is {} bytes long, and the most is {LONGEST_NOTE}; shorten it", note.len());
            return Err(clap::Error::raw(clap::error::ErrorKind::ValueValidation, message));
        }
        Ok(note)
    }
}
