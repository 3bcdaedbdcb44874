//! What operations cost the busiest rank of a large job, on simulated links of 1 ms.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{BoxFuture, try_join_all};
use futures::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use rankwire::collective::{Group, Sum};
use rankwire::comm::{Driver, Leftovers, LocalCommunicator, Request, Simulation, Ticket, Topology};
use rankwire::memory::Memory;
use rankwire::shuffle::Shuffle;
use rankwire::{Buffer, BufferMut, Comm, Communicator, Config, Rank, Tag};
use tokio::sync::Barrier;
use tokio::time::Instant;

use crate::timing::Outcome;

const LINK: Duration = Duration::from_millis(1);
const STEPS: [&str; 7] = [
    "start",
    "shuffle_1mib",
    "group_open",
    "allreduce_1kib",
    "allreduce_1mib",
    "group_drop",
    "shutdown",
];

#[derive(Default)]
struct Counts {
    messages: AtomicUsize,
    receives: AtomicUsize,
    most_receives: AtomicUsize,
}

/// A backend that counts what goes through it, and through its sub-groups.
struct Counting(Arc<dyn Communicator>, Arc<Counts>);

/// A receive, for as long as it is open.
struct Open(Mutex<Request>, Arc<Counts>);

impl Driver for Open {
    fn poll(&self, _: Ticket, cx: &mut Context<'_>) -> Poll<rankwire::comm::Outcome> {
        self.0.lock().poll_unpin(cx)
    }

    fn take(&self, _: Ticket) -> Option<rankwire::comm::Outcome> {
        (&mut *self.0.lock()).now_or_never()
    }

    fn release(&self, _: Ticket) {}
}

impl Drop for Open {
    fn drop(&mut self) {
        self.1.receives.fetch_sub(1, Relaxed);
    }
}

impl Counting {
    fn open(&self, receive: Request) -> Request {
        self.1.most_receives.fetch_max(self.1.receives.fetch_add(1, Relaxed) + 1, Relaxed);
        Request::pending(Arc::new(Open(Mutex::new(receive), Arc::clone(&self.1))), Ticket(0))
    }
}

macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> $result {
            self.0.$name($($argument),*)
        }
    )*};
}

impl Communicator for Counting {
    pass_on! {
        rank() -> Rank;
        size() -> usize;
        tag_bound() -> Tag;
        memory() -> &Memory;
        backend() -> String;
        topology() -> &Topology;
        close(leftovers: Leftovers) -> BoxFuture<'static, ()>;
        abort(cause: &str) -> ();
    }

    fn send(&self, to: Rank, tag: Tag, data: Buffer) -> Request {
        self.1.messages.fetch_add(1, Relaxed);
        self.0.send(to, tag, data)
    }

    fn recv(&self, from: Rank, tag: Tag, into: BufferMut) -> Request {
        self.open(self.0.recv(from, tag, into))
    }

    fn recv_any(&self, tag: Tag) -> Request {
        self.open(self.0.recv_any(tag))
    }

    fn recv_from(&self, from: Rank, tag: Tag) -> Request {
        self.open(self.0.recv_from(from, tag))
    }

    fn split(
        &self,
        color: u32,
        key: i32,
    ) -> BoxFuture<'static, rankwire::Result<Arc<dyn Communicator>>> {
        let counts = Arc::clone(&self.1);
        self.0.split(color, key).map(|made| Ok(Arc::new(Self(made?, counts)) as _)).boxed()
    }
}

/// The peak resident memory since the last call.
fn peak_memory() -> Outcome<usize> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    std::fs::write("/proc/self/clear_refs", "5")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no peak")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? << 10)
}

/// For each step: messages, rounds, open receives and the process's peak memory.
async fn rank(backend: LocalCommunicator, meeting: &Barrier) -> Outcome<Vec<[usize; 4]>> {
    let (counts, size, mut rows) = (Arc::<Counts>::default(), backend.size(), Vec::new());
    let mut start = Instant::now();
    let mut step_ends = async || {
        let rounds = start.elapsed().div_duration_f64(LINK) as usize;
        tokio::time::sleep(100 * LINK).await;
        let memory = if meeting.wait().await.is_leader() { peak_memory()? } else { 0 };
        rows.push([
            counts.messages.swap(0, Relaxed),
            rounds,
            counts.most_receives.swap(0, Relaxed),
            memory,
        ]);
        meeting.wait().await;
        start = Instant::now();
        Outcome::Ok(())
    };
    let comm =
        Comm::new(Arc::new(Counting(Arc::new(backend), Arc::clone(&counts))), &Config::default())
            .await?;
    step_ends().await?;

    let (input, mut partitions) = Shuffle::new("rows", size).start(&comm).await?;
    for partition in 0..size {
        input.insert(partition, vec![1_u8; (1 << 20) / size]).await?;
    }
    input.finish().await?;
    assert_eq!(partitions.remove(0).try_collect::<Vec<_>>().await?.len(), size);
    step_ends().await?;

    let mut group = Group::new(&comm, "sums").await?;
    step_ends().await?;
    for len in [1 << 8, 1 << 18] {
        let mut values = vec![1.0_f32; len];
        group.allreduce(&mut values, Sum).await?;
        assert_eq!(values[len / 3], size as f32);
        step_ends().await?;
    }
    drop(group);
    step_ends().await?;
    comm.shutdown().await;
    step_ends().await?;
    Ok(rows)
}

pub fn count(size: usize) -> Outcome {
    let before = peak_memory()?;
    let ranks = LocalCommunicator::simulated(
        size,
        &Config::default(),
        Simulation { delay: LINK..=LINK, ..Simulation::default() },
    );
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build()?;
    let meeting = Barrier::new(size);
    let ranks =
        runtime.block_on(try_join_all(ranks.into_iter().map(|backend| rank(backend, &meeting))))?;
    for (index, step) in STEPS.into_iter().enumerate() {
        let [messages, rounds, receives, memory] = [0, 1, 2, 3]
            .map(|column| ranks.iter().map(|rows| rows[index][column]).max().unwrap_or(0));
        let kib = memory.saturating_sub(before) / size / 1024;
        println!("{size:>6} {step:<16}{messages:>9}{rounds:>8}{receives:>10}{kib:>14}");
    }
    Ok(())
}
