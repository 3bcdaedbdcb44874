//! Delay and faults on request.

use std::ops::RangeInclusive;
use std::time::Duration;

use parking_lot::Mutex;

use crate::comm::address::Envelope;
use crate::error::{Error, Result};
use crate::memory::{Block, HostPages, Memory, Pool, Resource, Stream};

/// How the in-process network misbehaves. The default is a perfect network.
///
/// On a single-threaded runtime with a paused clock, one seed always gives the same run.
///
/// ```
/// use rankwire::comm::{LocalCommunicator, Simulation};
/// use rankwire::{Communicator, Config, Rank, Tag};
///
/// let network = Simulation { failure_rate: 1.0, ..Simulation::default() };
/// let ranks = LocalCommunicator::simulated(2, &Config::default(), network);
/// let send = ranks[0].send(Rank(1), Tag(0), "lost".into());
/// assert!(rankwire::futures::executor::block_on(send).is_err());
/// ```
#[derive(Clone, Debug)]
pub struct Simulation {
    /// Seeds the delays and the faults.
    pub seed: u64,
    /// Each message takes a time from this range, which reorders whatever MPI may reorder. Delays
    /// use tokio's clock, so ranks must then send from a tokio runtime.
    pub delay: RangeInclusive<Duration>,
    /// The share of sends that fail, from 0 to 1.
    pub failure_rate: f64,
    /// The share of allocations that fail, from 0 to 1.
    pub allocation_failure_rate: f64,
}

impl Default for Simulation {
    fn default() -> Self {
        Self {
            seed: 0,
            delay: Duration::ZERO..=Duration::ZERO,
            failure_rate: 0.0,
            allocation_failure_rate: 0.0,
        }
    }
}

pub(super) struct Network {
    simulation: Simulation,
    random: Mutex<fastrand::Rng>,
}

impl Network {
    pub fn new(simulation: Simulation) -> Self {
        Self { random: Mutex::new(fastrand::Rng::with_seed(simulation.seed)), simulation }
    }

    pub fn fault(&self, Envelope { peer, tag }: Envelope) -> Result<()> {
        let rate = self.simulation.failure_rate;
        if rate > 0.0 && self.random.lock().f64() < rate {
            let operation = format!("send to rank {peer} with tag {tag}");
            return Err(Error::Transport { operation, cause: "simulated fault".into() });
        }
        Ok(())
    }

    pub fn delay(&self) -> Option<Duration> {
        let (least, most) = (*self.simulation.delay.start(), *self.simulation.delay.end());
        (!most.is_zero())
            .then(|| least + most.saturating_sub(least).mul_f64(self.random.lock().f64()))
    }
}

/// A pool that fails now and then.
struct Unreliable {
    pool: Pool<HostPages>,
    rate: f64,
    random: Mutex<fastrand::Rng>,
}

// SAFETY: every block is the pool's.
unsafe impl Resource for Unreliable {
    fn on_host(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize, stream: Option<&Stream>) -> Result<Block> {
        if self.random.lock().f64() < self.rate {
            return Err(Error::OutOfMemory { bytes, cause: "simulated fault".into() });
        }
        self.pool.allocate(bytes, stream)
    }

    unsafe fn free(&self, block: Block, stream: Option<&Stream>) {
        // SAFETY: the caller's promise.
        unsafe { self.pool.free(block, stream) }
    }
}

impl Simulation {
    pub(super) fn memory(&self, config: &crate::Config) -> Memory {
        if self.allocation_failure_rate <= 0.0 {
            return Memory::pooled(config);
        }
        let (pool, random) = (
            Pool::new(HostPages::Huge, config.pool_idle),
            Mutex::new(fastrand::Rng::with_seed(!self.seed)),
        );
        Memory::new(std::sync::Arc::new(Unreliable {
            pool,
            rate: self.allocation_failure_rate,
            random,
        }))
        .expect("it is on the host")
    }
}
