//! Sends whose bytes are not there yet, and those that must wait behind them.
//!
//! Invariant: while a send to a rank and tag is held, every later one to the same is held too, and
//! starts only after the one before it has.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::comm::{
    Communicator, Driver, Outcome, Rank, Request, Tag, Ticket, TransferError, log_unheard,
};
use crate::error::{Error, Result};
use crate::memory::Buffer;

#[derive(Default)]
pub(super) struct HeldSends {
    /// How many queues there are, so that a plain send need not lock.
    count: AtomicUsize,
    queues: Mutex<FxHashMap<(Rank, Tag), Queue>>,
    emptied: Notify,
}

#[derive(Default)]
struct Queue {
    len: usize,
    /// Resolves when the latest send has started.
    last: Option<oneshot::Receiver<()>>,
}

impl HeldSends {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.count.load(Ordering::Acquire) == 0
    }

    #[inline]
    pub fn holds(&self, to: Rank, tag: Tag) -> bool {
        !self.is_empty() && self.queues.lock().contains_key(&(to, tag))
    }

    /// Gives the request, and the task that must be spawned for it.
    pub fn hold(
        self: &Arc<Self>,
        backend: Arc<dyn Communicator>,
        to: Rank,
        tag: Tag,
        data: BoxFuture<'static, Result<Buffer>>,
    ) -> (Request, impl Future<Output = ()> + Send + use<>) {
        let ((turn, last), (reply, outcome)) = (oneshot::channel(), oneshot::channel());
        let mut queues = self.queues.lock();
        let queue = queues.entry((to, tag)).or_default();
        queue.len += 1;
        let before = queue.last.replace(last);
        self.count.store(queues.len(), Ordering::Release);
        let held = Arc::clone(self);
        let task = async move {
            let data = data.await;
            futures::future::OptionFuture::from(before).await;
            let request = data.map_or_else(
                |error| Request::failed(error, None),
                |data| backend.send(to, tag, data),
            );
            drop(turn);
            held.leave(to, tag);
            if let Err(Err(error)) = reply.send(request.await) {
                log_unheard(&error);
            }
        };
        (Request::pending(Arc::new(Forwarded(Mutex::new(outcome))), Ticket(0)), task)
    }

    fn leave(&self, to: Rank, tag: Tag) {
        let mut queues = self.queues.lock();
        let queue = queues.get_mut(&(to, tag)).expect("a held send has its queue");
        queue.len -= 1;
        if queue.len == 0 {
            queues.remove(&(to, tag));
            self.count.store(queues.len(), Ordering::Release);
            self.emptied.notify_waiters();
        }
    }

    pub async fn all_started(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.is_empty() {
                return;
            }
            emptied.await;
        }
    }
}

/// The outcome that a task will send.
struct Forwarded(Mutex<oneshot::Receiver<Outcome>>);

/// The task is dropped early only with its runtime.
fn lost(_: oneshot::Canceled) -> Outcome {
    Err(TransferError::new(Error::ShutDown, None))
}

impl Driver for Forwarded {
    fn poll(&self, _: Ticket, cx: &mut Context<'_>) -> Poll<Outcome> {
        self.0.lock().poll_unpin(cx).map(|sent| sent.unwrap_or_else(lost))
    }

    fn take(&self, _: Ticket) -> Option<Outcome> {
        self.0.lock().try_recv().unwrap_or_else(|canceled| Some(lost(canceled)))
    }

    fn release(&self, ticket: Ticket) {
        self.0.lock().close();
        if let Some(Err(error)) = self
            .take(ticket)
            .filter(|outcome| !matches!(outcome, Err(error) if *error.error() == Error::ShutDown))
        {
            log_unheard(&error);
        }
    }
}
