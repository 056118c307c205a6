//! A tiny CUDA context that makes nvidia-smi show a GPU as taken.
//!
//! A context does not survive exec, so each lives in a helper of its own. That also pins a failure
//! on one card, and suits MIG, where a process gets only one slice.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::cuda::{Cuda, Failure};
use super::{Uuid, mask};
use crate::sys::fork::{Helper, Line, set_helper_variable};

/// How long a context may take to close before the GPU is released regardless.
const CLOSING: Duration = Duration::from_secs(2);

/// A live context.
pub struct Touch(pub Helper);

pub enum Outcome {
    Open(Touch),
    /// Others leave no room for a context, and why.
    Occupied(String),
    Failed(String),
}

/// Touches the GPUs side by side.
pub fn open(gpus: &[Uuid], timeout: Duration) -> Result<Vec<Outcome>> {
    let deadline = Instant::now() + timeout;
    let spawn = |uuid| Helper::spawn(c"gpulock-touch", &[], |line| serve(line, uuid));
    let outcome = |helper: Helper| {
        if !helper.has_reply_by(deadline) {
            bail!(
                "the NVIDIA driver did not finish the touch within {}\nSee whether `nvidia-smi` hangs too, \
                 or raise driver_timeout in the settings.",
                humantime::format_duration(timeout)
            );
        }
        match helper.line.receive() {
            Some(Ok(())) => Ok(Outcome::Open(Touch(helper))),
            Some(Err(Failure::Card(why))) => Ok(Outcome::Failed(why)),
            Some(Err(Failure::Occupied(why))) => Ok(Outcome::Occupied(why)),
            Some(Err(Failure::Host(why))) => Err(impossible(&why)),
            None => Ok(Outcome::Failed("libcuda crashed".to_owned())),
        }
    };
    gpus.iter().map(spawn).collect::<Result<Vec<_>>>()?.into_iter().map(outcome).collect()
}

/// Fails if no touch could work, so that this is known before a wait.
pub fn rehearse(timeout: Duration) -> Result<()> {
    let helper = Helper::spawn(c"gpulock-touch", &[], |line| line.send(&Cuda::load().map(drop)))?;
    match helper.has_reply_by(Instant::now() + timeout).then(|| helper.line.receive::<Result<(), Failure>>()) {
        Some(Some(Err(Failure::Host(why)))) => Err(impossible(&why)),
        _ => Ok(()),
    }
}

fn impossible(why: &str) -> anyhow::Error {
    anyhow!("cannot touch the GPU: {why}\nOr leave out --touch.")
}

/// Returns once the contexts are destroyed: until then the driver lists them, and the GPU looks busy.
pub fn close(touches: Vec<Touch>) {
    let deadline = Instant::now() + CLOSING;
    touches.iter().for_each(|touch| touch.0.line.send(&()));
    for touch in touches {
        touch.0.has_reply_by(deadline);
    }
}

fn serve(line: &Line, gpu: &Uuid) {
    set_helper_variable(line, mask::NAME, &gpu.for_mask());
    // With its limits at 0, this halves the context: 261 MiB in place of 526 on an H100.
    set_helper_variable(line, "CUDA_DEVICE_MAX_CONNECTIONS", "1");
    let kept = Cuda::load().and_then(|cuda| {
        let _context = cuda.open(cuda.first_device()?)?;
        line.send(&Ok::<(), Failure>(()));
        line.receive::<()>();
        Ok(())
    });
    line.send(&kept);
}
