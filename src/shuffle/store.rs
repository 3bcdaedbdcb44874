//! The chunks of a rank's own partitions, from their arrival until they are read.
//!
//! A chunk stays in memory if the budget has room for it. Otherwise it joins a short queue that one
//! thread at a time writes to the spill file, and reaches its shelf from there. Whoever adds chunks
//! waits for [`room`](Store::room) first, which bounds that queue.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::chunk::Place;
use super::shelf::{Body, Entry, Order, Shelf};
use super::statistics::{Statistics, Volume};
use crate::comm::Rank;
use crate::config::Codec;
use crate::error::{Error, Result};
use crate::memory::{
    Budget, Buffer, Memory, Reservation, SpillFile, compress, default_spill_folder,
};

/// What a store is set up with.
pub(super) struct Setup {
    pub name: String,
    pub rank: Rank,
    pub ranks: usize,
    pub memory: Memory,
    pub runtime: Handle,
    pub budget: Budget,
    pub spill_folder: Option<PathBuf>,
    pub spill_codec: Codec,
}

pub(super) struct Store {
    pub setup: Setup,
    pub share: usize,
    state: Mutex<State>,
    /// Rung when the spill queue has shrunk, or the shuffle has failed.
    drained: Notify,
}

struct State {
    /// Only partitions that still have a reader.
    shelves: FxHashMap<usize, Shelf>,
    stored: Reservation,
    working: Option<Reservation>,
    to_spill: Vec<(usize, Entry)>,
    /// The bytes of that queue, and of the write that is under way.
    unwritten: usize,
    spill: Option<Arc<SpillFile>>,
    /// This rank has finished inserting.
    sealed: bool,
    ended: Option<Result<()>>,
    statistics: Statistics,
}

impl Store {
    /// A quarter of a shuffle's working memory. Splitting, sending, receiving and spilling each have
    /// one, so that none can starve another.
    pub fn share_of(budget: &Budget) -> usize {
        (budget.limit() / 32).min(256 << 20)
    }

    pub fn new(setup: Setup, owned: &[usize]) -> Self {
        let working = 4 * Self::share_of(&setup.budget);
        let statistics = Statistics {
            sent: vec![Volume::default(); setup.ranks],
            received: vec![Volume::default(); setup.ranks],
            partitions: owned.iter().map(|&partition| (partition, Volume::default())).collect(),
            working_memory: working,
            ..Statistics::default()
        };
        let state = State {
            shelves: owned.iter().map(|&partition| (partition, Shelf::default())).collect(),
            stored: setup.budget.reserve(0),
            working: Some(setup.budget.reserve(working)),
            to_spill: Vec::new(),
            unwritten: 0,
            spill: None,
            sealed: false,
            ended: None,
            statistics,
        };
        Self { setup, share: working / 4, state: Mutex::new(state), drained: Notify::new() }
    }

    /// Stores a chunk. `own` says that this rank inserts it for itself.
    pub fn add(
        self: &Arc<Self>,
        source: Rank,
        own: bool,
        place: Place,
        codec: Codec,
        data: Buffer,
    ) -> Result<()> {
        let state = &mut *self.state.lock();
        state.ended.clone().transpose()?;
        if own && state.sealed {
            return Err(Error::Finished { name: self.setup.name.clone() });
        }
        let Place { partition, sequence, call, rows } = place;
        let statistics = &mut state.statistics;
        let Ok(index) =
            statistics.partitions.binary_search_by_key(&partition, |(number, _)| *number)
        else {
            return Err(Error::Malformed(format!(
                "chunk from rank {source}: partition {partition} is not owned here"
            )));
        };
        statistics.partitions[index].1.add(data.len(), rows);
        statistics.received[source.index()].add(data.len(), rows);
        if own {
            statistics.sent[source.index()].add(data.len(), rows);
        }
        let Some(shelf) = state.shelves.get_mut(&partition) else { return Ok(()) };
        let entry = Entry {
            source,
            sequence,
            call,
            codec,
            stayed: own,
            body: Body::Memory(Box::new(data)),
        };
        // A quarter of the budget stays free for the working memory of shuffles that start later.
        if state.stored.try_grow(entry.charge(), self.setup.budget.limit() / 4) {
            shelf.push(entry);
        } else {
            if state.unwritten == 0 {
                let store = Arc::clone(self);
                self.setup.runtime.spawn_blocking(move || {
                    store.spill().unwrap_or_else(|error| store.end(Err(error)))
                });
            }
            state.unwritten += entry.charge();
            state.to_spill.push((partition, entry));
        }
        statistics.peak_memory = statistics.peak_memory.max(state.stored.bytes() + state.unwritten);
        Ok(())
    }

