//! Collectives beside MPI's own, on reused vectors. A size is that of the whole result.

use mpi::collective::SystemOperation;
use mpi::datatype::{Partition, PartitionMut};
use mpi::traits::{Communicator as _, CommunicatorCollectives, Root};
use rankwire::collective::{Group, Sum};
use rankwire::{Comm, Communicator, Rank};

use crate::peer;
use crate::timing::{Lap, Outcome, PAIRS, Times, report};

/// So many calls make one run. With more ranks than cores, each of MPICH's takes milliseconds.
fn repeats(bytes: usize) -> usize {
    ((32 << 20) / bytes).clamp(1, if peer::world().size() > 2 { 50 } else { 2000 })
}

/// In a case that is named so, writes an input again before each call, as a program that computes it
/// would. The other rank's cache then no longer has it from the last call.
fn rewrite(case: &str, input: &mut [f32], value: f32) {
    if case.ends_with("_rewritten") {
        std::hint::black_box(input).fill(value);
    }
}

/// Checks a sample of `values`, and spoils it for the next run.
fn check_and_reset(values: &mut [f32], expected: impl Fn(usize) -> f32, reset: f32) {
    for (index, value) in values.iter_mut().enumerate().step_by(1021) {
        assert_eq!(std::mem::replace(value, reset), expected(index));
    }
}

pub async fn allreduce(comm: &Comm, case: &str, bytes: usize) -> Outcome {
    let (mut group, repeats, ranks) =
        (Group::new(comm, case).await?, repeats(bytes), comm.size() as f32);
    let (mut ours, mut in_place, mut apart) = <(Times, Times, Times)>::default();
    let (mut values, mut sums) = (vec![0.0_f32; bytes / 4], vec![0.0_f32; bytes / 4]);
    // Each call sums the sums of the one before, so the sample starts afresh for each.
    let sample = |values: &mut [f32]| values[values.len() / 3] = 1.0;
    let check = |values: &[f32]| assert_eq!(values[values.len() / 3], ranks);
    for _ in 0..=PAIRS {
        let lap = Lap::start();
        for _ in 0..repeats {
            sample(&mut values);
            group.allreduce(&mut values, Sum).await?;
            check(&values);
        }
        ours.push(lap.seconds(repeats));

        let lap = Lap::start();
        for _ in 0..repeats {
            sample(&mut values);
            peer::allreduce_in_place(&mut values);
            check(&values);
        }
        in_place.push(lap.seconds(repeats));

        let (world, lap) = (peer::world(), Lap::start());
        for _ in 0..repeats {
            sample(&mut values);
            world.all_reduce_into(&values[..], &mut sums[..], SystemOperation::sum());
            check(&sums);
        }
        apart.push(lap.seconds(repeats));
    }
    let best = if in_place.median() < apart.median() {
        ("MPI_Allreduce in place", in_place)
    } else {
        ("MPI_Allreduce", apart)
    };
    report(comm, case, best.0, &ours, &best.1);
    Ok(())
}

pub async fn broadcast(comm: &Comm, case: &str, bytes: usize) -> Outcome {
    let (mut group, repeats, own) =
        (Group::new(comm, case).await?, repeats(bytes), comm.rank().0 as f32 + 1.0);
    let (mut ours, mut theirs) = <(Times, Times)>::default();
    let mut values = vec![own; bytes / 4];
    let written = if comm.rank() == Rank(0) { values.len() } else { 0 };
    for _ in 0..=PAIRS {
        let lap = Lap::start();
        for _ in 0..repeats {
            rewrite(case, &mut values[..written], own);
            group.broadcast(Rank(0), &mut values).await?;
        }
        ours.push(lap.seconds(repeats));
        check_and_reset(&mut values, |_| 1.0, own);

        let (world, lap) = (peer::world(), Lap::start());
        for _ in 0..repeats {
            rewrite(case, &mut values[..written], own);
            world.process_at_rank(0).broadcast_into(&mut values[..]);
        }
        theirs.push(lap.seconds(repeats));
        check_and_reset(&mut values, |_| 1.0, own);
    }
    report(comm, case, "MPI_Bcast", &ours, &theirs);
    Ok(())
}

/// Equal counts and their displacements, for us and for MPI.
fn shares(comm: &Comm, each: usize) -> ([Vec<usize>; 2], [Vec<i32>; 2]) {
    let ours = [vec![each; comm.size()], (0..comm.size()).map(|rank| rank * each).collect()];
    (ours.clone(), ours.map(|list| list.into_iter().map(|value| value as i32).collect()))
}

pub async fn allgatherv(comm: &Comm, case: &str, bytes: usize) -> Outcome {
    let (mut group, repeats, each) =
        (Group::new(comm, case).await?, repeats(bytes), bytes / 4 / comm.size());
    let (mut ours, mut theirs) = <(Times, Times)>::default();
    let ([counts, displacements], for_mpi) = shares(comm, each);
    let value = comm.rank().0 as f32 + 1.0;
    let (mut own, mut all) = (vec![value; each], vec![-1.0; each * comm.size()]);
    for _ in 0..=PAIRS {
        let lap = Lap::start();
        for _ in 0..repeats {
            rewrite(case, &mut own, value);
            group.allgatherv(&own, &mut all, &counts, &displacements).await?;
        }
        ours.push(lap.seconds(repeats));
        check_and_reset(&mut all, |index| (index / each + 1) as f32, -1.0);

        let (world, lap) = (peer::world(), Lap::start());
        for _ in 0..repeats {
            rewrite(case, &mut own, value);
            world.all_gather_varcount_into(
                &own[..],
                &mut PartitionMut::new(&mut all[..], &for_mpi[0][..], &for_mpi[1][..]),
            );
        }
        theirs.push(lap.seconds(repeats));
        check_and_reset(&mut all, |index| (index / each + 1) as f32, -1.0);
    }
    report(comm, case, "MPI_Allgatherv", &ours, &theirs);
    Ok(())
}

pub async fn alltoallv(comm: &Comm, case: &str, bytes: usize) -> Outcome {
    let (mut group, repeats, each) =
        (Group::new(comm, case).await?, repeats(bytes), bytes / 4 / comm.size());
    let (mut ours, mut theirs) = <(Times, Times)>::default();
    let ([counts, _], [mpi_counts, displacements]) = shares(comm, each);
    let value = comm.rank().0 as f32 + 1.0;
    let (mut own, mut all) = (vec![value; each * comm.size()], Vec::new());
    for _ in 0..=PAIRS {
        let lap = Lap::start();
        for _ in 0..repeats {
            rewrite(case, &mut own, value);
            group.alltoallv(&mut own, &counts, &mut all).await?;
        }
        ours.push(lap.seconds(repeats));
        check_and_reset(&mut all, |index| (index / each + 1) as f32, -1.0);

        let (world, lap) = (peer::world(), Lap::start());
        for _ in 0..repeats {
            rewrite(case, &mut own, value);
            let out = Partition::new(&own[..], &mpi_counts[..], &displacements[..]);
            world.all_to_all_varcount_into(
                &out,
                &mut PartitionMut::new(&mut all[..], &mpi_counts[..], &displacements[..]),
            );
        }
        theirs.push(lap.seconds(repeats));
        check_and_reset(&mut all, |index| (index / each + 1) as f32, -1.0);
    }
    report(comm, case, "MPI_Alltoallv", &ours, &theirs);
    Ok(())
}
