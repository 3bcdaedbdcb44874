//! A cap on live MPI sends, since MPI's requests are few and each test looks at all of them.
//!
//! Invariant: each envelope that has any send has at least one live, so the cap cannot deadlock.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::comm::address::Envelope;

const LIVE_CAP: usize = 256;

/// How many envelopes may have unfinished sends. MPICH aborts near 262,144 live requests.
pub(super) const MAX_ENVELOPES: usize = 100_000;

pub(super) struct Admission<T> {
    lanes: FxHashMap<Envelope, Lane<T>>,
    live: usize,
}

struct Lane<T> {
    live: usize,
    queued: VecDeque<T>,
}

pub(super) enum Verdict {
    Start,
    Queue,
    Refuse,
}

impl<T> Admission<T> {
    pub fn new() -> Self {
        Self { lanes: FxHashMap::default(), live: 0 }
    }

    #[inline]
    pub fn verdict(&self, envelope: Envelope) -> Verdict {
        match self.lanes.get(&envelope) {
            None if self.lanes.len() >= MAX_ENVELOPES => Verdict::Refuse,
            Some(lane) if !lane.queued.is_empty() || self.live >= LIVE_CAP => Verdict::Queue,
            _ => Verdict::Start,
        }
    }

    pub fn queue(&mut self, envelope: Envelope, send: T) {
        self.lane(envelope).queued.push_back(send);
    }

    pub fn started(&mut self, envelope: Envelope) {
        self.lane(envelope).live += 1;
        self.live += 1;
    }

    /// Call [`next`](Self::next) afterwards until it gives nothing.
    pub fn finished(&mut self, envelope: Envelope) {
        self.lane(envelope).live -= 1;
        self.live -= 1;
    }

    /// A queued send that may start now.
    pub fn next(&mut self, envelope: Envelope) -> Option<T> {
        let lane = self.lanes.get_mut(&envelope)?;
        if lane.live == 0 && lane.queued.is_empty() {
            self.lanes.remove(&envelope);
            return None;
        }
        (lane.live == 0 || self.live < LIVE_CAP).then(|| lane.queued.pop_front())?
    }

    fn lane(&mut self, envelope: Envelope) -> &mut Lane<T> {
        self.lanes.entry(envelope).or_insert_with(|| Lane { live: 0, queued: VecDeque::new() })
    }
}
