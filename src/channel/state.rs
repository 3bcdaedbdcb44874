//! The life of one channel on one rank: opening, ending and failing.
//!
//! A channel comes to be when it is opened or when a peer's first frame arrives, whichever is
//! sooner. A rank that learns of a failure passes the notice on to every peer, so each hears the
//! cause from it before anything else that would puzzle them.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::credit::charge;
use super::inbox::{Delivery, Inbox};
use super::link::Link;
use super::port::Port;
use super::wire::{ChannelId, Record};
use crate::comm::Rank;
use crate::error::{Error, Result};
use crate::memory::Buffer;

pub(super) struct Channel {
    id: ChannelId,
    /// Known once the channel is opened here.
    pub name: Option<Arc<str>>,
    /// How many of its two ends are still held.
    pub ends: u8,
    /// Rung when a waiting sender should look again.
    pub room: Arc<Notify>,
    pub inbox: Inbox,
    links: FxHashMap<Rank, Link>,
    finished: bool,
    receiving: bool,
    /// The peers that have sent everything.
    ended: usize,
    failure: Option<(Rank, String)>,
    reader: Option<Waker>,
}

impl Channel {
    pub fn new(id: ChannelId) -> Self {
        Self {
            id,
            name: None,
            ends: 0,
            room: Arc::default(),
            inbox: Inbox::default(),
            links: FxHashMap::default(),
            finished: false,
            receiving: true,
            ended: 0,
            failure: None,
            reader: None,
        }
    }

    pub fn open(&mut self, port: &mut Port, name: &str) {
        (self.name, self.ends) = (Some(name.into()), 2);
        self.accept(port);
    }

    /// Whether this rank may still send on it.
    pub fn is_sending(&self) -> bool {
        !self.finished && self.failure.is_none()
    }

    /// Whether nothing more can happen that needs this state.
    pub fn is_over(&self) -> bool {
        self.ends == 0 && self.name.is_some() && self.links.values().all(Link::is_settled)
    }

    #[inline]
    pub fn link(&mut self, peer: Rank) -> &mut Link {
        self.links.entry(peer).or_insert_with(|| Link::new(self.id, peer))
    }

    fn label(&self) -> String {
        self.name.as_deref().unwrap_or_default().into()
    }

    #[inline]
    fn check(&self, port: &Port) -> Result<()> {
        match (&self.failure, &port.broken) {
            (Some((rank, cause)), _) => {
                Err(Error::Aborted { name: self.label(), rank: rank.0, cause: cause.clone() })
            }
            (None, Some(error)) => Err(error.clone()),
            (None, None) => Ok(()),
        }
    }

    #[inline]
    pub fn check_sending(&self, port: &Port) -> Result<()> {
        self.check(port)?;
        if self.finished { Err(Error::Finished { name: self.label() }) } else { Ok(()) }
    }

    /// The link to `peer`, if messages may still go there.
    #[inline]
    pub fn open_link(&mut self, port: &Port, peer: Rank) -> Result<&mut Link> {
        self.check_sending(port)?;
        let link = self.links.entry(peer).or_insert_with(|| Link::new(self.id, peer));
        if link.closed {
            let name = self.name.as_deref().unwrap_or_default().into();
            return Err(Error::ReceiverGone { name, peer: peer.0 });
        }
        Ok(link)
    }

    pub fn all_have_room(&self, port: &Port) -> bool {
        self.links.values().all(|link| link.has_room(port))
    }

    pub fn finish(&mut self, port: &mut Port) -> Result<()> {
        self.check_sending(port)?;
        self.finished = true;
        self.links.values_mut().for_each(|link| link.flush(port));
        self.tell_all(port, &Record::End);
        self.room.notify_waiters();
        self.check(port)
    }

    pub fn fail(&mut self, port: &mut Port, origin: Rank, cause: &str) {
        if self.failure.is_none() {
            tracing::debug!(rank = %port.backend.rank(), name = self.label(), %origin, cause, "channel failed");
            self.failure = Some((origin, cause.into()));
            self.receiving = false;
            self.inbox.discard(port);
            self.links.values_mut().for_each(Link::drop_packed);
            self.tell_all(port, &Record::Abort(origin, cause.into()));
            self.wake_all();
        }
    }

    /// Starts with the next rank, so that not everyone turns to rank 0 at once.
    fn tell_all(&self, port: &mut Port, record: &Record) {
        let (rank, size) = (port.backend.rank(), port.backend.size());
        for peer in Rank::all(size).cycle().skip(rank.index() + 1).take(size) {
            port.signal(peer, self.id, record);
        }
    }

    /// Drops what has come, and refuses what else does. Gives how many items were dropped.
    pub fn stop_receiving(&mut self, port: &mut Port) -> usize {
        self.receiving = false;
        let sources = self.inbox.discard(port);
        sources.iter().for_each(|&source| self.link(source).refuse(port));
        if !sources.is_empty() {
            // The reader, if there still is one, can no longer reach the end.
            self.ended = 0;
        }
        self.wake_reader();
        sources.len()
    }

    pub fn poll_next(
        &mut self,
        port: &mut Port,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Delivery>>> {
        if self.inbox.is_empty() && self.ended == port.backend.size() && self.failure.is_none() {
            return Poll::Ready(Ok(None));
        }
        self.check(port)?;
        if !self.receiving {
            return Poll::Ready(Err(Error::ShutDown));
        }
        let Some(delivery) = self.inbox.pop(port) else {
            self.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        if delivery.in_window {
            self.link(delivery.source).frame_read(port, charge(delivery.data.len()));
        }
        self.accept(port);
        Poll::Ready(Ok(Some(delivery)))
    }

    pub fn accept(&mut self, port: &mut Port) {
        if self.name.is_some() {
            self.inbox.accept(port, self.id);
        }
    }

    /// Acts on a frame from `peer`.
    pub fn handle(
        &mut self,
        port: &mut Port,
        peer: Rank,
        record: Record,
        frame: Buffer,
    ) -> Result<()> {
        match record {
            Record::Data | Record::Offer(..) | Record::End if !self.receiving => {
                if record != Record::End {
                    self.link(peer).refuse(port);
                }
            }
            Record::Data => {
                self.inbox.push_frame(peer, frame);
                self.wake_reader();
            }
            Record::Offer(len, shape) => {
                self.inbox.push_offer(peer, len, shape);
                self.accept(port);
            }
            Record::Accept(tag) => self.link(peer).accepted(port, tag)?,
            Record::Credit(bytes) => self.link(peer).credited(bytes),
            Record::End => {
                self.ended += 1;
                self.wake_reader();
            }
            Record::Closed => {
                self.link(peer).close(port);
                self.room.notify_waiters();
            }
            Record::Abort(origin, cause) => {
                self.link(peer).close(port);
                self.fail(port, origin, &cause);
            }
        }
        Ok(())
    }

    pub fn wake_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    pub fn wake_all(&mut self) {
        self.wake_reader();
        self.room.notify_waiters();
    }
}
