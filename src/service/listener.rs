//! Making connections.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::Stream;

use super::Connection;
use crate::comm::Rank;
use crate::error::{Error, Result};
use crate::job::Comm;

impl Comm {
    /// Starts to take connections to the service `name` on this rank.
    ///
    /// # Errors
    ///
    /// [`Error::NameInUse`] if this rank already has a listener of that name.
    pub fn listen(&self, name: &str) -> Result<Listener> {
        self.router().listen(name)?;
        Ok(Listener { comm: self.clone(), name: name.into() })
    }

    /// Connects to the service `name` on `rank`. If nobody listens there yet, it waits for up to
    /// [`Config::connect_timeout`](crate::Config::connect_timeout).
    ///
    /// # Errors
    ///
    /// [`Error::NoListener`] at the deadline, or [`Error::Aborted`] if `rank` has shut down.
    ///
    /// # Cancel safety
    ///
    /// Dropping it withdraws the call. A listener that has it already sees a dropped connection.
    pub async fn connect(&self, rank: Rank, name: &str) -> Result<Connection> {
        self.connect_within(rank, name, self.config().connect_timeout).await
    }

    /// Like [`connect`](Self::connect), with a deadline of its own.
    ///
    /// # Errors
    ///
    /// As for `connect`.
    pub async fn connect_within(
        &self,
        rank: Rank,
        name: &str,
        patience: Duration,
    ) -> Result<Connection> {
        let (sender, receiver) = self.router().dial(rank, name, self.in_use())?;
        let answered = tokio::time::timeout(patience, sender.answered()).await;
        answered.map_err(|_| Error::NoListener {
            name: name.into(),
            peer: rank.0,
            waited: patience,
        })??;
        Ok(Connection::new(rank, sender, receiver))
    }
}

/// Takes the connections to one service on one rank. It is also a [`Stream`] of them, which ends
/// when the communicator shuts down.
///
/// A connection is made as soon as a listener exists, and waits here to be accepted. Dropping the
/// listener fails those that are waiting, and frees the name.
#[derive(Debug)]
pub struct Listener {
    comm: Comm,
    name: String,
}

impl Listener {
    /// The next connection.
    ///
    /// # Errors
    ///
    /// If the communicator has shut down.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no connection.
    pub async fn accept(&mut self) -> Result<Connection> {
        std::future::poll_fn(|cx| self.poll_accept(cx)).await
    }

    fn poll_accept(&mut self, cx: &Context<'_>) -> Poll<Result<Connection>> {
        let call = self.comm.router().poll_accept(&self.name, self.comm.in_use(), cx);
        call.map_ok(|(peer, sender, receiver)| Connection::new(peer, sender, receiver))
    }
}

impl Stream for Listener {
    type Item = Connection;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Connection>> {
        self.poll_accept(cx).map(Result::ok)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.comm.router().stop_listening(&self.name);
    }
}
