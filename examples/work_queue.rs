//! Rank 0 hands out ranges to whichever worker is free, and adds up the primes that they count.
//!
//! ```sh
//! cargo build --example work_queue && mpiexec -n 3 target/debug/examples/work_queue
//! ```

use rankwire::{Comm, Communicator, CommunicatorExt, Rank, Result, Tag};

const WORK: Tag = Tag(0);
const DONE: Tag = Tag(1);
const LIMIT: u64 = 200_000;
const STEP: u64 = 5000;

async fn hand_out(comm: Comm) -> Result<u64> {
    let mut starts = (0..LIMIT).step_by(STEP as usize);
    let (mut primes, mut workers) = (0, comm.size());
    while workers > 0 {
        let done = comm.recv_any(DONE).await?;
        primes += done.values::<u64>()?.iter().sum::<u64>();
        // An empty message dismisses the worker.
        let work = Vec::from_iter(starts.next());
        workers -= usize::from(work.is_empty());
        comm.send_vec(done.peer, WORK, work).await?;
    }
    Ok(primes)
}

async fn work(comm: &Comm) -> Result<()> {
    let is_prime = |number: &u64| {
        *number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
    };
    comm.send_vec(Rank(0), DONE, vec![0_u64]).await?;
    while let [start] = comm.recv_vec(Rank(0), WORK, vec![0_u64]).await?[..] {
        comm.send_vec(Rank(0), DONE, vec![(start..start + STEP).filter(is_prime).count() as u64])
            .await?;
    }
    Ok(())
}

fn main() {
    rankwire::run(|comm| async move {
        let queue = (comm.rank() == Rank(0)).then(|| tokio::spawn(hand_out(comm.clone())));
        work(&comm).await?;
        if let Some(queue) = queue {
            println!("there are {} primes below {LIMIT}", queue.await??);
        }
        Ok(())
    });
}
