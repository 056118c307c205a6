//! Asks the driver through a helper process, which is the only process that loads NVML.
//!
//! So we can give up on a call that hangs. And the process that becomes the command is free of NVML's threads, its
//! memory and its slow teardown.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::nvml::{self, Session};
use super::{Detail, Inventory, Links, Reading, Source, Uuid, simulated, vendors};
use crate::sys::channel::Channel;
use crate::sys::fork::Helper;
use crate::{sys, text, units};

/// After a wait this long, the user gets a hint about persistence mode.
const SLOW_START: Duration = Duration::from_secs(2);

/// Called several times a second while the driver keeps its caller waiting. An error ends the wait.
pub type WhileWaiting<'a> = &'a mut dyn FnMut() -> Result<()>;

#[derive(Serialize, Deserialize)]
enum Question {
    Inventory,
    Links,
    Usage(Vec<Uuid>, Detail),
}

/// Why the driver gave no answer, as opposed to an error of the caller's own.
#[derive(Debug)]
pub struct DriverError(String);

impl std::fmt::Display for DriverError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for DriverError {}

pub struct Driver {
    source: Source,
    timeout: Duration,
    hint_if_slow: bool,
    helper: Option<Helper>,
    /// When the pending question was sent. None if no answer is pending.
    asked: Option<Instant>,
    /// The GPUs of the last inventory, in order. The GPUs' numbers hold only if a later helper finds the same.
    order: Option<Vec<Option<Uuid>>>,
}

impl Driver {
    pub fn new(source: Source, timeout: Duration, quiet: bool) -> Driver {
        Driver { source, timeout, hint_if_slow: !quiet, helper: None, asked: None, order: None }
    }

    pub fn be_quiet(&mut self) {
        self.hint_if_slow = false;
    }

    /// Finds the GPUs afresh.
    pub fn inventory(&mut self, while_waiting: WhileWaiting) -> Result<Inventory> {
        if let Source::Simulated(count) = self.source {
            return Ok(simulated::inventory(count));
        }
        let inventory: Inventory = self.ask(&Question::Inventory, while_waiting)?;
        self.order = Some(order_of(&inventory));
        Ok(inventory)
    }

    /// Reads what is on these GPUs now.
    pub fn read(&mut self, gpus: &[Uuid], detail: Detail, while_waiting: WhileWaiting) -> Result<Reading> {
        if self.source.is_simulated() {
            return Ok(simulated::reading(gpus.len()));
        }
        self.ask(&Question::Usage(gpus.to_vec(), detail), while_waiting)
    }

    /// Reads the links between the cards. None if that fails or is slow.
    ///
    /// With a faulty bridge this has taken a minute, and the links are not worth such a wait.
    pub fn links(&mut self) -> Option<Links> {
        let usual = std::mem::replace(&mut self.timeout, Duration::from_millis(1500));
        let links = self.ask(&Question::Links, &mut || Ok(())).ok();
        self.timeout = usual;
        links
    }

    /// Like `read`, but it never waits. None means no answer yet, and `pending_answer` says when to call again.
    pub fn poll_reading(&mut self, gpus: &[Uuid], detail: Detail) -> Option<Result<Reading>> {
        if self.source.is_simulated() {
            return Some(Ok(simulated::reading(gpus.len())));
        }
        self.poll(&Question::Usage(gpus.to_vec(), detail))
    }

    /// If an answer is pending: a descriptor that wakes poll when it comes, and the deadline for it.
    pub fn pending_answer(&self) -> Option<(BorrowedFd<'_>, Instant)> {
        Some((self.helper.as_ref()?.as_fd(), self.asked? + self.timeout))
    }

    /// Starts the helper if it is not running, so that the next reading is quick. It does not wait.
    pub fn start_helper(&mut self) -> Result<()> {
        // The helper sends nothing unless it is asked. So if its socket is readable now, it was killed.
        if self.asked.is_none() && self.helper.as_ref().is_some_and(|helper| helper.has_reply_by(Instant::now())) {
            self.helper = None;
        }
        if self.helper.is_none() && !self.source.is_simulated() {
            self.helper = Some(Helper::spawn(c"gpulock-driver", &[], |channel| serve(channel, self.order.as_deref()))?);
        }
        Ok(())
    }

