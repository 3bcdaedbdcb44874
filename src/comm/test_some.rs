//! Testing many requests at once.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::{Outcome, Request};

/// The future of [`Communicator::test_some`](super::Communicator::test_some).
#[derive(Debug)]
#[must_use = "nothing is tested until this is awaited"]
pub struct TestSome<'a> {
    pending: &'a mut Vec<Request>,
    yielded: bool,
}

impl<'a> TestSome<'a> {
    pub(super) fn new(pending: &'a mut Vec<Request>) -> Self {
        Self { pending, yielded: false }
    }
}

impl Future for TestSome<'_> {
    type Output = Vec<(usize, Outcome)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut driven = Vec::new();
        for driver in self.pending.iter().filter_map(Request::driver) {
            if !driven.iter().any(|other| Arc::ptr_eq(other, driver)) {
                driver.drive();
                driven.push(Arc::clone(driver));
            }
        }
        let mut done = Vec::new();
        let mut indices = 0..;
        self.pending.retain_mut(|request| {
            let finished = indices.next().zip(request.take());
            finished.map(|finished| done.push(finished)).is_none()
        });
        if done.is_empty() && !std::mem::replace(&mut self.yielded, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(done)
    }
}
