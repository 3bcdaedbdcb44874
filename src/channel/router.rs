//! One router per rank: it finds the channel of each frame, and watches the channels' transfers.

use std::collections::hash_map::Entry;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::ends::{End, Receiver, Sender};
use super::port::{FRAMES, Port, Purpose, Transfer};
use super::state::Channel;
use super::wire::{ChannelId, Record, hash_name};
use crate::comm::{Communicator, Completion, Incoming, Outcome, Rank};
use crate::config::Config;
use crate::error::{Error, Result};

/// The router lets other tasks run after moving this much. Each frame counts as 2 KiB.
const BYTES_PER_POLL: usize = 8 << 20;
const FRAME_COST: usize = 2 << 10;

const SHUT_DOWN_EARLY: &str = "the rank shut down before it had finished its part";

pub(crate) struct Router {
    backend: Arc<dyn Communicator>,
    table: Mutex<Table>,
}

struct Table {
    port: Port,
    channels: FxHashMap<ChannelId, Channel>,
    /// How many rounds of each name have been opened here. A frame for an earlier round that has
    /// no channel is a late one.
    rounds: FxHashMap<[u64; 2], u64>,
    closing: bool,
}

impl Router {
    /// `backend` must carry nothing else.
    pub fn new(backend: Arc<dyn Communicator>, config: &Config) -> Arc<Self> {
        let port = Port::new(Arc::clone(&backend), config);
        let table = Table {
            port,
            channels: FxHashMap::default(),
            rounds: FxHashMap::default(),
            closing: false,
        };
        Arc::new(Self { backend, table: Mutex::new(table) })
    }

    pub fn backend(&self) -> &dyn Communicator {
        &*self.backend
    }

    /// Opens the next round of `name`. Both ends hold on to `in_use`.
    pub fn open(
        self: &Arc<Self>,
        name: &str,
        in_use: &watch::Receiver<bool>,
    ) -> Result<(Sender, Receiver)> {
        let table = &mut *self.table.lock();
        if table.closing || table.port.broken.is_some() {
            return Err(table.port.broken.clone().unwrap_or(Error::ShutDown));
        }
        let hash = hash_name(name);
        let rounds = table.rounds.entry(hash).or_default();
        let last = rounds
            .checked_sub(1)
            .and_then(|round| table.channels.get(&ChannelId { name: hash, round }));
        if last.is_some_and(Channel::is_sending) {
            return Err(Error::NameInUse { name: name.into() });
        }
        let id = ChannelId { name: hash, round: *rounds };
        *rounds += 1;
        tracing::debug!(rank = %self.backend.rank(), name, round = id.round, "channel opens");
        let channel = table.channels.entry(id).or_insert_with(|| Channel::new(id));
        channel.open(&mut table.port, name);
        let end = || End { router: Arc::clone(self), id, _in_use: in_use.clone() };
        Ok((Sender::new(end(), Arc::clone(&channel.room)), Receiver::new(end())))
    }

    /// Works on a channel that has an end.
    #[inline]
    pub(super) fn with<R>(
        &self,
        id: ChannelId,
        work: impl FnOnce(&mut Channel, &mut Port) -> R,
    ) -> R {
        let Table { port, channels, .. } = &mut *self.table.lock();
        work(channels.get_mut(&id).expect("a channel outlives its ends"), port)
    }

    pub(super) fn drop_end(&self, id: ChannelId) {
        self.table.lock().visit(id, |channel, _| channel.ends -= 1);
    }

    /// Fails what this rank has not finished, and refuses whatever comes from now on. Payloads that
    /// it has offered are still served.
    pub fn close(&self) {
        let Table { port, channels, closing, .. } = &mut *self.table.lock();
        *closing = true;
        let rank = self.backend.rank();
        for channel in channels.values_mut() {
            if channel.is_sending() {
                channel.fail(port, rank, SHUT_DOWN_EARLY);
            } else if channel.stop_receiving(port) > 0 {
                tracing::warn!(%rank, name = channel.name.as_deref(), "discarding channel messages that nobody read");
            }
        }
    }

    /// Routes until the backend closes or fails, and gives the reason.
    pub async fn serve(&self) -> Error {
        let mut serving = Serving {
            router: self,
            incoming: self.backend.recv_any(FRAMES),
            transfers: FuturesUnordered::new(),
            started: Vec::new(),
        };
        let Err(error) = std::future::poll_fn(|cx| serving.poll(cx)).await;
        error
    }

    /// Fails every channel, once [`serve`](Self::serve) has ended.
    pub fn stop(&self, error: Error) {
        let table = &mut *self.table.lock();
        table.port.broken = Some(error);
        table.channels.values_mut().for_each(Channel::wake_all);
    }
}

/// What the router's task watches.
struct Serving<'a> {
    router: &'a Router,
    incoming: Incoming,
    transfers: FuturesUnordered<Transfer>,
    started: Vec<Transfer>,
}

