//! Point-to-point cases, on two ranks.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use mpi::traits::{Communicator as _, Destination, Source};
use rankwire::comm::Request;
use rankwire::{Buffer, BufferMut, Comm, Communicator, Rank, Tag};

use crate::peer;
use crate::timing::{Lap, Outcome, PAIRS, Times, report};

const TAG: Tag = Tag(1);
const LARGE: usize = 64 << 20;

fn other(comm: &Comm) -> Rank {
    Rank(1 - comm.rank().0)
}

/// Rank 0's data is ones and rank 1's zeros, until a transfer has worked.
fn filled(comm: &Comm, len: usize) -> Vec<u8> {
    let mut bytes = vec![2; len];
    bytes.fill(1 - comm.rank().0 as u8);
    bytes
}

fn check_and_reset(comm: &Comm, bytes: &mut [u8]) {
    for probe in bytes.iter_mut().step_by(1 << 18) {
        assert_eq!(std::mem::replace(probe, 1 - comm.rank().0 as u8), 1);
    }
}

/// Rank 0 sends the buffer, and rank 1 receives into it.
fn transfer(comm: &Comm, buffer: BufferMut) -> Request {
    if comm.rank() == Rank(0) {
        comm.send(Rank(1), TAG, buffer.freeze())
    } else {
        comm.recv(Rank(0), TAG, buffer)
    }
}

fn reuse(buffer: Buffer) -> BufferMut {
    buffer.try_into_mut().expect("it was never shared")
}

pub async fn latency(comm: &Comm) -> Outcome {
    const HOPS: usize = 40_000;
    let (mut ours, mut theirs) = <(Times, Times)>::default();
    let (peer_rank, me) = (other(comm), comm.rank().index());
    for _ in 0..=PAIRS {
        let mut ball = BufferMut::from(vec![0_u64]);
        let lap = Lap::start();
        for hop in 0..HOPS {
            let moved = if hop % 2 == me {
                bytemuck::cast_slice_mut::<_, u64>(&mut ball)[0] += 1;
                comm.send(peer_rank, TAG, ball.freeze()).await?
            } else {
                comm.recv(peer_rank, TAG, ball).await?
            };
            ball = reuse(moved.buffer);
        }
        ours.push(lap.seconds(HOPS));
        assert_eq!(ball[..], (HOPS as u64).to_ne_bytes());

        let world = peer::world();
        let (process, mut ball) = (world.process_at_rank(peer_rank.0 as i32), 0_u64);
        let lap = Lap::start();
        for hop in 0..HOPS {
            if hop % 2 == me {
                ball += 1;
                process.send(&ball);
            } else {
                process.receive_into_with_tag(&mut ball, 0);
            }
        }
        theirs.push(lap.seconds(HOPS));
        assert_eq!(ball, HOPS as u64);
    }
    report(comm, "latency_8b", "MPI_Send and MPI_Recv", &ours, &theirs);
    Ok(())
}

/// Up to 16 messages at a time, with the same kind of buffer on both sides.
pub async fn bandwidth(comm: &Comm, case: &str, len: usize) -> Outcome {
    let window = (LARGE / len).clamp(1, 16);
    let rounds = (4 * LARGE / len / window).clamp(1, 2000);
    let (mut ours, mut theirs, mut probed) = <(Times, Times, Times)>::default();
    let also_probed = len < 1 << 20;
    let mut plain = vec![filled(comm, len); window];
    for _ in 0..=PAIRS {
        let mut buffers: Vec<BufferMut> = plain.into_iter().map(Into::into).collect();
        let lap = Lap::start();
        for _ in 0..rounds {
            let moved =
                try_join_all(buffers.into_iter().map(|buffer| transfer(comm, buffer))).await?;
            buffers = moved.into_iter().map(|moved| reuse(moved.buffer)).collect();
        }
        ours.push(lap.seconds(rounds * window));
        plain =
            buffers.into_iter().map(|buffer| buffer.freeze().into_vec().expect("bytes")).collect();
        plain.iter_mut().for_each(|buffer| check_and_reset(comm, buffer));

        let lap = Lap::start();
        (0..rounds).for_each(|_| peer::transfer(&mut plain, || {}));
        theirs.push(lap.seconds(rounds * window));
        plain.iter_mut().for_each(|buffer| check_and_reset(comm, buffer));

        if also_probed {
            let lap = Lap::start();
            (0..rounds).for_each(|_| peer::transfer_probed(&mut plain));
            probed.push(lap.seconds(rounds * window));
            plain.iter_mut().for_each(|buffer| check_and_reset(comm, buffer));
        }
    }
    report(comm, case, "Isend and Irecv", &ours, &theirs);
    if also_probed {
        report(comm, &format!("{case}_probed"), "Isend, Mprobe and Mrecv", &ours, &probed);
    }
    Ok(())
}

