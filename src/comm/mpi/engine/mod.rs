//! Who drives a communicator's transfers, and when.
//!
//! Whoever waits, drives. A polled future tests MPI in a short burst. One future at a time then
//! keeps waking itself, which lets other tasks run between its tests, until MPI has been quiet for
//! the spin time. From there on, and whenever nobody polls, the background thread drives.

mod attending;
mod closing;

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;

use super::background::Background;
use super::raw::RawRequest;
use super::transfers::{BULK_BYTES, Transfers};
use crate::comm::address::{Envelope, Pattern};
use crate::comm::ledger::{Ready, sent};
use crate::comm::{Driver, Leftovers, Outcome, Rank, Request, Ticket};
use crate::error::Error;
use crate::memory::{Buffer, BufferMut, Memory};

/// Tests in a row within one poll: a microsecond or two, the time of a near peer's answer.
const BURST: u32 = 128;

/// How long the background thread looks away while tasks are driving.
const WHILE_DRIVEN: Duration = Duration::from_millis(1);

/// How long the background thread watches for signs that a transfer is advancing.
const WATCH: Duration = Duration::from_micros(12);

/// A large transfer whose peer is late is driven blindly for at most this long.
const MAX_DUE: Duration = Duration::from_millis(80);

/// A spinning task that is polled again within this time has no useful work beside it.
const IDLE_TURN: Duration = Duration::from_micros(20);

/// How a waiting task keeps testing.
#[derive(Clone, Copy)]
pub(super) struct Spin {
    /// For so long after the last activity.
    pub time: Duration,
    /// With more ranks than cores, the rank that it waits for may need this very core.
    pub gives_way: bool,
}

/// Whose communicator it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tenure {
    Owner,
    /// The host's. Other messages on it are not ours to discard, and other ranks join no collective.
    Guest,
}

pub(super) struct Engine {
    pub tenure: Tenure,
    pub rank: Rank,
    pub background: Arc<Background>,
    spin: Spin,
    state: Mutex<State>,
    closed: watch::Sender<bool>,
}

struct State {
    transfers: Transfers,
    phase: Phase,
    /// Splits that have been called and have not returned. The closing barrier must come after them.
    splits: usize,
    /// The count of events when the clock was last read, and the time when it last changed.
    seen: u64,
    quiet_since: Instant,
    /// What a test costs when it has nothing to do.
    quickest_test: Duration,
    /// When the latest large transfer should be over.
    due: Instant,
    /// Whether a task has driven since the background thread last looked, and may go on.
    driven: bool,
    /// Whether the background thread is inside a long call.
    copying: bool,
    /// The future that keeps waking itself.
    spinner: Option<Ticket>,
    /// When that was last polled.
    spun: Instant,
    /// The task that parked last, to spin again when there is a reason.
    standby: Option<Waker>,
    /// Whether to wake the background thread once the lock is free.
    ring: bool,
}

enum Phase {
    Open,
    /// Discarding what arrives, until our own sends have finished.
    Draining(Leftovers),
    /// Still discarding, until everyone's have.
    Barrier(Leftovers, RawRequest),
    Closed,
}

impl State {
    fn quiet_for(&mut self) -> Duration {
        let now = Instant::now();
        if std::mem::replace(&mut self.seen, self.transfers.events) != self.transfers.events {
            self.quiet_since = now;
        }
        now - self.quiet_since
    }

    /// Does nothing once the communicator has closed, as nothing is live or waiting then.
    #[inline]
    fn step<R>(&mut self, step: impl FnOnce(&mut Transfers) -> R) -> R {
        let result = step(&mut self.transfers);
        self.driven = true;
        self.ring |= !self.transfers.bulk.is_empty();
        result
    }

    /// Tests for `ticket`, several times if an answer is likely.
    #[inline]
    fn burst(&mut self, ticket: Ticket, may_spin: bool) -> Option<Ready> {
        let before = self.transfers.events;
        let mut ready = self.transfers.ledger.ready(ticket);
        for _ in 0..if may_spin && before != self.seen { BURST } else { 1 } {
            // Once something else has happened, its task should get its turn.
            if ready.is_some() || self.transfers.events != before {
                break;
            }
            ready = self.step(|transfers| transfers.step_for(ticket));
        }
        ready
    }

