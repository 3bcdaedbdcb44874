//! Telling the CPU's caches what they cannot guess.

/// Fetches the memory that lies `ahead` bytes past `place`, whatever it is.
#[inline(always)]
pub(crate) fn prefetch<T: ?Sized>(place: &T, ahead: usize) {
    let ahead = std::ptr::from_ref(place).cast::<i8>().wrapping_add(ahead);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(ahead);
    }
    let _ = ahead;
}

/// Another core, the last to read `to`, still has it in its cache. A string move overwrites such
/// lines without fetching them first, which `memcpy` stops doing at a size that depends on the CPU
/// and the C library.
pub(crate) fn copy_for_another_core(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("ermsb") && to.len() == from.len() {
        // SAFETY: it copies that many bytes forwards, between two slices that have them.
        return unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rdi") to.as_mut_ptr() => _,
                inout("rsi") from.as_ptr() => _,
                inout("rcx") from.len() => _,
                options(nostack, preserves_flags),
            );
        };
    }
    to.copy_from_slice(from);
}
