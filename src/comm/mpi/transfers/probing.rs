//! Finding messages by probe, and fetching them.

use super::{
    BULK_BYTES, Budget, Bulk, FEW_PATTERNS, Live, STEP_PROBES, Started, Transfers, receive_failed,
};
use crate::comm::Leftovers;
use crate::comm::address::Pattern;
use crate::comm::mailbox::{Fetch, MessageId};
use crate::comm::mpi::raw::{Called, Matched, Status};
use crate::memory::BufferMut;

/// Up to this size a matched message is received with `MPI_Mrecv`, which is the faster call. Even a
/// synchronous send carries so few bytes with its envelope, so the call has nobody to wait for.
const INLINE_BYTES: usize = 32;

/// Probing pauses while this many messages are being received. They finish without our help.
const MAX_FETCHES: usize = 1024;

impl Transfers {
    pub(super) fn search(&mut self) {
        let (patterns, mut budget) = (self.ledger.mailbox.patterns(), Budget::new());
        if patterns > FEW_PATTERNS {
            // One look shows whether anything is there, and often what.
            let Some(oldest) = self.peek() else { return };
            for pattern in oldest.envelope().patterns() {
                if self.ledger.mailbox.is_awaited(pattern) {
                    self.probe(pattern, &mut budget);
                    return;
                }
            }
        }
        // Each probe searches all unmatched messages, so a step tries only a few more.
        for _ in 0..patterns.min(FEW_PATTERNS) {
            self.cursor =
                if self.cursor + 1 < self.ledger.mailbox.patterns() { self.cursor + 1 } else { 0 };
            match self.ledger.mailbox.pattern(self.cursor) {
                Some(pattern) if !budget.is_spent() => self.probe(pattern, &mut budget),
                _ => break,
            }
        }
    }

    /// Steps often enough to probe for many patterns, for a caller that steps seldom.
    pub fn sweep(&mut self) {
        for _ in 0..self.ledger.mailbox.patterns().div_ceil(FEW_PATTERNS).clamp(1, STEP_PROBES) {
            let before = self.events;
            self.step();
            if self.events != before
                || (self.ledger.mailbox.patterns() > FEW_PATTERNS && self.peek().is_none())
            {
                return;
            }
        }
    }

    /// Looks at the oldest unmatched message, which also makes MPI progress.
    pub fn peek(&self) -> Option<Status> {
        self.vital(self.comm.peek(), "MPI_Iprobe")
    }

    #[inline]
    pub(super) fn probe(&mut self, pattern: Pattern, budget: &mut Budget) {
        if self.staging.covers(pattern) {
            return;
        }
        while !budget.is_spent() && self.fetching < MAX_FETCHES {
            budget.probes -= 1;
            let called = self.comm.improbe(pattern.source, Some(pattern.tag));
            let Some((message, status)) = self.vital(called, "MPI_Improbe") else { return };
            let (envelope, len) = (status.envelope(), status.len());
            tracing::trace!(rank = %self.rank, peer = %envelope.peer, tag = %envelope.tag, bytes = len, "receive");
            budget.bytes = budget.bytes.saturating_sub(len);
            let fetch = self.ledger.mailbox.announce(envelope, len, message);
            let Fetch { id, handle, into, .. } =
                fetch.expect("a receive waits for each pattern that is probed");
            self.fetch(Some(id), handle, len, into);
            if !self.ledger.mailbox.is_awaited(pattern) {
                return;
            }
        }
    }

    /// Receives and drops the messages that are there, so that their senders can finish.
    pub fn drain(&mut self, leftovers: Leftovers) {
        for _ in 0..STEP_PROBES.min(MAX_FETCHES.saturating_sub(self.fetching)) {
            let Some((message, status)) = self.vital(self.comm.improbe(None, None), "MPI_Improbe")
            else {
                return;
            };
            leftovers.note(self.rank, status.envelope().peer, status.envelope().tag, status.len());
            self.fetch(None, message, status.len(), None);
        }
    }

    #[inline]
    pub(super) fn fetch(
        &mut self,
        id: Option<MessageId>,
        message: Matched,
        len: usize,
        into: Option<BufferMut>,
    ) {
        self.events += 1;
        self.fetching += 1;
        match into.map_or_else(|| self.memory.allocate(len), Ok) {
            Ok(mut into) if len <= INLINE_BYTES => {
                // SAFETY: the buffer is ours.
                let result = unsafe { message.receive(into.raw_front(len)) };
                self.settle(id, into, result);
            }
            Ok(into) if len > BULK_BYTES => self.bulk.push_back(Bulk { id, message, len, into }),
            Ok(into) => self.adopt(Bulk { id, message, len, into }.start()),
            // MPI wants every matched message received, so take its first bytes.
            Err(error) => {
                let mut slot = self.staging.slot();
                // SAFETY: this is the type with the gap. The slot is kept until completion.
                let called =
                    unsafe { message.start_truncated(&mut slot[..], &self.staging.datatype) };
                let request = self.vital(called, "MPI_Imrecv");
                self.live.push(request, Live::Lost(id, slot, Box::new(error)));
            }
        }
    }

    #[inline]
    pub fn adopt(&mut self, Started(request, id, into): Started) {
        let into = std::mem::ManuallyDrop::into_inner(into);
        match request.map(|mut request| (request.test(), request)) {
            Ok((None, request)) => self.live.push(request, Live::Fetch(id, into)),
            Ok((Some(result), _)) => self.settle(id, into, result),
            Err(code) => self.settle(id, into, Err(code)),
        }
    }

    #[inline]
    pub(super) fn settle(&mut self, id: Option<MessageId>, buffer: BufferMut, result: Called<()>) {
        self.events += 1;
        self.fetching -= 1;
        if let Some(id) = id {
            let result = result.map_err(|code| receive_failed(code, id.envelope));
            self.ledger.mailbox.settle(id, Some(buffer.freeze()), result);
        }
    }
}
