//! An all-to-all shuffle of opaque chunks.
//!
//! Every rank inserts chunks into numbered partitions, and reads the partitions that it owns. A rank
//! receives whether or not it reads, so inserting everything first cannot deadlock.
//!
//! ```
//! use futures::TryStreamExt;
//! use rankwire::shuffle::Shuffle;
//!
//! rankwire::run(|comm| async move {
//!     let (input, partitions) = Shuffle::new("words", 4).start(&comm).await?;
//!     for word in ["to", "be", "or", "not"] {
//!         input.insert(word.len() % 4, word).await?;
//!     }
//!     input.finish().await?;
//!     for partition in partitions {
//!         let number = partition.number();
//!         let chunks: Vec<_> = partition.in_order().try_collect().await?;
//!         println!("partition {number} has {} words", chunks.len());
//!     }
//!     Ok(())
//! })
//! ```

mod inserter;
mod ownership;
mod partition;
mod store;
mod terms;

use std::sync::Arc;

pub use inserter::Inserter;
pub use ownership::Ownership;
#[cfg(feature = "arrow")]
pub(crate) use ownership::check_partitions;
pub use partition::Partition;
pub use store::Chunk;
pub(crate) use store::Place;
use tracing::Instrument;

use self::store::Store;
use self::terms::Terms;
use crate::channel::{Message, Receiver};
use crate::comm::{Communicator, Rank};
use crate::error::{Error, Result};
use crate::job::Comm;

/// The most partitions that a shuffle may have.
pub const MAX_PARTITIONS: usize = 1 << 20;

/// The description of a shuffle. Every rank starts the same one.
#[derive(Clone, Debug)]
#[must_use = "a shuffle does nothing until it is started"]
pub struct Shuffle {
    name: String,
    partitions: usize,
    ownership: Ownership,
    terms: Terms,
}

impl Shuffle {
    /// A shuffle into `partitions` partitions, owned round-robin. Shuffles with different names can
    /// run at once, and start in any order.
    pub fn new(name: impl Into<String>, partitions: usize) -> Self {
        Self {
            name: name.into(),
            partitions,
            ownership: Ownership::RoundRobin,
            terms: Terms::default(),
        }
    }

    /// Says which rank owns which partition.
    pub fn ownership(self, ownership: Ownership) -> Self {
        Self { ownership, ..self }
    }

    /// Adds something that must be the same on all ranks, such as the chunks' format. If it is not,
    /// the shuffle fails with an error that shows both values.
    pub fn agree_on(mut self, what: &str, value: &str) -> Self {
        self.terms.add(what, value);
        self
    }

    /// Starts the shuffle, without waiting for the other ranks. Gives the inserter, and this rank's
    /// partitions in ascending order.
    ///
    /// # Errors
    ///
    /// If the partition count is 0 or above [`MAX_PARTITIONS`], an owner is no rank, or the name is
    /// in use. Ranks that disagree get their error from the inserter or the partitions.
    ///
    /// # Cancel safety
    ///
    /// It resolves at its first poll.
    pub async fn start(self, comm: &Comm) -> Result<(Inserter, Vec<Partition>)> {
        self.start_unless(Ok(()), comm)
    }

    /// Starts the shuffle, or tells the other ranks of the error that keeps this one from it.
    pub(crate) fn start_unless(
        mut self,
        checked: Result<()>,
        comm: &Comm,
    ) -> Result<(Inserter, Vec<Partition>)> {
        let (sender, receiver) = comm.channel(&self.name)?;
        let owners = checked.and_then(|()| self.ownership.owners(self.partitions, comm.size()));
        let owners = owners.inspect_err(|error| sender.abort(&error.to_string()))?;
        self.terms.add("the partition count", &self.partitions.to_string());
        self.terms.add(
            "the owners of the partitions",
            &format!("{:?}", owners.iter().map(|owner| owner.0).collect::<Vec<_>>()),
        );
        let terms = self.terms.encode().into();
        for peer in Rank::all(comm.size()).filter(|&peer| peer != comm.rank()) {
            // A shuffle that has failed already reports that as any other does, through its ends.
            drop(sender.push(peer, &Default::default(), &terms));
        }

        let owned: Vec<usize> =
            (0..owners.len()).filter(|&number| owners[number] == comm.rank()).collect();
        let store = Arc::new(Store::new(&self.name, &owned));
        let partitions =
            owned.iter().map(|&number| Partition::new(Arc::clone(&store), number)).collect();
        let span = tracing::debug_span!("shuffle", name = self.name, rank = %comm.rank(), partitions = self.partitions);
        comm.spawn(receive(receiver, Arc::clone(&store), self.terms, comm.rank()).instrument(span));
        Ok((Inserter::new(sender, store, owners, comm.rank()), partitions))
    }
}

/// Stores what comes, so that credit goes back whether or not the user reads.
async fn receive(mut receiver: Receiver, store: Arc<Store>, terms: Terms, rank: Rank) {
    let (mut chunks, mut bytes) = (0_u64, 0);
    let ended = loop {
        let Message { source, data, label } = match receiver.recv().await {
            Ok(Some(message)) => message,
            ended => break ended.map(drop),
        };
        let stored = match Place::from_label(label) {
            None => terms.compare(rank, source, &data),
            Some(place) => {
                (chunks, bytes) = (chunks + 1, bytes + data.len());
                tracing::trace!(peer = %source, partition = place.partition, bytes = data.len(), "chunk");
                store.add(source, place, data)
            }
        };
        if let Err(error) = stored {
            receiver.abort(&error.to_string());
            break Err::<(), Error>(error);
        }
    };
    tracing::debug!(chunks, bytes, ok = ended.is_ok(), "all has come");
    store.end(ended);
}
