use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;
use crate::memory::{Counted, Counts, Limited, Retrying};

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

    fn allocate(&self, bytes: usize, _: Option<&Stream>) -> Result<Block> {
        self.room
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |room| room.checked_sub(bytes))
            .map_err(|_| Error::OutOfMemory { bytes, cause: "full".into() })?;
        let start = NonZero::new(self.next.fetch_add(bytes, Ordering::Relaxed)).unwrap();
        Ok(Block { start: NonNull::without_provenance(start), len: bytes, token: 0 })
    }

    unsafe fn free(&self, block: Block, _: Option<&Stream>) {
        self.room.fetch_add(block.len, Ordering::Relaxed);
    }
}

fn pool(room: usize, idle: Duration) -> Pool<Addresses> {
    Pool::new(Addresses { next: ALIGNMENT.into(), room: room.into() }, idle)
}

fn free(pool: &Pool<Addresses>, block: Block) {
    // SAFETY: the tests free each block once, into the pool that it came from.
    unsafe { pool.free(block, None) }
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
            let block = pool.allocate(bytes, None).unwrap();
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
        let block = pool.allocate(bytes, None).unwrap();
        let start = block.start;
        free(&pool, block);
        assert_eq!(pool.allocate(bytes, None).unwrap().start, start);
    }
}

#[test]
fn growing_requests_do_not_pile_up_slabs() {
    let pool = pool(usize::MAX / 2, NEVER);
    for mebibytes in 100..400 {
        free(&pool, pool.allocate(mebibytes << 20, None).unwrap());
    }
    assert!(pool.usage().reserved < 420 << 20);
}

#[test]
fn a_nearly_full_upstream_gives_what_it_has_and_then_an_error() {
    let pool = pool(1 << 20, NEVER);
    let _block = pool.allocate(1 << 20, None).unwrap();
    assert!(matches!(pool.allocate(1, None), Err(Error::OutOfMemory { .. })));
    assert!(matches!(pool.allocate(usize::MAX, None), Err(Error::OutOfMemory { .. })));
}

#[test]
fn idle_slabs_go_back_and_busy_ones_stay() {
    let pool = pool(usize::MAX / 2, Duration::from_millis(1));
    let _kept = pool.allocate(FIRST_SLAB, None).unwrap();
    free(&pool, pool.allocate(100 << 20, None).unwrap());
    let released = (0..10_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        pool.usage().reserved == FIRST_SLAB
    });
    assert!(released, "{pool:?}");
}

#[test]
fn an_initial_size_stays_and_a_maximum_is_an_error_with_the_sizes() {
    let upstream =
        Arc::new(Counted::new(Addresses { next: ALIGNMENT.into(), room: usize::MAX.into() }));
    let pool = Pool::new(Limited::new(Arc::clone(&upstream), 10 << 20), Duration::from_millis(1));
    pool.reserve(3 << 20).unwrap();
    let blocks = [3 << 20, 7 << 20].map(|bytes| pool.allocate(bytes, None).unwrap());
    let message = pool.allocate(512, None).unwrap_err().to_string();
    assert_eq!(
        message,
        "cannot allocate 512 bytes: 10485760 bytes are taken, and the limit is 10485760; the pool has 10485760 of its 10485760 bytes in use"
    );
    // SAFETY: they are this pool's.
    blocks.into_iter().for_each(|block| unsafe { pool.free(block, None) });
    assert!((0..10_000).any(|_| {
        std::thread::sleep(Duration::from_millis(1));
        upstream.counts().bytes == 3 << 20
    }));
    pool.trim();
    assert_eq!(
        upstream.counts(),
        Counts { bytes: 0, peak_bytes: 10 << 20, blocks: 0, allocations: 2 }
    );
}

#[test]
fn a_callback_can_free_memory_for_a_second_try() {
    let inner = Arc::new(pool(1 << 20, NEVER));
    let hoard =
        Mutex::new((0..4).map(|_| inner.allocate(1 << 18, None).unwrap()).collect::<Vec<_>>());
    let resource = Retrying::new(Arc::clone(&inner), move |_| {
        hoard.lock().pop().map(|block| free(&inner, block)).is_some()
    });
    assert_eq!(resource.allocate(1 << 19, None).unwrap().len, 1 << 19);
    assert!(matches!(resource.allocate(1 << 20, None), Err(Error::OutOfMemory { .. })));
}
