//! The NVML calls that nvml-wrapper lacks: older versions of a call, MIG instances, and names that are not UTF-8.

use std::ffi::CStr;

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

/// Turns "this card or driver does not support the call" into `Ok(None)`. Any error that is left means a broken card.
pub fn optional<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoPermission, NotSupported, UnexpectedVariant};
    match result {
        Err(NotSupported | NoPermission | InvalidArg | FunctionNotFound) => Ok(None),
        // `UnexpectedVariant(25)` is how nvml-wrapper reports that the driver does not know a structure's version.
        Err(FailedToLoadSymbol(_) | UnexpectedVariant(25)) => Ok(None),
        result => result.map(Some),
    }
}

/// The result of the first version of a call that works. If none works, the error of the last one that the driver has.
fn first_answer<T>(versions: impl Iterator<Item = Result<T, NvmlError>>) -> Result<T, NvmlError> {
    let mut failure = NvmlError::NotSupported;
    for answer in versions {
        match answer {
            Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {}
            Err(error) => failure = error,
            answer => return answer,
        }
    }
    Err(failure)
}

/// The lists of processes that the driver keeps for a GPU.
#[derive(Clone, Copy)]
pub enum ProcessList {
    Compute,
    Graphics,
    MpsClients,
}

/// Each process's pid and its memory in bytes, through whichever version of the call the driver has.
pub fn processes(device: &Device, list: ProcessList) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    let lib = device.nvml().lib();
    let (v3, v2, v1) = match list {
        ProcessList::Compute => (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetComputeRunningProcesses,
        ),
        ProcessList::Graphics => (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
            &lib.nvmlDeviceGetGraphicsRunningProcesses,
        ),
        ProcessList::MpsClients => (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses,
        ),
    };
    // SAFETY: the handle is used only while `device` is borrowed.
    let handle = unsafe { device.handle() };
    // Try _v2 before _v3. Both have the same fields, but drivers 535.43 to 535.86 write longer rows for _v3.
    let newer = [v2, v3].into_iter().flatten().map(|call| read_rows(*call, handle, |row| (row.pid, row.usedGpuMemory)));
    let oldest = v1.iter().map(|call| read_rows(*call, handle, |row| (row.pid, row.usedGpuMemory)));
    let rows = first_answer(newer.chain(oldest));
    // `u64::MAX` is NVML_VALUE_NOT_AVAILABLE.
    Ok(rows?.into_iter().map(|(pid, bytes)| (pid, Some(bytes).filter(|bytes| *bytes != u64::MAX))).collect())
}

/// Makes a call that lists processes, with a larger buffer each time until the list fits.
/// `fields` takes the pid and the bytes from a row.
fn read_rows<Handle: Copy, Row: Copy>(
    call: unsafe extern "C" fn(Handle, *mut u32, *mut Row) -> u32,
    handle: Handle,
    fields: impl Fn(&Row) -> (u32, u64),
) -> Result<Vec<(u32, u64)>, NvmlError> {
    let mut room = 64;
    loop {
        // SAFETY: a row holds only integers.
        let mut rows = vec![unsafe { std::mem::zeroed::<Row>() }; 2 * room as usize];
        let mut count = room;
        // SAFETY: the driver writes at most `count` rows, and they fit even if each is twice as long as `Row`.
        match nvml_try(unsafe { call(handle, &mut count, rows.as_mut_ptr()) }) {
            Err(NvmlError::InsufficientSize(_)) if room < 1 << 16 => room *= 4,
            result => return result.map(|()| rows.iter().take(count as usize).map(fields).collect()),
        }
    }
}

pub struct MemoryInfo {
    pub total: u64,
    pub used: u64,
    /// How much of `used` can be the driver's own. The old call counts that, and the new one does not.
    pub overhead: u64,
}

pub fn memory(device: &Device) -> Result<MemoryInfo, NvmlError> {
    let newer = device.memory_info().map(|info| MemoryInfo { total: info.total, used: info.used, overhead: 0 });
    let older = || {
        let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
        // SAFETY: the structure holds only integers, and the handle is that of a live device.
        unsafe {
            let mut info = std::mem::zeroed();
            nvml_try(call(device.handle(), &mut info))?;
            Ok(MemoryInfo { total: info.total, used: info.used, overhead: 1 << 30 })
        }
    };
    first_answer([newer].into_iter().chain(std::iter::once_with(older)))
}

/// A MIG slice's GPU instance and compute instance.
pub fn instances(device: &Device) -> Option<(u32, u32)> {
    let lib = device.nvml().lib();
    let [gpu, compute] = [&lib.nvmlDeviceGetGpuInstanceId, &lib.nvmlDeviceGetComputeInstanceId].map(|call| {
        let call = call.as_ref().ok()?;
        let mut id = 0;
        // SAFETY: the pointer is to a local of the type asked for, and the handle is that of a live device.
        nvml_try(unsafe { call(device.handle(), &mut id) }).ok()?;
        Some(id)
    });
    gpu.zip(compute)
}

pub fn name(device: &Device) -> Option<String> {
    let call = device.nvml().lib().nvmlDeviceGetName.as_ref().ok()?;
    let mut bytes = [0u8; 96];
    // SAFETY: the driver writes at most the length that it is given.
    nvml_try(unsafe { call(device.handle(), bytes.as_mut_ptr().cast(), bytes.len() as u32) }).ok()?;
    Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into_owned())
}
