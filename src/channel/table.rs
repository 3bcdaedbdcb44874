//! A rank's channels by id, and where each frame and each finished transfer belongs.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::port::{Port, Purpose};
use super::state::Channel;
use super::switchboard::Switchboard;
use super::wire::{ChannelId, Record};
use crate::comm::{Completion, Outcome};
use crate::error::{Error, Result};

pub(super) const SHUT_DOWN_EARLY: &str = "the rank shut down before it had finished its part";

pub(super) struct Table {
    pub switchboard: Switchboard,
    pub port: Port,
    pub channels: FxHashMap<ChannelId, Channel>,
    /// How many rounds of each name have been opened here. A frame for an earlier round that has
    /// no channel is a late one.
    pub rounds: FxHashMap<[u64; 2], u64>,
    pub closing: bool,
    pub all_closed: bool,
}

impl Table {
    /// Fails if nothing new may be started.
    pub fn check_open(&self) -> Result<()> {
        self.port.broken.clone().or(self.closing.then_some(Error::ShutDown)).map_or(Ok(()), Err)
    }

    /// Works on a channel if it is still there, and forgets it if it is over afterwards.
    pub fn visit<R>(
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
    pub fn rest_links(&mut self) {
        self.port.task = None;
        while let Some((id, peer)) = self.port.busy.pop() {
            self.visit(id, |channel, port| channel.link(peer).rest(port));
        }
    }

    pub fn dispatch(&mut self, Completion { peer, buffer: frame, .. }: Completion) -> Result<()> {
        let from_peer = |error| Error::Transport {
            operation: format!("receive from rank {peer}"),
            cause: format!("{error}"),
        };
        let (id, record) = Record::decode(&frame).map_err(from_peer)?;
        if !self.channels.contains_key(&id) {
            if let Record::Dial(name) = &record {
                self.ring(id, name);
                return Ok(());
            }
            if id.peer().is_some()
                || self.rounds.get(&id.name).is_some_and(|&rounds| id.round < rounds)
            {
                if matches!(record, Record::Data | Record::Offer(..)) {
                    self.port.signal(peer, id, &Record::Closed);
                }
                return Ok(());
            }
            let channel = self.channels.entry(id).or_insert(Channel::new(id));
            if self.closing {
                let rank = self.port.backend.rank();
                channel.fail(&mut self.port, rank, SHUT_DOWN_EARLY);
            }
        }
        let hangs_up = record == Record::HangUp;
        let handled = self.visit(id, |channel, port| channel.handle(port, peer, record, frame));
        if hangs_up {
            self.forget_if_abandoned(id);
        }
        handled.unwrap_or(Ok(())).map_err(from_peer)
    }

    pub fn settle(&mut self, purpose: Purpose, outcome: Outcome) {
        self.port.task = None;
        match purpose {
            Purpose::Frame => self.port.check(outcome),
            Purpose::PayloadOut { channel, peer, charge } => {
                self.port.check(outcome);
                self.port.sending.give_back(charge);
                self.visit(channel, |channel, port| {
                    channel.link(peer).delivered(port, charge);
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
