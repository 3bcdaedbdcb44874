//! A pool over any resource: when to take slabs from upstream, and when to give them back.
//!
//! What a stream frees goes to that stream's own list, from which it can take it again at once.
//! Anyone else first waits for an event. That is recorded only when somebody needs it, so the usual
//! allocation and free make no call to the driver.

mod arena;

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use self::arena::{Arena, ListId, READY, SpanId, sure_fit};
use super::device::Event;
use super::{ALIGNMENT, Block, Resource, Stream};
use crate::error::{Error, Result};

/// Slabs grow with the pool from the first size to the second, so that little of it is never used.
const FIRST_SLAB: usize = 2 << 20;
const USUAL_SLAB: usize = 64 << 20;
const LARGEST_BLOCK: usize = isize::MAX as usize / 2;

/// Cuts blocks out of large slabs from an upstream resource, and joins them again when freed.
///
/// It serves host, pinned and GPU memory alike, in stream order, and never reads or writes it. For a
/// maximum size, put a [`Limited`](super::Limited) under it. A slab that stays unused for the idle time goes back
/// upstream, at the latest after twice that time.
pub struct Pool<R: Resource>(Arc<Shared<R>>);

/// How much memory a [`Pool`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUsage {
    /// Bytes in blocks that have not been freed.
    pub in_use: usize,
    /// Bytes taken from upstream.
    pub reserved: usize,
}

struct Shared<R: Resource> {
    upstream: R,
    idle: Duration,
    state: Mutex<State>,
}

struct State {
    arena: Arena,
    slabs: slab::Slab<Slab>,
    /// The streams that have freed something.
    holders: Vec<Holder>,
    usage: PoolUsage,
    /// Whether a thread is watching for idle slabs.
    swept: bool,
}

struct Slab {
    block: Block,
    first: SpanId,
    /// Whether a block has come back to it since the last sweep.
    recent: bool,
    /// Whether it stays however long it is idle.
    kept: bool,
}

struct Holder {
    stream: Stream,
    list: ListId,
    /// Recorded since the last free, if at all.
    event: Option<Event>,
}

impl<R: Resource> Pool<R> {
    /// An empty pool that keeps unused slabs for `idle`.
    pub fn new(upstream: R, idle: Duration) -> Self {
        let state = State {
            arena: Arena::new(),
            slabs: slab::Slab::new(),
            holders: Vec::new(),
            usage: PoolUsage::default(),
            swept: false,
        };
        Self(Arc::new(Shared { upstream, idle, state: Mutex::new(state) }))
    }

    /// How much memory the pool holds now.
    pub fn usage(&self) -> PoolUsage {
        self.0.state.lock().usage
    }

    /// Takes `bytes` from upstream as one slab, which stays however long it is idle: an initial size.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`].
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        if bytes >= ALIGNMENT {
            let block = self.0.upstream.allocate(bytes, None)?;
            self.0.state.lock().add_slab(block, true);
        }
        Ok(())
    }

    /// Gives every unused slab back upstream now. It blocks until the streams that have freed
    /// something have come that far.
    pub fn trim(&self) {
        self.0.trim();
    }

    /// Takes a slab that has room for `len`, and cuts the block from it.
    fn grow(&self, len: usize) -> Result<Block> {
        let needed = sure_fit(len);
        // Unused slabs have proved too small. Trading them in keeps ever larger requests from
        // piling up slabs.
        let mut traded = if self.0.upstream.frees_slowly() { needed } else { 0 };
        self.0.release(|slab| {
            let wanted = traded < needed && !slab.kept;
            traded += slab.block.len;
            wanted
        });
        let usual = (self.usage().reserved / 8).clamp(FIRST_SLAB, USUAL_SLAB);
        let upstream = &self.0.upstream;
        let block =
            upstream.allocate(needed.max(usual).next_multiple_of(FIRST_SLAB), None).or_else(|_| {
                self.trim();
                upstream.allocate(len, None)
            });
        let mut state = self.0.state.lock();
        let block = match block {
            Ok(block) => block,
            Err(Error::OutOfMemory { cause, .. }) => {
                let PoolUsage { in_use, reserved } = state.usage;
                let cause =
                    format!("{cause}; the pool has {in_use} of its {reserved} bytes in use");
                // Waiting for the streams may have made room.
                return state.take(len, READY).ok_or(Error::OutOfMemory { bytes: len, cause });
            }
            Err(other) => return Err(other),
        };
        state.add_slab(block, false);
        if !state.swept {
            let pool = Arc::downgrade(&self.0);
            let idle = self.0.idle.max(Duration::from_millis(1));
            let sweeper = std::thread::Builder::new().name("rankwire-pool".into());
            // Without the thread the pool still works, and the next growth tries again.
            state.swept = sweeper.spawn(move || sweep(&pool, idle)).is_ok();
        }
        Ok(state.take(len, READY).expect("the new slab fits, and is the first of its class"))
    }
}

impl State {
    fn add_slab(&mut self, block: Block, kept: bool) {
        tracing::debug!(bytes = block.len, "pool grows");
        self.usage.reserved += block.len;
        let entry = self.slabs.vacant_entry();
        let first = self.arena.add_slab(entry.key() as u32, block.len - block.len % ALIGNMENT);
        entry.insert(Slab { block, first, recent: true, kept });
    }

