//! Small receives that are posted ahead of their message.

use ::mpi::ffi::MPI_ERR_TRUNCATE;

use super::{Live, Transfers, receive_failed};
use crate::comm::Ticket;
use crate::comm::address::Envelope;
use crate::comm::ledger::{Ledger, Ready};
use crate::comm::mpi::raw::{Called, Matched};
use crate::comm::mpi::staging::{Posted, STAGED_BYTES, Slot};
use crate::error::Error;

impl Transfers {
    /// Posts a receive to MPI if it is the only one that waits for its envelope.
    #[inline]
    pub(super) fn post(&mut self, posted: Posted) {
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

    /// Passes the message of a posted receive on: into its buffer if it is `wanted`, or to the mailbox.
    #[inline]
    pub(super) fn unstage(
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
}
