//! The chunks of a rank's own partitions, from their arrival until they are read.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::channel::Label;
use crate::comm::Rank;
use crate::error::{Error, Result};
use crate::memory::Buffer;

/// One inserted chunk, as its partition's owner reads it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chunk {
    /// The rank that inserted it.
    pub source: Rank,
    /// The sequence number of its inserter.
    pub sequence: u64,
    /// Its bytes.
    pub data: Buffer,
    /// Whether these are the very bytes that this rank inserted.
    #[cfg_attr(not(feature = "arrow"), expect(dead_code))]
    pub(crate) stayed: bool,
    call: u64,
}

/// Where a chunk belongs: its partition, and its place among the chunks of its source.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub partition: usize,
    pub sequence: u64,
    /// Counts the calls on the source rank.
    pub call: u64,
}

impl Place {
    /// The empty label is left for the terms.
    pub(super) fn label(self) -> Label {
        [self.partition as u64 + 1, self.sequence, self.call]
    }

    pub(super) fn from_label([partition, sequence, call]: Label) -> Option<Self> {
        Some(Self { partition: partition.checked_sub(1)? as usize, sequence, call })
    }
}

pub(super) struct Store {
    name: String,
    state: Mutex<State>,
}

struct State {
    /// An owned partition has `None` once its reader has gone.
    shelves: FxHashMap<usize, Option<Shelf>>,
    /// This rank has finished inserting.
    sealed: bool,
    ended: Option<Result<()>>,
}

#[derive(Default)]
struct Shelf {
    chunks: VecDeque<Chunk>,
    reader: Option<Waker>,
    order: Order,
}

#[derive(Default, PartialEq)]
enum Order {
    #[default]
    Arrival,
    /// To be sorted when all has come.
    Wanted,
    Sorted,
}

impl Store {
    pub fn new(name: &str, owned: &[usize]) -> Self {
        let shelves = owned.iter().map(|&partition| (partition, Some(Shelf::default()))).collect();
        Self { name: name.into(), state: Mutex::new(State { shelves, sealed: false, ended: None }) }
    }

    /// Stores a chunk from another rank.
    pub fn add(&self, source: Rank, place: Place, data: Buffer) -> Result<()> {
        self.state.lock().add(source, place, data, false)
    }

    /// Stores a chunk that this rank inserts for itself.
    pub fn add_own(&self, rank: Rank, place: Place, data: Buffer) -> Result<()> {
        let mut state = self.state.lock();
        state.ended.clone().transpose()?;
        if state.sealed {
            return Err(Error::Finished { name: self.name.clone() });
        }
        state.add(rank, place, data, true)
    }

    pub fn seal(&self) {
        self.state.lock().sealed = true;
    }

    /// Nothing more will come.
    pub fn end(&self, ended: Result<()>) {
        let mut state = self.state.lock();
        for shelf in state.shelves.values_mut().flatten() {
            if ended.is_err() {
                shelf.chunks = VecDeque::new();
            }
            shelf.reader.take().into_iter().for_each(Waker::wake);
        }
        state.ended = Some(ended);
    }

    pub fn want_order(&self, partition: usize) {
        if let Some(Some(shelf)) = self.state.lock().shelves.get_mut(&partition) {
            shelf.order = Order::Wanted;
        }
    }

    /// Drops what the partition has, and what else comes for it.
    pub fn discard(&self, partition: usize) {
        let _freed_after_unlocking = self.state.lock().shelves.insert(partition, None);
    }

    pub fn poll_chunk(
        &self,
        partition: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Chunk>>> {
        let State { shelves, ended, .. } = &mut *self.state.lock();
        let Some(slot) = shelves.get_mut(&partition) else { return Poll::Ready(None) };
        let Some(shelf) = slot else { return Poll::Ready(None) };
        match ended {
            Some(Err(error)) => {
                *slot = None;
                Poll::Ready(Some(Err(error.clone())))
            }
            Some(Ok(())) => {
                if shelf.order == Order::Wanted {
                    shelf
                        .chunks
                        .make_contiguous()
                        .sort_by_key(|chunk| (chunk.source, chunk.sequence, chunk.call));
                    shelf.order = Order::Sorted;
                }
                Poll::Ready(shelf.chunks.pop_front().map(Ok))
            }
            None if shelf.order == Order::Arrival && !shelf.chunks.is_empty() => {
                Poll::Ready(shelf.chunks.pop_front().map(Ok))
            }
            None => {
                shelf.reader = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl State {
    fn add(
        &mut self,
        source: Rank,
        Place { partition, sequence, call }: Place,
        data: Buffer,
        stayed: bool,
    ) -> Result<()> {
        let Some(shelf) = self.shelves.get_mut(&partition) else {
            return Err(Error::Malformed(format!(
                "chunk from rank {source}: partition {partition} is not owned here"
            )));
        };
        if let Some(shelf) = shelf {
            shelf.chunks.push_back(Chunk { source, sequence, data, stayed, call });
            if shelf.order == Order::Arrival {
                shelf.reader.take().into_iter().for_each(Waker::wake);
            }
        }
        Ok(())
    }
}
