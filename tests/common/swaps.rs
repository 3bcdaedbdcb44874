//! Random border plans, and a plain loop over their swaps.

use fastrand::Rng;
use rankwire::Rank;
use rankwire::border::{Swap, Swaps};

/// Every rank's swaps: with any ranks, with itself, of ghosts, of one row twice, and of nothing.
pub fn random_swaps(seed: u64, size: usize) -> Vec<Swaps> {
    let mut random = Rng::with_seed(seed);
    let local = |_| Swaps { local: random.usize(..4) * random.usize(..20), ..Swaps::default() };
    let mut all: Vec<_> = (0..size).map(local).collect();
    for _ in 0..seed % 7 {
        let mut order: Vec<_> = Rank::all(size).collect();
        random.shuffle(&mut order);
        for (swaps, &to) in all.iter_mut().zip(&order) {
            let rows = swaps.local + swaps.ghosts;
            let send = (0..random.usize(..=rows)).map(|_| random.usize(..rows)).collect();
            swaps.swaps.push(Swap::new(send, to, Rank(0), 0));
        }
        for (from, to) in Rank::all(size).zip(order) {
            let count = all[from.index()].swaps.last().unwrap().send.len();
            let swap = all[to.index()].swaps.last_mut().unwrap();
            (swap.from, swap.receive) = (from, count);
            all[to.index()].ghosts += count;
        }
    }
    all
}

/// Whole numbers, so that sums are exact in any order.
pub fn table(seed: usize, values: usize) -> Vec<f64> {
    let mut random = Rng::with_seed(seed as u64);
    (0..values).map(|_| random.i8(..).into()).collect()
}

pub fn forward_by_swaps(all: &[Swaps], width: usize) -> Vec<Vec<f64>> {
    let mut rows: Vec<_> =
        all.iter().enumerate().map(|(rank, swaps)| table(rank, swaps.local * width)).collect();
    for number in 0..all[0].swaps.len() {
        for (from, swap) in all.iter().map(|swaps| &swaps.swaps[number]).enumerate() {
            let sent: Vec<_> = swap
                .send
                .iter()
                .flat_map(|row| &rows[from][row * width..][..width])
                .copied()
                .collect();
            rows[swap.to.index()].extend(sent);
        }
    }
    rows
}

pub fn reverse_by_swaps(all: &[Swaps], width: usize) -> Vec<Vec<f64>> {
    let mut rows: Vec<_> = all
        .iter()
        .enumerate()
        .map(|(rank, swaps)| table(!rank, (swaps.local + swaps.ghosts) * width))
        .collect();
    for number in (0..all[0].swaps.len()).rev() {
        for (from, swap) in all.iter().map(|swaps| &swaps.swaps[number]).enumerate() {
            let kept =
                all[swap.to.index()].swaps[..number].iter().map(|swap| swap.receive).sum::<usize>();
            let ghosts =
                rows[swap.to.index()].split_off((all[swap.to.index()].local + kept) * width);
            for (row, ghost) in swap.send.iter().zip(ghosts.chunks(width)) {
                rows[from][row * width..]
                    .iter_mut()
                    .zip(ghost)
                    .for_each(|(sum, more)| *sum += more);
            }
        }
    }
    rows
}
