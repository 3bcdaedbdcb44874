//! Closing a communicator: its own sends finish, and then all ranks pass a barrier.

use super::{Engine, Phase, State, Tenure};
use crate::comm::Leftovers;
use crate::error::Error;

impl Engine {
    pub fn begin_close(&self, leftovers: Leftovers) {
        self.with(|state| {
            let Phase::Open = state.phase else { return };
            state.phase = Phase::Draining(leftovers);
            state.ring = true;
            state.transfers.events += 1;
            state.transfers.withdraw(|_, _, _| true);
            self.report_unreceived(state, leftovers);
        });
    }

    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut closed = self.closed.subscribe();
        // The engine is dropped only after it has closed.
        async move { drop(closed.wait_for(|closed| *closed).await) }
    }

    pub(super) fn report_unreceived(&self, state: &mut State, leftovers: Leftovers) {
        for (envelope, len, _) in state.transfers.ledger.mailbox.close(&Error::ShutDown) {
            leftovers.note(self.rank, envelope.peer, envelope.tag, len);
        }
    }

    /// Gives `None` once closed.
    pub(super) fn advance_close(&self, state: &mut State) -> Option<()> {
        let transfers = &mut state.transfers;
        match &mut state.phase {
            Phase::Open => {}
            &mut Phase::Draining(leftovers) if self.tenure == Tenure::Guest => {
                if !transfers.is_busy() {
                    return self.retire(state, leftovers);
                }
            }
            Phase::Draining(leftovers) => {
                transfers.drain(*leftovers);
                if !transfers.is_busy() && state.splits == 0 {
                    let barrier = transfers.vital(transfers.comm.ibarrier(), "MPI_Ibarrier");
                    state.phase = Phase::Barrier(*leftovers, barrier);
                }
            }
            Phase::Barrier(leftovers, barrier) => {
                let leftovers = *leftovers;
                let before = transfers.events;
                transfers.drain(leftovers);
                if transfers.events == before
                    && !transfers.is_busy()
                    && let Some(result) = barrier.test()
                {
                    transfers.vital(
                        result.and_then(|()| transfers.comm.free()),
                        "closing the communicator",
                    );
                    return self.retire(state, leftovers);
                }
            }
            Phase::Closed => return None,
        }
        Some(())
    }

    pub(super) fn retire(&self, state: &mut State, leftovers: Leftovers) -> Option<()> {
        state.transfers.retire();
        state.phase = Phase::Closed;
        self.report_unreceived(state, leftovers);
        None
    }

    /// Tells those who wait for [`closed`](Self::closed).
    pub fn announce_closed(&self) {
        self.closed.send_replace(true);
    }
}
