//! The NVML calls that nvml-wrapper lacks: those of drivers before R510, and names that are not UTF-8.

use std::ffi::CStr;

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};

#[derive(Clone, Copy)]
pub enum List {
    Compute,
    Graphics,
    MpsClients,
}

/// Each process's pid and bytes, through whichever call the driver has.
pub fn processes(device: &Device, list: List) -> Result<Vec<(u32, Option<u64>)>, NvmlError> {
    let lib = device.nvml().lib();
    let (v3, v2, v1) = match list {
        List::Compute => (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetComputeRunningProcesses,
        ),
        List::Graphics => (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
            &lib.nvmlDeviceGetGraphicsRunningProcesses,
        ),
        List::MpsClients => (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses,
        ),
    };
    // SAFETY: the handle is used only while `device` is borrowed.
    let handle = unsafe { device.handle() };
    // _v2 has the same fields as _v3, whose rows are longer in drivers 535.43 to 535.86.
    let newer = [v2, v3].into_iter().flatten().map(|call| fill(*call, handle, |row| (row.pid, row.usedGpuMemory)));
    let oldest = v1.iter().map(|call| fill(*call, handle, |row| (row.pid, row.usedGpuMemory)));
    let is_offered = |rows: &Result<_, _>| {
        !matches!(rows, Err(NvmlError::FunctionNotFound | NvmlError::NotSupported | NvmlError::UnexpectedVariant(_)))
    };
    let rows = newer.chain(oldest).find(is_offered).unwrap_or(Err(NvmlError::NotSupported));
    // All ones is NVML_VALUE_NOT_AVAILABLE.
    Ok(rows?.into_iter().map(|(pid, bytes)| (pid, Some(bytes).filter(|bytes| *bytes != u64::MAX))).collect())
}

fn fill<Handle: Copy, Row: Copy>(
    call: unsafe extern "C" fn(Handle, *mut u32, *mut Row) -> u32,
    handle: Handle,
    fields: impl Fn(&Row) -> (u32, u64),
) -> Result<Vec<(u32, u64)>, NvmlError> {
    let mut room = 64;
    loop {
        // SAFETY: a row holds only integers.
        let mut rows = vec![unsafe { std::mem::zeroed::<Row>() }; 2 * room as usize];
        let mut count = room;
        // SAFETY: the driver writes at most `count` rows, and there is room for them at twice the length.
        match nvml_try(unsafe { call(handle, &mut count, rows.as_mut_ptr()) }) {
            Err(NvmlError::InsufficientSize(_)) if room < 1 << 16 => room *= 4,
            result => return result.map(|()| rows.iter().take(count as usize).map(fields).collect()),
        }
    }
}

/// Total and used bytes. The old call also counts up to 1 GiB that the driver keeps for itself.
pub fn memory(device: &Device) -> Result<(u64, u64), NvmlError> {
    match device.memory_info() {
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            let call = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            // SAFETY: the structure holds only integers, and the handle is that of a live device.
            unsafe {
                let mut info = std::mem::zeroed();
                nvml_try(call(device.handle(), &mut info)).map(|()| (info.total, info.used))
            }
        }
        result => result.map(|info| (info.total, info.used)),
    }
}

pub fn name(device: &Device) -> Option<String> {
    let call = device.nvml().lib().nvmlDeviceGetName.as_ref().ok()?;
    let mut bytes = [0u8; 96];
    // SAFETY: the driver writes at most the length that it is given.
    nvml_try(unsafe { call(device.handle(), bytes.as_mut_ptr().cast(), bytes.len() as u32) }).ok()?;
    Some(CStr::from_bytes_until_nul(&bytes).ok()?.to_string_lossy().into_owned())
}
