//! Sub-groups and topology.

use futures::TryStreamExt;
use rankwire::shuffle::Shuffle;
use rankwire::{Comm, Communicator, CommunicatorExt, Rank, Tag};

use crate::pattern::{meet, neighbours};
use crate::suite::{Outcome, cases};

cases![
    a_split_orders_its_ranks_and_carries_every_layer,
    duplicates_are_made_in_call_order_and_keep_their_traffic_apart,
    dropped_groups_are_freed,
    nodes_follow_the_override_in_sub_groups_too,
];

async fn a_split_orders_its_ranks_and_carries_every_layer(comm: Comm) -> Outcome {
    let rank = comm.rank().0;
    let half = comm.split(u32::MAX - rank % 2, -(rank as i32)).await?;
    let members: Vec<u32> =
        (0..comm.size() as u32).rev().filter(|other| other % 2 == rank % 2).collect();
    assert_eq!((half.size(), members[half.rank().index()]), (members.len(), rank));
    assert_eq!((half.world_rank(), half.world_size()), (comm.rank(), comm.size()));

    let (input, mut partitions) =
        Shuffle::new("same name in both", half.size()).start(&half).await?;
    for partition in 0..half.size() {
        input.insert(partition, vec![rank]).await?;
    }
    input.finish().await?;
    let chunks =
        partitions.remove(0).in_order().map_ok(|chunk| chunk.data.into_vec::<u32>().unwrap());
    assert_eq!(chunks.try_concat().await?, members);

    let (previous, next) = neighbours(&half);
    let mut listener = half.listen("service")?;
    let calling = half.connect(next, "service").await?;
    calling.send(vec![rank]).await?;
    assert_eq!(
        listener.accept().await?.recv().await?.unwrap()[..],
        members[previous.index()].to_ne_bytes()
    );
    Ok(())
}

async fn duplicates_are_made_in_call_order_and_keep_their_traffic_apart(comm: Comm) -> Outcome {
    let (first, second) = (comm.duplicate(), comm.duplicate());
    let (first, second) = if comm.rank() == Rank(0) {
        (first.await?, second.await?)
    } else {
        let second = second.await?;
        (first.await?, second)
    };
    let groups = [&comm, &first, &second];
    for (number, group) in (0_u8..).zip(groups) {
        group.send_vec(neighbours(&comm).1, Tag(0), vec![number]).await?;
    }
    for (number, group) in groups.into_iter().enumerate().rev() {
        assert_eq!(group.recv_any(Tag(0)).await?.data(), [number as u8]);
    }
    Ok(())
}

/// MPICH has 2,048 communicators, and each `Comm` takes two.
async fn dropped_groups_are_freed(comm: Comm) -> Outcome {
    for _ in 0..if comm.size() == 2 { 1100 } else { 3 } {
        meet(&comm.duplicate().await?).await?;
    }
    Ok(())
}

async fn nodes_follow_the_override_in_sub_groups_too(comm: Comm) -> Outcome {
    let view = |comm: &Comm| {
        let topology = comm.topology();
        (topology.nodes(), topology.node(), topology.rank_on_node(), topology.ranks_on_node())
    };
    let (rank, size) = (comm.rank().index(), comm.size());
    assert_eq!(comm.config().ranks_per_node, 3);
    assert_eq!(view(&comm), (size.div_ceil(3), rank / 3, rank % 3, (size - rank / 3 * 3).min(3)));
    let across = comm.split(comm.topology().rank_on_node() as u32, 0).await?;
    assert_eq!(view(&across), (across.size(), rank / 3, 0, 1));
    Ok(())
}
