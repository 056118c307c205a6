//! Keeps a sleeping process small.

use nix::libc;

#[cfg(target_pointer_width = "64")]
type Segment = libc::Elf64_Phdr;
#[cfg(target_pointer_width = "32")]
type Segment = libc::Elf32_Phdr;

/// Unmaps the pages of this program's code and constants. They stay in the page cache, and return on use.
pub fn shed_code() {
    // SAFETY: the kernel gives the address and number of this program's headers, which are never unmapped.
    let (address, segments, page) = unsafe {
        let (address, count) = (libc::getauxval(libc::AT_PHDR) as usize, libc::getauxval(libc::AT_PHNUM) as usize);
        (
            address,
            std::slice::from_raw_parts(address as *const Segment, count),
            libc::getauxval(libc::AT_PAGESZ) as usize,
        )
    };
    let Some(headers) = segments.iter().find(|segment| segment.p_type == libc::PT_PHDR) else { return };
    for code in segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_W == 0) {
        let start = address - headers.p_vaddr as usize + code.p_vaddr as usize;
        let (first, end) = (start.next_multiple_of(page), (start + code.p_memsz as usize) / page * page);
        // SAFETY: the segment is never written to, so these pages come back from the file as they were.
        unsafe { libc::madvise(first as *mut libc::c_void, end.saturating_sub(first), libc::MADV_DONTNEED) };
    }
}
