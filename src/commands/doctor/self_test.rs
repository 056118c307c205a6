//! `gpulock doctor --test`: CUDA itself confirms that a reservation leads to the right card, and frees it again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::test_job::{self, Message, TestJob};
use super::{Finding, Findings};
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::gpu::cuda::CudaError;
use crate::gpu::{Detail, Driver, Gpu, Inventory, Uuid, mask};
use crate::ledger::Id;
use crate::report::Snapshot;
use crate::report::snapshot::{self, GpuState};
use crate::sys::{self, procfs};
use crate::text;

/// How long a card gets to show as free.
const FREE_TIMEOUT: Duration = Duration::from_secs(5);

pub fn versions() -> Result<Finding> {
    let system = nix::sys::utsname::uname()?;
    let kernel = system.release().display();
    let machine = system.machine().display();
    Ok(Finding::Ok(format!("gpulock {}, Linux {kernel} on {machine}", env!("CARGO_PKG_VERSION"))))
}

pub fn run(config: &Config, inventory: &Inventory, findings: &mut Findings) -> Result<()> {
    let all = &inventory.gpus;
    let pool = match mask::inherited() {
        Some(mask) => mask::visible(&mask, all)?,
        None => all.iter().collect(),
    };
    let mut driver = config.driver();
    let mut tried = 0;
    for gpu in all {
        let topic = format!("GPU {}", gpu.id());
        let Some(uuid) = gpu.usable().filter(|_| pool.contains(&gpu)) else {
            let why = gpu.fault.clone().unwrap_or_else(|| format!("it is not in {}", mask::NAME));
            findings.add(&topic, Finding::Skip(why))?;
            continue;
        };
        let mut test =
            GpuTest { config, all, gpu, uuid, driver: &mut driver, findings, topic, step_began: Instant::now() };
        match test.run() {
            Ok(was_tried) => tried += usize::from(was_tried),
            Err(error) => test.findings.add(&test.topic, Err(error))?,
        }
    }
    if findings.has_failure {
        return Ok(());
    }
    if tried == 0 {
        bail!(Stop::With(exit::NO_GPU, "no GPU was free, so none was tested\nTry again later.".to_owned()));
    }
    findings.add("test", Finding::Ok(format!("passed on {tried} of {}", text::count(all.len(), "GPU"))))
}

/// The test of one GPU.
struct GpuTest<'a> {
    config: &'a Config,
    all: &'a [Gpu],
    gpu: &'a Gpu,
    uuid: &'a Uuid,
    driver: &'a mut Driver,
    findings: &'a mut Findings,
    topic: String,
    step_began: Instant,
}

