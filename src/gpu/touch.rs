//! A tiny CUDA context that makes nvidia-smi show a GPU as taken.
//!
//! A context does not survive exec, so each lives in a helper of its own. That also pins a failure
//! on one card, and suits MIG, where a process gets only one slice.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use cudarc::driver::sys as cuda;
use cudarc::driver::sys::{CUlimit, CUresult};
use serde::{Deserialize, Serialize};

use super::{Uuid, mask};
use crate::sys::fork::{Helper, Line, set_helper_variable};

/// How long a context may take to close before the GPU is released regardless.
const CLOSING: Duration = Duration::from_secs(2);

/// A live context.
pub struct Touch(pub Helper);

#[derive(Serialize, Deserialize)]
enum Failure {
    Library(String),
    Card(String),
    /// Out of memory, or taken in exclusive-process mode.
    Occupied(String),
}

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
            Some(Err(Failure::Library(why))) => Err(unusable_library(&why)),
            None => Ok(Outcome::Failed("libcuda crashed".to_owned())),
        }
    };
    gpus.iter().map(spawn).collect::<Result<Vec<_>>>()?.into_iter().map(outcome).collect()
}

/// Fails if no touch could work, so that this is known before a wait.
pub fn rehearse(timeout: Duration) -> Result<()> {
    let helper = Helper::spawn(c"gpulock-touch", &[], |line| line.send(&check_library().err()))?;
    let complaint = helper.has_reply_by(Instant::now() + timeout).then(|| helper.line.receive::<Option<String>>());
    complaint.flatten().flatten().map_or(Ok(()), |why| Err(unusable_library(&why)))
}

fn unusable_library(why: &str) -> anyhow::Error {
    anyhow!(
        "cannot touch the GPU: {why}\nPut the driver's own libcuda on the library path, with no `stubs` folder in \
         LD_LIBRARY_PATH, or leave out --touch."
    )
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
    set_helper_variable(line, mask::NAME, &gpu.to_string());
    // With the limits below, this halves the context: 261 MiB in place of 526 on an H100.
    set_helper_variable(line, "CUDA_DEVICE_MAX_CONNECTIONS", "1");
    match Context::create() {
        Ok(context) => {
            line.send(&Ok::<(), Failure>(()));
            line.receive::<()>();
            drop(context);
            line.send(&());
        }
        Err(failure) => line.send(&Err::<(), _>(failure)),
    }
}

struct Context(cuda::CUcontext);

impl Context {
    fn create() -> Result<Context, Failure> {
        check_library().map_err(Failure::Library)?;
        let (mut device, mut context) = (0, std::ptr::null_mut());
        // SAFETY: the library has these symbols, and each pointer is to a local of the type asked for.
        unsafe {
            check(cuda::cuInit(0))?;
            check(cuda::cuDeviceGet(&mut device, 0))?;
            check(cuda::cuCtxCreate_v2(&mut context, 0, device))?;
            for limit in
                [CUlimit::CU_LIMIT_STACK_SIZE, CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE, CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE]
            {
                // A card that refuses a limit only has a larger context.
                let _ = cuda::cuCtxSetLimit(limit, 0);
            }
        }
        Ok(Context(context))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is live, and this is its only owner.
        let _ = unsafe { cuda::cuCtxDestroy_v2(self.0) };
    }
}

/// cudarc panics on a missing library or symbol, so look before calling it.
fn check_library() -> Result<(), String> {
    // SAFETY: loading libcuda runs only its own initialisers.
    if !unsafe { cuda::is_culib_present() } {
        return Err("libcuda cannot be loaded".to_owned());
    }
    for symbol in ["cuInit", "cuDeviceGet", "cuCtxCreate_v2", "cuCtxSetLimit", "cuCtxDestroy_v2"] {
        // SAFETY: the library is present, and the address is not used.
        if unsafe { cuda::culib().get::<*const ()>(symbol.as_bytes()) }.is_err() {
            return Err(format!("libcuda has no {symbol}"));
        }
    }
    Ok(())
}

fn check(result: CUresult) -> Result<(), Failure> {
    match result as u32 {
        0 => Ok(()),
        34 => Err(Failure::Library("the libcuda that was found is the CUDA toolkit's stub".to_owned())),
        code @ (35 | 803 | 804) => {
            Err(Failure::Library(format!("libcuda does not match the driver (CUDA error {code})")))
        }
        2 => Err(Failure::Occupied("out of memory (CUDA error 2)".to_owned())),
        46 => Err(Failure::Occupied("busy or unavailable (CUDA error 46)".to_owned())),
        code => Err(Failure::Card(format!("CUDA error {code}"))),
    }
}
