//! Small receives that are posted to MPI ahead of their message.
//!
//! Probing first is always safe, but nearly halves the speed of small messages. Posting a plain
//! `MPI_Irecv` is not safe: Open MPI writes a message that is too long past the end of a contiguous
//! buffer. It does stop at the end of a datatype with a gap, so a small receive is posted as such a
//! type into a slot of ours, and copied from there.
//!
//! Invariant: nobody probes for an envelope while it is posted, since the two could overtake each other.

use super::raw::{Called, Datatype};
use crate::comm::Ticket;
use crate::comm::address::{Envelope, Pattern};

/// The longest receive that is posted.
const POSTED_BYTES: usize = 2048;

/// A slot is far longer, so that it keeps a longer message for the next receive if this one is
/// dropped. Its pages cost nothing until they are written.
pub(super) const STAGED_BYTES: usize = 1 << 20;

/// MPI searches posted receives linearly.
const MAX_POSTED: usize = 16;

/// The data, a gap, and the one byte past it.
pub(super) type Slot = Box<[u8]>;

pub(super) struct Staging {
    /// The type with the gap, which lies within a [`Slot`].
    pub datatype: Datatype,
    /// A message that is too long raises an MPI error, so posting needs errors to return.
    enabled: bool,
    posted: Vec<Posted>,
    spare: Vec<Slot>,
}

#[derive(Clone, Copy)]
pub(super) struct Posted {
    pub envelope: Envelope,
    /// The length of the user's buffer.
    pub capacity: usize,
    /// The receive that it was posted for, until MPI is asked to cancel it.
    pub ticket: Option<Ticket>,
}

impl Staging {
    pub fn new(enabled: bool) -> Called<Self> {
        let datatype = Datatype::new([(0, STAGED_BYTES as _), (STAGED_BYTES + 1, 1)].into_iter())?;
        Ok(Self { datatype, enabled, posted: Vec::new(), spare: Vec::new() })
    }

    pub fn len(&self) -> usize {
        self.posted.len()
    }

    #[inline]
    pub fn has_room(&self, capacity: usize) -> bool {
        self.enabled && capacity <= POSTED_BYTES && self.posted.len() < MAX_POSTED
    }

    /// Whether a posted receive could take a message that `pattern` matches.
    #[inline]
    pub fn covers(&self, pattern: Pattern) -> bool {
        self.posted.iter().any(|posted| posted.envelope.patterns().contains(&pattern))
    }

    #[inline]
    pub fn slot(&mut self) -> Slot {
        self.spare.pop().unwrap_or_else(|| vec![0; STAGED_BYTES + 2].into())
    }

    #[inline]
    pub fn add(&mut self, posted: Posted) {
        self.posted.push(posted);
    }

    /// Marks one posted receive that `which` picks as being cancelled.
    pub fn withdraw(&mut self, which: impl Fn(Envelope, Ticket) -> bool) -> Option<Envelope> {
        let picked =
            |posted: &Posted| posted.ticket.is_some_and(|ticket| which(posted.envelope, ticket));
        let posted = self.posted.iter_mut().find(|posted| picked(posted))?;
        posted.ticket = None;
        Some(posted.envelope)
    }

    /// Forgets a receive that has completed.
    #[inline]
    pub fn remove(&mut self, envelope: Envelope) -> Posted {
        let index = self.posted.iter().position(|posted| posted.envelope == envelope);
        self.posted.swap_remove(index.expect("it was added when it was posted"))
    }

    #[inline]
    pub fn recycle(&mut self, slot: Slot) {
        self.spare.push(slot);
    }
}
