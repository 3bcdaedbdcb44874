//! Passes a buffer from GPU to GPU round a ring, and then sums it over all ranks.
//!
//! ```sh
//! cargo build --features cuda --example gpu && mpiexec -n 2 target/debug/examples/gpu
//! ```
//!
//! With `RANKWIRE_SIMULATE_GPU=true` it needs no GPU.

use rankwire::collective::Group;
use rankwire::{Communicator, Rank, Tag};

const LEN: usize = 1 << 20;

fn main() {
    rankwire::run(|comm| async move {
        let device = comm.device().await?;
        let ahead = |steps: usize| Rank(((comm.rank().index() + steps) % comm.size()) as u32);

        // The upload is only enqueued. The send waits for it, and no thread does.
        let own = device.upload(&vec![comm.rank().0 as f32 + 1.0; LEN])?;
        let sending = comm.send_device(ahead(1), Tag(0), own);
        let receiving =
            comm.recv_device(ahead(comm.size() - 1), Tag(0), device.allocate::<f32>(LEN)?);
        let (_, (mut values, _)) = tokio::try_join!(sending, receiving)?;

        let mut group = Group::new(&comm, "sum").await?;
        group.allreduce_device(&mut values).await?;
        let path = if group.uses_nccl(&device).await? { "NCCL" } else { "host memory" };
        if comm.rank() == Rank(0) {
            println!(
                "the sum is {} on {}, through {path}",
                values.to_vec().await?[0],
                device.info().name
            );
        }
        Ok(())
    });
}
