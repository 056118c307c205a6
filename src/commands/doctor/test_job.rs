//! The job that `doctor --test` runs on each GPU: this same program, under a real `gpulock run`.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::fd::AsFd;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::config::{self, Config};
use crate::gpu::cuda::{Cuda, CudaError};
use crate::gpu::{Uuid, mask};
use crate::ledger::Id;
use crate::reserve::environment;
use crate::{exit, sys, text};

/// When this variable is set, `doctor --test` acts as the test job. Its value is the UUID that CUDA must find.
const EXPECTED_UUID: &str = "GPULOCK_TEST_JOB";

/// Messages from the test job to `doctor`. Each is one line of JSON.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Started {
        id: Id,
        mask: String,
    },
    Opened,
    /// How many GPUs CUDA sees, and the first one's UUID.
    WrongCard(usize, String),
    Failed(CudaError),
}

/// Acts as the test job and returns its exit status, if this process is the test job.
pub fn run_if_asked() -> Result<Option<u8>> {
    let Some(expected) = config::variable(EXPECTED_UUID) else { return Ok(None) };
    let id = config::variable(environment::ID).unwrap_or_default().parse()?;
    send(&Message::Started { id, mask: mask::inherited().unwrap_or_default() });
    if let Err(failure) = open_gpu(&expected) {
        send(&Message::Failed(failure));
    }
    Ok(Some(exit::OK))
}

/// Prints a message. It starts with a line break, in case a library has left a line unfinished.
fn send(message: &Message) {
    let _ = text::json(message).and_then(|line| text::print(&format!("\n{line}")));
}

/// Opens a CUDA context on the expected GPU, and keeps it until standard input ends.
fn open_gpu(expected: &str) -> Result<(), CudaError> {
    let cuda = Cuda::load()?;
    let device = cuda.first_device()?;
    let count = cuda.device_count()?;
    let found = cuda.uuid(device)?;
    // Check before any context is made, because a wrong card may be someone else's.
    if count != 1 || !is_same_uuid(expected, &found) {
        send(&Message::WrongCard(count, found));
        return Ok(());
    }
    let _context = cuda.open(device)?;
    send(&Message::Opened);
    let _ = io::stdin().read(&mut [0]);
    Ok(())
}

/// Compares NVML's UUID with CUDA's 32 digits. Before R470, a MIG slice's UUID contains its card's UUID.
pub fn is_same_uuid(uuid: &str, digits: &str) -> bool {
    uuid.replace('-', "").to_lowercase().contains(digits)
}

/// A `gpulock run` for one GPU, as the test sees it. Dropping this kills the job.
pub struct TestJob {
    child: Child,
    output: BufReader<ChildStdout>,
    /// The job's stderr. It is a file, because a pipe could fill up.
    errors: File,
    timeout: Duration,
}

impl TestJob {
    pub fn start(config: &Config, gpu: &Uuid, options: &[&str]) -> Result<TestJob> {
        let program = std::env::current_exe().context("cannot find this program; is /proc mounted?")?;
        let mut run = Command::new(&program);
        // At the lowest priority, the job takes no GPU that a waiter wants.
        run.args(["run", "--nonblock", &format!("--priority={}", i32::MIN), "--note=doctor --test"]);
        run.arg(format!("--devices={gpu}")).args(options).arg("--").arg(&program).args(["doctor", "--test"]);
        if let Some(dir) = &config.dir {
            run.env("GPULOCK_DIR", dir);
        }
        run.env(EXPECTED_UUID, gpu.to_string()).env_remove(environment::ID);
        let errors = tempfile::tempfile().context("cannot make a temporary file; check TMPDIR")?;
        let spawned = run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(errors.try_clone()?).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {}", program.display()))?;
        let output = BufReader::new(child.stdout.take().context("the test job has no output")?);
        // The job's own driver timeout must pass before ours, because it gives the better message.
        Ok(TestJob { child, output, errors, timeout: config.driver_timeout + Duration::from_secs(5) })
    }

    /// Waits for the job's next message. None once the job has ended.
    pub fn next_message(&mut self) -> Result<Option<Message>> {
        let deadline = Instant::now() + self.timeout;
        let mut line = Vec::new();
        loop {
            ensure!(
                !self.output.buffer().is_empty() || sys::fd::wait(&[self.output.get_ref().as_fd()], Some(deadline)),
                "the test job hangs\nSee whether `nvidia-smi` hangs too, or raise driver_timeout in the settings."
            );
            line.clear();
            if self.output.read_until(b'\n', &mut line)? == 0 {
                return Ok(None);
            }
            // A library may print lines of its own.
            if let Ok(message) = serde_json::from_slice(&line) {
                return Ok(Some(message));
            }
        }
    }

    /// Closes the job's input, and fails unless the job then exits with this status.
    pub fn finish(&mut self, expected: u8) -> Result<()> {
        self.child.stdin = None;
        while self.next_message()?.is_some() {}
        let status = self.child.wait()?;
        let mut said = Vec::new();
        self.errors.rewind()?;
        (&self.errors).take(2000).read_to_end(&mut said)?;
        ensure!(
            status.code() == Some(expected.into()),
            "the test job ended with {status}\n{}",
            String::from_utf8_lossy(&said).trim()
        );
        Ok(())
    }
}

impl Drop for TestJob {
    fn drop(&mut self) {
        // Do not wait for the job, because a process that is stuck in the driver may never end.
        let _ = self.child.kill();
    }
}
