//! The receives that have no message yet, by pattern and in call order.

use std::collections::VecDeque;

use indexmap::IndexMap;
use indexmap::map::Entry;
use rustc_hash::FxBuildHasher;

use super::{Key, SPARES};
use crate::comm::address::Pattern;

/// A receive's number, which grows with each call, and its key.
pub(super) type Waiter = (u64, Key);

#[derive(Default)]
pub(super) struct Waiting {
    /// The usual case, which needs no map. While it is set, `queues` is empty.
    lone: Option<(Pattern, Waiter)>,
    queues: IndexMap<Pattern, VecDeque<Waiter>, FxBuildHasher>,
    spare: Vec<VecDeque<Waiter>>,
}

impl Waiting {
    #[inline]
    pub fn push(&mut self, pattern: Pattern, waiter: Waiter) {
        if self.lone.is_none() && self.queues.is_empty() {
            self.lone = Some((pattern, waiter));
            return;
        }
        for (pattern, waiter) in self.lone.take().into_iter().chain([(pattern, waiter)]) {
            let queue = self.queues.entry(pattern);
            queue.or_insert_with(|| self.spare.pop().unwrap_or_default()).push_back(waiter);
        }
    }

    /// Does nothing if that receive is not waiting.
    #[inline]
    pub fn remove(&mut self, pattern: Pattern, number: u64) {
        if self.lone.take_if(|(_, waiter)| waiter.0 == number).is_none() {
            self.remove_queued(pattern, number);
        }
    }

    fn remove_queued(&mut self, pattern: Pattern, number: u64) {
        let Entry::Occupied(mut queue) = self.queues.entry(pattern) else { return };
        if let Ok(index) = queue.get().binary_search_by_key(&number, |waiter| waiter.0) {
            queue.get_mut().remove(index);
        }
        if queue.get().is_empty() {
            let queue = queue.swap_remove();
            if self.spare.len() < SPARES {
                self.spare.push(queue);
            }
        }
    }

    /// The receive that has waited longest on exactly `pattern`.
    #[inline]
    pub fn first(&self, pattern: Pattern) -> Option<Waiter> {
        match self.lone {
            Some((awaited, waiter)) => (awaited == pattern).then_some(waiter),
            None => self.queues.get(&pattern).map(|queue| queue[0]),
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Key> {
        let queued = self.queues.drain(..).flat_map(|(_, queue)| queue);
        self.lone.take().map(|(_, waiter)| waiter).into_iter().chain(queued).map(|(_, key)| key)
    }

    /// How many different patterns are awaited.
    #[cfg(feature = "mpi")]
    #[inline]
    pub fn patterns(&self) -> usize {
        self.queues.len() + usize::from(self.lone.is_some())
    }

    /// One of those patterns.
    #[cfg(feature = "mpi")]
    pub fn pattern(&self, index: usize) -> Option<Pattern> {
        let lone = self.lone.filter(|_| index == 0).map(|(pattern, _)| pattern);
        lone.or_else(|| self.queues.get_index(index).map(|(pattern, _)| *pattern))
    }
}
