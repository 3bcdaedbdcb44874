//! One rank's open transfers, by ticket: its receives in the mailbox, and its unfinished sends.

use std::task::Waker;

use slab::Slab;

use super::address::{Envelope, Pattern};
use super::mailbox::{Fetch, Key, Mailbox};
use super::request::log_unheard;
use super::{Completion, Outcome, Rank, Ticket, TransferError};
use crate::error::Result;
use crate::memory::{Buffer, BufferMut, Memory};
use crate::runtime::Age;

pub(super) struct Ledger<H> {
    pub mailbox: Mailbox<H>,
    sends: Slab<Send>,
}

struct Send {
    envelope: Envelope,
    waker: Option<Waker>,
    state: SendState,
    age: Age,
}

enum SendState {
    Awaited,
    Dropped,
    Done(Outcome),
}

/// What a ticket stands for. Its lowest bit tells the two apart.
enum Entry {
    Receive(Key),
    Send(usize),
}

impl From<Ticket> for Entry {
    fn from(Ticket(number): Ticket) -> Self {
        if number % 2 == 0 { Self::Receive(number / 2) } else { Self::Send(number / 2) }
    }
}

/// How a ticket's outcome is there. An outcome is large, and moving it up through each layer would
/// cost a small message a fifth of its time, so they pass this instead.
#[cfg(feature = "mpi")]
#[derive(Clone, Copy)]
pub(super) enum Ready {
    Settled,
    /// Its buffer has been filled with this many bytes.
    Filled(usize),
}

/// The outcome of a send.
#[inline]
pub(super) fn sent(
    Envelope { peer, tag }: Envelope,
    buffer: Buffer,
    result: Result<()>,
) -> Outcome {
    match result {
        Ok(()) => Ok(Completion { peer, tag, len: buffer.len(), buffer }),
        Err(error) => Err(TransferError::new(error, Some(buffer))),
    }
}

impl<H> Ledger<H> {
    pub fn new(memory: Memory) -> Self {
        Self { mailbox: Mailbox::new(memory), sends: Slab::new() }
    }

    #[inline]
    pub fn open_receive(
        &mut self,
        pattern: Pattern,
        into: Option<BufferMut>,
    ) -> (Ticket, Option<Fetch<H>>) {
        let (key, fetch) = self.mailbox.post(pattern, into);
        (Ticket(key * 2), fetch)
    }

    pub fn open_send(&mut self, envelope: Envelope) -> Ticket {
        Ticket(
            self.sends.insert(Send {
                envelope,
                waker: None,
                state: SendState::Awaited,
                age: Age::default(),
            }) * 2
                + 1,
        )
    }

    pub fn finish_send(&mut self, ticket: Ticket, buffer: Buffer, result: Result<()>) {
        let Entry::Send(key) = ticket.into() else { unreachable!("a send's ticket") };
        let send = &mut self.sends[key];
        let outcome = sent(send.envelope, buffer, result);
        self.mailbox.woken.extend(send.waker.take());
        if let SendState::Dropped = std::mem::replace(&mut send.state, SendState::Done(outcome)) {
            self.release(ticket);
        }
    }

    pub fn take(&mut self, ticket: Ticket) -> Option<Outcome> {
        match ticket.into() {
            Entry::Receive(key) => self.mailbox.take(key),
            Entry::Send(key) if matches!(self.sends[key].state, SendState::Done(_)) => {
                let SendState::Done(outcome) = self.sends.remove(key).state else { return None };
                Some(outcome)
            }
            Entry::Send(_) => None,
        }
    }

    /// Gives up a ticket. The caller must drop the waker only after it has released its lock: that
    /// may drop a whole task, with requests of its own.
    pub fn release(&mut self, ticket: Ticket) -> Option<Waker> {
        let waker = self.waker(ticket).take();
        match ticket.into() {
            Entry::Receive(key) => self.mailbox.cancel(key),
            Entry::Send(key) => match self.take(ticket) {
                None => self.sends[key].state = SendState::Dropped,
                Some(Err(error)) => log_unheard(&error),
                Some(Ok(_)) => {}
            },
        }
        waker
    }

    /// What the ticket is waiting for, if it stands for a receive that has no message yet.
    #[cfg(feature = "mpi")]
    pub fn awaited(&self, ticket: Ticket) -> Option<Pattern> {
        if let Entry::Receive(key) = ticket.into() { self.mailbox.awaited(key) } else { None }
    }

    /// See [`Mailbox::fill`].
    #[cfg(feature = "mpi")]
    #[inline]
    pub fn fill(&mut self, ticket: Ticket, data: &[u8]) -> bool {
        matches!(ticket.into(), Entry::Receive(key) if self.mailbox.fill(key, data))
    }

    /// Gives the outcome of a ticket that is ready.
    #[cfg(feature = "mpi")]
    #[inline(always)]
    pub fn collect(&mut self, ticket: Ticket, ready: Ready) -> Outcome {
        match (ready, ticket.into()) {
            (Ready::Filled(len), Entry::Receive(key)) => self.mailbox.take_filled(key, len),
            _ => self.take(ticket).expect("a ticket that is ready has an outcome"),
        }
    }

    /// Whether [`take`](Self::take) would give an outcome.
    #[cfg(feature = "mpi")]
    #[inline]
    pub fn ready(&self, ticket: Ticket) -> Option<Ready> {
        let settled = match ticket.into() {
            Entry::Receive(key) => self.mailbox.is_settled(key),
            Entry::Send(key) => matches!(self.sends[key].state, SendState::Done(_)),
        };
        settled.then_some(Ready::Settled)
    }

    pub fn log_long_waits(&mut self, rank: Rank) {
        for Pattern { source, tag } in self.mailbox.long_waits() {
            let peer = source.map_or("any".into(), |source| source.to_string());
            tracing::warn!(%rank, operation = "receive", %peer, %tag, "still waiting");
        }
        for (_, Send { envelope: Envelope { peer, tag }, waker, age, .. }) in &mut self.sends {
            if waker.is_some() && age.tick() {
                tracing::warn!(%rank, operation = "send", %peer, %tag, "still waiting");
            }
        }
    }

    /// Where the ticket's waker is kept.
    pub fn waker(&mut self, ticket: Ticket) -> &mut Option<Waker> {
        match ticket.into() {
            Entry::Receive(key) => self.mailbox.waker(key),
            Entry::Send(key) => &mut self.sends[key].waker,
        }
    }
}