    /// Ends the helper until it is next needed.
    pub fn stop_helper(&mut self) {
        self.helper = None;
        self.asked = None;
    }

    /// Sends the question, and waits for the answer.
    fn ask<T: DeserializeOwned>(&mut self, question: &Question, while_waiting: WhileWaiting) -> Result<T> {
        let start = Instant::now();
        loop {
            if let Some(answer) = self.poll(question) {
                return answer;
            }
            let pause = Instant::now() + Duration::from_millis(200);
            if self.pending_answer().is_some_and(|(fd, deadline)| sys::fd::wait(&[fd], Some(deadline.min(pause)))) {
                continue;
            }
            if start.elapsed() >= SLOW_START && self.hint_if_slow {
                self.hint_if_slow = false;
                text::say(
                    "the NVIDIA driver is slow to answer; persistence mode keeps it ready: sudo nvidia-smi -pm 1",
                );
            }
            while_waiting().inspect_err(|_| self.stop_helper())?;
        }
    }

    /// Sends the question unless it is pending already, and returns the answer if it has come. Does not wait.
    fn poll<T: DeserializeOwned>(&mut self, question: &Question) -> Option<Result<T>> {
        if self.asked.is_none() {
            if let Err(error) = self.start_helper() {
                return Some(Err(error));
            }
            self.helper.as_ref()?.channel.send(question);
        }
        let helper = self.helper.as_ref()?;
        let asked = *self.asked.get_or_insert_with(Instant::now);
        let answer = if helper.has_reply_by(Instant::now()) {
            let reply: Result<T, String> = helper.channel.receive().unwrap_or(Err("it crashed".to_owned()));
            reply.map_err(|why| explain_unusable(&why))
        } else if asked.elapsed() >= self.timeout {
            Err(format!(
                "the NVIDIA driver did not answer within {}\nSee whether `nvidia-smi` hangs too. If it is only slow, \
                 turn on persistence mode (`sudo nvidia-smi -pm 1`) or raise driver_timeout in the settings.",
                units::show_exact_duration(self.timeout)
            ))
        } else {
            return None;
        };
        self.asked = None;
        if answer.is_err() {
            self.stop_helper();
        }
        Some(answer.map_err(|why| anyhow!(DriverError(why))))
    }
}

fn explain_unusable(why: &str) -> String {
    const SIMULATE: &str = "To try gpulock without a GPU, add --simulate N.";
    if vendors::has_only_amd_cards() {
        return format!(
            "this host has AMD GPUs, which are not supported: gpulock works only with NVIDIA's\n{SIMULATE}"
        );
    }
    format!("cannot use the NVIDIA driver: {why}\nSee whether `nvidia-smi` works here. {SIMULATE}")
}

fn order_of(inventory: &Inventory) -> Vec<Option<Uuid>> {
    inventory.gpus.iter().map(|gpu| gpu.uuid.clone()).collect()
}

/// The helper's work. It starts NVML at once, and then answers one question at a time.
fn serve(channel: &Channel, order: Option<&[Option<Uuid>]>) {
    let nvml = nvml::start();
    let open = || nvml.as_ref().map_err(String::clone).and_then(Session::open);
    let mut session = open();
    let mut is_fresh = true;
    while let Some(question) = channel.receive() {
        match question {
            Question::Inventory => {
                if !is_fresh {
                    session = open();
                }
                channel.send(&session.as_ref().map(|session| &session.inventory));
            }
            Question::Links => channel.send(&nvml.as_ref().map(Links::ask)),
            Question::Usage(gpus, detail) => channel.send(&session.as_mut().map(|session| {
                let mut reading = session.read(&gpus, detail);
                reading.indices_are_stable &= order.is_none_or(|order| order == order_of(&session.inventory));
                reading
            })),
        }
        is_fresh = false;
    }
}
