//! Keeps gpulock's long-lived processes small.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::errno::Errno;
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, mprotect, munmap};

/// At least a page on every architecture.
const GUARD: usize = 64 * 1024;

/// Mapped directly, because the allocator might clear a block this large and so make all of it resident.
pub(super) struct Stack(NonNull<c_void>, usize);

impl Stack {
    pub fn new(size: usize) -> nix::Result<Stack> {
        let length = NonZeroUsize::new(GUARD + size).ok_or(Errno::EINVAL)?;
        let (access, flags) =
            (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_PRIVATE | MapFlags::MAP_STACK);
        // SAFETY: the mapping is new, and the guard is its lowest part.
        unsafe {
            let stack = Stack(mmap_anonymous(None, length, access, flags)?, size);
            mprotect(stack.0, GUARD, ProtFlags::PROT_NONE).map(|()| stack)
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this is the mapping above its guard, and it is borrowed for as long as the slice lives.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_ptr().cast::<u8>().add(GUARD), self.1) }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no slice of it is left.
        let _ = unsafe { munmap(self.0, GUARD + self.1) };
    }
}

/// Unmaps the code and constants of this program and of libc. They stay in the page cache, and return on use.
pub fn shed_code() {
    for (start, length) in unchanging_mappings() {
        // SAFETY: these pages are never written to, so they come back from the file as they were.
        let _ = unsafe { madvise(start, length, MmapAdvise::MADV_DONTNEED) };
    }
}

fn unchanging_mappings() -> Vec<(NonNull<c_void>, usize)> {
    let program = std::env::current_exe().unwrap_or_default();
    let unchanging = |line: &str| {
        // Read-only mappings further into a file hold relocations, which would be lost.
        let (range, rest) = line.split_once(" r-xp ").or_else(|| line.split_once(" r--p 00000000 "))?;
        let file = &rest[rest.find('/')?..];
        let (start, end) =
            range.split_once('-').filter(|_| program.as_os_str() == file || file.contains("/libc.so"))?;
        let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
        Some((NonNull::new(start as *mut c_void)?, end.checked_sub(start)?))
    };
    std::fs::read_to_string("/proc/self/maps").unwrap_or_default().lines().filter_map(unchanging).collect()
}
