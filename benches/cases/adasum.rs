//! Our side of the Adasum cases, on two ranks. `benches/peers/horovod_adasum.py` does the same.

use mpi::point_to_point::send_receive_into;
use mpi::traits::Communicator as _;
use rankwire::adasum::Adasum;
use rankwire::collective::Group;
use rankwire::{Comm, Communicator, Rank};

use crate::peer;
use crate::timing::{Lap, Outcome, PAIRS, Times, report};

/// Prints the median time for tensors of the lengths `lens`, which are even.
pub async fn time(comm: &Comm, lens: &[&str]) -> Outcome {
    let mut group = Group::new(comm, "adasum").await?;
    // Repeats of (1, 0) and of (1, 1) give repeats of (1.25, 0.75).
    let pattern = [1.0, comm.rank().0 as f32];
    let inputs = lens.iter().map(|len| Ok(pattern.repeat(len.parse::<usize>()? / 2)));
    let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
    let names: Vec<_> = (0..lens.len()).map(|number| format!("tensor {number}")).collect();
    let (mut tensors, mut times) = (inputs.clone(), Times::default());
    for _ in 0..=PAIRS {
        tensors.clone_from(&inputs);
        let lap = Lap::start();
        Adasum::new().reduce(&mut group, names.iter().zip(&mut tensors)).await?;
        times.push(lap.seconds(1));
        let mut sample = tensors.iter().flat_map(|tensor| tensor.chunks(2).step_by(509));
        assert!(sample.all(|pair| pair == [1.25, 0.75]));
    }
    if comm.rank() == Rank(0) {
        println!("{}", times.median());
    }
    Ok(())
}

/// Beside the transfers that no Adasum of two ranks can do without: half of the values each way, twice.
pub async fn beside_transfers(comm: &Comm, case: &str, len: usize) -> Outcome {
    let (mut group, input) =
        (Group::new(comm, case).await?, [1.0, comm.rank().0 as f32].repeat(len / 2));
    let (mut values, mut ours, mut bare) = (input.clone(), Times::default(), Times::default());
    for _ in 0..=PAIRS {
        values.copy_from_slice(&input);
        let lap = Lap::start();
        Adasum::new().reduce(&mut group, [("tensor", &mut values)]).await?;
        ours.push(lap.seconds(1));
        assert_eq!(values[len - 2..], [1.25, 0.75]);

        values.copy_from_slice(&input);
        let (front, back) = values.split_at_mut(len / 2);
        let (world, lap) = (peer::world(), Lap::start());
        let other = world.process_at_rank(1 - world.rank());
        send_receive_into(&*front, &other, back, &other);
        send_receive_into(&*back, &other, front, &other);
        bare.push(lap.seconds(1));
        assert_eq!(back[back.len() - 1], 1.0 - comm.rank().0 as f32);
    }
    report(comm, case, "its two transfers alone, by MPI_Sendrecv", &ours, &bare);
    Ok(())
}
