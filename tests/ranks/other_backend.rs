//! A backend that is written on the public interface alone, and passes the suite.
//!
//! It is as simple as can be: sends are copied at once, and matching is worked out afresh at each poll.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use futures::FutureExt;
use futures::future::BoxFuture;
use libtest_mimic::Trial;
use rankwire::comm::{
    Completion, Driver, Leftovers, Outcome, Request, Ticket, Topology, TransferError, check_address,
};
use rankwire::memory::Memory;
use rankwire::{Buffer, BufferMut, Communicator, Error, Rank, Result, Tag};
use tokio::sync::watch;

use crate::suite::{self, Case};

struct Group {
    inboxes: Vec<Arc<Inbox>>,
    open: watch::Sender<usize>,
    duplicates: Mutex<Vec<Arc<Group>>>,
}

#[derive(Default)]
struct Inbox(Mutex<State>);

#[derive(Default)]
struct State {
    messages: Vec<Completion>,
    /// By ticket, which is call order.
    receives: BTreeMap<usize, (Option<Rank>, Tag, Option<BufferMut>)>,
    tickets: usize,
    wakers: Vec<Waker>,
    closed: bool,
    duplicates: usize,
}

struct Simple {
    group: Arc<Group>,
    rank: Rank,
    topology: Topology,
    memory: Memory,
}

impl Group {
    fn new(size: usize) -> Arc<Self> {
        Arc::new(Self {
            inboxes: (0..size).map(|_| Arc::default()).collect(),
            open: watch::Sender::new(size),
            duplicates: Mutex::default(),
        })
    }
}

impl Inbox {
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.0.lock().unwrap();
        state.wakers.drain(..).for_each(Waker::wake);
        change(&mut state)
    }
}

impl State {
    fn take(&mut self, Ticket(ticket): Ticket) -> Option<Outcome> {
        let (mut claimed, mut found) = (vec![false; self.messages.len()], None);
        for (source, tag, _) in self.receives.range(..=ticket).map(|(_, receive)| receive) {
            let matches = |message: &Completion| {
                message.tag == *tag && source.is_none_or(|source| source == message.peer)
            };
            found =
                (0..claimed.len()).find(|&index| !claimed[index] && matches(&self.messages[index]));
            found.into_iter().for_each(|index| claimed[index] = true);
        }
        let message = found.map(|index| self.messages.remove(index));
        let (_, _, into) =
            (message.is_some() || self.closed).then(|| self.receives.remove(&ticket))??;
        Some(match (message, into) {
            (None, into) => Err(TransferError::new(Error::ShutDown, into.map(Into::into))),
            (Some(message), None) => Ok(message),
            (Some(Completion { peer, tag, len, .. }), Some(into)) if len > into.len() => {
                Err(TransferError::new(
                    Error::TooLong { peer: peer.0, tag: tag.0, capacity: into.len() },
                    Some(into.into()),
                ))
            }
            (Some(message), Some(mut into)) => {
                into[..message.len].copy_from_slice(message.data());
                Ok(Completion { buffer: into.into(), ..message })
            }
        })
    }
}

impl Driver for Inbox {
    fn poll(&self, ticket: Ticket, cx: &mut Context<'_>) -> Poll<Outcome> {
        let mut state = self.0.lock().unwrap();
        state.take(ticket).map_or_else(
            || {
                state.wakers.push(cx.waker().clone());
                Poll::Pending
            },
            Poll::Ready,
        )
    }

    fn take(&self, ticket: Ticket) -> Option<Outcome> {
        self.0.lock().unwrap().take(ticket)
    }

    fn release(&self, Ticket(ticket): Ticket) {
        self.change(|state| state.receives.remove(&ticket));
    }
}

impl Simple {
    fn inbox(&self) -> &Arc<Inbox> {
        &self.group.inboxes[self.rank.index()]
    }

