//! The pool's bookkeeping: which parts of which slabs are free.
//!
//! Two-level segregated fit: free spans are listed by size class, and two bitmaps find the smallest
//! class that is sure to fit, so taking and giving back cost the same however many spans there are.
//! The records lie outside the slabs, which are only numbers here and may be any kind of memory.
//!
//! Invariant: the spans of a slab tile it, and no two neighbours are both free.

use slab::Slab;

/// Each power of two is cut into 2^5 classes, so a fit is at most 3% larger than needed.
const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = usize::BITS as usize;

/// Names a span for as long as it is taken.
pub(super) type SpanId = usize;

/// A place in a slab.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub slab: usize,
    pub offset: usize,
    pub len: usize,
}

struct Span {
    extent: Extent,
    free: bool,
    /// Neighbours in the slab.
    left: Option<SpanId>,
    right: Option<SpanId>,
    /// Neighbours in the list of its size class, while it is free.
    previous: Option<SpanId>,
    next: Option<SpanId>,
}

pub(super) struct Arena {
    spans: Slab<Span>,
    heads: Vec<[Option<SpanId>; STEPS]>,
    levels_in_use: u64,
    steps_in_use: [u32; LEVELS],
}

/// The class that a free span of `len` is listed in. Lengths are at least `STEPS`.
fn class(len: usize) -> (usize, usize) {
    let level = len.ilog2();
    (level as usize, (len >> (level - STEP_BITS)) % STEPS)
}

/// The smallest free span in which [`Arena::take`] is sure to find room for `len`.
pub(super) fn sure_fit(len: usize) -> usize {
    len.next_multiple_of(1 << (len.ilog2() - STEP_BITS))
}

impl Arena {
    pub fn new() -> Self {
        Self {
            spans: Slab::new(),
            heads: vec![[None; STEPS]; LEVELS],
            levels_in_use: 0,
            steps_in_use: [0; LEVELS],
        }
    }

    /// Adds a free slab. The id names the slab's first span until the slab is removed.
    pub fn add_slab(&mut self, slab: usize, len: usize) -> SpanId {
        self.insert_free(Extent { slab, offset: 0, len }, None, None)
    }

    /// Whether nothing is taken from the slab that starts with `first`.
    pub fn is_vacant(&self, first: SpanId) -> bool {
        self.spans[first].free && self.spans[first].right.is_none()
    }

    /// Removes a vacant slab.
    pub fn remove_slab(&mut self, first: SpanId) {
        debug_assert!(self.is_vacant(first));
        self.unlist(first);
        self.spans.remove(first);
    }

    /// Takes `len` from the front of a free span that fits well.
    pub fn take(&mut self, len: usize) -> Option<(SpanId, Extent)> {
        let id = self.find(len)?;
        self.unlist(id);
        let Span { extent, right, .. } = self.spans[id];
        if extent.len > len {
            let rest = Extent { offset: extent.offset + len, len: extent.len - len, ..extent };
            let rest = self.insert_free(rest, Some(id), right);
            self.spans[id].extent.len = len;
            self.spans[id].right = Some(rest);
            if let Some(right) = right {
                self.spans[right].left = Some(rest);
            }
        }
        Some((id, self.spans[id].extent))
    }

    /// Frees a span and joins it with its free neighbours. Returns its slab.
    pub fn give_back(&mut self, mut id: SpanId) -> usize {
        if let Some(right) = self.spans[id].right.filter(|&right| self.spans[right].free) {
            self.unlist(right);
            self.absorb(id, right);
        }
        if let Some(left) = self.spans[id].left.filter(|&left| self.spans[left].free) {
            self.unlist(left);
            self.absorb(left, id);
            id = left;
        }
        self.list(id);
        self.spans[id].extent.slab
    }

    fn find(&self, len: usize) -> Option<SpanId> {
        let (mut level, step) = class(sure_fit(len));
        let mut steps = self.steps_in_use[level] & (u32::MAX << step);
        if steps == 0 {
            level = (self.levels_in_use & (u64::MAX << level << 1)).trailing_zeros() as usize;
            steps = *self.steps_in_use.get(level)?;
        }
        self.heads[level][steps.trailing_zeros() as usize]
    }

    fn insert_free(
        &mut self,
        extent: Extent,
        left: Option<SpanId>,
        right: Option<SpanId>,
    ) -> SpanId {
        let id = self.spans.insert(Span {
            extent,
            free: false,
            left,
            right,
            previous: None,
            next: None,
        });
        self.list(id);
        id
    }

    fn absorb(&mut self, left: SpanId, right: SpanId) {
        let absorbed = self.spans.remove(right);
        self.spans[left].extent.len += absorbed.extent.len;
        self.spans[left].right = absorbed.right;
        if let Some(beyond) = absorbed.right {
            self.spans[beyond].left = Some(left);
        }
    }

    fn list(&mut self, id: SpanId) {
        let span = &mut self.spans[id];
        let (level, step) = class(span.extent.len);
        let next = self.heads[level][step].replace(id);
        (span.free, span.previous, span.next) = (true, None, next);
        if let Some(next) = next {
            self.spans[next].previous = Some(id);
        }
        self.steps_in_use[level] |= 1 << step;
        self.levels_in_use |= 1 << level;
    }

    fn unlist(&mut self, id: SpanId) {
        self.spans[id].free = false;
        let Span { extent, previous, next, .. } = self.spans[id];
        if let Some(next) = next {
            self.spans[next].previous = previous;
        }
        if let Some(previous) = previous {
            self.spans[previous].next = next;
            return;
        }
        let (level, step) = class(extent.len);
        self.heads[level][step] = next;
        if next.is_none() {
            self.steps_in_use[level] &= !(1 << step);
            if self.steps_in_use[level] == 0 {
                self.levels_in_use &= !(1 << level);
            }
        }
    }
}
