//! Testing, and waiting for, many requests at once.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, Hash};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;

use super::{Outcome, Request};

/// A collection of requests: a `Vec`, whose keys are indices, a `HashMap` or a `BTreeMap`.
pub trait Requests {
    /// What names a request in the collection.
    type Key;

    /// Every request.
    fn requests(&self) -> impl Iterator<Item = &Request>;

    /// Removes the requests that `finish` gives an outcome for. Gives each with the key that it had.
    fn remove_finished(
        &mut self,
        finish: impl FnMut(&mut Request) -> Option<Outcome>,
    ) -> Vec<(Self::Key, Outcome)>;
}

impl Requests for Vec<Request> {
    type Key = usize;

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.iter()
    }

    fn remove_finished(
        &mut self,
        mut finish: impl FnMut(&mut Request) -> Option<Outcome>,
    ) -> Vec<(usize, Outcome)> {
        let (mut done, mut indices) = (Vec::new(), 0..);
        self.retain_mut(|request| {
            indices.next().zip(finish(request)).map(|finished| done.push(finished)).is_none()
        });
        done
    }
}

impl<K: Hash + Eq, S: BuildHasher> Requests for HashMap<K, Request, S> {
    type Key = K;

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.values()
    }

    fn remove_finished(
        &mut self,
        finish: impl FnMut(&mut Request) -> Option<Outcome>,
    ) -> Vec<(K, Outcome)> {
        remove_from_map(finish, |is_done| self.extract_if(|_, request| is_done(request)).collect())
    }
}

impl<K: Ord> Requests for BTreeMap<K, Request> {
    type Key = K;

    fn requests(&self) -> impl Iterator<Item = &Request> {
        self.values()
    }

    fn remove_finished(
        &mut self,
        finish: impl FnMut(&mut Request) -> Option<Outcome>,
    ) -> Vec<(K, Outcome)> {
        remove_from_map(finish, |is_done| {
            self.extract_if(.., |_, request| is_done(request)).collect()
        })
    }
}

/// [`Requests::remove_finished`] for a map. `extract` removes the entries that pass its test, in the
/// order in which it tests them.
fn remove_from_map<K>(
    mut finish: impl FnMut(&mut Request) -> Option<Outcome>,
    extract: impl FnOnce(&mut dyn FnMut(&mut Request) -> bool) -> Vec<(K, Request)>,
) -> Vec<(K, Outcome)> {
    let mut outcomes = Vec::new();
    let removed =
        extract(&mut |request| finish(request).map(|outcome| outcomes.push(outcome)).is_some());
    removed.into_iter().map(|(key, _)| key).zip(outcomes).collect()
}

/// The future of [`test_some`](super::Communicator::test_some) and of
/// [`wait_some`](super::CommunicatorExt::wait_some).
#[derive(Debug)]
#[must_use = "nothing is tested until this is awaited"]
pub struct TestSome<'a, R = Vec<Request>> {
    pending: &'a mut R,
    if_none: IfNone,
}

/// What to do if no request is done.
#[derive(Clone, Copy, Debug)]
pub(super) enum IfNone {
    Wait,
    YieldOnce,
    Return,
}

impl<'a, R> TestSome<'a, R> {
    pub(super) fn new(pending: &'a mut R, if_none: IfNone) -> Self {
        Self { pending, if_none }
    }
}

impl<R: Requests> Future for TestSome<'_, R> {
    type Output = Vec<(R::Key, Outcome)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut driven = Vec::new();
        for driver in self.pending.requests().filter_map(Request::driver) {
            if !driven.iter().any(|other| Arc::ptr_eq(other, driver)) {
                driver.drive();
                driven.push(Arc::clone(driver));
            }
        }
        let done = self.pending.remove_finished(Request::take);
        match self.if_none {
            IfNone::YieldOnce if done.is_empty() => {
                self.if_none = IfNone::Return;
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            IfNone::Wait if done.is_empty() && !driven.is_empty() => {
                let poll = |request: &mut Request| {
                    if let Poll::Ready(outcome) = request.poll_unpin(cx) {
                        Some(outcome)
                    } else {
                        None
                    }
                };
                let done = self.pending.remove_finished(poll);
                if done.is_empty() { Poll::Pending } else { Poll::Ready(done) }
            }
            _ => Poll::Ready(done),
        }
    }
}
