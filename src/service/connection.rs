//! A two-way connection of messages.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures::{Sink, SinkExt, Stream, StreamExt};

use super::{ByteStream, RecvHalf, SendHalf, TypedConnection};
use crate::channel::{Receiver, Sender};
use crate::comm::Rank;
use crate::error::{Error, Result};
use crate::memory::Buffer;

/// An ordered, flow-controlled, two-way connection: a [`Stream`] and a [`Sink`] of messages.
///
/// If it is dropped before [`finish`](Self::finish), the other end reads what was sent and then
/// gets an error.
#[derive(Debug)]
pub struct Connection {
    pub(super) outgoing: SendHalf,
    pub(super) incoming: RecvHalf,
}

impl Connection {
    pub(super) fn new(peer: Rank, sender: Sender, receiver: Receiver) -> Self {
        Self { outgoing: SendHalf::new(peer, sender), incoming: RecvHalf(receiver) }
    }

    /// The rank at the other end.
    pub fn peer(&self) -> Rank {
        self.outgoing.peer()
    }

    /// See [`SendHalf::send`].
    ///
    /// # Errors
    ///
    /// If this direction has been finished, or the other end has been dropped.
    pub async fn send(&self, message: impl Into<Buffer>) -> Result<()> {
        self.outgoing.send(message).await
    }

    /// See [`RecvHalf::recv`].
    ///
    /// # Errors
    ///
    /// After the last message, if the other end was dropped unfinished.
    pub async fn recv(&mut self) -> Result<Option<Buffer>> {
        self.incoming.recv().await
    }

    /// Closes the sending direction only: see [`SendHalf::finish`].
    ///
    /// # Errors
    ///
    /// If the connection has failed.
    pub fn finish(&self) -> Result<()> {
        self.outgoing.finish()
    }

    /// The two directions, for different tasks.
    pub fn into_halves(self) -> (SendHalf, RecvHalf) {
        (self.outgoing, self.incoming)
    }

    /// A stream of `In` and a sink of `Out`, through serde.
    pub fn typed<In, Out>(self) -> TypedConnection<In, Out> {
        TypedConnection::new(self)
    }

    /// The connection as tokio's `AsyncRead` and `AsyncWrite`.
    pub fn into_bytes(self) -> ByteStream {
        ByteStream::new(self)
    }
}

impl Stream for Connection {
    type Item = Result<Buffer>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.incoming.poll_next_unpin(cx)
    }
}

impl Sink<Buffer> for Connection {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.outgoing.poll_ready_unpin(cx)
    }

    fn start_send(mut self: Pin<&mut Self>, message: Buffer) -> Result<()> {
        self.outgoing.start_send_unpin(message)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.outgoing.poll_flush_unpin(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.outgoing.poll_close_unpin(cx)
    }
}
