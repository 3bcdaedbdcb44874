//! The pool's bookkeeping and, on a GPU, the pool beside the driver's and staged messages beside a
//! plain copy. It prints one JSON object per case, and needs no MPI.

use std::num::NonZero;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rankwire::memory::{ALIGNMENT, Block, Device, MemoryKind, Pool, Resource, Stream};
use rankwire::{BoxError, Config};

const RUNS: usize = 15;
const KEEP: Duration = Duration::from_secs(3600);

/// Addresses with no memory behind them.
struct Addresses(AtomicUsize);

// SAFETY: blocks are disjoint and aligned, and are not on the host.
unsafe impl Resource for Addresses {
    fn on_host(&self) -> bool {
        false
    }

    fn allocate(&self, len: usize, _: Option<&Stream>) -> rankwire::Result<Block> {
        let start =
            NonZero::new(self.0.fetch_add(len, Ordering::Relaxed)).expect("it starts above 0");
        Ok(Block { start: NonNull::without_provenance(start), len, token: 0 })
    }

    unsafe fn free(&self, _: Block, _: Option<&Stream>) {}
}

/// Live blocks, of which one at random is freed and replaced at each step.
struct Churn<'a> {
    resource: &'a dyn Resource,
    stream: Option<&'a Stream>,
    live: Vec<Block>,
    random: fastrand::Rng,
}

impl<'a> Churn<'a> {
    fn new(
        resource: &'a dyn Resource,
        stream: Option<&'a Stream>,
        live: usize,
    ) -> rankwire::Result<Self> {
        let mut churn =
            Self { resource, stream, live: Vec::new(), random: fastrand::Rng::with_seed(1) };
        for _ in 0..live {
            churn.allocate()?;
        }
        Ok(churn)
    }

    /// From 256 B to 64 MiB. Each doubling is a little rarer than the last, so 10,000 take about 4 GiB.
    fn allocate(&mut self) -> rankwire::Result<()> {
        let doublings = (0..3).map(|_| self.random.u32(0..18)).min().unwrap_or(0);
        let bytes = self.random.usize(256 << doublings..=512 << doublings);
        self.live.push(self.resource.allocate(bytes, self.stream)?);
        Ok(())
    }

    fn free(&mut self, index: usize) {
        // SAFETY: the block is this resource's, and was never used.
        unsafe { self.resource.free(self.live.swap_remove(index), self.stream) };
    }

    /// The time of one free and one allocation. Only the latest 10,000 blocks take part, unless `all`.
    fn run(&mut self, steps: usize, all: bool) -> rankwire::Result<f64> {
        let start = Instant::now();
        for _ in 0..steps {
            let index =
                self.random.usize(if all { 0 } else { self.live.len() - 10_000 }..self.live.len());
            self.free(index);
            self.allocate()?;
        }
        self.stream.into_iter().for_each(Stream::block);
        Ok(start.elapsed().as_secs_f64() / steps as f64)
    }
}

impl Drop for Churn<'_> {
    fn drop(&mut self) {
        (0..self.live.len()).rev().for_each(|index| self.free(index));
    }
}

/// The median of each column, without the first row.
fn medians<const SIDES: usize>(runs: &[[f64; SIDES]]) -> [f64; SIDES] {
    std::array::from_fn(|side| {
        let mut times: Vec<_> = runs[1..].iter().map(|run| run[side]).collect();
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    })
}

fn report(case: &str, against: &str, ours: f64, peer: f64) {
    println!(
        "{}",
        serde_json::json!({"case": case, "against": against, "ours": ours, "peer": peer})
    );
}

fn bookkeeping() -> rankwire::Result<()> {
    let pools = [(); 2].map(|()| Pool::new(Addresses(ALIGNMENT.into()), KEEP));
    let (mut few, mut many) =
        (Churn::new(&pools[0], None, 10_000)?, Churn::new(&pools[1], None, 1_000_000)?);
    let runs = (0..=RUNS).map(|_| {
        Ok([few.run(300_000, true)?, many.run(300_000, false)?, many.run(300_000, true)?])
    });
    let [few, many, cold] = medians(&runs.collect::<rankwire::Result<Vec<_>>>()?);
    report("pool_10k_live", "the limit", few, 150e-9);
    report("pool_1m_live", "10,000 live", many, few);
    report(
        "pool_1m_live_cold",
        "10,000 live; any block may be freed, so each misses the cache",
        cold,
        few,
    );
    Ok(())
}