    /// Writes the queue until it is empty. What comes during one write makes up the next.
    fn spill(&self) -> Result<()> {
        let Setup { spill_folder, spill_codec, memory, .. } = &self.setup;
        let existing = self.state.lock().spill.clone();
        let create = || {
            SpillFile::create(
                &spill_folder.clone().unwrap_or_else(|| default_spill_folder("/var/tmp".as_ref())),
            )
        };
        let file = existing.map_or_else(|| create().map(Arc::new), Ok)?;
        loop {
            let mut queue = std::mem::take(&mut self.state.lock().to_spill);
            let charge: usize = queue.iter().map(|(_, entry)| entry.charge()).sum();
            let mut records = Vec::with_capacity(queue.len());
            for (_, entry) in &mut queue {
                let Body::Memory(data) = &entry.body else { unreachable!("it is spilled once") };
                let mut data = Buffer::clone(data);
                if entry.codec == Codec::None {
                    (entry.codec, data) = compress(*spill_codec, data, memory)?;
                }
                records.push(data);
            }
            let places = file.append(records.iter().map(|record| &record[..]))?;
            tracing::debug!(name = self.setup.name, rank = %self.setup.rank, chunks = places.len(), bytes = charge, "spilled");

            let state = &mut *self.state.lock();
            for ((partition, entry), place) in queue.into_iter().zip(places) {
                state.statistics.spilled_bytes += place.len as u64;
                if let Some(shelf) =
                    state.shelves.get_mut(&partition).filter(|_| state.ended.is_none())
                {
                    shelf.push(Entry { body: Body::Disk(place), stayed: false, ..entry });
                }
            }
            state.spill = Some(Arc::clone(&file));
            state.unwritten -= charge;
            state.let_go();
            self.drained.notify_waiters();
            if state.unwritten == 0 {
                return Ok(());
            }
        }
    }

    /// Waits until more chunks may be added.
    pub async fn room(&self) -> Result<()> {
        self.until_unwritten(self.share / 2).await
    }

    /// Waits until every chunk is on its shelf.
    pub async fn settled(&self) -> Result<()> {
        self.until_unwritten(0).await
    }

    pub fn error(&self) -> Option<Error> {
        self.state.lock().ended.clone()?.err()
    }

    /// Waits until the store has failed.
    pub async fn failure(&self) -> Error {
        loop {
            let changed = self.drained.notified();
            if let Some(error) = self.error() {
                return error;
            }
            changed.await;
        }
    }

    async fn until_unwritten(&self, most: usize) -> Result<()> {
        let check = || {
            let state = self.state.lock();
            state.ended.clone().transpose().map(|_| state.unwritten <= most)
        };
        while !check()? {
            let drained = self.drained.notified();
            if !check()? {
                drained.await;
            }
        }
        Ok(())
    }

    pub fn seal(&self) {
        self.state.lock().sealed = true;
    }

    /// Nothing more will come. The first call counts.
    pub fn end(&self, ended: Result<()>) {
        let state = &mut *self.state.lock();
        let failed = state.ended.get_or_insert(ended).is_err();
        for shelf in state.shelves.values_mut() {
            if failed {
                state
                    .stored
                    .shrink(std::mem::take(&mut shelf.entries).iter().map(Entry::charge).sum());
            }
            shelf.wake();
        }
        state.let_go();
        self.drained.notify_waiters();
    }

    pub fn want_order(&self, partition: usize) {
        if let Some(shelf) = self.state.lock().shelves.get_mut(&partition) {
            shelf.order = Order::Wanted;
        }
    }

    /// Drops what the partition has, and what else comes for it.
    pub fn discard(&self, partition: usize) {
        let mut state = self.state.lock();
        let shelf = state.shelves.remove(&partition);
        state.stored.shrink(shelf.iter().flat_map(|shelf| &shelf.entries).map(Entry::charge).sum());
        state.let_go();
        drop(state);
    }

    /// Moves the partition's next chunks to `into`, none if it has ended. Gives the file that
    /// spilled ones are in.
    pub fn poll_take(
        &self,
        partition: usize,
        into: &mut VecDeque<Entry>,
        cx: &Context<'_>,
    ) -> Poll<Result<Option<Arc<SpillFile>>>> {
        let state = &mut *self.state.lock();
        let whole = state.ended.clone().transpose()?.is_some();
        // Every partition may be read at once.
        let read_ahead = (self.share / state.shelves.len().clamp(1, 16)).min(4 << 20);
        let Some(shelf) = state.shelves.get_mut(&partition) else { return Poll::Ready(Ok(None)) };
        shelf.take(whole, read_ahead, into);
        if into.is_empty() && !whole {
            shelf.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        state.stored.shrink(into.iter().map(Entry::charge).sum());
        Poll::Ready(Ok(state
            .spill
            .clone()
            .filter(|_| into.iter().any(|entry| entry.charge() == 0))))
    }

    /// Counts a chunk that went to another rank.
    pub fn note_sent(&self, to: Rank, bytes: usize, rows: u32) {
        self.state.lock().statistics.sent[to.index()].add(bytes, rows);
    }

    pub fn note_waited(&self, waited: Duration) {
        self.state.lock().statistics.waiting_seconds += waited.as_secs_f64();
    }

    pub fn statistics(&self) -> Statistics {
        self.state.lock().statistics.clone()
    }
}

impl State {
    /// Gives up the spill file and the working memory once nothing can need them.
    fn let_go(&mut self) {
        let failed = matches!(self.ended, Some(Err(_)));
        if failed || self.shelves.is_empty() {
            self.spill = None;
        }
        if self.ended.is_some() && self.spill.is_none() {
            self.working = None;
        }
    }
}
