//! Rank 0 of a job whose other ranks are written in C, Fortran or Python: it doubles their numbers.
//!
//! ```sh
//! mpiexec -n 1 target/debug/examples/foreign_peer : -n 1 ./peer : -n 1 python peer.py
//! ```

use rankwire::comm::Mpi;
use rankwire::{Communicator, CommunicatorExt, Config, Result, Tag};

fn main() -> Result<()> {
    let mpi = Mpi::init(&Config::load(None)?)?;
    let world = mpi.attach_world()?;
    futures::executor::block_on(async {
        for _ in 1..world.size() {
            let asked = world.recv_any(Tag(1)).await?;
            let doubled = asked.values::<f64>()?.iter().map(|value| 2.0 * value).collect();
            world.send_vec(asked.peer, Tag(2), doubled).await?;
        }
        Result::<()>::Ok(())
    })?;
    mpi.finalize();
    Ok(())
}
