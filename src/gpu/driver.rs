//! The driver at arm's length. NVML lives in a helper process, so a hang can be walked away from,
//! and its threads, memory and slow teardown never burden the process that becomes the command.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::nvml::{self, Session};
use super::{Detail, Inventory, Reading, Source, Uuid, simulated};
use crate::sys::fork::{Helper, Line};
use crate::text;

const SLOW_START: Duration = Duration::from_secs(2);

/// Called several times a second while the driver keeps its caller waiting. An error ends the wait.
pub type Meanwhile<'a> = &'a mut dyn FnMut() -> Result<()>;

#[derive(Serialize, Deserialize)]
enum Question {
    Inventory,
    Usage(Vec<Uuid>, Detail),
}

pub struct Driver {
    source: Source,
    timeout: Duration,
    hint_if_slow: bool,
    helper: Option<Helper>,
    /// What the first helper found.
    first: Option<Vec<Option<Uuid>>>,
    renumbered: bool,
}

impl Driver {
    pub fn new(source: Source, timeout: Duration, quiet: bool) -> Driver {
        Driver { source, timeout, hint_if_slow: !quiet, helper: None, first: None, renumbered: false }
    }

    pub fn hush(&mut self) {
        self.hint_if_slow = false;
    }

    /// Finds the GPUs afresh.
    pub fn inventory(&mut self, meanwhile: Meanwhile) -> Result<Inventory> {
        if let Source::Simulated(count) = self.source {
            return Ok(simulated::inventory(count));
        }
        match &self.helper {
            Some(helper) => helper.line.send(&Question::Inventory),
            None => self.helper = Some(Helper::spawn(c"gpulock-driver", &[], serve)?),
        }
        let inventory = self.answer::<Result<Inventory, String>>(meanwhile)?.map_err(|why| self.fail(&why))?;
        let order: Vec<_> = inventory.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
        self.renumbered = *self.first.get_or_insert_with(|| order.clone()) != order;
        Ok(inventory)
    }

    /// Starts the driver if it is resting, so that the next reading is quick.
    pub fn wake(&mut self, meanwhile: Meanwhile) -> Result<()> {
        if self.helper.is_none() && !self.source.is_simulated() {
            self.inventory(meanwhile)?;
        }
        Ok(())
    }

    /// Ends the helper until it is next needed.
    pub fn rest(&mut self) {
        self.helper = None;
    }

    pub fn read(&mut self, gpus: &[Uuid], detail: Detail, meanwhile: Meanwhile) -> Result<Reading> {
        // It says nothing unasked, so this means that it was killed.
        self.helper.take_if(|helper| helper.has_reply_by(Instant::now()));
        self.wake(meanwhile)?;
        let Some(helper) = &self.helper else { return Ok(simulated::reading(gpus.len())) };
        helper.line.send(&Question::Usage(gpus.to_vec(), detail));
        let reading: Reading = self.answer(meanwhile)?;
        Ok(Reading { indices_are_stable: reading.indices_are_stable && !self.renumbered, ..reading })
    }

    fn answer<T: DeserializeOwned>(&mut self, meanwhile: Meanwhile) -> Result<T> {
        let asked = Instant::now();
        let deadline = asked + self.timeout;
        let Some(helper) = self.helper.take() else { return Err(self.fail("it is not started")) };
        while !helper.has_reply_by(deadline.min(Instant::now() + Duration::from_millis(200))) {
            if Instant::now() >= deadline {
                let timeout = humantime::format_duration(self.timeout);
                return Err(anyhow!(
                    "the NVIDIA driver did not answer within {timeout}\nSee whether `nvidia-smi` hangs too. If it is only \
                     slow, turn on persistence mode (`sudo nvidia-smi -pm 1`) or raise driver_timeout in the settings."
                ));
            }
            if asked.elapsed() >= SLOW_START && std::mem::take(&mut self.hint_if_slow) {
                text::say(
                    "the NVIDIA driver is slow to answer; persistence mode keeps it ready: sudo nvidia-smi -pm 1",
                );
            }
            meanwhile()?;
        }
        let answer = helper.line.receive().ok_or_else(|| self.fail("it crashed"))?;
        self.helper = Some(helper);
        Ok(answer)
    }

    fn fail(&mut self, why: &str) -> anyhow::Error {
        self.rest();
        anyhow!(
            "cannot use the NVIDIA driver: {why}\nSee whether `nvidia-smi` works here. \
             To try gpulock without a GPU, add --simulate N."
        )
    }
}

fn serve(line: &Line) {
    let nvml = nvml::start();
    loop {
        let mut session = nvml.as_ref().map_err(String::clone).and_then(Session::open);
        line.send(&session.as_ref().map(|session| &session.inventory));
        loop {
            match (&mut session, line.receive()) {
                (Ok(session), Some(Question::Usage(gpus, detail))) => line.send(&session.read(&gpus, detail)),
                (Ok(_), Some(Question::Inventory)) => break,
                _ => return,
            }
        }
    }
}
