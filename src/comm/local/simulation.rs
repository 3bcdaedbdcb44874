//! Delay and faults on request.

use std::ops::RangeInclusive;
use std::time::Duration;

use parking_lot::Mutex;

use crate::comm::address::Envelope;
use crate::error::{Error, Result};

/// How the in-process network misbehaves. The default is a perfect network.
///
/// On a single-threaded runtime with a paused clock, one seed always gives the same run.
#[derive(Clone, Debug)]
pub struct Simulation {
    /// Seeds the delays and the faults.
    pub seed: u64,
    /// Each message takes a time from this range, which reorders whatever MPI may reorder. Delays
    /// use tokio's clock, so ranks must then send from a tokio runtime.
    pub delay: RangeInclusive<Duration>,
    /// The share of sends that fail, from 0 to 1.
    pub failure_rate: f64,
}

impl Default for Simulation {
    fn default() -> Self {
        Self { seed: 0, delay: Duration::ZERO..=Duration::ZERO, failure_rate: 0.0 }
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
