//! Sizes and counts past MPI's own limits. These run on two ranks only.

use rankwire::{Comm, Communicator, Rank, Tag};

use crate::pattern::meet;
use crate::suite::{Outcome, cases};

cases![
    a_message_past_2_gib_arrives_whole,
    three_hundred_thousand_dropped_sends_arrive,
    many_receives_may_be_outstanding
];

async fn a_message_past_2_gib_arrives_whole(comm: Comm) -> Outcome {
    const LEN: usize = (1 << 31) + 1;
    let marks = || (0..LEN).step_by(1 << 24).zip(1_u8..);
    if comm.rank() == Rank(0) {
        // Pages that are never written cost the sender nothing.
        let mut data = vec![0_u8; LEN];
        marks().for_each(|(place, mark)| data[place] = mark);
        let sent = comm.send(Rank(1), Tag(0), data.into()).await?;
        comm.send(Rank(1), Tag(0), sent.buffer).await?;
        return Ok(());
    }
    let first = comm.recv_any(Tag(0)).await?;
    assert!(first.len == LEN && marks().all(|(place, mark)| first.data()[place] == mark));
    let mut buffer = first.buffer.try_into_mut().unwrap();
    marks().for_each(|(place, _)| buffer[place] = 0);
    let second = comm.recv(Rank(0), Tag(0), buffer).await?;
    assert!(second.len == LEN && marks().all(|(place, mark)| second.data()[place] == mark));
    Ok(())
}

/// The receiver starts only when all have been sent.
async fn three_hundred_thousand_dropped_sends_arrive(comm: Comm) -> Outcome {
    let numbers = |rank| 0..if comm.rank() == Rank(rank) { 300_000_u32 } else { 0 };
    numbers(0).for_each(|number| drop(comm.send(Rank(1), Tag(0), vec![number].into())));
    meet(&comm).await?;
    for number in numbers(1) {
        assert_eq!(comm.recv_any(Tag(0)).await?.values::<u32>()?, [number]);
    }
    Ok(())
}

async fn many_receives_may_be_outstanding(comm: Comm) -> Outcome {
    let (peer, tag) = (Rank(1 - comm.rank().0), |number: u32| Tag(number % 3000));
    let receives: Vec<_> =
        (0..30_000).map(|number| comm.recv(peer, tag(number), vec![0_u32].into())).collect();
    (0..30_000).for_each(|number| drop(comm.send(peer, tag(number), vec![number].into())));
    for (receive, number) in receives.into_iter().zip(0..) {
        assert_eq!(receive.await?.values::<u32>()?, [number]);
    }
    Ok(())
}
