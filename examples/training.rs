//! Trains a small network on handwritten digits, once with averaged gradients and once with Adasum,
//! on 1, 2, 4 … of the job's ranks, and prints the learning curves.
//!
//! The data is the UCI set "Optical Recognition of Handwritten Digits",
//! as the `smartcore` crate ships it. The learning rate is the same for every run.
//!
//! ```sh
//! RANKWIRE_RANKS=16 cargo run --release --example training
//! ```

use rankwire::adasum::Adasum;
use rankwire::collective::{Group, Mean};
use rankwire::{Communicator, Rank, Result};

const PIXELS: usize = 64;
const HIDDEN: usize = 24;
const DIGITS: usize = 10;
const BATCH: usize = 8;
const EPOCHS: usize = 6;
const RATE: f32 = 0.2;
const TRAINING: usize = 1536;

type Sample = (Vec<f32>, usize);

/// Two layers. Each has a row of weights for each output, with its bias last.
type Layers = [Vec<f32>; 2];

fn layer(weights: &[f32], inputs: &[f32]) -> Vec<f32> {
    let output =
        |row: &[f32]| row.iter().zip(inputs.iter().chain(&[1.0])).map(|(w, x)| w * x).sum();
    weights.chunks(inputs.len() + 1).map(output).collect()
}

/// The hidden values, and each digit's probability.
fn predict(layers: &Layers, pixels: &[f32]) -> (Vec<f32>, Vec<f32>) {
    let hidden: Vec<_> = layer(&layers[0], pixels).into_iter().map(f32::tanh).collect();
    let odds: Vec<_> = layer(&layers[1], &hidden).into_iter().map(f32::exp).collect();
    let total: f32 = odds.iter().sum();
    (hidden, odds.into_iter().map(|odds| odds / total).collect())
}

fn gradient(layers: &Layers, batch: &[Sample]) -> Layers {
    let mut gradient = layers.each_ref().map(|weights| vec![0.0; weights.len()]);
    for (pixels, digit) in batch {
        let (hidden, mut errors) = predict(layers, pixels);
        errors[*digit] -= 1.0;
        let blame = |unit: usize| {
            errors
                .iter()
                .zip(layers[1].chunks(HIDDEN + 1))
                .map(|(error, row)| error * row[unit])
                .sum::<f32>()
        };
        let hidden_errors = hidden
            .iter()
            .enumerate()
            .map(|(unit, value)| blame(unit) * (1.0 - value * value))
            .collect();
        for (gradient, (inputs, errors)) in
            gradient.iter_mut().zip([(pixels, hidden_errors), (&hidden, errors)])
        {
            for (row, error) in gradient.chunks_mut(inputs.len() + 1).zip(errors) {
                let inputs = inputs.iter().chain(&[1.0]);
                row.iter_mut()
                    .zip(inputs)
                    .for_each(|(slope, x)| *slope += error * x / batch.len() as f32);
            }
        }
    }
    gradient
}

/// The loss on the held-out samples after each epoch.
async fn train(group: &mut Group, samples: &[Sample], with_adasum: bool) -> Result<Vec<f32>> {
    let (rank, ranks) = (group.comm().rank().index(), group.comm().size());
    let mut random = fastrand::Rng::with_seed(1);
    let mut layers: Layers = [(PIXELS + 1) * HIDDEN, (HIDDEN + 1) * DIGITS]
        .map(|len| (0..len).map(|_| 0.3 * (random.f32() - 0.5)).collect());
    let (training, held_out) = samples.split_at(TRAINING);
    let mut losses = Vec::new();
    for _ in 0..EPOCHS {
        for step in training.chunks_exact(BATCH * ranks) {
            let [mut first, mut second] = gradient(&layers, &step[rank * BATCH..][..BATCH]);
            if with_adasum {
                Adasum::new()
                    .reduce(group, [("hidden", &mut first), ("output", &mut second)])
                    .await?;
            } else {
                group.allreduce(&mut first, Mean).await?;
                group.allreduce(&mut second, Mean).await?;
            }
            let slopes = first.iter().chain(&second);
            layers
                .iter_mut()
                .flatten()
                .zip(slopes)
                .for_each(|(weight, slope)| *weight -= RATE * slope);
        }
        let loss = |(pixels, digit): &Sample| -predict(&layers, pixels).1[*digit].ln();
        losses.push(held_out.iter().map(loss).sum::<f32>() / held_out.len() as f32);
    }
    Ok(losses)
}

fn main() {
    rankwire::run(|comm| async move {
        let digits = smartcore::dataset::digits::load_dataset();
        let images =
            digits.data.chunks(PIXELS).map(|image| image.iter().map(|ink| ink / 16.0).collect());
        let mut samples: Vec<Sample> =
            images.zip(digits.target.iter().map(|&digit| digit as usize)).collect();
        fastrand::Rng::with_seed(2).shuffle(&mut samples);
        if comm.rank() == Rank(0) {
            println!("held-out loss after each epoch");
        }
        for ranks in (0..=comm.size().min(TRAINING / BATCH).ilog2()).map(|power| 1 << power) {
            let takes_part = comm.rank().index() < ranks;
            let team = comm.split(takes_part.into(), 0).await?;
            let mut group = Group::new(&team, "gradients").await?;
            for (name, with_adasum) in
                [("mean", false), ("Adasum", true)].into_iter().filter(|_| takes_part)
            {
                let losses = train(&mut group, &samples, with_adasum).await?;
                if comm.rank() == Rank(0) {
                    println!("{ranks:>3} ranks, {name:<6} {losses:.3?}");
                }
            }
        }
        Ok(())
    });
}
