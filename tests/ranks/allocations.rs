//! What must not allocate, under MPI, where each rank has a process to itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use libtest_mimic::Trial;
use rankwire::border::{Border, Swap, Swaps};
use rankwire::{Comm, Communicator, Rank};

use crate::suite::{self, Outcome, cases};

cases![border_exchanges_in_the_steady_state];

pub fn trials() -> impl Iterator<Item = Trial> {
    suite::trials(&[CASES], &suite::config(), &[2, 4])
        .into_iter()
        .filter(|trial| trial.name().contains("::mpi::"))
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

async fn border_exchanges_in_the_steady_state(comm: Comm) -> Outcome {
    let ahead = |steps: usize| Rank(((comm.rank().index() + steps) % comm.size()) as u32);
    let swap = |steps| Swap::new((0..50).collect(), ahead(steps), ahead(comm.size() - steps), 50);
    let swaps =
        Swaps { local: 50, ghosts: 50 * comm.size(), swaps: (0..comm.size()).map(swap).collect() };
    let mut border = Border::new(&comm, "steady", &swaps).await?;
    let mut tables = [1, 3, 4000].map(|width| (vec![0.0_f32; border.rows() * width], width));
    // Queues may still grow for an order of arrivals that is new, but not in every round.
    let mut quiet_rounds = 0;
    for _ in 0..40 {
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        for (rows, width) in &mut tables {
            border.forward(rows, *width).await?;
            border.start_reverse(rows, *width)?.finish(rows).await?;
        }
        quiet_rounds += usize::from(ALLOCATIONS.load(Ordering::Relaxed) == before);
    }
    assert!(quiet_rounds >= 25, "only {quiet_rounds} of 40 rounds allocated nothing");
    Ok(())
}
