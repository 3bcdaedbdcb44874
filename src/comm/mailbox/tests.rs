//! Random calls, arrivals, drops and takes, against a model made of two lists.

use super::*;
use crate::config::Config;

/// A receive in the model.
struct Open {
    key: Key,
    source: Option<Rank>,
    /// The address of its buffer, which must come back.
    buffer: Option<*const u8>,
    /// The source that it has been matched with.
    matched: Option<Rank>,
}

#[derive(Default)]
struct Model {
    receives: Vec<Open>,
    /// Messages not yet taken, as source and content, in arrival order.
    messages: Vec<(Rank, u32)>,
}

impl Model {
    /// The `nth` message from `source`.
    fn message(&self, source: Rank, nth: usize) -> Option<usize> {
        (0..self.messages.len()).filter(|&index| self.messages[index].0 == source).nth(nth)
    }

    fn matched(&self, source: Rank, before: usize) -> usize {
        self.receives[..before].iter().filter(|open| open.matched == Some(source)).count()
    }

    /// Gives each unmatched receive, in call order, the oldest free message that suits it.
    fn rematch(&mut self) {
        for index in 0..self.receives.len() {
            let suits =
                |source: &Rank| self.receives[index].source.is_none_or(|only| only == *source);
            let free = |source| self.message(source, self.matched(source, self.receives.len()));
            let oldest = Rank::all(2).filter(suits).filter_map(free).min();
            if self.receives[index].matched.is_none() {
                self.receives[index].matched = oldest.map(|message| self.messages[message].0);
            }
        }
    }
}

#[test]
fn each_message_is_taken_once_and_in_order_whatever_is_dropped() {
    let memory = Memory::pooled(&Config::default());
    let tag = Tag(0);
    let mut taken = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut mailbox = Mailbox::<u32>::new(memory.clone());
        let mut model = Model::default();
        let mut fetches = Vec::new();
        for content in 0..200_u32 {
            let peer = Rank(random.u32(0..2));
            match random.u8(0..10) {
                0..=2 => {
                    let source = random.bool().then_some(peer);
                    let into =
                        (source.is_some() && random.bool()).then(|| BufferMut::from(vec![0_u8; 9]));
                    let buffer = into.as_ref().map(|into| into.as_ptr());
                    let (key, fetch) = mailbox.post(Pattern { source, tag }, into);
                    fetches.extend(fetch);
                    model.receives.push(Open { key, source, buffer, matched: None });
                }
                3..=4 => {
                    fetches.extend(mailbox.announce(Envelope { peer, tag }, 4, content));
                    model.messages.push((peer, content));
                }
                5..=6 if !fetches.is_empty() => {
                    let fetch = fetches.swap_remove(random.usize(..fetches.len()));
                    let mut into = fetch.into.unwrap_or_else(|| memory.allocate(4).unwrap());
                    into[..4].copy_from_slice(&fetch.handle.to_le_bytes());
                    mailbox.settle(fetch.id, Some(into.freeze()), Ok(()));
                }
                7 if !model.receives.is_empty() => {
                    mailbox.cancel(model.receives.remove(random.usize(..model.receives.len())).key);
                }
                _ if !model.receives.is_empty() => {
                    let index = random.usize(..model.receives.len());
                    let Some(outcome) = mailbox.take(model.receives[index].key) else {
                        assert!(
                            model.receives[index].matched.is_none() || !fetches.is_empty(),
                            "seed {seed}"
                        );
                        continue;
                    };
                    let source = model.receives[index].matched.unwrap();
                    let message = model.message(source, model.matched(source, index)).unwrap();
                    let (open, (_, content)) =
                        (model.receives.remove(index), model.messages.remove(message));
                    let done = outcome.unwrap();
                    assert_eq!(
                        (done.peer, done.data()),
                        (source, &content.to_le_bytes()[..]),
                        "seed {seed}"
                    );
                    assert!(
                        open.buffer.is_none_or(|address| address == done.buffer.as_ptr()),
                        "seed {seed}"
                    );
                    taken += 1;
                }
                _ => {}
            }
            model.rematch();
        }
    }
    assert!(taken > 1000);
}
