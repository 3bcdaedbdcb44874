//! The calls that have come for each service name, and who listens for them.

use std::collections::VecDeque;
use std::task::Waker;

use rustc_hash::FxHashMap;

use super::wire::ChannelId;

#[derive(Default)]
pub(super) struct Switchboard {
    lines: FxHashMap<String, Line>,
    /// How many calls this rank has made. It numbers them.
    pub dialled: u64,
}

#[derive(Default)]
pub(super) struct Line {
    /// Calls that have not been accepted. They have been answered if somebody listens.
    pub calls: VecDeque<ChannelId>,
    pub listening: bool,
    pub listener: Option<Waker>,
}

impl Switchboard {
    /// Works on the line of `name`, which exists only while it is in use.
    pub fn line<R>(&mut self, name: &str, work: impl FnOnce(&mut Line) -> R) -> R {
        let line = self.lines.entry(name.into()).or_default();
        let result = work(line);
        if !line.listening && line.calls.is_empty() {
            self.lines.remove(name);
        }
        result
    }

    pub fn wake_all(&mut self) {
        self.lines.values_mut().filter_map(|line| line.listener.take()).for_each(Waker::wake);
    }
}
