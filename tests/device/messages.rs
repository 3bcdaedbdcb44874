//! Plain messages and channels, between GPUs and hosts.

use std::time::Duration;

use futures::FutureExt;
use rankwire::config::Choice;
use rankwire::{Comm, Communicator, Error, Rank, Tag};

use crate::suite::{Outcome, cases};
use crate::{is_real, late, pattern, with};

cases![
    either_end_may_be_a_gpu_and_order_holds,
    a_dropped_transfer_loses_nothing,
    a_message_that_does_not_fit_gives_the_buffer_back,
    shutdown_waits_for_a_send_that_is_not_ready,
    channels_carry_any_size_to_either_kind_of_receiver,
];

const TAG: Tag = Tag(3);

fn neighbours(comm: &Comm) -> [Rank; 2] {
    [1, comm.size() as u32 - 1].map(|ahead| Rank((comm.rank().0 + ahead) % comm.size() as u32))
}

/// Staged, and then straight through MPI: any MPI can use a simulated GPU's memory.
async fn both_ways(comm: &Comm) -> rankwire::Result<[Comm; 2]> {
    let direct = if is_real() { Choice::Auto } else { Choice::Yes };
    let direct = with(comm, |config| config.cuda_aware_mpi = direct).await?;
    assert!(is_real() || direct.is_cuda_aware() == comm.backend().contains("MPI"));
    Ok([with(comm, |config| config.cuda_aware_mpi = Choice::No).await?, direct])
}

async fn either_end_may_be_a_gpu_and_order_holds(comm: Comm) -> Outcome {
    for comm in both_ways(&comm).await? {
        let (device, [next, previous]) = (comm.device().await?, neighbours(&comm));
        let lens = [100_000, 0, 9, 5 << 20, 20, 70_000, 5000, 4096, 3, 8000, 1, 50_000];
        let mut sends = Vec::new();
        for (seed, len) in lens.into_iter().enumerate() {
            let values = pattern(seed, len);
            // A late buffer, a ready one on another stream, and host memory.
            let mut buffer = match seed % 3 {
                0 => late(&device, &values).await?,
                1 => device.with_new_stream()?.upload(&values)?,
                _ => {
                    sends
                        .push(comm.send(next, TAG, values.into()).map(|sent| sent.is_ok()).boxed());
                    continue;
                }
            };
            if seed % 3 == 1 {
                buffer.ready().await?;
            }
            sends.push(comm.send_device(next, TAG, buffer).map(|sent| sent.is_ok()).boxed());
        }
        for (seed, len) in lens.into_iter().enumerate() {
            let found = if seed % 4 == 2 {
                comm.recv_from(previous, TAG).await?.data().to_vec()
            } else {
                // The buffer's own late write must not land on top of the message.
                let mut into = late(&device, &vec![255_u8; len + 2]).await?;
                if seed % 4 != 0 {
                    into.ready().await?;
                }
                let (buffer, count) = comm.recv_device(previous, TAG, into).await?;
                let mut found = buffer.to_vec().await?;
                assert_eq!(found.split_off(count), [255; 2]);
                found
            };
            assert!(found == pattern(seed, len), "message {seed}");
        }
        assert!(futures::future::join_all(sends).await.into_iter().all(|sent| sent));
    }
    Ok(())
}

async fn a_dropped_transfer_loses_nothing(comm: Comm) -> Outcome {
    for comm in both_ways(&comm).await? {
        let (device, [next, previous], len) = (comm.device().await?, neighbours(&comm), 300_000);
        let ready = async || {
            let mut buffer = device.allocate::<u8>(len)?;
            buffer.ready().await.map(|()| buffer)
        };
        for seed in 0..6 {
            // It takes the message into its buffer, and is then dropped.
            let first = comm.recv_device(previous, TAG, ready().await?);
            drop(comm.send_device(next, TAG, late(&device, &pattern(seed, len)).await?));
            // This would get the memory of that send, if it were free.
            device.allocate::<u8>(len)?.zero()?;
            comm.send(next, TAG, "after".into()).await?;
            let second = comm.recv_from(previous, TAG);
            tokio::time::sleep(Duration::from_millis(20)).await;
            drop((second, first));
            let found = match seed % 3 {
                0 => comm.recv_device(previous, TAG, ready().await?).await?.0.to_vec().await?,
                1 => comm.recv(previous, TAG, vec![0_u8; len].into()).await?.data().to_vec(),
                _ => comm.recv_any(TAG).await?.data().to_vec(),
            };
            assert!(found == pattern(seed, len));
            assert_eq!(comm.recv_from(previous, TAG).await?.data(), b"after");
        }
    }
    Ok(())
}

