//! The transfers of one MPI communicator: starting them, finding messages and completing both.
//!
//! Nothing here waits for a peer, and one [`step`](Transfers::step) does a bounded amount of work.
//! Every buffer that MPI uses is owned by its entry in `live`, so no future has to outlive MPI's use.

use std::collections::VecDeque;

use ::mpi::ffi::MPI_ERR_TRUNCATE;

use super::admission::{Admission, MAX_ENVELOPES, Verdict};
use super::raw::{Called, Code, Matched, RawComm, RawRequest, RequestSet, Status};
use super::setup::abort;
use super::staging::{Posted, STAGED_BYTES, Slot, Staging};
use crate::comm::address::{Envelope, Pattern};
use crate::comm::ledger::{Ledger, Ready};
use crate::comm::mailbox::{Fetch, MessageId};
use crate::comm::{Leftovers, Rank, Ticket};
use crate::error::{Error, Result};
use crate::memory::{Buffer, BufferMut, Memory};

/// Up to this size a matched message is received with `MPI_Mrecv`, which is the faster call. Even a
/// synchronous send carries so few bytes with its envelope, so the call has nobody to wait for.
const INLINE_BYTES: usize = 32;

/// One call may copy a whole message. Past this size that is left to the background thread.
pub(super) const BULK_BYTES: usize = 4 << 20;

/// A step stops probing after this many messages or patterns, or after `BULK_BYTES`.
const STEP_PROBES: usize = 64;

/// Up to this many patterns are each probed in every step.
const FEW_PATTERNS: usize = 4;

/// Probing pauses while this many messages are being received. They finish without our help.
const MAX_FETCHES: usize = 1024;

pub(super) struct Transfers {
    pub comm: RawComm,
    pub ledger: Ledger<Matched>,
    /// Grows whenever something starts or ends.
    pub events: u64,
    /// Large messages for the background thread to start.
    pub bulk: VecDeque<Bulk>,
    rank: Rank,
    memory: Memory,
    live: RequestSet<Live>,

    admission: Admission<(Ticket, Buffer)>,
    staging: Staging,
    /// Matched messages that have not fully arrived.
    fetching: usize,
    /// Where the round of patterns goes on.
    cursor: usize,
    turns: u32,
}

enum Live {
    Send(Ticket, Envelope, Buffer),
    Posted(Envelope, Slot),
    /// A matched message, for the mailbox or, with no id, for nobody.
    Fetch(Option<MessageId>, BufferMut),
    /// A matched message that there was no memory for.
    Lost(Option<MessageId>, Slot, Box<Error>),
}

/// A matched message, and a buffer that is long enough.
pub(super) struct Bulk {
    id: Option<MessageId>,
    message: Matched,
    len: usize,
    into: BufferMut,
}

/// A [`Bulk`] that has been handed to MPI. It must go to [`Transfers::adopt`].
pub(super) struct Started(Called<RawRequest>, Option<MessageId>, std::mem::ManuallyDrop<BufferMut>);

impl Bulk {
    pub fn start(mut self) -> Started {
        // SAFETY: `len` is the message's length. The buffer is leaked, or kept until completion.
        let request = unsafe { self.message.start(self.into.raw_front(self.len)) };
        Started(request, self.id, std::mem::ManuallyDrop::new(self.into))
    }
}

#[cold]
fn too_many_envelopes() -> Error {
    Error::Invalid(format!(
        "{MAX_ENVELOPES} different pairs of rank and tag have unfinished sends, which is the limit"
    ))
}

fn send_failed(code: Code, Envelope { peer, tag }: Envelope) -> Error {
    code.during(format_args!("send to rank {peer} with tag {tag}"))
}

fn receive_failed(code: Code, Envelope { peer, tag }: Envelope) -> Error {
    code.during(format_args!("receive from rank {peer} with tag {tag}"))
}

impl Transfers {
    pub fn new(comm: RawComm, rank: Rank, memory: Memory) -> Called<Self> {
        // MPICH reports a request's error to the handler of the world, whatever its communicator.
        let errors_return = comm.errors_return()? && RawComm::world().errors_return()?;
        Ok(Self {
            comm,
            ledger: Ledger::new(memory.clone()),
            events: 0,
            bulk: VecDeque::new(),
            rank,
            memory,
            live: RequestSet::new(),

            admission: Admission::new(),
            staging: Staging::new(errors_return)?,
            fetching: 0,
            cursor: 0,
            turns: 0,
        })
    }

    /// Whether MPI is moving something of ours, or has a receive posted.
    pub fn is_busy(&self) -> bool {
        self.live.len() > 0 || self.fetching > 0
    }

    /// Whether a send or a matched message is under way.
    pub fn is_moving(&self) -> bool {
        self.live.len() > self.staging.len() || self.fetching > 0
    }

