//! Inserted rows that have not been split yet, and how they are cut into slabs.
//!
//! A slab is what one split works on. It should fit the cache, yet give each partition enough rows
//! to be worth a message, so large batches are cut and small ones are joined.

use std::collections::VecDeque;

use arrow_array::RecordBatch;
use arrow_buffer::ScalarBuffer;

use super::chunk::can_join;
use super::size::logical_size;

/// The sizes of slabs.
#[derive(Clone, Copy, Debug)]
pub(super) struct SlabLimits {
    /// With this many rows a slab need not wait for more.
    enough_rows: usize,
    max_rows: usize,
    max_bytes: usize,
}

impl SlabLimits {
    /// No slab is larger than `memory`, unless one row is.
    pub fn new(partitions: usize, memory: usize) -> Self {
        let enough_rows = (1024 * partitions).clamp(4096, 1 << 21);
        Self {
            enough_rows,
            max_rows: (4 * enough_rows).max(1 << 16),
            max_bytes: ((256 << 10) * partitions).clamp(4 << 20, 256 << 20).min(memory),
        }
    }
}

/// Some rows, with their partition numbers if the user gave them.
pub(super) struct Rows {
    pub batch: RecordBatch,
    pub numbers: Option<ScalarBuffer<u32>>,
    pub bytes: usize,
}

impl Rows {
    pub fn new(batch: RecordBatch, numbers: Option<ScalarBuffer<u32>>) -> Self {
        Self { bytes: logical_size(&batch), batch, numbers }
    }

    /// Cuts off the first `count` rows, which are fewer than all.
    fn split_to(&mut self, count: usize) -> Self {
        let rest = self.batch.num_rows() - count;
        let head = Self::new(
            self.batch.slice(0, count),
            self.numbers.as_ref().map(|numbers| numbers.slice(0, count)),
        );
        self.batch = self.batch.slice(count, rest);
        self.numbers = self.numbers.as_ref().map(|numbers| numbers.slice(count, rest));
        self.bytes = self.bytes.saturating_sub(head.bytes);
        head
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    queue: VecDeque<Rows>,
    rows: usize,
    bytes: usize,
    /// How many rows have left in slabs.
    pub taken: usize,
}

impl Backlog {
    pub fn push(&mut self, rows: Rows) {
        self.rows += rows.batch.num_rows();
        self.bytes += rows.bytes;
        self.queue.push_back(rows);
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether a slab is worth splitting now.
    pub fn is_ripe(&self, limits: SlabLimits) -> bool {
        self.rows >= limits.enough_rows || self.bytes >= limits.max_bytes
    }

    /// About how many full slabs it holds.
    pub fn slabs(&self, limits: SlabLimits) -> usize {
        (self.rows / limits.max_rows).max(self.bytes / limits.max_bytes)
    }

    /// The oldest rows, at least one if there are any.
    pub fn take_slab(&mut self, limits: SlabLimits) -> Vec<Rows> {
        let mut slab: Vec<Rows> = Vec::new();
        let (mut rows, mut bytes) = (0, 0);
        while let Some(next) = self.queue.front_mut() {
            let (len, before) = (next.batch.num_rows(), next.bytes);
            let fits = limits.max_bytes.saturating_sub(bytes) / before.div_ceil(len).max(1);
            let fits = fits.min(limits.max_rows - rows).max(slab.is_empty().into());
            if fits == 0 || slab.first().is_some_and(|first| !can_join(&first.batch, &next.batch)) {
                break;
            }
            // A sliver is not worth a slab of its own, so a batch that nearly fits goes whole.
            let whole = len <= fits + fits / 4;
            let (taken, left) = if whole {
                (self.queue.pop_front(), 0)
            } else {
                (Some(next.split_to(fits)), next.bytes)
            };
            let taken = taken.expect("the queue has a front");
            self.bytes -= before - left;
            (rows, bytes) = (rows + taken.batch.num_rows(), bytes + taken.bytes);
            slab.push(taken);
            if !whole || rows >= limits.max_rows {
                break;
            }
        }
        self.rows -= rows;
        self.taken += rows;
        slab
    }
}
