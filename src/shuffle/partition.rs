//! The reading side of a shuffle.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::Stream;

use super::store::{Chunk, Store};
use crate::error::Result;

/// One owned partition: a [`Stream`] of its chunks as they arrive, in no promised order.
///
/// It ends when every rank has finished inserting, or after an error. Dropping it discards the
/// partition, which is no error for anyone. Dropping a pending `next` loses nothing.
pub struct Partition {
    store: Arc<Store>,
    number: usize,
}

impl Partition {
    pub(super) fn new(store: Arc<Store>, number: usize) -> Self {
        Self { store, number }
    }

    /// The partition's number.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Makes the stream wait until the partition is whole, and then give it in a repeatable order:
    /// by source rank, then by [sequence number](super::Inserter::with_sequence), then by call.
    #[must_use]
    pub fn in_order(self) -> Self {
        self.store.want_order(self.number);
        self
    }
}

impl Stream for Partition {
    type Item = Result<Chunk>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let next = ready!(self.store.poll_chunk(self.number, cx));
        budget.made_progress();
        Poll::Ready(next)
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        self.store.discard(self.number);
    }
}

impl std::fmt::Debug for Partition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Partition").field(&self.number).finish()
    }
}
