//! The few calls of the CUDA driver that the touch and the self-test make.
//!
//! The library is loaded by the name that programs use. cudarc's own loader tries `libcuda.so`
//! first, which is often the toolkit's stub, so only its types are used.

use std::ffi::{c_int, c_uint};

use cudarc::driver::sys::{CUcontext, CUdevice, CUlimit, CUuuid};
use libloading::Library;
use serde::{Deserialize, Serialize};

/// Why a CUDA call failed.
#[derive(Debug, Serialize, Deserialize)]
pub enum CudaError {
    /// The fault is the host's, so every card would fail too. The text's second line is the remedy.
    Host(String),
    /// The fault may be this card's alone.
    Card(String),
    /// The mask shows CUDA no GPU.
    NoDevice,
    /// Out of memory, or taken in exclusive-process mode.
    Occupied(String),
}

/// The loaded libcuda. Each call returns a plain number, because a newer driver has codes that cudarc's enum lacks.
pub struct Cuda {
    device_count: unsafe extern "C" fn(*mut c_int) -> u32,
    device: unsafe extern "C" fn(*mut CUdevice, c_int) -> u32,
    init: unsafe extern "C" fn(c_uint) -> u32,
    create_context: unsafe extern "C" fn(*mut CUcontext, c_uint, CUdevice) -> u32,
    set_limit: unsafe extern "C" fn(CUlimit, usize) -> u32,
    destroy_context: unsafe extern "C" fn(CUcontext) -> u32,
    library: &'static Library,
}

impl Cuda {
    pub fn load() -> Result<Cuda, CudaError> {
        // SAFETY: loading libcuda runs only its own initialisers.
        let library = unsafe { Library::new("libcuda.so.1") }.map_err(|_| bad_library("libcuda cannot be loaded"))?;
        // The library starts threads, so it is never unloaded.
        let library = Box::leak(Box::new(library));
        // SAFETY: each field's type is that function's signature in cuda.h.
        unsafe {
            Ok(Cuda {
                init: function(library, "cuInit")?,
                device: function(library, "cuDeviceGet")?,
                create_context: function(library, "cuCtxCreate_v2")?,
                set_limit: function(library, "cuCtxSetLimit")?,
                destroy_context: function(library, "cuCtxDestroy_v2")?,
                device_count: function(library, "cuDeviceGetCount")?,
                library,
            })
        }
    }

    /// Starts CUDA, and returns the first GPU that the mask shows.
    pub fn first_device(&self) -> Result<CUdevice, CudaError> {
        // SAFETY: the call takes an integer.
        let code = unsafe { (self.init)(0) };
        // These codes are NOT_INITIALIZED, OPERATING_SYSTEM and UNKNOWN.
        if matches!(code, 3 | 304 | 999) {
            return Err(CudaError::Host(format!(
                "CUDA cannot start on this host (CUDA error {code})\nSee `dmesg`. After a suspend or a driver fault, \
                 reload the nvidia_uvm module or reboot."
            )));
        }
        check(code)?;
        let mut device = 0;
        // SAFETY: the pointer is to a local of the type asked for.
        check(unsafe { (self.device)(&mut device, 0) })?;
        Ok(device)
    }

    pub fn device_count(&self) -> Result<usize, CudaError> {
        let mut count = 0;
        // SAFETY: the pointer is to a local of the type asked for.
        check(unsafe { (self.device_count)(&mut count) })?;
        Ok(count as usize)
    }

    /// The device's UUID as 32 hex digits. Only the newer call tells a MIG slice from its card.
    pub fn uuid(&self, device: CUdevice) -> Result<String, CudaError> {
        let ask = |name| {
            let mut uuid = CUuuid { bytes: [0; 16] };
            // SAFETY: both calls have this signature, and the pointer is to a local of the type asked for.
            unsafe {
                let call: unsafe extern "C" fn(*mut CUuuid, CUdevice) -> u32 = function(self.library, name)?;
                check(call(&mut uuid, device))?;
            }
            Ok(uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect())
        };
        ask("cuDeviceGetUuid_v2").or_else(|_: CudaError| ask("cuDeviceGetUuid"))
    }

    /// Opens the smallest possible context on the device.
    pub fn open(&self, device: CUdevice) -> Result<Context<'_>, CudaError> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a local of the type asked for.
        check(unsafe { (self.create_context)(&mut handle, 0, device) })?;
        for limit in
            [CUlimit::CU_LIMIT_STACK_SIZE, CUlimit::CU_LIMIT_PRINTF_FIFO_SIZE, CUlimit::CU_LIMIT_MALLOC_HEAP_SIZE]
        {
            // SAFETY: the new context is current. A card that refuses a limit only has a larger context.
            unsafe { (self.set_limit)(limit, 0) };
        }
        Ok(Context { cuda: self, handle })
    }
}

/// A CUDA context. Dropping it destroys the context.
pub struct Context<'a> {
    cuda: &'a Cuda,
    handle: CUcontext,
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        // SAFETY: the context is live, and this is its only owner.
        unsafe { (self.cuda.destroy_context)(self.handle) };
    }
}

/// Looks up a function in the library.
///
/// # Safety
/// `F` must be the function's own type.
unsafe fn function<F: Copy>(library: &'static Library, name: &str) -> Result<F, CudaError> {
    // SAFETY: the caller guarantees the type, and the library stays loaded.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|function| *function).map_err(|_| bad_library(&format!("libcuda has no {name}")))
}

fn bad_library(why: &str) -> CudaError {
    CudaError::Host(format!(
        "{why}\nPut the driver's own libcuda.so.1 on the library path, ahead of any `stubs` or `compat` folder."
    ))
}

/// Turns CUDA's result code into a `Result`.
fn check(code: u32) -> Result<(), CudaError> {
    Err(match code {
        0 => return Ok(()),
        2 => CudaError::Occupied("out of memory (CUDA error 2)".to_owned()),
        34 => bad_library("the libcuda that was found is the CUDA toolkit's stub"),
        35 | 803 | 804 => bad_library(&format!("libcuda does not match the driver (CUDA error {code})")),
        46 => CudaError::Occupied("busy or unavailable (CUDA error 46)".to_owned()),
        100 | 101 => CudaError::NoDevice,
        802 => CudaError::Host(
            "this host is not ready for CUDA on any card (CUDA error 802)\nUsually the fabric manager is not \
             running: see `systemctl status nvidia-fabricmanager`."
                .to_owned(),
        ),
        805..=809 => CudaError::Host(format!(
            "the MPS server does not serve this process (CUDA error {code})\nSee its log, in /var/log/nvidia-mps."
        )),
        _ => CudaError::Card(format!("CUDA error {code}")),
    })
}
