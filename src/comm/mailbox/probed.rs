//! What a backend that has to look for messages needs besides.

use super::{Key, Mailbox, Receive, Target};
use crate::comm::address::{Envelope, Pattern};
use crate::comm::{Completion, Outcome};
use crate::error::Result;
use crate::memory::Buffer;

impl<H> Mailbox<H> {
    /// Enters a message that has already arrived, or the error that it was lost to.
    pub fn deliver(&mut self, envelope: Envelope, message: Result<Buffer>) {
        let len = message.as_ref().map_or(0, |data| data.len());
        self.enter(envelope, len, message.into());
    }

    /// Copies the message that is next for a waiting receive into its buffer, if it fits. Nothing
    /// else may then touch that receive before [`take_filled`](Self::take_filled). The two are
    /// [`deliver`](Self::deliver) and [`take`](Self::take), without a lane in between.
    #[inline]
    pub fn fill(&mut self, key: Key, data: &[u8]) -> bool {
        let Target::Own(buffer) = &mut self.receives[key].target else { return false };
        let Some(front) = buffer.get_mut(..data.len()) else { return false };
        front.copy_from_slice(data);
        self.stop_waiting(key);
        true
    }

    /// Ends a receive from one rank that has been filled with `len` bytes.
    #[inline(always)]
    pub fn take_filled(&mut self, key: Key, len: usize) -> Outcome {
        let Receive { pattern, target, .. } = self.receives.remove(key);
        let (Some(peer), Target::Own(buffer)) = (pattern.source, target) else {
            unreachable!("only a receive with a source and a buffer is filled");
        };
        Ok(Completion { peer, tag: pattern.tag, len, buffer: buffer.freeze() })
    }

    /// How many different patterns receives are waiting on.
    pub fn patterns(&self) -> usize {
        self.waiting.patterns()
    }

    /// One of those patterns.
    pub fn pattern(&self, index: usize) -> Option<Pattern> {
        self.waiting.pattern(index)
    }

    /// The receive's pattern, if it is still waiting for a message.
    pub fn awaited(&self, key: Key) -> Option<Pattern> {
        let waiting = self
            .receives
            .get(key)
            .filter(|receive| receive.claim.is_none() && self.closed.is_none());
        waiting.map(|receive| receive.pattern)
    }

    /// Whether a receive is waiting on exactly `pattern`.
    pub fn is_awaited(&self, pattern: Pattern) -> bool {
        self.waiting.first(pattern).is_some()
    }

    /// Whether the receive that was just posted is the only one that waits for `envelope`.
    #[inline]
    pub fn newest_waits_alone(&self, envelope: Envelope) -> bool {
        self.heir(envelope).is_some_and(|key| self.receives[key].number == self.clock)
    }
}
