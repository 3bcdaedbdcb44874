//! Everything that takes a GPU. It is a simulated one, unless `REAL_GPU` is set.

mod collectives;
#[cfg(feature = "mpi")]
#[path = "../common/launch.rs"]
mod launch;
mod memory;
mod messages;
mod shuffle;
#[path = "../common/suite.rs"]
mod suite;
#[path = "../common/swaps.rs"]
mod swaps;

use std::sync::Arc;

use libtest_mimic::Trial;
use rankwire::memory::{Device, MemoryKind};
use rankwire::{Comm, Communicator, Config, DeviceBuffer, Error, Result};

const MODULES: &[&[suite::Case]] = &[messages::CASES, shuffle::CASES, collectives::CASES];

fn is_real() -> bool {
    std::env::var_os("REAL_GPU").is_some()
}

/// The same ranks with other settings.
async fn with(comm: &Comm, change: impl FnOnce(&mut Config)) -> Result<Comm> {
    let mut config = comm.config().clone();
    change(&mut config);
    Comm::new(Communicator::split(comm, 0, 0).await?, &config).await
}

/// Holds up a real stream for some milliseconds. A simulated one lags anyway.
fn delay(device: &Device) -> Result<()> {
    if is_real() {
        // SAFETY: it is this GPU's own. The pool under test is not to see it.
        let outside =
            unsafe { device.with_resource(Arc::new(device.driver_memory(MemoryKind::Async))) };
        let mut ballast = outside.allocate::<u8>(64 << 20)?;
        (0..100).try_for_each(|_| ballast.zero())?;
    }
    Ok(())
}

/// A buffer that holds zeros for some time yet, and then `values`.
async fn late<T: bytemuck::Pod>(device: &Device, values: &[T]) -> Result<DeviceBuffer<T>> {
    let mut buffer = device.allocate(values.len())?;
    buffer.zero()?;
    buffer.ready().await?;
    delay(device)?;
    buffer.write(0, values)?;
    Ok(buffer)
}

/// Bytes that differ for each seed, with a prime period.
fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let mut bytes = (0..251).map(|_| random.u8(1..)).collect::<Vec<_>>().repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

fn main() {
    let mut config = suite::config();
    config.simulate_gpu = !is_real();
    if suite::serve_as_rank(MODULES, &config) {
        return;
    }
    let mut trials = suite::trials(MODULES, &config, &[1, 2, 3, 4]);
    trials.extend(
        suite::trials(&[memory::CASES], &config, &[1])
            .into_iter()
            .filter(|trial| trial.name().ends_with("threads")),
    );
    if is_real() {
        println!(
            "{:?}, NCCL {:?}",
            Device::list().expect("a GPU is needed"),
            Device::nccl_version()
        );
        // A paused clock would run out while a real GPU works.
        trials.retain(|trial| !trial.name().ends_with("::simulated"));
        #[cfg(feature = "cuda")]
        trials.push(Trial::test("a_cudarc_view_is_ordered_with_the_buffer", memory::cudarc_view));
    } else if Device::list().is_err() {
        trials.push(Trial::test("without_a_gpu_only_asking_for_one_fails", || {
            let program = |comm: Comm| async move { Ok(comm.device().await.err()) };
            let error = rankwire::run_with(&Config::default(), program)?;
            let Some(Error::Device(cause)) = error else { return Err(format!("{error:?}").into()) };
            assert!(
                ["CUDA driver", "`cuda` feature", "cuInit"].iter().any(|text| cause.contains(text)),
                "{cause}"
            );
            Ok(())
        }));
    }
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit();
}
