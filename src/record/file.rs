//! A record as bytes. It has three lines: the progress, the spec and the environment.
//!
//! The first line fills one disk sector, and is overwritten in place. So a power cut leaves the old line or the new
//! one, and a job's end can be recorded on a disk that the job has filled. Its checksum shows a read that met a write.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{JobEnvironment, JobProgress, JobSpec};
use crate::text;
use crate::units::MIB;

const VERSION: u32 = 1;
const FIRST_LINE: usize = 512;
/// The first line ends with 16 hex digits and a line break.
const BEFORE_CHECKSUM: usize = FIRST_LINE - 17;
/// Linux allows a command and its variables 6 MiB, and JSON can take six bytes for one.
const LARGEST: u64 = 40 * MIB;
const DAMAGED: &str = "it is damaged";

#[derive(Serialize, Deserialize)]
struct ProgressLine {
    v: u32,
    progress: JobProgress,
}

#[derive(Serialize, Deserialize)]
struct SpecLine {
    job: JobSpec,
    /// The length of the third line. It shows that a record is cut short, even to a reader that skips that line.
    environment_bytes: u64,
}

/// The error for a record that a later release wrote.
#[derive(Debug)]
pub struct NewerFormat;

impl std::fmt::Display for NewerFormat {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a newer gpulock wrote it")
    }
}

impl std::error::Error for NewerFormat {}

pub fn encode(progress: &JobProgress, spec: &JobSpec, environment: &JobEnvironment) -> Result<String> {
    let environment = serde_json::to_string(environment)? + "\n";
    let spec = serde_json::to_string(&SpecLine { job: spec.clone(), environment_bytes: environment.len() as u64 })?;
    Ok(format!("{}{spec}\n{environment}", encode_progress(progress)?))
}

/// The first line. A long reason is shortened until it fits, and then a long list of GPUs.
fn encode_progress(progress: &JobProgress) -> io::Result<String> {
    let mut line = ProgressLine { v: VERSION, progress: progress.clone() };
    loop {
        let json = serde_json::to_string(&line)?;
        if json.len() <= BEFORE_CHECKSUM {
            let padded = json.clone() + &" ".repeat(BEFORE_CHECKSUM - json.len());
            return Ok(format!("{padded}{}", checksum(padded.as_bytes())));
        }
        let progress = &mut line.progress;
        let texts = [&mut progress.reason, &mut progress.gpus].into_iter().flatten();
        let longest = texts.max_by_key(|text| text.len()).filter(|text| text.chars().count() > 10);
        let longest = longest.ok_or(io::ErrorKind::FileTooLarge)?;
        *longest = text::shorten(longest, longest.chars().count() * 9 / 10);
    }
}

/// The end of a first line that starts with these bytes.
fn checksum(bytes: &[u8]) -> String {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    format!("{:016x}\n", hasher.finish())
}

/// Overwrites the progress. The caller must flush it, if a power cut may not undo that.
pub fn write_progress(file: &File, progress: &JobProgress) -> io::Result<()> {
    file.write_all_at(encode_progress(progress)?.as_bytes(), 0)
}

pub fn read_progress(file: &File) -> Result<JobProgress> {
    for _ in 0..3 {
        let mut line = [0; FIRST_LINE];
        let length = file.read_at(&mut line, 0)?;
        if version_in(&line[..length]).is_some_and(|version| version > VERSION) {
            bail!(NewerFormat);
        }
        let (json, sum) = line.split_at(BEFORE_CHECKSUM);
        if checksum(json).as_bytes() == sum {
            return Ok(serde_json::from_slice::<ProgressLine>(json).ok().context(DAMAGED)?.progress);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    bail!(DAMAGED)
}

/// Every version of the format starts with `{"v":N,`.
fn version_in(line: &[u8]) -> Option<u32> {
    let number = line.strip_prefix(br#"{"v":"#)?.split(|byte| *byte == b',').next()?;
    str::from_utf8(number).ok()?.parse().ok()
}

/// Reads the spec from a file that has just been opened, and is `length` bytes long. The reader is then at the
/// environment.
pub fn read_spec(file: &File, length: u64) -> Result<(JobSpec, impl Read)> {
    ensure!(length <= LARGEST, DAMAGED);
    let mut reader = BufReader::with_capacity(2048, file.take(length));
    let mut line = Vec::new();
    reader.skip_until(b'\n')?;
    reader.read_until(b'\n', &mut line)?;
    // The parser's own message is left out, because it may quote a secret.
    let spec: SpecLine = serde_json::from_slice(&line).ok().context(DAMAGED)?;
    ensure!(length.checked_sub(spec.environment_bytes) == Some((FIRST_LINE + line.len()) as u64), DAMAGED);
    Ok((spec.job, reader))
}

pub fn read_environment(file: &File, length: u64) -> Result<JobEnvironment> {
    let (_, reader) = read_spec(file, length)?;
    serde_json::from_reader(reader).ok().context(DAMAGED)
}
