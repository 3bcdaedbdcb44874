//! Which rank owns which partition.

use std::sync::Arc;

use super::MAX_PARTITIONS;
use crate::comm::Rank;
use crate::error::{Error, Result};

/// How partitions are dealt to ranks.
#[derive(Clone)]
pub enum Ownership {
    /// Partition `p` belongs to rank `p % size`.
    RoundRobin,
    /// Each rank owns a run of neighbouring partitions, rank 0 the first.
    Blocks,
    /// A function of the partition number, which must be the same on every rank.
    Custom(Arc<dyn Fn(usize) -> Rank + Send + Sync>),
}

impl Ownership {
    /// [`Ownership::Custom`] from a closure.
    pub fn custom(owner: impl Fn(usize) -> Rank + Send + Sync + 'static) -> Self {
        Self::Custom(Arc::new(owner))
    }

    /// The owner of each partition.
    pub(super) fn owners(&self, partitions: usize, size: usize) -> Result<Vec<Rank>> {
        check_partitions(partitions)?;
        let owner = |partition: usize| match self {
            Self::RoundRobin => Ok(Rank((partition % size) as u32)),
            Self::Blocks => Ok(Rank((partition as u64 * size as u64 / partitions as u64) as u32)),
            Self::Custom(owner) => {
                let rank = owner(partition);
                rank.check(size).map(|()| rank)
            }
        };
        (0..partitions).map(owner).collect()
    }
}

pub(crate) fn check_partitions(partitions: usize) -> Result<()> {
    if (1..=MAX_PARTITIONS).contains(&partitions) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the partition count is {partitions}, and must be from 1 to {MAX_PARTITIONS}"
    )))
}

impl std::fmt::Debug for Ownership {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::RoundRobin => "RoundRobin",
            Self::Blocks => "Blocks",
            Self::Custom(_) => "Custom",
        })
    }
}
