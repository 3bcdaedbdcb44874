//! The two directions of a connection.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::future::BoxFuture;
use futures::{FutureExt, Sink, Stream, StreamExt};
use parking_lot::Mutex;

use crate::channel::{Label, Receiver, Sender};
use crate::comm::Rank;
use crate::error::{Error, Result};
use crate::memory::Buffer;

/// The sending half of a [`Connection`](super::Connection), and a [`Sink`] of messages. Clones send
/// on the same connection, and a message is never cut or interleaved with another.
///
/// If the last clone is dropped unfinished, the other end reads what was sent and then an error.
pub struct SendHalf {
    peer: Rank,
    sender: Sender,
    /// The sink's wait for room. The mutex only makes this `Sync`.
    waiting: Mutex<Option<BoxFuture<'static, Result<()>>>>,
}

impl SendHalf {
    pub(super) fn new(peer: Rank, sender: Sender) -> Self {
        Self { peer, sender, waiting: Mutex::default() }
    }

    /// The rank at the other end.
    pub fn peer(&self) -> Rank {
        self.peer
    }

    /// Sends a message of any size. It waits while the other end is too far behind with reading.
    ///
    /// # Errors
    ///
    /// If this half has been finished, or the other end has been dropped.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped before it resolves, nothing is sent.
    pub async fn send(&self, message: impl Into<Buffer>) -> Result<()> {
        self.sender.send(self.peer, message).await
    }

    /// Like [`send`](Self::send), but copies the bytes. A small message then allocates nothing.
    ///
    /// # Errors
    ///
    /// As for `send`.
    pub async fn send_copy(&self, message: &[u8]) -> Result<()> {
        self.sender.send_copy(self.peer, message).await
    }

    /// Ends this direction, for every clone. The other end reads what was sent and then the end of
    /// its stream, and can go on sending. A second call does nothing.
    ///
    /// # Errors
    ///
    /// If the connection has failed.
    pub fn finish(&self) -> Result<()> {
        match self.sender.clone().finish() {
            Err(Error::Finished { .. }) => Ok(()),
            finished => finished,
        }
    }

    /// [`Sink::start_send`] of a copy.
    pub(super) fn start_copy(&self, message: &[u8]) -> Result<()> {
        self.sender.push_copy(self.peer, message)
    }
}

impl Sink<Buffer> for SendHalf {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { peer, sender, waiting } = self.get_mut();
        let waiting = waiting.get_mut();
        if waiting.is_none() && sender.has_room(*peer)? {
            return tokio::task::coop::poll_proceed(cx)
                .map(|budget| budget.made_progress())
                .map(Ok);
        }
        let room = waiting.get_or_insert_with(|| {
            let sender = sender.clone();
            async move { sender.room_for_all().await }.boxed()
        });
        let ready = ready!(room.poll_unpin(cx));
        *waiting = None;
        Poll::Ready(ready)
    }

    fn start_send(self: Pin<&mut Self>, message: Buffer) -> Result<()> {
        self.sender.push(self.peer, &Label::default(), &message)
    }

    /// It waits for room too. Callers such as tarpc take a flushed sink to be ready, and would spin.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.sender.flush(self.peer)?;
        match self.poll_ready(cx) {
            Poll::Ready(Err(Error::Finished { .. } | Error::ReceiverGone { .. })) => {
                Poll::Ready(Ok(()))
            }
            room => room,
        }
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(self.finish())
    }
}

impl Clone for SendHalf {
    fn clone(&self) -> Self {
        Self::new(self.peer, self.sender.clone())
    }
}

impl std::fmt::Debug for SendHalf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SendHalf").field("peer", &self.peer).field("sender", &self.sender).finish()
    }
}

/// The receiving half of a [`Connection`](super::Connection), and a [`Stream`] of its messages.
///
/// Once it is dropped, the other end's sends fail.
#[derive(Debug)]
pub struct RecvHalf(pub(super) Receiver);

impl RecvHalf {
    /// The next message, or `None` once the other end has finished and all is read.
    ///
    /// # Errors
    ///
    /// After the last message, if the other end was dropped unfinished.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Buffer>> {
        Ok(self.0.recv().await?.map(|message| message.data))
    }
}

impl Stream for RecvHalf {
    type Item = Result<Buffer>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx).map_ok(|message| message.data)
    }
}
