//! The command's allocator, for the memory that is not the pool's.

use rankwire::Config;

/// Parquet's readers and writers allocate and free large buffers all the time, and the system's
/// allocator gives each back to the kernel.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Makes it follow the settings. Call this before any thread that allocates much has started.
pub fn follow(config: &Config) {
    if config.memory_limit.0 > 0 {
        // What it keeps for reuse is outside the budget, so it gets 20 ms and not a second. With no
        // delay at all, a run takes twice as long.
        // SAFETY: it sets a number.
        unsafe { libmimalloc_sys::mi_option_set(libmimalloc_sys::mi_option_purge_delay, 20) };
    }
    #[cfg(target_os = "linux")]
    if config.huge_pages == rankwire::config::Choice::No {
        // It has already asked for huge pages, so only the kernel can still refuse them.
        // SAFETY: it sets a flag of this process.
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1_u64, 0_u64, 0_u64, 0_u64) };
    }
}