impl Serving<'_> {
    /// Frames come first and again between payloads: a peer sits idle until it has our answer, and
    /// each look for a payload searches through the frames that are still queued.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Infallible>> {
        let table = &self.router.table;
        table.lock().rest_links();
        // Only this first look may spin: a task that a frame has woken should run next.
        let mut frame =
            if let Poll::Ready(frame) = self.incoming.poll_unpin(cx) { Some(frame) } else { None };
        let (mut work, mut watched) = (0, true);
        while work < BYTES_PER_POLL || frame.is_some() {
            if let Some(arrived) = frame.take() {
                table.lock().dispatch(arrived?)?;
                (self.incoming, watched) = (self.router.backend.recv_any(FRAMES), false);
                work += FRAME_COST;
            } else {
                self.adopt_transfers(cx)?;
                let Poll::Ready(Some((purpose, outcome))) = self.transfers.poll_next_unpin(cx)
                else {
                    if watched { return Poll::Pending } else { break }
                };
                let copied = matches!(purpose, Purpose::PayloadIn { .. })
                    .then(|| outcome.as_ref().map_or(0, |done| done.len));
                work += copied.unwrap_or(0) + FRAME_COST;
                table.lock().settle(purpose, outcome);
                if copied.is_none() {
                    continue;
                }
            }
            frame = if work < BYTES_PER_POLL { self.incoming.test() } else { None };
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes over the transfers that others have started, and asks to be woken for the next.
    fn adopt_transfers(&mut self, cx: &Context<'_>) -> Result<()> {
        let mut table = self.router.table.lock();
        table.rest_links();
        table.port.broken.clone().map_or(Ok(()), Err)?;
        std::mem::swap(&mut self.started, &mut table.port.started);
        table.port.task = Some(cx.waker().clone());
        self.transfers.extend(self.started.drain(..));
        Ok(())
    }
}

impl Table {
    /// Works on a channel if it is still there, and forgets it if it is over afterwards.
    fn visit<R>(
        &mut self,
        id: ChannelId,
        work: impl FnOnce(&mut Channel, &mut Port) -> R,
    ) -> Option<R> {
        let Entry::Occupied(mut channel) = self.channels.entry(id) else { return None };
        let result = work(channel.get_mut(), &mut self.port);
        if channel.get().is_over() {
            channel.remove();
        }
        Some(result)
    }

    /// Called by the router's task, which need not be woken while it runs.
    fn rest_links(&mut self) {
        self.port.task = None;
        while let Some((id, peer)) = self.port.busy.pop() {
            self.visit(id, |channel, port| channel.link(peer).rest(port));
        }
    }

    fn dispatch(&mut self, Completion { peer, buffer: frame, .. }: Completion) -> Result<()> {
        let from_peer = |error| Error::Transport {
            operation: format!("receive from rank {peer}"),
            cause: format!("{error}"),
        };
        let (id, record) = Record::decode(&frame).map_err(from_peer)?;
        if !self.channels.contains_key(&id) {
            if self.rounds.get(&id.name).is_some_and(|&rounds| id.round < rounds) {
                if matches!(record, Record::Data | Record::Offer(..)) {
                    self.port.signal(peer, id, &Record::Closed);
                }
                return Ok(());
            }
            let channel = self.channels.entry(id).or_insert(Channel::new(id));
            if self.closing {
                let rank: Rank = self.port.backend.rank();
                channel.fail(&mut self.port, rank, SHUT_DOWN_EARLY);
            }
        }
        self.visit(id, |channel, port| channel.handle(port, peer, record, frame))
            .unwrap_or(Ok(()))
            .map_err(from_peer)
    }

    fn settle(&mut self, purpose: Purpose, outcome: Outcome) {
        self.port.task = None;
        match purpose {
            Purpose::Frame => self.port.check(outcome),
            Purpose::PayloadOut { channel, peer, charge } => {
                self.port.check(outcome);
                self.port.sending.give_back(charge);
                self.visit(channel, |channel, port| {
                    channel.link(peer).delivered(charge);
                    if channel.link(peer).has_room(port) {
                        channel.room.notify_waiters();
                    }
                });
            }
            Purpose::PayloadIn { channel, item, tag, charge } => {
                let stored = self.visit(channel, |channel, port| {
                    channel.wake_reader();
                    let rank = port.backend.rank();
                    let payload =
                        outcome.map_err(|failure| channel.fail(port, rank, &failure.to_string()));
                    payload.is_ok_and(|payload| channel.inbox.arrived(item, payload.buffer, charge))
                });
                if stored != Some(true) {
                    self.port.receiving.give_back(charge);
                }
                self.port.return_tag(tag);
                self.feed_starved();
            }
        }
    }

    /// Hands free tags to the channels that have waited longest.
    fn feed_starved(&mut self) {
        while self.port.has_free_tag()
            && let Some(id) = self.port.starved.pop_front()
        {
            self.visit(id, |channel, port| {
                channel.inbox.starved = false;
                channel.accept(port);
            });
        }
    }
}