async fn a_message_that_does_not_fit_gives_the_buffer_back(comm: Comm) -> Outcome {
    for comm in both_ways(&comm).await? {
        let (device, [next, previous]) = (comm.device().await?, neighbours(&comm));
        let sends = [9000, 7, 8].map(|len| comm.send(next, TAG, vec![0_u8; len].into()));
        let mut buffer = device.upload(&[1.0_f32; 2000])?;
        buffer.ready().await?;
        let failure = comm.recv_device(previous, TAG, buffer).await.unwrap_err();
        assert!(
            matches!(*failure.error, Error::TooLong { .. })
                && failure.buffer.to_vec().await? == [1.0; 2000]
        );
        let failure = comm.recv_device(previous, TAG, failure.buffer).await.unwrap_err();
        assert!(failure.to_string().contains("f32"));
        let (buffer, count) = comm.recv_device(previous, TAG, failure.buffer).await?;
        assert!(count == 2 && buffer.to_vec().await?[..3] == [0.0, 0.0, 1.0]);
        let failure = comm.send_device(Rank(99), TAG, buffer).await.unwrap_err();
        assert!(
            matches!(*failure.error, Error::RankOutOfRange { .. }) && failure.buffer.len() == 2000
        );
        futures::future::try_join_all(sends).await?;
    }
    Ok(())
}

async fn shutdown_waits_for_a_send_that_is_not_ready(comm: Comm) -> Outcome {
    let (device, last) = (comm.device().await?, Rank(comm.size() as u32 - 1));
    if comm.rank() == Rank(0) {
        drop(comm.send_device(last, TAG, late(&device, &pattern(1, 50_000)).await?));
    }
    if comm.rank() == last {
        assert!(comm.recv_any(TAG).await?.data() == pattern(1, 50_000));
    }
    comm.shutdown().await;
    Ok(())
}

async fn channels_carry_any_size_to_either_kind_of_receiver(comm: Comm) -> Outcome {
    let (device, [next, previous]) = (comm.device().await?, neighbours(&comm));
    let (sender, mut receiver) = comm.channel("gpu")?;
    let lens = [0, 9, 7 << 20, 100_000, (2 << 20) + 1, 5 << 20, 33];
    let sending = async {
        for (seed, len) in lens.into_iter().enumerate() {
            sender.send_device(next, &late(&device, &pattern(seed, len)).await?).await?;
            sender.send(next, pattern(seed, len / 2)).await?;
        }
        // Polled until some of its pieces have gone, and dropped.
        let withdrawn = device.upload(&pattern(0, 16 << 20))?;
        let mut sending = Box::pin(sender.send_device(next, &withdrawn));
        assert!(
            (0..if is_real() { 1 } else { 9 }).all(|_| sending.as_mut().now_or_never().is_none())
        );
        drop(sending);
        sender.finish()
    };
    let receiving = async {
        for (turn, (seed, len)) in lens
            .into_iter()
            .enumerate()
            .flat_map(|(seed, len)| [(seed, len), (seed, len / 2)])
            .enumerate()
        {
            // A receive of each kind may take some pieces, and leave the rest to the other.
            let early = receiver.recv_device(&device).now_or_never().transpose()?.flatten();
            let found = match early {
                Some(message) => message.data.to_vec().await?,
                None if turn % 8 < 4 => receiver.recv().await?.unwrap().data.to_vec(),
                None => {
                    let message = receiver.recv_device(&device).await?.unwrap();
                    assert_eq!(message.source, previous);
                    message.data.to_vec().await?
                }
            };
            assert!(found == pattern(seed, len), "message {turn}");
        }
        assert!(receiver.recv().await?.is_none());
        Ok(())
    };
    Ok(tokio::try_join!(sending, receiving).map(drop)?)
}