fn churn_on(device: &Device) -> rankwire::Result<()> {
    let [plain, driver_pool] =
        [MemoryKind::Plain, MemoryKind::Async].map(|kind| device.driver_memory(kind));
    let (pool, stream) =
        (Pool::new(device.driver_memory(MemoryKind::Plain), KEEP), Some(device.stream()));
    let [ours, pooled, unpooled] = [&pool as &dyn Resource, &driver_pool, &plain]
        .map(|resource| Churn::new(resource, stream, 10_000));
    let (mut ours, mut pooled, mut unpooled) = (ours?, pooled?, unpooled?);
    let runs = (0..=RUNS).map(|_| {
        Ok([ours.run(100_000, true)?, pooled.run(100_000, true)?, unpooled.run(1000, true)?])
    });
    let [ours, pooled, unpooled] = medians(&runs.collect::<rankwire::Result<Vec<_>>>()?);
    report("pool_churn", "cuMemAllocAsync", ours, pooled);
    report("pool_churn_plain", "cuMemAlloc", ours, unpooled);
    Ok(())
}

/// 256 MiB from one rank's GPU to the other's, beside one copy down and one up.
#[cfg(feature = "cuda")]
async fn staged(comm: rankwire::Comm) -> Result<(), BoxError> {
    use rankwire::collective::Group;
    use rankwire::{Communicator, Rank, Tag};
    const BYTES: usize = 256 << 20;
    let (device, mut group, sends) =
        (comm.device().await?, Group::new(&comm, "bench").await?, comm.rank() == Rank(0));
    let (sender, mut receiver) = comm.channel("staged")?;
    let mut buffer = device.upload(&vec![u8::from(sends); BYTES])?;
    let (mut pinned, mut runs) = (device.pinned().allocate(BYTES)?, Vec::new());
    for _ in 0..=RUNS {
        let mut times = [0.0; 3];
        for (way, time) in times.iter_mut().enumerate() {
            if !sends {
                buffer.zero()?;
            }
            buffer.ready().await?;
            group.barrier().await?;
            let start = Instant::now();
            match (way, sends) {
                (0, true) => buffer = comm.send_device(Rank(1), Tag(0), buffer).await?,
                (0, false) => buffer = comm.recv_device(Rank(0), Tag(0), buffer).await?.0,
                (1, true) => sender.send_device(Rank(1), &buffer).await?,
                (1, false) => {
                    buffer = receiver.recv_device(&device).await?.ok_or("no message")?.data
                }
                (_, true) => buffer.with_view(|stream, mut view| {
                    stream.memcpy_dtoh(&view, &mut pinned[..])?;
                    stream.synchronize()?;
                    stream.memcpy_htod(&pinned[..], &mut view)
                })??,
                (_, false) => {}
            }
            buffer.ready().await?;
            group.barrier().await?;
            *time = start.elapsed().as_secs_f64();
            assert!(way == 2 || buffer.to_vec().await?.iter().step_by(4099).all(|&byte| byte == 1));
        }
        runs.push(times);
    }
    let [message, channel, plain] = medians(&runs);
    if sends {
        report("staged_message_256mib", "a pinned copy down and one up", message, plain);
        report("staged_channel_256mib", "a pinned copy down and one up", channel, plain);
    }
    sender.finish()?;
    Ok(receiver.recv().await.map(drop)?)
}

fn main() -> Result<(), BoxError> {
    bookkeeping()?;
    let mut config = Config::default();
    config.ranks = 2;
    match Device::open(0, &config) {
        Ok(device) => churn_on(&device)?,
        Err(error) => {
            eprintln!("skipping pool_churn and the staged cases: {error}");
            return Ok(());
        }
    }
    #[cfg(feature = "cuda")]
    rankwire::run_with(&config, staged)?;
    Ok(())
}