impl GpuTest<'_> {
    /// Runs every step. Returns false if the GPU was not free, and so was not tested.
    fn run(&mut self) -> Result<bool> {
        let row = self.read_status()?.0;
        // Root can test a new driver before the drain ends.
        if row.state != GpuState::Free && !(row.is_only_drained && sys::uid() == 0) {
            self.skip(&format!("it is {}", if row.is_only_drained { "drained" } else { row.state.into() }))?;
            return Ok(false);
        }
        self.step_began = Instant::now();
        let mut job = TestJob::start(self.config, self.uuid, &[])?;
        let Some(Message::Started { id, mask }) = job.next_message()? else {
            job.finish(exit::NO_GPU)?;
            self.skip("another job wants it, or it is booked")?;
            return Ok(false);
        };
        let name = self.gpu.name.as_deref().unwrap_or("an unnamed card");
        self.pass(&format!("reserved {name}, with {}={mask}", mask::NAME))?;
        self.check_cuda(&mut job, &mask)?;
        self.check_listing(id)?;
        self.check_refusal()?;
        job.finish(exit::OK)?;
        self.check_freed(id)?;
        Ok(true)
    }

    fn check_cuda(&mut self, job: &mut TestJob, mask: &str) -> Result<()> {
        match job.next_message()? {
            Some(Message::Opened) => self.pass("CUDA finds this card and no other, and opens it"),
            Some(Message::WrongCard(count, found)) => {
                let is_found = |uuid: &Uuid| test_job::is_same_uuid(&uuid.to_string(), &found);
                let other = self.all.iter().find(|gpu| gpu.uuid.as_ref().is_some_and(is_found));
                let other = other.map_or(format!("the UUID {found}"), |gpu| format!("GPU {}", gpu.id()));
                let seen = if count == 1 { other } else { text::count(count, "GPU") };
                bail!(
                    "CUDA finds {seen} in its place, so jobs would run on the wrong card\n{}",
                    self.remedy(job, mask)?
                )
            }
            Some(Message::Failed(CudaError::NoDevice)) => bail!("CUDA finds no GPU\n{}", self.remedy(job, mask)?),
            Some(Message::Failed(CudaError::Host(why))) => bail!("{why}"),
            Some(Message::Failed(CudaError::Card(why) | CudaError::Occupied(why))) => {
                bail!(
                    "CUDA cannot open it: {why}\nSee `nvidia-smi` and `dmesg`, or put it under exclude in the settings."
                )
            }
            _ => {
                job.finish(exit::OK)?;
                bail!("the test job ended without a word from CUDA")
            }
        }
    }

    /// The advice for a mask that does not lead to its card. It runs another job, to see whether a UUID does.
    fn remedy(&self, job: &mut TestJob, mask: &str) -> Result<&'static str> {
        job.finish(exit::OK)?;
        if mask.starts_with(char::is_numeric) {
            let mut by_uuid = TestJob::start(self.config, self.uuid, &["--uuid"])?;
            if by_uuid.next_message()?.is_some() && matches!(by_uuid.next_message()?, Some(Message::Opened)) {
                by_uuid.finish(exit::OK)?;
                return Ok("Give --uuid to every job: with that, CUDA finds the right card.");
            }
        }
        Ok("Even --uuid does not lead to it. If an MPS daemon runs, restart it with every GPU visible.")
    }

    fn check_listing(&mut self, id: Id) -> Result<()> {
        let processes = self.read_status()?.0.processes;
        if processes.iter().any(|process| process.reservation == Some(id)) {
            return self.pass("the driver lists the process as the job's");
        }
        let reading = self.driver.read(std::slice::from_ref(self.uuid), Detail::Busy, &mut || Ok(()))?;
        let hides_processes = reading.usage.iter().flatten().any(|usage| usage.may_hide_processes);
        let has_foreign_pids = procfs::in_container() && processes.iter().any(|process| process.outside.is_none());
        ensure!(
            hides_processes || has_foreign_pids,
            "the driver does not list the job's process, so --linger and --idle-limit could free a GPU in use\n\
             Give --linger a long time and leave out --idle-limit. Please report this output."
        );
        let why = if hides_processes { "lists no process here" } else { "lists pids from outside this container" };
        self.skip(&format!("the driver {why}, so it cannot confirm which is the job's"))
    }

    fn check_refusal(&mut self) -> Result<()> {
        // With --ignore-busy, only the lock can refuse the request.
        let mut second = TestJob::start(self.config, self.uuid, &["--ignore-busy"])?;
        ensure!(
            second.next_message()?.is_none(),
            "a second request got the same GPU, so the lock folder keeps nobody out\n\
             Set GPULOCK_DIR to a folder on a local filesystem."
        );
        second.finish(exit::NO_GPU)?;
        self.pass("a second request is refused")
    }

    fn check_freed(&mut self, id: Id) -> Result<()> {
        loop {
            let (row, reservations) = self.read_status()?;
            // Someone else may have the GPU by now.
            let is_taken = matches!(row.state, GpuState::Reserved | GpuState::Shared)
                || row.processes.iter().any(|process| process.outside == Some(true));
            if !reservations.contains(&id) && (row.state == GpuState::Free || row.is_only_drained || is_taken) {
                return self.pass("it is free again");
            }
            ensure!(
                self.step_began.elapsed() < FREE_TIMEOUT,
                "it is still {} after the job's end\n{}",
                <&str>::from(row.state),
                row.reason.as_deref().unwrap_or("See `gpulock status`.")
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// This GPU as `status` shows it, and the id of every reservation.
    fn read_status(&mut self) -> Result<(snapshot::GpuStatus, Vec<Id>)> {
        let snapshot = Snapshot::take(self.config, self.driver, &mut || Ok(()))?;
        let row = snapshot.gpus.into_iter().find(|row| row.uuid.as_ref() == Some(self.uuid));
        let row = row.with_context(|| snapshot.driver_error.unwrap_or("the driver no longer offers it".to_owned()))?;
        Ok((row, snapshot.reservations.iter().map(|reservation| reservation.id).collect()))
    }

    fn pass(&mut self, what: &str) -> Result<()> {
        let took = std::mem::replace(&mut self.step_began, Instant::now()).elapsed();
        self.findings.add(&self.topic, Finding::Ok(format!("{what} ({} ms)", took.as_millis())))
    }

    fn skip(&mut self, why: &str) -> Result<()> {
        self.findings.add(&self.topic, Finding::Skip(why.to_owned()))
    }
}
