//! One router per rank: the handle through which channels are opened, used and closed.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::port::{GROUP_TAGS, Port};
use super::state::Channel;
use super::table::{SHUT_DOWN_EARLY, Table};
use super::wire::{ChannelId, hash_name};
use super::{Receiver, Sender};
use crate::comm::{Communicator, Tag};
use crate::config::Config;
use crate::error::{Error, Result};

pub(crate) struct Router {
    backend: Arc<dyn Communicator>,
    pub(super) table: Mutex<Table>,
    closing: watch::Sender<bool>,
}

impl Router {
    /// `backend` must carry nothing else.
    pub fn new(backend: Arc<dyn Communicator>, config: &Config) -> Arc<Self> {
        let port = Port::new(Arc::clone(&backend), config);
        let table = Table {
            switchboard: Default::default(),
            port,
            channels: FxHashMap::default(),
            rounds: FxHashMap::default(),
            closing: false,
            all_closed: false,
        };
        Arc::new(Self { backend, table: Mutex::new(table), closing: watch::Sender::new(false) })
    }

    pub fn backend(&self) -> &dyn Communicator {
        &*self.backend
    }

    pub fn shared_backend(&self) -> Arc<dyn Communicator> {
        Arc::clone(&self.backend)
    }

    /// The first of [`GROUP_TAGS`] tags on which nothing else arrives.
    pub fn lend_group_tags(&self) -> Result<Tag> {
        let port = &mut self.table.lock().port;
        let first = port.free_group_tags.pop().or_else(|| port.new_group_tags.next().map(Tag));
        first.ok_or(Error::OutOfTags { needed: GROUP_TAGS as u64, available: 0 })
    }

    /// No message may be on its way to them.
    pub fn return_group_tags(&self, first: Tag) {
        self.table.lock().port.free_group_tags.push(first);
    }

    /// Resolves once this rank has begun to close.
    pub async fn closing(&self) {
        drop(self.closing.subscribe().wait_for(|closing| *closing).await);
    }

    /// Opens the next round of `name`. Both ends hold on to `in_use`.
    pub fn open(
        self: &Arc<Self>,
        name: &str,
        cap: Option<usize>,
        in_use: &watch::Receiver<bool>,
    ) -> Result<(Sender, Receiver)> {
        let table = &mut *self.table.lock();
        table.check_open()?;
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
        Ok(self.ends(table, id, name, cap, in_use))
    }

    pub(super) fn ends(
        self: &Arc<Self>,
        table: &mut Table,
        id: ChannelId,
        name: &str,
        cap: Option<usize>,
        in_use: &watch::Receiver<bool>,
    ) -> (Sender, Receiver) {
        tracing::debug!(rank = %self.backend.rank(), name, round = id.round, "channel opens");
        let channel = table.channels.entry(id).or_insert_with(|| Channel::new(id));
        channel.open(&mut table.port, name, cap);
        let end = || End { router: Arc::clone(self), id, _in_use: in_use.clone() };
        (Sender::new(end(), Arc::clone(&channel.room)), Receiver::new(end()))
    }

    /// Fails what this rank has not finished, and refuses whatever comes from now on. Payloads that
    /// it has offered are still served.
    pub fn close(&self) {
        let Table { port, channels, closing, switchboard, .. } = &mut *self.table.lock();
        *closing = true;
        self.closing.send_replace(true);
        switchboard.wake_all();
        let rank = self.backend.rank();
        for channel in channels.values_mut() {
            channel.abandon(port, SHUT_DOWN_EARLY);
            if channel.stop_receiving(port) > 0 {
                tracing::warn!(%rank, name = channel.name.as_deref(), "discarding channel messages that nobody read");
            }
        }
    }

    /// Notes that every rank has closed, so none needs anything more from this one.
    pub fn all_closed(&self) {
        self.table.lock().all_closed = true;
    }

    /// Whether some rank may still be waiting for a payload that this one has offered.
    pub fn was_cut_short(&self) -> bool {
        let table = self.table.lock();
        !table.all_closed && !table.channels.values().all(Channel::is_settled)
    }

    pub fn log_long_waits(&self) {
        let Table { port, channels, .. } = &mut *self.table.lock();
        channels.values_mut().for_each(|channel| channel.log_long_wait(port));
    }

    /// Fails every channel, once [`serve`](Self::serve) has ended.
    pub fn stop(&self, error: Error) {
        let table = &mut *self.table.lock();
        table.port.broken.get_or_insert(error);
        table.switchboard.wake_all();
        table.channels.values_mut().for_each(Channel::wake_all);
    }
}

/// What a sender or a receiver holds of its channel.
pub(super) struct End {
    pub router: Arc<Router>,
    id: ChannelId,
    /// Keeps the communicator from closing.
    _in_use: watch::Receiver<bool>,
}

impl End {
    #[inline]
    pub fn with<R>(&self, work: impl FnOnce(&mut Channel, &mut Port) -> R) -> R {
        let Table { port, channels, .. } = &mut *self.router.table.lock();
        work(channels.get_mut(&self.id).expect("a channel outlives its ends"), port)
    }

    pub fn abort(&self, cause: &str) {
        self.with(|channel, port| channel.fail(port, port.backend.rank(), cause));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.router.table.lock().visit(self.id, |channel, _| channel.ends -= 1);
    }
}
