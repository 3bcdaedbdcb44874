//! What all channels of a rank share: the backend, both credit pools and the tags on loan.

use std::collections::VecDeque;
use std::iter::StepBy;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::credit::Credit;
use super::wire::{ChannelId, Record};
use crate::comm::{Communicator, Outcome, Rank, Request, Tag};
use crate::config::Config;
use crate::error::Error;
use crate::memory::Buffer;

/// Frames travel under this tag. Payloads get the next ones, and groups the rest.
pub(super) const FRAMES: Tag = Tag(0);

/// How many payloads may be arriving at once. MPI's matching is linear in this.
const MAX_LOANS: u32 = 128;

/// How many tags in a row a group has.
pub(crate) const GROUP_TAGS: usize = 3;

pub(super) struct Port {
    pub backend: Arc<dyn Communicator>,
    pub sending: Credit,
    pub receiving: Credit,
    /// How many bytes of frames a link may send ahead of its reader without asking.
    pub window: usize,
    /// Transfers for the router's task to watch.
    pub started: Vec<Transfer>,
    /// Links that have sent since the router's task last ran.
    pub busy: Vec<(ChannelId, Rank)>,
    /// Channels that have an offer to accept and found no free tag.
    pub starved: VecDeque<ChannelId>,
    /// Set when a frame is lost. After that no channel can be trusted.
    pub broken: Option<Error>,
    pub task: Option<Waker>,
    free_tags: Vec<Tag>,
    /// The first tags of the runs that groups have given back.
    pub free_group_tags: Vec<Tag>,
    /// Those that no group has had yet.
    pub new_group_tags: StepBy<Range<u32>>,
}

/// What a transfer is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    Frame,
    PayloadOut { channel: ChannelId, peer: Rank, charge: usize },
    PayloadIn { channel: ChannelId, item: u64, tag: Tag, charge: usize },
}

/// A request that remembers its purpose.
pub(super) struct Transfer(Purpose, Request);

impl Future for Transfer {
    type Output = (Purpose, Outcome);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.1).poll(cx).map(|outcome| (self.0, outcome))
    }
}

impl Port {
    pub fn new(backend: Arc<dyn Communicator>, config: &Config) -> Self {
        let bound = backend.tag_bound().0;
        let loans = MAX_LOANS.min(bound.div_ceil(2));
        Self {
            sending: Credit::new(config.send_credit.0),
            receiving: Credit::new(config.receive_credit.0),
            // In a large job the windows shrink, so that together they stay near 4 MiB.
            window: ((4 << 20) / backend.size()).clamp(2 << 10, 64 << 10),
            started: Vec::new(),
            busy: Vec::new(),
            starved: VecDeque::new(),
            broken: None,
            task: None,
            free_tags: (1..=loans).rev().map(Tag).collect(),
            free_group_tags: Vec::new(),
            new_group_tags: (loans + 1..bound.saturating_sub(GROUP_TAGS as u32 - 2))
                .step_by(GROUP_TAGS),
            backend,
        }
    }

    pub fn signal(&mut self, peer: Rank, channel: ChannelId, record: &Record) {
        tracing::trace!(rank = %self.backend.rank(), %peer, round = channel.round, ?record, "frame");
        self.send_frame(peer, record.encode(channel, 0).into());
    }

    pub fn send_frame(&mut self, peer: Rank, frame: Buffer) {
        // Nothing may follow a lost frame: an `End` would pass off a part as the whole.
        if self.broken.is_none() {
            let mut request = self.backend.send(peer, FRAMES, frame);
            match request.take() {
                Some(outcome) => self.check(outcome),
                None => self.watch(Purpose::Frame, request),
            }
        }
    }

    /// Notes the failure of a send.
    pub fn check(&mut self, outcome: Outcome) {
        if let Err(failure) = outcome {
            self.broken.get_or_insert(failure.into());
            self.wake();
        }
    }

    pub fn watch(&mut self, purpose: Purpose, request: Request) {
        self.started.push(Transfer(purpose, request));
        self.wake();
    }

    pub fn wake(&mut self) {
        if let Some(task) = self.task.take() {
            task.wake();
        }
    }

    pub fn has_free_tag(&self) -> bool {
        !self.free_tags.is_empty()
    }

    pub fn lend_tag(&mut self) -> Option<Tag> {
        self.free_tags.pop()
    }

    pub fn return_tag(&mut self, tag: Tag) {
        self.free_tags.push(tag);
    }
}
