//! The transfers of one MPI communicator: starting them, finding messages and completing both.
//!
//! Nothing here waits for a peer, and one [`step`](Transfers::step) does a bounded amount of work.
//! Every buffer that MPI uses is owned by its entry in `live`, so no future has to outlive MPI's use.

mod posting;
mod probing;
mod sending;

use std::collections::VecDeque;

use super::admission::Admission;
use super::raw::{Called, Code, Matched, RawComm, RawRequest};
use super::request_set::RequestSet;
use super::setup::abort;
use super::staging::{Posted, Slot, Staging};
use crate::comm::address::{Envelope, Pattern};
use crate::comm::ledger::{Ledger, Ready};
use crate::comm::mailbox::MessageId;
use crate::comm::{Rank, Ticket};
use crate::error::{Error, Result};
use crate::memory::{Buffer, BufferMut, Memory};

/// One call may copy a whole message. Past this size that is left to the background thread.
pub(super) const BULK_BYTES: usize = 4 << 20;

/// A step stops probing after this many messages or patterns, or after `BULK_BYTES`.
const STEP_PROBES: usize = 64;

/// Up to this many patterns are each probed in every step.
const FEW_PATTERNS: usize = 4;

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
