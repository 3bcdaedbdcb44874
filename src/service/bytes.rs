//! A connection of bytes.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::SinkExt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Connection;
use crate::comm::Rank;
use crate::error::Error;
use crate::memory::Buffer;

/// One write takes at most this much, so that a long one is not copied whole before it starts.
const MAX_WRITE: usize = 1 << 20;

/// A [`Connection`] as tokio's [`AsyncRead`] and [`AsyncWrite`], for code that expects a socket.
///
/// `shutdown` is the half-close. If the other end is dropped without it, a read gives
/// `ConnectionReset` after the last byte.
#[derive(Debug)]
pub struct ByteStream {
    connection: Connection,
    /// The message being read, and how much of it has been.
    reading: Option<(Buffer, usize)>,
}

impl ByteStream {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, reading: None }
    }

    /// The rank at the other end.
    pub fn peer(&self) -> Rank {
        self.connection.peer()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Aborted { .. } => io::ErrorKind::ConnectionReset,
            Error::ReceiverGone { .. } | Error::Finished { .. } => io::ErrorKind::BrokenPipe,
            Error::NoListener { .. } => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl AsyncRead for ByteStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while into.remaining() > 0 {
            let (message, start) = match self.reading.take() {
                Some(reading) => reading,
                None => match ready!(self.connection.incoming.0.poll_message(cx))? {
                    Some(message) => (message.data, 0),
                    None => break,
                },
            };
            let end = message.len().min(start + into.remaining());
            into.put_slice(&message[start..end]);
            self.reading = (end < message.len()).then_some((message, end));
            // An empty message must not read as the end of the stream.
            if end > start {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ByteStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.connection.poll_ready_unpin(cx))?;
        let taken = &bytes[..bytes.len().min(MAX_WRITE)];
        self.connection.outgoing.start_copy(taken)?;
        Poll::Ready(Ok(taken.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.poll_flush_unpin(cx).map_err(Into::into)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.connection.poll_close_unpin(cx).map_err(Into::into)
    }
}
