//! Resources that stack on another: a limit, statistics, and a second chance.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::{Block, Resource, Stream};
use crate::error::{Error, Result};

/// Refuses to have more than so many bytes out. Under a [`Pool`](super::Pool), it is its maximum size.
#[derive(Debug)]
pub struct Limited<R> {
    upstream: R,
    limit: usize,
    used: AtomicUsize,
}

impl<R> Limited<R> {
    /// Lets `limit` bytes of `upstream` out at once.
    pub fn new(upstream: R, limit: usize) -> Self {
        Self { upstream, limit, used: 0.into() }
    }
}

// SAFETY: the blocks are upstream's own.
unsafe impl<R: Resource> Resource for Limited<R> {
    fn on_host(&self) -> bool {
        self.upstream.on_host()
    }

    fn frees_slowly(&self) -> bool {
        self.upstream.frees_slowly()
    }

    fn allocate(&self, bytes: usize, stream: Option<&Stream>) -> Result<Block> {
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= self.limit);
        let full = |used| Error::OutOfMemory {
            bytes,
            cause: format!("{used} bytes are taken, and the limit is {}", self.limit),
        };
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).map_err(full)?;
        let block = self.upstream.allocate(bytes, stream);
        // A block may be longer than was asked for, and it is its length that comes back.
        self.used.fetch_add(block.as_ref().map_or(0, |block| block.len), Ordering::Relaxed);
        self.used.fetch_sub(bytes, Ordering::Relaxed);
        block
    }

    unsafe fn free(&self, block: Block, stream: Option<&Stream>) {
        let len = block.len;
        // SAFETY: the caller's promise.
        unsafe { self.upstream.free(block, stream) };
        self.used.fetch_sub(len, Ordering::Relaxed);
    }
}

/// Counts what goes through it.
#[derive(Debug)]
pub struct Counted<R> {
    upstream: R,
    counts: Mutex<Counts>,
}

/// What a [`Counted`] resource has seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Bytes that are out now.
    pub bytes: usize,
    /// The most that have been out at once.
    pub peak_bytes: usize,
    /// Blocks that are out now.
    pub blocks: usize,
    /// Blocks that have ever been given out.
    pub allocations: u64,
}

impl<R> Counted<R> {
    /// Counts the blocks of `upstream`.
    pub fn new(upstream: R) -> Self {
        Self { upstream, counts: Mutex::default() }
    }

    /// The counts so far.
    pub fn counts(&self) -> Counts {
        *self.counts.lock()
    }
}

// SAFETY: the blocks are upstream's own.
unsafe impl<R: Resource> Resource for Counted<R> {
    fn on_host(&self) -> bool {
        self.upstream.on_host()
    }

    fn frees_slowly(&self) -> bool {
        self.upstream.frees_slowly()
    }

    fn allocate(&self, bytes: usize, stream: Option<&Stream>) -> Result<Block> {
        self.upstream.allocate(bytes, stream).inspect(|block| {
            let counts = &mut *self.counts.lock();
            counts.bytes += block.len;
            counts.peak_bytes = counts.peak_bytes.max(counts.bytes);
            (counts.blocks, counts.allocations) = (counts.blocks + 1, counts.allocations + 1);
        })
    }

    unsafe fn free(&self, block: Block, stream: Option<&Stream>) {
        let mut counts = self.counts.lock();
        (counts.bytes, counts.blocks) = (counts.bytes - block.len, counts.blocks - 1);
        drop(counts);
        // SAFETY: the caller's promise.
        unsafe { self.upstream.free(block, stream) };
    }
}

/// When memory runs out, asks a function to free some, and tries again.
pub struct Retrying<R, F> {
    upstream: R,
    make_room: F,
}

impl<R, F: Fn(usize) -> bool> Retrying<R, F> {
    /// `make_room` gets the bytes that were asked for, and says whether it has freed anything. It may
    /// free blocks of this same resource.
    pub fn new(upstream: R, make_room: F) -> Self {
        Self { upstream, make_room }
    }
}

// SAFETY: the blocks are upstream's own.
unsafe impl<R: Resource, F: Fn(usize) -> bool + Send + Sync + 'static> Resource for Retrying<R, F> {
    fn on_host(&self) -> bool {
        self.upstream.on_host()
    }

    fn frees_slowly(&self) -> bool {
        self.upstream.frees_slowly()
    }

    fn allocate(&self, bytes: usize, stream: Option<&Stream>) -> Result<Block> {
        loop {
            match self.upstream.allocate(bytes, stream) {
                Err(Error::OutOfMemory { .. }) if (self.make_room)(bytes) => {}
                result => return result,
            }
        }
    }

    unsafe fn free(&self, block: Block, stream: Option<&Stream>) {
        // SAFETY: the caller's promise.
        unsafe { self.upstream.free(block, stream) };
    }
}

impl<R: std::fmt::Debug, F> std::fmt::Debug for Retrying<R, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Retrying").field(&self.upstream).finish()
    }
}

// SAFETY: it is the same resource.
unsafe impl<R: Resource + ?Sized> Resource for Arc<R> {
    fn on_host(&self) -> bool {
        R::on_host(self)
    }

    fn frees_slowly(&self) -> bool {
        R::frees_slowly(self)
    }

    fn allocate(&self, bytes: usize, stream: Option<&Stream>) -> Result<Block> {
        R::allocate(self, bytes, stream)
    }

    unsafe fn free(&self, block: Block, stream: Option<&Stream>) {
        // SAFETY: the caller's promise.
        unsafe { R::free(self, block, stream) };
    }
}
