//! Each rank greets the next one.
//!
//! ```sh
//! cargo build --example ring && mpiexec -n 4 target/debug/examples/ring
//! RANKWIRE_RANKS=4 cargo run --example ring
//! ```

use rankwire::{Communicator, Rank, Tag};

fn main() {
    rankwire::run(|comm| async move {
        let next = Rank((comm.rank().0 + 1) % comm.size() as u32);
        let greeting = comm.send(next, Tag(0), format!("hello from {comm}").into());
        let (_, heard) = futures::try_join!(greeting, comm.recv_any(Tag(0)))?;
        println!("rank {} heard: {}", comm.rank(), str::from_utf8(heard.data())?);
        Ok(())
    });
}
