//! Hand-written MPI on `MPI_COMM_WORLD`, through the `mpi` crate's thin safe calls.

use mpi::collective::SystemOperation;
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

pub fn world() -> SimpleCommunicator {
    SimpleCommunicator::world()
}

pub fn barrier() {
    world().barrier();
}

pub fn max(value: f64) -> f64 {
    let mut most = 0.0;
    world().all_reduce_into(&value, &mut most, SystemOperation::max());
    most
}

pub fn sum(value: u64) -> u64 {
    let mut total = 0;
    world().all_reduce_into(&value, &mut total, SystemOperation::sum());
    total
}

/// Rank 0 sends all `buffers` at once, and rank 1 receives them so. `meanwhile` runs before the wait.
pub fn transfer(buffers: &mut [Vec<u8>], meanwhile: impl FnOnce()) {
    let world = world();
    let other = world.process_at_rank(1 - world.rank());
    mpi::request::multiple_scope(buffers.len(), |scope, requests| {
        for buffer in buffers {
            requests.add(match world.rank() {
                0 => other.immediate_send(scope, &buffer[..]),
                _ => other.immediate_receive_into(scope, &mut buffer[..]),
            });
        }
        meanwhile();
        requests.wait_all(&mut Vec::new());
    });
}

/// The same, but rank 1 learns each length first, so that no message can overrun its buffer.
pub fn transfer_probed(buffers: &mut [Vec<u8>]) {
    let world = world();
    if world.rank() == 0 {
        return transfer(buffers, || {});
    }
    for buffer in buffers {
        world.process_at_rank(0).matched_probe().0.matched_receive_into(&mut buffer[..]);
    }
}

/// Sums in place, which the safe calls cannot.
pub fn allreduce_in_place(values: &mut [f32]) {
    static IN_PLACE: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        let is_open_mpi =
            mpi::environment::library_version().is_ok_and(|name| name.contains("Open MPI"));
        if is_open_mpi { 1 } else { usize::MAX }
    });
    let (start, count) = (values.as_mut_ptr().cast(), values.len() as i32);
    // SAFETY: the buffer holds `count` floats, and that is the library's `MPI_IN_PLACE`.
    unsafe {
        use mpi::ffi::{MPI_Allreduce, RSMPI_COMM_WORLD, RSMPI_FLOAT, RSMPI_SUM};
        MPI_Allreduce(
            std::ptr::without_provenance(*IN_PLACE),
            start,
            count,
            RSMPI_FLOAT,
            RSMPI_SUM,
            RSMPI_COMM_WORLD,
        );
    }
}
