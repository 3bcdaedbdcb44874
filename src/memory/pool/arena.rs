//! The pool's bookkeeping: which parts of which slabs are free, and for whom.
//!
//! Two-level segregated fit: free spans are listed by size class, and two bitmaps find the smallest
//! class that is sure to fit, so taking and giving back cost the same however many spans there are.
//! The records lie outside the slabs, which are only numbers here and may be any kind of memory.
//!
//! There are several such free lists, one for each stream that has freed something.
//!
//! Invariant: the spans of a slab tile it, and no two neighbours are free in the same list.

use slab::Slab;

/// Each power of two is cut into 2^5 classes, so a fit is at most 3% larger than needed.
const STEP_BITS: u32 = 5;
const STEPS: usize = 1 << STEP_BITS;
const LEVELS: usize = usize::BITS as usize;

/// Names a span for as long as it is taken. It is short, so that a span fits a cache line.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SpanId(pub u32);

/// Names a free list.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ListId(u32);

/// The list of what nobody uses any more. The others hold what a stream may still be using.
pub(super) const READY: ListId = ListId(0);

/// A place in a slab.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub slab: u32,
    pub offset: usize,
    pub len: usize,
}

#[derive(Clone, Copy)]
struct Span {
    extent: Extent,
    /// Where it is listed, if it is free.
    list: Option<ListId>,
    /// Neighbours in the slab.
    left: Option<SpanId>,
    right: Option<SpanId>,
    /// Neighbours in the list of its size class, while it is free.
    previous: Option<SpanId>,
    next: Option<SpanId>,
}

struct List {
    heads: Box<[[Option<SpanId>; STEPS]]>,
    levels_in_use: u64,
    steps_in_use: [u32; LEVELS],
}

pub(super) struct Arena {
    spans: Slab<Span>,
    lists: Slab<List>,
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

impl std::ops::Index<SpanId> for Arena {
    type Output = Extent;

    fn index(&self, id: SpanId) -> &Extent {
        &self.spans[id.0 as usize].extent
    }
}

impl List {
    /// A span of the lowest class that is sure to fit `len`.
    fn find(&self, len: usize) -> Option<SpanId> {
        let (mut level, step) = class(sure_fit(len));
        let mut steps = self.steps_in_use[level] & (u32::MAX << step);
        if steps == 0 {
            level = (self.levels_in_use & (u64::MAX << level << 1)).trailing_zeros() as usize;
            steps = *self.steps_in_use.get(level)?;
        }
        self.heads[level][steps.trailing_zeros() as usize]
    }
}

impl Arena {
    pub fn new() -> Self {
        let mut arena = Self { spans: Slab::new(), lists: Slab::new() };
        arena.add_list();
        arena
    }

    pub fn add_list(&mut self) -> ListId {
        let list = List {
            heads: vec![[None; STEPS]; LEVELS].into(),
            levels_in_use: 0,
            steps_in_use: [0; LEVELS],
        };
        ListId(self.lists.insert(list) as u32)
    }

    /// Moves all spans of one list to another. It ends the first, unless that is [`READY`].
    pub fn merge(&mut self, from: ListId, into: ListId) {
        while let Some(id) = self.lists[from.0 as usize].find(STEPS) {
            self.unlist(id);
            self.give_back(id, into);
        }
        if from != READY {
            self.lists.remove(from.0 as usize);
        }
    }

    /// Adds a ready slab. The id names the slab's first span until the slab is removed.
    pub fn add_slab(&mut self, slab: u32, len: usize) -> SpanId {
        self.insert_free(Extent { slab, offset: 0, len }, READY, None, None)
    }

    /// Whether all of the slab that starts with `first` is ready.
    pub fn is_vacant(&self, first: SpanId) -> bool {
        let first = &self.spans[first.0 as usize];
        first.list == Some(READY) && first.right.is_none()
    }

    /// Removes a vacant slab.
    pub fn remove_slab(&mut self, first: SpanId) {
        debug_assert!(self.is_vacant(first));
        self.unlist(first);
        self.spans.remove(first.0 as usize);
    }

    /// Takes `len` from the front of a span of `list` that fits well.
    #[inline]
    pub fn take(&mut self, len: usize, list: ListId) -> Option<SpanId> {
        let free = &self.lists[list.0 as usize];
        // The class of `len` itself may begin with a span that fits, such as a slab of just that size.
        let (level, step) = class(len);
        let exact = || free.heads[level][step].filter(|&id| self[id].len >= len);
        let id = free.find(len).or_else(exact)?;
        self.unlist(id);
        let Span { extent, right, .. } = *self.span(id);
        if extent.len > len {
            let rest = Extent { offset: extent.offset + len, len: extent.len - len, ..extent };
            let rest = self.insert_free(rest, list, Some(id), right);
            let span = self.span(id);
            (span.extent.len, span.right) = (len, Some(rest));
            if let Some(right) = right {
                self.span(right).left = Some(rest);
            }
        }
        Some(id)
    }

    /// Frees a span into `list`, and joins it with its neighbours there. Returns its slab.
    #[inline]
    pub fn give_back(&mut self, mut id: SpanId, list: ListId) -> u32 {
        let Span { left, right, extent, .. } = *self.span(id);
        if let Some(right) = right.filter(|&right| self.span(right).list == Some(list)) {
            self.unlist(right);
            self.absorb(id, right);
        }
        if let Some(left) = left.filter(|&left| self.span(left).list == Some(list)) {
            self.unlist(left);
            self.absorb(left, id);
            id = left;
        }
        self.list(id, list);
        extent.slab
    }

    #[inline]
    fn span(&mut self, id: SpanId) -> &mut Span {
        &mut self.spans[id.0 as usize]
    }

    fn insert_free(
        &mut self,
        extent: Extent,
        list: ListId,
        left: Option<SpanId>,
        right: Option<SpanId>,
    ) -> SpanId {
        let id =
            self.spans.insert(Span { extent, list: None, left, right, previous: None, next: None });
        let id = SpanId(id.try_into().expect("2³² spans would need 256 GiB of records"));
        self.list(id, list);
        id
    }

    fn absorb(&mut self, left: SpanId, right: SpanId) {
        let absorbed = self.spans.remove(right.0 as usize);
        let span = self.span(left);
        (span.extent.len, span.right) = (span.extent.len + absorbed.extent.len, absorbed.right);
        if let Some(beyond) = absorbed.right {
            self.span(beyond).left = Some(left);
        }
    }

    fn list(&mut self, id: SpanId, list: ListId) {
        let (level, step) = class(self[id].len);
        let free = &mut self.lists[list.0 as usize];
        let next = free.heads[level][step].replace(id);
        free.steps_in_use[level] |= 1 << step;
        free.levels_in_use |= 1 << level;
        let span = self.span(id);
        (span.list, span.previous, span.next) = (Some(list), None, next);
        if let Some(next) = next {
            self.span(next).previous = Some(id);
        }
    }

    fn unlist(&mut self, id: SpanId) {
        let list = self.span(id).list.take().expect("it is free");
        let Span { extent, previous, next, .. } = *self.span(id);
        if let Some(next) = next {
            self.span(next).previous = previous;
        }
        if let Some(previous) = previous {
            self.span(previous).next = next;
            return;
        }
        let ((level, step), free) = (class(extent.len), &mut self.lists[list.0 as usize]);
        free.heads[level][step] = next;
        if next.is_none() {
            free.steps_in_use[level] &= !(1 << step);
            if free.steps_in_use[level] == 0 {
                free.levels_in_use &= !(1 << level);
            }
        }
    }
}