    /// Lets a future that has nothing yet spin or park. Gives a waker to drop outside the lock.
    fn wait(&mut self, ticket: Ticket, first: bool, waker: &Waker, spin: Spin) -> Option<Waker> {
        *self.transfers.ledger.waker(ticket) = Some(waker.clone());
        // A first poll takes over the spinning, since the spinner's task may have moved on.
        let in_charge = first || self.spinner.is_none_or(|spinner| spinner == ticket);
        let bulky = self.copying || !self.transfers.bulk.is_empty();
        let quiet = in_charge.then(|| self.quiet_for());
        if quiet.is_some_and(|quiet| quiet < spin.time) && !bulky {
            self.spinner = Some(ticket);
            self.transfers.ledger.mailbox.woken.push(waker.clone());
            return None;
        }
        if let Some(quiet) = quiet {
            (self.spinner, self.driven) = (None, false);
            self.ring |= quiet < spin.time + WHILE_DRIVEN;
        }
        self.standby.replace(waker.clone())
    }

    /// Counts a poll of the spinner, and tells whether its thread did nothing else since the last.
    fn spun_idly(&mut self, first: bool) -> bool {
        let last = std::mem::replace(&mut self.spun, Instant::now());
        !first && self.spun - last < IDLE_TURN
    }

    /// Asks the background thread to drive a large transfer from now on, without a pause for as
    /// long as it would take at 1 GB/s.
    #[inline]
    fn hand_over_if_bulky(&mut self, len: usize) {
        if len > BULK_BYTES {
            (self.driven, self.ring) = (false, true);
            self.due = self.due.max(Instant::now() + Duration::from_nanos(len as u64).min(MAX_DUE));
        }
    }

    #[inline]
    fn leave(&mut self, ticket: Ticket) {
        if self.spinner == Some(ticket) {
            self.spinner = None;
            self.rouse();
        }
    }

    #[inline]
    fn rouse(&mut self) {
        if self.spinner.is_none()
            && let Some(waker) = self.standby.take()
        {
            self.transfers.ledger.mailbox.woken.push(waker);
        }
    }
}

impl Engine {
    pub fn new(
        transfers: Transfers,
        rank: Rank,
        tenure: Tenure,
        background: Arc<Background>,
        spin: Spin,
    ) -> Self {
        let state = State {
            transfers,
            phase: Phase::Open,
            splits: 0,
            seen: 0,
            quiet_since: Instant::now(),
            quickest_test: WATCH,
            due: Instant::now(),
            driven: false,
            copying: false,
            spinner: None,
            spun: Instant::now(),
            standby: None,
            ring: false,
        };
        Self {
            tenure,
            rank,
            background,
            spin,
            state: Mutex::new(state),
            closed: watch::Sender::new(false),
        }
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        crate::memory::device::prepare_thread_for_mpi();
        self.state.lock()
    }