    /// A generous guess at how long a step spends on looking at requests and patterns alone.
    pub fn idle_test_time(&self) -> std::time::Duration {
        let probes = self.ledger.mailbox.patterns().min(FEW_PATTERNS);
        std::time::Duration::from_nanos(20 * self.live.len() as u64 + 100 * probes as u64)
    }

    /// Starts or queues a send. Gives `None` if it has already succeeded, and otherwise its ticket,
    /// and then it has taken `data`.
    #[inline]
    pub fn send(
        &mut self,
        envelope: Envelope,
        data: &mut Option<Buffer>,
    ) -> Result<Option<Ticket>> {
        self.events += 1;
        self.ledger.mailbox.closed().cloned().map_or(Ok(()), Err)?;
        let bytes = data.as_ref().expect("a send has data").raw();
        let request = match self.admission.verdict(envelope) {
            Verdict::Refuse => return Err(too_many_envelopes()),
            Verdict::Queue => None,
            Verdict::Start => {
                let failed = |code| send_failed(code, envelope);
                // SAFETY: the buffer is kept, just below, until the request completes.
                let mut request = unsafe { self.comm.isend(envelope, bytes) }.map_err(failed)?;
                // A test makes progress, and progress on a large message may be a long copy.
                if let Some(result) = (bytes.len() <= BULK_BYTES).then(|| request.test()).flatten()
                {
                    return result.map(|()| None).map_err(failed);
                }
                Some(request)
            }
        };
        let ticket = self.ledger.open_send(envelope);
        let data = data.take().expect("a send has data");
        if let Some(request) = request {
            self.admission.started(envelope);
            self.live.push(request, Live::Send(ticket, envelope, data));
        } else {
            self.admission.queue(envelope, (ticket, data));
        }
        Ok(Some(ticket))
    }

    #[inline]
    pub fn receive(&mut self, pattern: Pattern, into: Option<BufferMut>) -> Ticket {
        self.events += 1;
        let capacity = into.as_ref().map(|into| into.len());
        let (ticket, _never_announced) = self.ledger.open_receive(pattern, into);
        match (pattern.source, capacity) {
            (None, _) => self.withdraw(|_, envelope, _| envelope.tag == pattern.tag),
            (Some(peer), Some(capacity))
                if peer != self.rank && self.staging.has_room(capacity) =>
            {
                self.post(Posted {
                    envelope: Envelope { peer, tag: pattern.tag },
                    capacity,
                    ticket: Some(ticket),
                });
            }
            _ => {}
        }
        ticket
    }

    pub fn deliver_to_self(&mut self, envelope: Envelope, message: Buffer) -> Result<()> {
        self.ledger.mailbox.closed().cloned().map_or(Ok(()), Err)?;
        self.events += 1;
        self.ledger.mailbox.deliver(envelope, Ok(message));
        Ok(())
    }

    /// Posts a receive to MPI if it is the only one that waits for its envelope.
    #[inline]
    fn post(&mut self, posted: Posted) {
        if !self.ledger.mailbox.newest_waits_alone(posted.envelope)
            || self.staging.covers(posted.envelope.patterns()[0])
        {
            return;
        }
        let mut slot = self.staging.slot();
        // SAFETY: this is the type with the gap. The slot is on the heap, and kept until completion.
        match unsafe { self.comm.irecv(posted.envelope, &mut slot[..], &self.staging.datatype) } {
            Ok(request) => {
                self.staging.add(posted);
                self.live.push(request, Live::Posted(posted.envelope, slot));
            }
            Err(code) => self
                .ledger
                .mailbox
                .deliver(posted.envelope, Err(receive_failed(code, posted.envelope))),
        }
    }

    /// Cancels the posted receives that `which` picks. One that has matched arrives all the same.
    pub fn withdraw(&mut self, which: impl Fn(&Ledger<Matched>, Envelope, Ticket) -> bool) {
        while let Some(envelope) =
            self.staging.withdraw(|envelope, ticket| which(&self.ledger, envelope, ticket))
        {
            let called = self
                .live
                .cancel(|live| matches!(live, Live::Posted(other, _) if *other == envelope));
            self.vital(called, "MPI_Cancel");
        }
    }

    /// Completes what has finished, and looks for the messages that receives wait for.
    pub fn step(&mut self) {
        self.reap(None);
        self.search();
    }

    /// The same, but looks for other messages only if the ticket's is not there.
    #[inline]
    pub fn step_for(&mut self, ticket: Ticket) -> Option<Ready> {
        // A task whose own message is always there must not starve the receives that are parked.
        self.turns = self.turns.wrapping_add(1);
        if self.turns.is_multiple_of(32) && self.ledger.mailbox.patterns() > 1 {
            self.search();
        }
        let before = self.events;
        self.step_only(ticket).or_else(|| {
            let others =
                self.ledger.mailbox.patterns() > usize::from(self.ledger.awaited(ticket).is_some());
            (others && self.events == before).then(|| self.search())?;
            self.ledger.ready(ticket)
        })
    }

