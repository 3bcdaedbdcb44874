//! Living in a program that owns MPI and has traffic of its own.

use std::sync::Arc;

use mpi::topology::Color;
use mpi::traits::{AsRaw, Communicator as _, Destination, Source};
use rankwire::comm::{HostComm, Leftovers, Mpi};
use rankwire::{Comm, Communicator, CommunicatorExt, Config, Rank, Tag};

use crate::pattern::meet;

pub fn run() {
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Multiple).unwrap();
    let pair =
        universe.world().split_by_color(Color::with_value(universe.world().rank() % 2)).unwrap();
    let (peer, runtime) = (Rank(1 - pair.rank() as u32), crate::suite::threads());
    // The host's own message waits through all of ours.
    pair.process_at_rank(peer.0 as i32).send_with_tag(&42_u8, 3);

    let config = Config::default();
    let mpi = Mpi::init(&config).unwrap();
    // SAFETY: `pair` outlives both uses.
    let handles = unsafe {
        [
            HostComm::from_raw(pair.as_raw()),
            HostComm::from_fortran(mpi::ffi::RSMPI_Comm_c2f(pair.as_raw())),
        ]
    };
    for host in handles.into_iter().chain([HostComm::from(&pair)]) {
        let backend = Arc::new(mpi.duplicate(host).unwrap());
        runtime.block_on(async {
            let comm = Comm::new(backend, &config).await.unwrap();
            comm.send_vec(peer, Tag(3), vec![7_u8]).await.unwrap();
            assert_eq!((comm.size(), comm.recv_any(Tag(3)).await.unwrap().data()), (2, &[7][..]));
            meet(&comm).await.unwrap();
            comm.shutdown().await;
        });
    }

    // SAFETY: it is closed before `pair` is freed.
    let attached = unsafe { mpi.attach(&pair) }.unwrap();
    pair.process_at_rank(peer.0 as i32).send_with_tag(&9_u8, 4);
    runtime.block_on(async {
        assert_eq!(attached.recv_vec(peer, Tag(4), vec![0_u8]).await.unwrap(), [9]);
        a_busy_receiver_does_not_starve_a_parked_one(&attached).await;
        assert!(attached.split(0, 0).await.is_err());
        attached.close(Leftovers::Report).await;
    });
    assert_eq!(pair.any_process().receive_with_tag::<u8>(3).0, 42);

    // The host finalizes while we still have a communicator open.
    let open = mpi.world().unwrap();
    drop((pair, universe));
    assert!(
        runtime.block_on(open.send(Rank(0), Tag(0), "late".into())).is_err()
            && mpi.world().is_err()
    );
    println!("the host has finalized");
}

/// Only on a host's communicator do a rank's messages to itself go through MPI.
async fn a_busy_receiver_does_not_starve_a_parked_one(comm: &impl Communicator) {
    let (me, mut parked) = (comm.rank(), comm.recv_any(Tag(6)));
    assert!(futures::poll!(&mut parked).is_pending());
    let served = tokio::spawn(parked);
    tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    // A later receive that parks takes the first one's place as the one to be roused.
    let mut later = comm.recv_any(Tag(7));
    assert!(futures::poll!(&mut later).is_pending());
    drop(comm.send(me, Tag(6), "stop".into()));
    while !served.is_finished() {
        drop(comm.send(me, Tag(5), "busy".into()));
        comm.recv_from(me, Tag(5)).await.unwrap();
    }
    assert_eq!(served.await.unwrap().unwrap().data(), b"stop");
}
