//! Getting users' bytes onto huge pages.
//!
//! To copy between two processes the kernel pins each page of the source, which on small pages takes
//! longer than the copy. So bytes that travel once are first copied into the pool, and a vector that
//! keeps coming back has its own pages exchanged for huge ones.

use rustc_hash::FxHashMap;

use super::cache::copy_for_another_core;
use super::host::HUGE_PAGE;
use super::{BufferMut, Memory};

/// By this use, a vector's small pages have cost about as much as exchanging them does.
const USES: u8 = 4;

/// So many vectors are remembered.
const MAX_VECTORS: usize = 1 << 12;

impl Memory {
    /// A copy of `bytes`, if they lie on small pages and the copy would not.
    pub(crate) fn copy_to_huge_pages(&self, bytes: &[u8]) -> Option<BufferMut> {
        if kernel::is_huge(bytes) {
            return None;
        }
        let mut copy = self.huge_buffer(bytes.len())?;
        copy_for_another_core(&mut copy, bytes);
        Some(copy)
    }

    fn huge_buffer(&self, len: usize) -> Option<BufferMut> {
        let mut buffer = self.allocate(len).ok()?;
        // Memory has no page until it is written.
        *buffer.get_mut(len / 2)? = 0;
        kernel::is_huge(&buffer).then_some(buffer)
    }
}

/// How often each large vector has been sent from, by its address and length.
#[derive(Default)]
pub(crate) struct Reuse(FxHashMap<(usize, usize), u8>);

impl Reuse {
    /// Counts a use of `vector`. Its pages are exchanged at most once, since a new vector often has
    /// the address of an old one, and only if the settings and the system give `memory` huge ones.
    pub fn note(&mut self, vector: &[u8], memory: &Memory) {
        let aligned = vector.get(vector.as_ptr().align_offset(HUGE_PAGE)..).unwrap_or_default();
        let whole_pages = aligned.as_chunks::<HUGE_PAGE>().0.as_flattened();
        if whole_pages.is_empty() {
            return;
        }
        if self.0.len() == MAX_VECTORS {
            self.0.clear();
        }
        let uses = self.0.entry((vector.as_ptr().addr(), vector.len())).or_default();
        *uses = uses.saturating_add(1);
        if *uses == USES && memory.huge_buffer(1).is_some() {
            let _span = tracing::debug_span!("huge pages", bytes = whole_pages.len()).entered();
            kernel::make_huge(whole_pages);
        }
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod kernel {
    use std::fs::File;
    use std::os::fd::AsRawFd;
    use std::sync::LazyLock;

    /// Whether the middle of `bytes` is known to lie on a huge page. Linux tells from 6.7 on.
    pub fn is_huge(bytes: &[u8]) -> bool {
        static MAP: LazyLock<Option<File>> =
            LazyLock::new(|| File::open("/proc/self/pagemap").ok());
        let Some(map) = &*MAP else { return false };
        let start = ((bytes.as_ptr().addr() + bytes.len() / 2) & !(super::HUGE_PAGE - 1)) as u64;
        let mut found = libc::page_region { start: 0, end: 0, categories: 0 };
        let mut scan = libc::pm_scan_arg {
            size: size_of::<libc::pm_scan_arg>() as u64,
            start,
            end: start + 1,
            vec: (&raw mut found).expose_provenance() as u64,
            vec_len: 1,
            category_mask: libc::PAGE_IS_HUGE as u64,
            // SAFETY: it is a struct of integers.
            ..unsafe { std::mem::zeroed() }
        };
        // SAFETY: without flags it changes no page, and writes only to `scan` and to one region.
        unsafe { libc::ioctl(map.as_raw_fd(), libc::PAGEMAP_SCAN, &raw mut scan) == 1 }
    }

    /// The kernel leaves the pages that it cannot exchange, such as those that a device has pinned.
    pub fn make_huge(pages: &[u8]) {
        // SAFETY: this advice changes neither the bytes nor their addresses.
        unsafe {
            libc::madvise(pages.as_ptr().cast_mut().cast(), pages.len(), libc::MADV_COLLAPSE)
        };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod kernel {
    pub fn is_huge(_: &[u8]) -> bool {
        false
    }

    pub fn make_huge(_: &[u8]) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Choice, Config};

    #[test]
    fn a_vector_gets_huge_pages_by_its_uses_unless_they_are_turned_off() {
        for huge_pages in [Choice::Auto, Choice::No] {
            let memory = Memory::pooled(&Config { huge_pages, ..Config::default() });
            let vector = [1, 2, 3].repeat(HUGE_PAGE);
            let (was_huge, gains) = (kernel::is_huge(&vector), memory.huge_buffer(1).is_some());
            let copy = memory.copy_to_huge_pages(&vector);
            assert_eq!(copy.as_deref(), (gains && !was_huge).then_some(&vector[..]));

            let mut reuse = Reuse::default();
            (0..USES).for_each(|_| reuse.note(&vector, &memory));
            assert_eq!(kernel::is_huge(&vector), gains || was_huge);
            assert!(vector == [1, 2, 3].repeat(HUGE_PAGE));
        }
    }
}