    /// Completes what has finished, and looks for the ticket's message.
    #[inline]
    pub fn step_only(&mut self, ticket: Ticket) -> Option<Ready> {
        self.reap(Some(ticket)).or_else(|| {
            if let Some(pattern) = self.ledger.awaited(ticket) {
                self.probe(pattern, &mut Budget::new());
            }
            self.ledger.ready(ticket)
        })
    }

    /// Says if `wanted` is a posted receive that has just been filled.
    #[inline]
    fn reap(&mut self, wanted: Option<Ticket>) -> Option<Ready> {
        if self.live.len() == 0 {
            return None;
        }
        let called = self.live.test_some();
        let mut ready = None;
        for done in (0..self.vital(called, "MPI_Testsome")).rev() {
            ready = self.complete(done, wanted).or(ready);
        }
        ready
    }

    fn search(&mut self) {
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
    fn probe(&mut self, pattern: Pattern, budget: &mut Budget) {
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
    fn fetch(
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
    fn settle(&mut self, id: Option<MessageId>, buffer: BufferMut, result: Called<()>) {
        self.events += 1;
        self.fetching -= 1;
        if let Some(id) = id {
            let result = result.map_err(|code| receive_failed(code, id.envelope));
            self.ledger.mailbox.settle(id, Some(buffer.freeze()), result);
        }
    }

    #[inline]
    fn complete(&mut self, done: usize, wanted: Option<Ticket>) -> Option<Ready> {
        self.events += 1;
        let (live, result) = self.live.remove(done);
        match live {
            Live::Send(ticket, envelope, data) => {
                self.ledger.finish_send(
                    ticket,
                    data,
                    result.map_err(|code| send_failed(code, envelope)),
                );
                self.admission.finished(envelope);
                self.start_queued(envelope);
            }
            Live::Posted(envelope, slot) => {
                let posted = self.staging.remove(envelope);
                let status = self.live.status(done);
                let mut ready = None;
                if posted.ticket.is_some() || !status.was_cancelled() {
                    ready = self.unstage(posted, &slot, result.map(|()| status.len()), wanted);
                }
                self.staging.recycle(slot);
                return ready;
            }
            Live::Fetch(id, buffer) => self.settle(id, buffer, result),
            Live::Lost(id, slot, error) => {
                self.fetching -= 1;
                self.staging.recycle(slot);
                if let Some(id) = id {
                    self.ledger.mailbox.settle(id, None, Err(*error));
                }
            }
        }
        None
    }

    fn start_queued(&mut self, envelope: Envelope) {
        while let Some((ticket, data)) = self.admission.next(envelope) {
            // SAFETY: the buffer is kept, just below, until the request completes.
            match unsafe { self.comm.isend(envelope, data.raw()) } {
                Ok(request) => {
                    self.admission.started(envelope);
                    self.live.push(request, Live::Send(ticket, envelope, data));
                }
                Err(code) => {
                    self.ledger.finish_send(ticket, data, Err(send_failed(code, envelope)))
                }
            }
        }
    }

    /// Passes the message of a posted receive on: into its buffer if it is `wanted`, or to the mailbox.
    #[inline]
    fn unstage(
        &mut self,
        Posted { envelope, capacity, ticket }: Posted,
        slot: &Slot,
        len: Called<usize>,
        wanted: Option<Ticket>,
    ) -> Option<Ready> {
        let Envelope { peer, tag } = envelope;
        tracing::trace!(rank = %self.rank, %peer, %tag, bytes = len.ok(), "receive");
        let message = match len {
            Ok(len) if len <= STAGED_BYTES => {
                let data = &slot[..len];
                if ticket.is_some_and(|own| ticket == wanted && self.ledger.fill(own, data)) {
                    return Some(Ready::Filled(len));
                }
                self.memory.copy(data)
            }
            Err(code) if !code.is(MPI_ERR_TRUNCATE) => Err(receive_failed(code, envelope)),
            _ => Err(Error::TooLong { peer: peer.0, tag: tag.0, capacity }),
        };
        self.ledger.mailbox.deliver(envelope, message);
        None
    }

    /// A failure that belongs to no one transfer leaves MPI in an unknown state, and ends the job.
    #[inline]
    pub fn vital<T>(&self, called: Called<T>, call: &str) -> T {
        called.unwrap_or_else(|code| abort(self.rank, &code.during(call).to_string()))
    }

    /// Frees what was made for the communicator. MPI must not be called for it again.
    pub fn retire(&mut self) {
        self.staging.datatype.free();
    }
}

struct Budget {
    probes: usize,
    bytes: usize,
}

impl Budget {
    fn new() -> Self {
        Self { probes: STEP_PROBES, bytes: BULK_BYTES }
    }

    fn is_spent(&self) -> bool {
        self.probes == 0 || self.bytes == 0
    }
}
