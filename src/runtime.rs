//! Living on a runtime: its cores, taking turns, long waits and cancellation.

use std::task::Poll;

/// The cores that this process may run on, after the launcher's binding and any cgroup quota.
pub(crate) fn available_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The cores of the whole node.
pub(crate) fn node_cores() -> usize {
    // SAFETY: a query with no pointer arguments.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).unwrap_or(1)
}

/// Goes to the back of the run queue. Tokio's `yield_now` would instead wait until the queue is
/// empty or the timers are due, which takes dozens of turns while a task spins on MPI.
pub(crate) async fn requeue() {
    let mut queued = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut queued, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// How many periodic looks have found something waiting. It spares the fast path any clock.
#[derive(Clone, Copy, Default)]
pub(crate) struct Age(u8);

impl Age {
    /// Counts a look. It is true once: when the wait has lasted a whole period.
    pub fn tick(&mut self) -> bool {
        self.0 = self.0.saturating_add(1);
        self.0 == 2
    }

    /// Starts again, unless it has been reported.
    pub fn reset(&mut self) {
        self.0 = if self.0 < 2 { 0 } else { self.0 };
    }
}

/// Awaits a step that all ranks must take, and logs once if that lasts long.
pub(crate) async fn logging_long_wait<T>(
    rank: u32,
    operation: &str,
    long: std::time::Duration,
    step: impl Future<Output = T>,
) -> T {
    let mut step = std::pin::pin!(step);
    if let Ok(done) = tokio::time::timeout(long, &mut step).await {
        return done;
    }
    tracing::warn!(rank, operation, "still waiting for the other ranks");
    step.await
}

/// Calls its function when dropped, as when a task is cancelled with its runtime.
pub(crate) struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
