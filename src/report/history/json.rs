//! The history as JSON.
//!
//! The JSON lists every job, even with `--by`. The jobs must be sorted, so a long list is kept in a temporary file.

use std::io::{self, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};
use jiff::Timestamp;
use tempfile::SpooledTempFile;

use super::{HistoryReport, ReportedJob};
use crate::ledger::Id;
use crate::text;

const KEPT_IN_MEMORY: usize = 32 << 20;
const PRINTED_AT_ONCE: usize = 64 << 10;
const NO_ROOM: &str = "set TMPDIR to a folder with room, or ask for a shorter period: cannot use a temporary file";

/// The jobs' JSON texts, until they are printed.
pub struct Spool {
    file: SpooledTempFile,
    length: u64,
    jobs: Vec<SpooledJob>,
}

/// Where one job's text is in the file. The fields are in the order to sort by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SpooledJob {
    started: Timestamp,
    id: Id,
    offset: u64,
    length: u64,
}

impl Spool {
    pub(super) fn new() -> Spool {
        Spool { file: SpooledTempFile::new(KEPT_IN_MEMORY), length: 0, jobs: Vec::new() }
    }

    pub(super) fn push(&mut self, job: &ReportedJob) -> Result<()> {
        let line = text::json(job)?;
        let object = line.trim_end();
        self.file.write_all(object.as_bytes()).context(NO_ROOM)?;
        let length = object.len() as u64;
        self.jobs.push(SpooledJob { started: job.started, id: job.id, offset: self.length, length });
        self.length += length;
        Ok(())
    }
}

impl HistoryReport {
    /// Prints the report in pieces. `print` returns false once the reader has gone.
    pub fn write_json(mut self, mut print: impl FnMut(&str) -> Result<bool>) -> Result<()> {
        let Spool { file, jobs, .. } = &mut self.spool;
        jobs.sort_unstable();
        let mut out = String::from(r#"{"version":1,"entries":["#);
        for (at, job) in jobs.iter().enumerate() {
            if at > 0 {
                out.push(',');
            }
            file.seek(SeekFrom::Start(job.offset)).context(NO_ROOM)?;
            out += &io::read_to_string(Read::take(&mut *file, job.length)).context(NO_ROOM)?;
            if out.len() > PRINTED_AT_ONCE && !print(&std::mem::take(&mut out))? {
                return Ok(());
            }
        }
        out.push(']');
        if let Some(by) = self.query.by {
            out += &format!(r#","totals":{}"#, text::json(&self.totals(by))?.trim_end());
        }
        print(&(out + "}\n"))?;
        Ok(())
    }
}
