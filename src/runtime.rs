//! The cores that there are, and taking turns on them.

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
