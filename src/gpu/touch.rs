//! A tiny CUDA context that makes nvidia-smi show a GPU as taken.
//!
//! A context does not survive exec, so each lives in a helper of its own. That also shows which card
//! a failure is on, and suits MIG, where a process gets only one slice.
//! The context has its stack, printf and heap limits at 0, and a single connection.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::cuda::{Cuda, CudaError};
use super::{Uuid, mask};
use crate::sys::channel::Channel;
use crate::sys::fork::{Helper, set_helper_variable};
use crate::units;

/// How long a context may take to close before the GPU is released regardless.
const CLOSING: Duration = Duration::from_secs(2);

pub struct Touch {
    pub gpu: Uuid,
    pub helper: Helper,
    is_open: bool,
}

impl Touch {
    /// Starts the helper, but does not wait for its context.
    pub fn start(gpu: &Uuid) -> Result<Touch> {
        let helper = Helper::spawn(c"gpulock-touch", &[], |channel| serve(channel, gpu))?;
        Ok(Touch { gpu: gpu.clone(), helper, is_open: false })
    }

    /// Whether its helper has died, or has said that it can make no context. Does not wait.
    pub fn has_failed(&mut self) -> bool {
        self.helper.has_reply_by(Instant::now()) && self.receive_reply().is_err()
    }

    fn receive_reply(&mut self) -> Result<(), CudaError> {
        let reply = self.helper.channel.receive().unwrap_or(Err(CudaError::Card("libcuda crashed".to_owned())));
        self.is_open = reply.is_ok();
        reply
    }
}

pub enum TouchResult {
    Open(Touch),
    /// Other processes leave no room for a context. The text says why.
    Occupied(String),
    Failed(String),
}

/// Touches all the GPUs in parallel, and waits for the results.
pub fn open(gpus: &[Uuid], timeout: Duration) -> Result<Vec<TouchResult>> {
    let deadline = Instant::now() + timeout;
    let wait_for_result = |mut touch: Touch| {
        if !touch.helper.has_reply_by(deadline) {
            bail!(
                "the NVIDIA driver did not finish the touch within {}\nSee whether `nvidia-smi` hangs too, \
                 or raise driver_timeout in the settings.",
                units::show_exact_duration(timeout)
            );
        }
        match touch.receive_reply() {
            Ok(()) => Ok(TouchResult::Open(touch)),
            Err(CudaError::Card(why)) => Ok(TouchResult::Failed(why)),
            Err(CudaError::NoDevice) => Ok(TouchResult::Failed("CUDA does not find it".to_owned())),
            Err(CudaError::Occupied(why)) => Ok(TouchResult::Occupied(why)),
            Err(CudaError::Host(why)) => Err(impossible(&why)),
        }
    };
    let touches = gpus.iter().map(Touch::start).collect::<Result<Vec<_>>>()?;
    touches.into_iter().map(wait_for_result).collect()
}

/// Fails if no touch could work, so that this is known before a wait.
pub fn check_possible(timeout: Duration) -> Result<()> {
    let helper = Helper::spawn(c"gpulock-touch", &[], |channel| {
        let started = Cuda::load().and_then(|cuda| cuda.first_device());
        channel.send(&started.map(|_device| ()));
    })?;
    if helper.has_reply_by(Instant::now() + timeout)
        && let Some(Err(CudaError::Host(why))) = helper.channel.receive::<Result<(), CudaError>>()
    {
        return Err(impossible(&why));
    }
    Ok(())
}

fn impossible(why: &str) -> anyhow::Error {
    anyhow!("cannot touch the GPU: {why}\nOr leave out --touch.")
}

/// Closes the contexts, and waits until they are destroyed. Until then the driver lists them, and the GPU looks busy.
pub fn close(mut touches: Vec<Touch>) {
    touches.retain(|touch| touch.is_open);
    let deadline = Instant::now() + CLOSING;
    for touch in &touches {
        touch.helper.channel.send(&());
    }
    for touch in touches {
        touch.helper.has_reply_by(deadline);
    }
}

/// The helper's work. It opens a context, replies, and keeps the context until it is told to close it.
fn serve(channel: &Channel, gpu: &Uuid) {
    set_helper_variable(channel, mask::NAME, &gpu.for_mask());
    // Together with the limits at 0, this halves the context: 261 MiB in place of 526 on an H100.
    set_helper_variable(channel, "CUDA_DEVICE_MAX_CONNECTIONS", "1");
    let result = Cuda::load().and_then(|cuda| {
        let _context = cuda.open(cuda.first_device()?)?;
        channel.send(&Ok::<(), CudaError>(()));
        channel.receive::<()>();
        Ok(())
    });
    channel.send(&result);
}