pub async fn probe(comm: &Comm) -> Outcome {
    let (mut ours, mut fresh, mut reused) = <(Times, Times, Times)>::default();
    let data = Buffer::from(vec![1_u8; LARGE]);
    let mut kept = filled(comm, LARGE);
    let whole = |bytes: &[u8]| {
        assert!(bytes.len() == LARGE && bytes.iter().step_by(1 << 18).all(|&byte| byte == 1))
    };
    for _ in 0..=PAIRS {
        let lap = Lap::start();
        whole(
            if comm.rank() == Rank(0) {
                comm.send(Rank(1), TAG, data.clone())
            } else {
                comm.recv_any(TAG)
            }
            .await?
            .data(),
        );
        ours.push(lap.seconds(1));

        for (times, reuses) in [(&mut fresh, false), (&mut reused, true)] {
            let world = peer::world();
            let lap = Lap::start();
            match (world.rank(), reuses) {
                (0, _) => world.process_at_rank(1).send(&data[..]),
                (_, false) => whole(
                    &mpi::point_to_point::MatchedReceiveVec::matched_receive_vec(
                        world.any_process().matched_probe(),
                    )
                    .0,
                ),
                (_, true) => {
                    world.any_process().matched_probe().0.matched_receive_into(&mut kept[..]);
                    check_and_reset(comm, &mut kept);
                }
            }
            times.push(lap.seconds(1));
        }
    }
    report(comm, "probe_64mib", "Mprobe and Mrecv into a new vector", &ours, &fresh);
    report(comm, "probe_64mib_reused", "the same into a reused vector", &ours, &reused);
    Ok(())
}

/// Run it over TCP.
pub async fn overlap(comm: &Comm) -> Outcome {
    let (mut ours, mut theirs) = <(Times, Times)>::default();
    let mut plain = [filled(comm, LARGE)];
    for _ in 0..=PAIRS {
        // Our idle thread would drive the peer's transfer too. After this it looks only every 30 ms.
        tokio::time::sleep(Duration::from_secs(1)).await;
        peer::transfer(&mut plain, || {});
        // Measured each time, since the transfer's speed drifts.
        let lap = Lap::start();
        peer::transfer(&mut plain, || {});
        let nap = Duration::from_secs_f64(lap.seconds(1));

        check_and_reset(comm, &mut plain[0]);
        let lap = Lap::start();
        peer::transfer(&mut plain, || std::thread::sleep(nap));
        theirs.push(lap.seconds(1));

        check_and_reset(comm, &mut plain[0]);
        let lap = Lap::start();
        let moving = transfer(comm, std::mem::take(&mut plain[0]).into());
        std::thread::sleep(nap);
        plain[0] = moving.await?.buffer.into_vec().expect("bytes");
        ours.push(lap.seconds(1));
        check_and_reset(comm, &mut plain[0]);
    }
    report(comm, "overlap", "Isend, the same sleep, Wait", &ours, &theirs);
    Ok(())
}

/// Rank 1 waits for a message, with a large send open too, while rank 0 is quiet and then asks.
pub async fn idle(comm: &Comm) -> Outcome {
    let cpu_seconds = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is valid for writes.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let (mut answers, mut shares) = <(Times, Times)>::default();
    for round in 0..=PAIRS as u64 {
        if comm.rank() == Rank(0) {
            tokio::time::sleep(Duration::from_micros(420_000 + 137 * round)).await;
            let start = Instant::now();
            comm.send(Rank(1), TAG, "ready?".into()).await?;
            let share = comm.recv_from(Rank(1), TAG).await?;
            answers.push(start.elapsed().as_secs_f64());
            comm.recv_any(Tag(2)).await?;
            shares.push(bytemuck::pod_read_unaligned(share.data()));
        } else {
            let measure = async {
                tokio::time::sleep(Duration::from_millis(100)).await;
                let (start, used) = (Instant::now(), cpu_seconds());
                tokio::time::sleep(Duration::from_millis(300)).await;
                (cpu_seconds() - used) / start.elapsed().as_secs_f64()
            };
            let open = comm.send(Rank(0), Tag(2), vec![0_u8; 1 << 20].into());
            let (asked, share) = tokio::join!(comm.recv_from(Rank(0), TAG), measure);
            comm.send(asked?.peer, TAG, vec![share].into()).await?;
            open.await?;
        }
    }
    if comm.rank() == Rank(0) {
        println!(
            "{}",
            serde_json::json!({"case": "idle_core_share", "against": "the limit", "ours": shares.median(), "peer": 0.02})
        );
        println!(
            "{}",
            serde_json::json!({"case": "idle_answer", "against": "the limit", "ours": answers.median(), "peer": 0.003})
        );
    }
    Ok(())
}
