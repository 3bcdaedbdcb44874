//! Waiting for many requests, not waiting at all, and typed transfers.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use futures::FutureExt;
use rankwire::{Comm, Communicator, CommunicatorExt, Complex64, Tag, f16};
use tokio::time::sleep;

use crate::pattern::{meet, neighbours, number_of, numbered};
use crate::suite::{Outcome, cases};

cases![
    maps_of_requests_give_their_keys,
    wait_all_gives_every_outcome_and_loses_none_when_dropped,
    try_recv_any_never_waits_and_loses_nothing,
    plain_data_travels_without_a_copy,
    a_message_of_another_type_is_an_error,
];

async fn maps_of_requests_give_their_keys(comm: Comm) -> Outcome {
    let (previous, next) = neighbours(&comm);
    let receives = |tags: std::ops::Range<u32>| {
        tags.map(|tag| (tag.to_string(), comm.recv_from(previous, Tag(tag))))
    };
    let (mut hashed, mut sorted): (HashMap<_, _>, BTreeMap<_, _>) =
        (receives(0..5).collect(), receives(5..10).collect());
    assert!(comm.test_some_keyed(&mut hashed).await.is_empty());
    assert!(comm.wait_some(&mut sorted).now_or_never().is_none());
    for tag in [3, 9, 0, 5, 1, 6, 2, 7, 4, 8] {
        meet(&comm).await?;
        comm.send(next, Tag(tag), "x".into()).await?;
        let mut done = if tag < 5 {
            comm.wait_some(&mut hashed).await
        } else {
            comm.wait_some(&mut sorted).await
        };
        let (key, outcome) = done.remove(0);
        assert_eq!((key, outcome?.tag, done.len()), (tag.to_string(), Tag(tag), 0));
    }
    assert!(hashed.is_empty() && comm.wait_some(&mut sorted).await.is_empty());
    Ok(())
}

async fn wait_all_gives_every_outcome_and_loses_none_when_dropped(comm: Comm) -> Outcome {
    let (previous, next) = neighbours(&comm);
    let mut pending = vec![
        comm.recv_from(previous, Tag(0)),
        comm.recv_any(Tag(u32::MAX)),
        comm.recv_from(previous, Tag(1)),
    ];
    comm.send(next, Tag(0), numbered(0, 100_000).into()).await?;
    assert!(
        tokio::time::timeout(Duration::from_millis(20), comm.wait_all(&mut pending)).await.is_err()
    );
    meet(&comm).await?;
    comm.send(next, Tag(1), numbered(1, 8).into()).await?;
    let outcomes = comm.wait_all(&mut pending).await;
    let numbers: Vec<_> = outcomes
        .iter()
        .map(|outcome| outcome.as_ref().ok().map(|got| number_of(got.data())))
        .collect();
    assert_eq!((numbers, pending.len()), (vec![Some(0), None, Some(1)], 0));
    Ok(())
}

async fn try_recv_any_never_waits_and_loses_nothing(comm: Comm) -> Outcome {
    assert!(comm.try_recv_any(Tag(0))?.is_none());
    meet(&comm).await?;
    for (number, len) in [8, 5 << 20, 8].into_iter().enumerate() {
        drop(comm.send(neighbours(&comm).1, Tag(0), numbered(number, len).into()));
    }
    for number in 0..3 {
        let got = loop {
            match comm.try_recv_any(Tag(0))? {
                Some(got) => break got,
                None => sleep(Duration::from_millis(1)).await,
            }
        };
        assert_eq!(number_of(got.data()), number);
    }
    Ok(())
}

async fn plain_data_travels_without_a_copy(comm: Comm) -> Outcome {
    async fn pass<T: bytemuck::Pod + Send + Sync + PartialEq + std::fmt::Debug>(
        comm: &Comm,
        value: T,
    ) -> Outcome {
        let (previous, next) = neighbours(comm);
        let (out, into) = (vec![value; 3000], vec![T::zeroed(); 4000]);
        let addresses = (out.as_ptr().addr(), into.as_ptr().addr());
        let (out, into) = futures::try_join!(
            comm.send_vec(next, Tag(0), out),
            comm.recv_vec(previous, Tag(0), into)
        )?;
        assert_eq!(((out.as_ptr().addr(), into.as_ptr().addr()), &into), (addresses, &out));
        let (out, got) =
            futures::try_join!(comm.send_vec(next, Tag(0), out), comm.recv_any(Tag(0)))?;
        assert_eq!(got.values::<T>()?, out);
        Ok(())
    }
    pass(&comm, -7_i16).await?;
    pass(&comm, u128::MAX).await?;
    pass(&comm, f16::from_f32(0.5)).await?;
    pass(&comm, 1.5_f32).await?;
    pass(&comm, Complex64::new(1.0, -2.0)).await
}

async fn a_message_of_another_type_is_an_error(comm: Comm) -> Outcome {
    let (previous, next) = neighbours(&comm);
    comm.send_vec(next, Tag(0), vec![1_f32; 3]).await?;
    let error = comm.recv_vec(previous, Tag(0), vec![0_f64; 2]).await.unwrap_err();
    assert!(error.to_string().contains("12 bytes") && error.to_string().contains("f64"), "{error}");
    assert_eq!(error.into_buffer().unwrap().len(), 16);
    Ok(())
}