    #[inline]
    fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.lock();
        let result = change(&mut state);
        self.unlock(state);
        result
    }

    /// Releases the lock, and then wakes whoever has been asked for.
    #[inline]
    fn unlock(&self, state: MutexGuard<'_, State>) {
        if state.ring || !state.transfers.ledger.mailbox.woken.is_empty() {
            self.unlock_and_wake(state);
        }
    }

    fn unlock_and_wake(&self, mut state: MutexGuard<'_, State>) {
        let ring = std::mem::take(&mut state.ring);
        let woken = std::mem::take(&mut state.transfers.ledger.mailbox.woken);
        drop(state);
        woken.into_iter().for_each(Waker::wake);
        if ring {
            self.background.ring();
        }
    }

    #[inline]
    pub fn send(self: &Arc<Self>, envelope: Envelope, data: Buffer) -> Request {
        let (len, mut data) = (data.len(), Some(data));
        let mut state = self.lock();
        state.hand_over_if_bulky(len);
        let started = state.transfers.send(envelope, &mut data);
        // An answer is likely, and a parked receive would hear of it late.
        state.rouse();
        self.unlock(state);
        match (started, data) {
            (Ok(Some(ticket)), _) => Request::pending(Arc::clone(self) as _, ticket),
            (Err(error), data) => Request::failed(error, data),
            (Ok(None), data) => {
                Request::done(sent(envelope, data.expect("it has been left"), Ok(())))
            }
        }
    }

    /// Hands a copy of a message to this same rank. MPICH would complete even a tiny one only once
    /// it is received, so a task that awaits the send first would hang.
    pub fn send_to_self(&self, envelope: Envelope, data: Buffer, memory: &Memory) -> Request {
        let delivered = memory
            .copy(&data)
            .and_then(|copy| self.with(|state| state.transfers.deliver_to_self(envelope, copy)));
        Request::done(sent(envelope, data, delivered))
    }

    #[inline]
    pub fn receive(self: &Arc<Self>, pattern: Pattern, into: Option<BufferMut>) -> Request {
        self.with(|state| {
            if let Some(error) = state.transfers.ledger.mailbox.closed() {
                return Request::failed(error.clone(), into.map(BufferMut::freeze));
            }
            state.hand_over_if_bulky(into.as_ref().map_or(0, |into| into.len()));
            Request::pending(Arc::clone(self) as _, state.transfers.receive(pattern, into))
        })
    }

    /// Keeps the communicator from closing until [`end_split`](Self::end_split).
    pub fn begin_split(&self) -> Result<super::raw::RawComm, Error> {
        if self.tenure == Tenure::Guest {
            return Err(Error::Invalid(
                "an attached communicator makes no collective call; use `Mpi::duplicate` for that"
                    .into(),
            ));
        }
        let mut state = self.lock();
        let Phase::Open = state.phase else { return Err(Error::ShutDown) };
        state.splits += 1;
        Ok(state.transfers.comm)
    }

    pub fn log_long_waits(&self) {
        self.lock().transfers.ledger.log_long_waits(self.rank);
    }

    pub fn end_split(&self) {
        self.lock().splits -= 1;
    }
}

impl Driver for Engine {
    fn poll(&self, ticket: Ticket, cx: &mut Context<'_>) -> Poll<Outcome> {
        let mut state = self.lock();
        // Wakers that are replaced must be dropped after the lock is released.
        let previous = state.transfers.ledger.waker(ticket).take();
        if let Some(ready) = state.burst(ticket, !self.spin.time.is_zero() && !self.spin.gives_way)
        {
            state.leave(ticket);
            let outcome = state.transfers.ledger.collect(ticket, ready);
            self.unlock(state);
            return Poll::Ready(outcome);
        }
        let first = previous.is_none();
        let _displaced = state.wait(ticket, first, cx.waker(), self.spin);
        let give_way =
            self.spin.gives_way && state.spinner == Some(ticket) && state.spun_idly(first);
        self.unlock(state);
        if give_way {
            std::thread::yield_now();
        }
        Poll::Pending
    }

    fn take(&self, ticket: Ticket) -> Option<Outcome> {
        self.with(|state| state.transfers.ledger.take(ticket).inspect(|_| state.leave(ticket)))
    }

    fn drive(&self) {
        // A message that has arrived can need two probes to show.
        self.with(|state| (0..2).for_each(|_| state.step(Transfers::step)));
    }

    fn test(&self, ticket: Ticket) -> Option<Outcome> {
        self.with(|state| {
            let ready = (0..2).find_map(|_| state.step(|transfers| transfers.step_only(ticket)))?;
            state.leave(ticket);
            Some(state.transfers.ledger.collect(ticket, ready))
        })
    }

    fn release(&self, ticket: Ticket) {
        self.with(|state| {
            state.leave(ticket);
            let waker = state.transfers.ledger.release(ticket);
            // That may also have passed a message to a receive that is posted.
            state.transfers.withdraw(|ledger, _, ticket| ledger.awaited(ticket).is_none());
            waker
        });
    }
}
