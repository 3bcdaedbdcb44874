//! Buffers and resources across streams.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use rankwire::config::ByteSize;
use rankwire::memory::{Counted, Device, MemoryKind, Pool, PoolUsage, Resource};
use rankwire::{Comm, DeviceBuffer, Error};

use crate::suite::{Outcome, cases};
use crate::{delay, late, pattern, with};

cases![
    no_resource_reuses_memory_before_its_stream_is_done,
    an_event_from_before_a_free_does_not_cover_it,
    a_dropped_copy_keeps_its_memory,
    a_full_pool_is_an_error_with_the_sizes,
    a_copy_between_streams_waits_on_both,
];

/// Buffers are dropped with writes still to come. Those must never land in a later buffer.
async fn churn(device: &Device, resource: Arc<dyn Resource>, seed: u64) -> Outcome {
    // SAFETY: the resources below are all over this GPU's driver.
    let device = unsafe { device.with_resource(resource) };
    let streams = [device.with_new_stream()?, device.with_new_stream()?, device.with_new_stream()?];
    let (mut random, mut live) =
        (fastrand::Rng::with_seed(seed), Vec::<(usize, DeviceBuffer)>::new());
    for step in 0..300 {
        let stream = &streams[random.usize(..3)];
        match random.u8(..8) {
            0 => delay(stream)?,
            1..=3 => {
                let magnitude = random.u32(0..21);
                live.push((step, stream.upload(&pattern(step, random.usize(..=1 << magnitude)))?));
            }
            _ if live.is_empty() => {}
            4 => live[0].1.move_to(stream)?,
            5 => {
                // This stream's writes land first, and then whatever the others still have.
                let (seed, buffer) = live.last_mut().unwrap();
                buffer.ready().await?;
                for stream in &streams {
                    stream.stream().done().await?;
                }
                assert!(buffer.to_vec().await? == pattern(*seed, buffer.len()), "step {step}");
            }
            _ => live.swap_remove(random.usize(..live.len())).1.zero()?,
        }
        let mut places: Vec<_> = live
            .iter_mut()
            .map(|(_, buffer)| (buffer.as_device_ptr(), buffer.len() as u64))
            .collect();
        places.sort_unstable();
        assert!(places.windows(2).all(|pair| pair[0].0 + pair[0].1 <= pair[1].0));
    }
    Ok(())
}

async fn no_resource_reuses_memory_before_its_stream_is_done(comm: Comm) -> Outcome {
    let device = comm.device().await?;
    for (seed, kind) in [MemoryKind::Plain, MemoryKind::Async, MemoryKind::Pinned]
        .into_iter()
        .cycle()
        .take(9)
        .enumerate()
    {
        let upstream = Arc::new(Counted::new(device.driver_memory(kind)));
        churn(&device, upstream.clone(), seed as u64).await?;
        let pool = Arc::new(Pool::new(Arc::clone(&upstream), Duration::from_secs(60)));
        churn(&device, pool.clone(), seed as u64).await?;
        pool.trim();
        assert_eq!((pool.usage(), upstream.counts().bytes), (PoolUsage::default(), 0));
    }
    Ok(())
}

async fn an_event_from_before_a_free_does_not_cover_it(comm: Comm) -> Outcome {
    let (device, slab) = (comm.device().await?, 2 << 20);
    let pool =
        Arc::new(Pool::new(device.driver_memory(MemoryKind::Plain), Duration::from_secs(60)));
    // SAFETY: it is over this GPU's driver.
    let first = unsafe { device.with_resource(pool.clone()) };
    let [mut early, mut later] = [first.allocate::<u8>(slab / 2)?, first.allocate(slab / 2)?];
    delay(&device)?;
    early.zero()?;
    drop(early);
    // To look for this, the pool records an event.
    let other_slab = pool.allocate(slab, None)?;
    delay(&device)?;
    later.zero()?;
    drop(later);
    let mut reused = first.with_new_stream()?.upload(&pattern(0, slab))?;
    reused.ready().await?;
    first.stream().done().await?;
    assert!(reused.to_vec().await? == pattern(0, slab) && pool.usage().reserved == 2 * slab);
    // SAFETY: it is this pool's, and was never used.
    unsafe { pool.free(other_slab, None) };
    Ok(())
}

async fn a_dropped_copy_keeps_its_memory(comm: Comm) -> Outcome {
    let (device, len) = (comm.device().await?, 1 << 20);
    for seed in 0..8 {
        let mut buffer = device.upload(&pattern(seed, len))?;
        buffer.ready().await?;
        drop(buffer.to_vec().now_or_never());
        drop(buffer);
        // If that copy's pinned memory were free, this would get it, and then be overwritten.
        let kept = device.pinned().copy(&pattern(99, len))?;
        assert!(device.upload(&[1_u8; 9])?.to_vec().await? == [1; 9]);
        assert!(kept[..] == pattern(99, len));
    }
    Ok(())
}

async fn a_full_pool_is_an_error_with_the_sizes(comm: Comm) -> Outcome {
    let comm = with(&comm, |config| {
        (config.gpu_pool_initial, config.gpu_pool_max) = (ByteSize::mib(4), ByteSize::mib(8))
    })
    .await?;
    let device = comm.device().await?;
    let mut first = device.allocate::<f32>(1 << 20)?;
    let error = device.allocate::<u8>(5 << 20).unwrap_err();
    assert!(
        matches!(&error, Error::OutOfMemory { bytes, cause } if *bytes == 5 << 20 && cause.contains("limit is 8388608")),
        "{error}"
    );
    assert!(matches!(device.allocate::<f64>(usize::MAX), Err(Error::OutOfMemory { .. })));
    delay(&device)?;
    first.zero()?;
    drop(first);
    assert_eq!(device.with_new_stream()?.allocate::<u8>(8 << 20)?.len(), 8 << 20);
    let plain = device.driver_memory(MemoryKind::Plain).allocate(1 << 45, None);
    assert!(plain.unwrap_err().to_string().contains("bytes free"));
    Ok(())
}

async fn a_copy_between_streams_waits_on_both(comm: Comm) -> Outcome {
    let device = comm.device().await?;
    let mut source = late(&device, &[1_u16, 2, 3]).await?;
    let mut target = late(&device.with_new_stream()?, &[9; 5]).await?;
    target.copy_from(1, &mut source)?;
    source.zero()?;
    assert_eq!((source.to_vec().await?, target.to_vec().await?), (vec![0; 3], vec![9, 1, 2, 3, 9]));
    assert!(target.copy_from(3, &mut source).unwrap_err().to_string().contains("do not fit"));
    assert!(target.cast::<u32>().is_err());
    Ok(())
}

#[cfg(feature = "cuda")]
pub fn cudarc_view() -> Result<(), libtest_mimic::Failed> {
    let device = Device::open(0, &rankwire::Config::default())?;
    crate::suite::threads().block_on(async {
        let mut buffer = late(&device, &[7_u32; 100]).await?;
        delay(&device)?;
        buffer.with_view(|stream, mut view| stream.memset_zeros(&mut view.slice_mut(50..)))??;
        assert_eq!(buffer.to_vec().await?, [[7; 50], [0; 50]].concat());
        Ok(())
    })
}
