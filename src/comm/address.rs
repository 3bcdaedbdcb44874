//! Where a message goes, and which messages a receive takes.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A member of a group, numbered from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rank(pub u32);

impl Rank {
    /// The rank with this index. One that no group can have gives a rank that none has.
    pub fn from_index(index: usize) -> Self {
        Self(index.try_into().unwrap_or(u32::MAX))
    }

    /// The rank as an index into a table with one entry per rank.
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    /// Fails unless a group of `size` has this rank.
    #[inline]
    pub(crate) fn check(self, size: usize) -> Result<()> {
        if self.index() < size { Ok(()) } else { Err(Error::RankOutOfRange { rank: self.0, size }) }
    }

    /// Every rank of a group of `size`, in order.
    pub fn all(size: usize) -> impl ExactSizeIterator<Item = Self> + Clone {
        (0..size as u32).map(Self)
    }
}

/// A number that keeps one kind of message apart from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Tag(pub u32);

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A peer and a tag. Messages keep their order within one envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Envelope {
    pub peer: Rank,
    pub tag: Tag,
}

/// What a receive matches: one tag, from one rank or from any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pattern {
    pub source: Option<Rank>,
    pub tag: Tag,
}

impl Envelope {
    /// The two patterns that match it.
    pub fn patterns(self) -> [Pattern; 2] {
        [Some(self.peer), None].map(|source| Pattern { source, tag: self.tag })
    }
}
