//! A pool over any resource: when to take slabs from upstream, and when to give them back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::arena::{Arena, SpanId, sure_fit};
use super::{ALIGNMENT, Block, Resource};
use crate::error::{Error, Result};

/// Slabs double from the first size to the second, so that a small job stays small.
const FIRST_SLAB: usize = 2 << 20;
const USUAL_SLAB: usize = 64 << 20;
const LARGEST_BLOCK: usize = isize::MAX as usize / 2;

/// Cuts blocks out of large slabs from an upstream resource, and joins them again when freed.
///
/// The pool never reads or writes the memory. A slab that stays unused for the idle time goes back
/// upstream, at the latest after twice that time.
pub struct Pool<R: Resource>(Arc<Shared<R>>);

/// How much memory a [`Pool`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// Bytes in blocks that have not been freed.
    pub in_use: usize,
    /// Bytes taken from upstream.
    pub reserved: usize,
}

struct Shared<R: Resource> {
    upstream: R,
    idle: Duration,
    state: Mutex<State>,
}

struct State {
    arena: Arena,
    slabs: slab::Slab<Slab>,
    usage: PoolUsage,
    /// Whether a thread is watching for idle slabs.
    swept: bool,
}

struct Slab {
    block: Block,
    first: SpanId,
    /// Whether a block has come back to it since the last sweep.
    recent: bool,
}

impl<R: Resource> Pool<R> {
    /// An empty pool that keeps unused slabs for `idle`.
    pub fn new(upstream: R, idle: Duration) -> Self {
        let state = State {
            arena: Arena::new(),
            slabs: slab::Slab::new(),
            usage: PoolUsage::default(),
            swept: false,
        };
        Self(Arc::new(Shared { upstream, idle, state: Mutex::new(state) }))
    }

    /// How much memory the pool holds now.
    pub fn usage(&self) -> PoolUsage {
        self.0.state.lock().usage
    }

    /// Gives every unused slab back upstream now.
    pub fn trim(&self) {
        self.0.release(|_| true);
    }

    /// Takes a slab that has room for `len`, and cuts the block from it.
    fn grow(&self, len: usize) -> Result<Block> {
        let needed = sure_fit(len);
        // Unused slabs have proved too small. Trading them in keeps ever larger requests from
        // piling up slabs.
        let mut traded = 0;
        self.0.release(|slab| {
            let wanted = traded < needed;
            traded += slab.block.len;
            wanted
        });
        let usual = self.usage().reserved.clamp(FIRST_SLAB, USUAL_SLAB);
        let upstream = &self.0.upstream;
        let block =
            upstream.allocate(needed.max(usual).next_multiple_of(FIRST_SLAB)).or_else(|_| {
                self.trim();
                upstream.allocate(needed)
            })?;
        tracing::debug!(bytes = block.len, "pool grows");

        let mut state = self.0.state.lock();
        let state = &mut *state;
        state.usage.reserved += block.len;
        let entry = state.slabs.vacant_entry();
        let first = state.arena.add_slab(entry.key(), block.len - block.len % ALIGNMENT);
        entry.insert(Slab { block, first, recent: true });
        if !state.swept {
            let pool = Arc::downgrade(&self.0);
            let idle = self.0.idle.max(Duration::from_millis(1));
            let sweeper = std::thread::Builder::new().name("rankwire-pool".into());
            // Without the thread the pool still works, and the next growth tries again.
            state.swept = sweeper.spawn(move || sweep(&pool, idle)).is_ok();
        }
        Ok(state.take(len).expect("the new slab is a sure fit"))
    }
}

impl State {
    fn take(&mut self, len: usize) -> Option<Block> {
        let (token, extent) = self.arena.take(len)?;
        self.usage.in_use += len;
        let slab = self.slabs[extent.slab].block.start;
        Some(Block {
            start: slab.map_addr(|start| start.saturating_add(extent.offset)),
            len,
            token,
        })
    }
}

impl<R: Resource> Shared<R> {
    /// Frees the unused slabs that `choose` picks.
    fn release(&self, mut choose: impl FnMut(&mut Slab) -> bool) {
        let mut state = self.state.lock();
        let State { arena, slabs, usage, .. } = &mut *state;
        let chosen: Vec<usize> = slabs
            .iter_mut()
            .filter_map(|(key, slab)| (arena.is_vacant(slab.first) && choose(slab)).then_some(key))
            .collect();
        let chosen: Vec<Slab> = chosen.into_iter().map(|key| slabs.remove(key)).collect();
        for slab in &chosen {
            arena.remove_slab(slab.first);
            usage.reserved -= slab.block.len;
        }
        drop(state);
        for slab in chosen {
            tracing::debug!(bytes = slab.block.len, "pool shrinks");
            // SAFETY: the slab came from upstream, and no block is cut from it.
            unsafe { self.upstream.free(slab.block) };
        }
    }
}

/// Releases slabs that stayed unused from one round to the next, until none is left to watch.
fn sweep<R: Resource>(pool: &Weak<Shared<R>>, idle: Duration) {
    loop {
        std::thread::sleep(idle);
        let Some(pool) = pool.upgrade() else { return };
        pool.release(|slab| !std::mem::take(&mut slab.recent));
        let mut state = pool.state.lock();
        if state.slabs.is_empty() {
            state.swept = false;
            return;
        }
    }
}