    #[inline]
    fn take(&mut self, len: usize, list: ListId) -> Option<Block> {
        let span = self.arena.take(len, list)?;
        self.usage.in_use += len;
        let extent = self.arena[span];
        let slab = self.slabs[extent.slab as usize].block.start;
        let start = slab.map_addr(|start| start.saturating_add(extent.offset));
        Some(Block { start, len, token: span.0 as usize })
    }

    /// The list of `stream`, to which something is about to be added.
    #[inline]
    fn list_to_fill(&mut self, stream: &Stream) -> ListId {
        if let Some(holder) = self.holders.iter_mut().find(|holder| holder.stream == *stream) {
            holder.event = None;
            return holder.list;
        }
        let list = self.arena.add_list();
        self.holders.push(Holder { stream: stream.clone(), list, event: None });
        list
    }

    /// Makes ready what its streams are done with. Gives the events that the rest waits for.
    fn settle(&mut self) -> Vec<Event> {
        let mut pending = Vec::new();
        self.holders.retain_mut(|holder| {
            holder.event = holder.event.take().or_else(|| holder.stream.record().ok());
            // A stream that takes no event has failed, and does no more work.
            let event = holder.event.clone().filter(Event::is_pending);
            let stays = event.map(|event| pending.push(event)).is_some();
            if !stays {
                self.arena.merge(holder.list, READY);
            }
            stays
        });
        pending
    }

    /// Looks further than the stream's own list and the ready one, before the pool grows.
    #[cold]
    fn take_elsewhere(&mut self, len: usize, stream: Option<&Stream>) -> Result<Option<Block>> {
        self.settle();
        let block = self.take(len, READY);
        let (None, Some(stream), false) = (&block, stream, self.holders.is_empty()) else {
            return Ok(block);
        };
        let own = self.list_to_fill(stream);
        while let Some(other) = self.holders.iter().position(|holder| holder.list != own) {
            stream.wait(self.holders[other].event.as_ref().expect("it has just been settled"))?;
            self.arena.merge(self.holders.swap_remove(other).list, own);
            if let Some(block) = self.take(len, own) {
                return Ok(Some(block));
            }
        }
        // Neighbours join only within one list.
        self.arena.merge(READY, own);
        Ok(self.take(len, own))
    }
}

impl<R: Resource> Shared<R> {
    fn trim(&self) {
        let pending = self.state.lock().settle();
        pending.iter().for_each(Event::block);
        self.release(|_| true);
    }

    /// Frees the unused slabs that `choose` picks.
    fn release(&self, mut choose: impl FnMut(&mut Slab) -> bool) {
        let mut state = self.state.lock();
        state.settle();
        let State { arena, slabs, usage, .. } = &mut *state;
        let chosen: Vec<usize> = slabs
            .iter_mut()
            .filter_map(|(key, slab)| (arena.is_vacant(slab.first) && choose(slab)).then_some(key))
            .collect();
        let chosen: Vec<Slab> = chosen.into_iter().map(|key| slabs.remove(key)).collect();
        for slab in &chosen {
            arena.remove_slab(slab.first);
            usage.reserved -= slab.block.len;
        }
        drop(state);
        for slab in chosen {
            tracing::debug!(bytes = slab.block.len, "pool shrinks");
            // SAFETY: the slab came from upstream, and no block is cut from it.
            unsafe { self.upstream.free(slab.block, None) };
        }
    }
}

/// Releases slabs that stayed unused from one round to the next, until none is left to watch.
fn sweep<R: Resource>(pool: &Weak<Shared<R>>, idle: Duration) {
    loop {
        std::thread::sleep(idle);
        let Some(pool) = pool.upgrade() else { return };
        pool.release(|slab| !std::mem::take(&mut slab.recent) && !slab.kept);
        let mut state = pool.state.lock();
        if state.slabs.is_empty() {
            state.swept = false;
            return;
        }
    }
}

// SAFETY: blocks are disjoint, aligned parts of upstream blocks, which are kept while any is live.
unsafe impl<R: Resource> Resource for Pool<R> {
    fn on_host(&self) -> bool {
        self.0.upstream.on_host()
    }

    fn allocate(&self, bytes: usize, stream: Option<&Stream>) -> Result<Block> {
        if bytes > LARGEST_BLOCK {
            return Err(Error::OutOfMemory {
                bytes,
                cause: "larger than the address space".into(),
            });
        }
        let len = bytes.max(1).next_multiple_of(ALIGNMENT);
        let mut state = self.0.state.lock();
        let own =
            stream.and_then(|stream| state.holders.iter().find(|holder| holder.stream == *stream));
        let own = own.map(|holder| holder.list).and_then(|list| state.take(len, list));
        if let Some(block) = own.or_else(|| state.take(len, READY)) {
            return Ok(block);
        }
        let block = state.take_elsewhere(len, stream)?;
        drop(state);
        block.map_or_else(|| self.grow(len), Ok)
    }

    unsafe fn free(&self, block: Block, stream: Option<&Stream>) {
        let mut state = self.0.state.lock();
        state.usage.in_use -= block.len;
        let list = stream.map_or(READY, |stream| state.list_to_fill(stream));
        let slab = state.arena.give_back(SpanId(block.token as u32), list);
        state.slabs[slab as usize].recent = true;
    }
}

impl<R: Resource> Drop for Shared<R> {
    fn drop(&mut self) {
        self.trim();
    }
}

impl<R: Resource> std::fmt::Debug for Pool<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pool").field(&self.usage()).finish()
    }
}

#[cfg(test)]
mod tests;