    fn receive(&self, source: Option<Rank>, tag: Tag, into: Option<BufferMut>) -> Request {
        if let Err(error) = check_address(self, source, tag) {
            return Request::failed(error, into.map(Into::into));
        }
        let mut state = self.inbox().0.lock().unwrap();
        state.tickets += 1;
        let ticket = state.tickets;
        state.receives.insert(ticket, (source, tag, into));
        Request::pending(self.inbox().clone(), Ticket(ticket))
    }
}

impl Communicator for Simple {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> usize {
        self.group.inboxes.len()
    }

    fn tag_bound(&self) -> Tag {
        Tag(32_767)
    }

    fn memory(&self) -> &Memory {
        &self.memory
    }

    fn backend(&self) -> String {
        "simple".into()
    }

    fn topology(&self) -> &Topology {
        &self.topology
    }

    fn send(&self, to: Rank, tag: Tag, data: Buffer) -> Request {
        let open =
            if self.inbox().0.lock().unwrap().closed { Err(Error::ShutDown) } else { Ok(()) };
        match check_address(self, Some(to), tag).and(open).and_then(|()| self.memory.copy(&data)) {
            Err(error) => Request::failed(error, Some(data)),
            Ok(copy) => {
                let (peer, len) = (self.rank, data.len());
                self.group.inboxes[to.index()].change(|state| {
                    state.messages.push(Completion { peer, tag, len, buffer: copy })
                });
                Request::done(Ok(Completion { peer: to, tag, len, buffer: data }))
            }
        }
    }

    fn recv(&self, from: Rank, tag: Tag, into: BufferMut) -> Request {
        self.receive(Some(from), tag, Some(into))
    }

    fn recv_any(&self, tag: Tag) -> Request {
        self.receive(None, tag, None)
    }

    fn recv_from(&self, from: Rank, tag: Tag) -> Request {
        self.receive(Some(from), tag, None)
    }

    /// It only duplicates, which is all that a `Comm` needs.
    fn split(&self, color: u32, key: i32) -> BoxFuture<'static, Result<Arc<dyn Communicator>>> {
        assert_eq!((color, key), (0, 0));
        let count = self.inbox().change(|state| {
            state.duplicates += 1;
            state.duplicates - 1
        });
        let mut duplicates = self.group.duplicates.lock().unwrap();
        if duplicates.len() == count {
            duplicates.push(Group::new(self.size()));
        }
        let duplicate = Self {
            group: duplicates[count].clone(),
            rank: self.rank,
            topology: self.topology.clone(),
            memory: self.memory.clone(),
        };
        async { Ok(Arc::new(duplicate) as _) }.boxed()
    }

    fn close(&self, _: Leftovers) -> BoxFuture<'static, ()> {
        if !self.inbox().change(|state| std::mem::replace(&mut state.closed, true)) {
            self.group.open.send_modify(|open| *open -= 1);
        }
        let mut open = self.group.open.subscribe();
        async move { drop(open.wait_for(|open| *open == 0).await) }.boxed()
    }

    fn abort(&self, cause: &str) {
        panic!("aborted: {cause}");
    }
}

/// The cases of other modules that need a real split.
const SPLITTING: [&str; 3] = [
    "groups_run_beside_each_other_and_on_sub_groups",
    "many_tensors_match_the_direct_tree",
    "the_hierarchical_mode_takes_the_mean_of_each_node",
];

pub fn trials(modules: &[&[Case]]) -> Vec<Trial> {
    let trial = |&case: &Case| {
        Trial::test(format!("other_backend::{}", case.name), move || {
            let (config, group) = (suite::config(), Group::new(3));
            let memory = Memory::pooled(&config);
            let rank = |rank| Simple {
                group: group.clone(),
                rank,
                topology: Topology::new(rank, [0; 3]),
                memory: memory.clone(),
            };
            Ok(case.on_all(&suite::threads(), Rank::all(3).map(rank).collect(), &config)?)
        })
    };
    modules
        .iter()
        .copied()
        .flatten()
        .filter(|case| !case.module.ends_with("groups") && !SPLITTING.contains(&case.name))
        .map(trial)
        .collect()
}