// SAFETY: blocks are disjoint, aligned parts of upstream blocks, which are kept while any is live.
unsafe impl<R: Resource> Resource for Pool<R> {
    fn on_host(&self) -> bool {
        self.0.upstream.on_host()
    }

    fn allocate(&self, bytes: usize) -> Result<Block> {
        if bytes > LARGEST_BLOCK {
            return Err(Error::OutOfMemory {
                bytes,
                cause: "larger than the address space".into(),
            });
        }
        let len = bytes.max(1).next_multiple_of(ALIGNMENT);
        let block = self.0.state.lock().take(len);
        block.map_or_else(|| self.grow(len), Ok)
    }

    unsafe fn free(&self, block: Block) {
        let mut state = self.0.state.lock();
        state.usage.in_use -= block.len;
        let slab = state.arena.give_back(block.token);
        state.slabs[slab].recent = true;
    }
}

impl<R: Resource> Drop for Shared<R> {
    fn drop(&mut self) {
        self.release(|_| true);
    }
}

impl<R: Resource> std::fmt::Debug for Pool<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pool").field(&self.usage()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZero;
    use std::ptr::NonNull;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    /// Addresses with no memory behind them, as a GPU's are: touching one would crash the test.
    struct Addresses {
        next: AtomicUsize,
        room: AtomicUsize,
    }

    // SAFETY: blocks are disjoint and aligned, and are not on the host.
    unsafe impl Resource for Addresses {
        fn on_host(&self) -> bool {
            false
        }

        fn allocate(&self, bytes: usize) -> Result<Block> {
            self.room
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |room| room.checked_sub(bytes))
                .map_err(|_| Error::OutOfMemory { bytes, cause: "full".into() })?;
            let start = NonZero::new(self.next.fetch_add(bytes, Ordering::Relaxed)).unwrap();
            Ok(Block { start: NonNull::without_provenance(start), len: bytes, token: 0 })
        }

        unsafe fn free(&self, block: Block) {
            self.room.fetch_add(block.len, Ordering::Relaxed);
        }
    }

    fn pool(room: usize, idle: Duration) -> Pool<Addresses> {
        Pool::new(Addresses { next: ALIGNMENT.into(), room: room.into() }, idle)
    }

    fn free(pool: &Pool<Addresses>, block: Block) {
        // SAFETY: the tests free each block once, into the pool that it came from.
        unsafe { pool.free(block) }
    }

    const NEVER: Duration = Duration::from_secs(3600);

    #[test]
    fn blocks_never_overlap_and_the_pool_is_whole_after_all_frees() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pool = pool(usize::MAX / 2, NEVER);
            let mut live: Vec<Block> = Vec::new();
            for _ in 0..2000 {
                if !live.is_empty() && random.u8(..5) < 2 {
                    free(&pool, live.swap_remove(random.usize(..live.len())));
                    continue;
                }
                let magnitude = random.u32(0..28);
                let bytes = random.usize(1..=1 << magnitude);
                let block = pool.allocate(bytes).unwrap();
                let start = block.start.addr().get();
                assert!(block.len >= bytes && start.is_multiple_of(ALIGNMENT));
                assert!(live.iter().all(|other| {
                    let other_start = other.start.addr().get();
                    other_start + other.len <= start || start + block.len <= other_start
                }));
                live.push(block);
            }
            assert_eq!(pool.usage().in_use, live.iter().map(|block| block.len).sum::<usize>());
            live.into_iter().for_each(|block| free(&pool, block));
            pool.trim();
            assert_eq!(pool.usage(), PoolUsage::default(), "seed {seed}");
        }
    }

    #[test]
    fn a_freed_block_of_any_size_is_reused() {
        for bytes in [1, 4097, 3 << 20, (201 << 20) + 1] {
            let pool = pool(usize::MAX / 2, NEVER);
            let block = pool.allocate(bytes).unwrap();
            let start = block.start;
            free(&pool, block);
            assert_eq!(pool.allocate(bytes).unwrap().start, start);
        }
    }

    #[test]
    fn growing_requests_do_not_pile_up_slabs() {
        let pool = pool(usize::MAX / 2, NEVER);
        for mebibytes in 100..400 {
            free(&pool, pool.allocate(mebibytes << 20).unwrap());
        }
        assert!(pool.usage().reserved < 420 << 20);
    }

    #[test]
    fn a_nearly_full_upstream_gives_what_it_has_and_then_an_error() {
        let pool = pool(1 << 20, NEVER);
        let _block = pool.allocate(1 << 20).unwrap();
        assert!(matches!(pool.allocate(1), Err(Error::OutOfMemory { .. })));
        assert!(matches!(pool.allocate(usize::MAX), Err(Error::OutOfMemory { .. })));
    }

    #[test]
    fn idle_slabs_go_back_and_busy_ones_stay() {
        let pool = pool(usize::MAX / 2, Duration::from_millis(1));
        let _kept = pool.allocate(FIRST_SLAB).unwrap();
        free(&pool, pool.allocate(100 << 20).unwrap());
        let released = (0..10_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            pool.usage().reserved == FIRST_SLAB
        });
        assert!(released, "{pool:?}");
    }
}
