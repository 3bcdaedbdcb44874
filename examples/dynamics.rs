//! Molecular dynamics of a Lennard-Jones fluid in a periodic box. It prints the energy, which is
//! conserved, and is the same on any number of ranks up to rounding.
//!
//! ```sh
//! cargo build --release --example dynamics && mpiexec -n 8 target/release/examples/dynamics
//! ```

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};
use rankwire::border::{Border, Bricks, Swaps};
use rankwire::collective::{Group, Sum};
use rankwire::{Communicator, Rank, Result};

const SIDE: usize = 6;
const SPACING: f64 = 1.12;
const CUTOFF: f64 = 2.0;
/// Ghosts and pairs reach this much further, so that they hold while atoms move by half of it.
const SKIN: f64 = 0.4;
const TIME_STEP: f64 = 0.002;
const STEPS_PER_PLAN: usize = 10;
const PLANS: usize = 20;

type Vector = [f64; 3];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Atom {
    position: Vector,
    velocity: Vector,
}

fn square(vector: Vector) -> f64 {
    vector.iter().map(|x| x * x).sum()
}

fn apart(positions: &[Vector], (i, j): (usize, usize)) -> Vector {
    from_fn(|axis| positions[i][axis] - positions[j][axis])
}

/// The pair energy and force, both shifted to vanish at the cutoff.
fn lennard_jones(distance: f64) -> (f64, f64) {
    let plain =
        |r: f64| (4.0 * (r.powi(-12) - r.powi(-6)), 24.0 * (2.0 * r.powi(-13) - r.powi(-7)));
    let ((energy, force), (last_energy, last_force)) = (plain(distance), plain(CUTOFF));
    (energy - last_energy + (distance - CUTOFF) * last_force, force - last_force)
}

/// Sends each atom to the rank whose brick it has moved into.
async fn migrate(group: &mut Group, bricks: &Bricks, mut atoms: Vec<Atom>) -> Result<Vec<Atom>> {
    let (mut counts, mut arrived) = (vec![0; group.comm().size()], Vec::new());
    for atom in &mut atoms {
        atom.position = bricks.wrap(atom.position);
        counts[bricks.owner(atom.position).index()] += 1;
    }
    atoms.sort_by_key(|atom| bricks.owner(atom.position));
    group.alltoallv(&mut atoms, &counts, &mut arrived).await?;
    Ok(arrived)
}

/// Each pair that may come within the cutoff, on just one rank: where its lower atom is local.
fn pairs(positions: &[Vector], local: usize) -> Vec<(usize, usize)> {
    let all = (0..local).flat_map(|i| (i + 1..positions.len()).map(move |j| (i, j)));
    let is_ours = |(i, j): (usize, usize)| {
        j < local || apart(positions, (i, j)).iter().find(|x| x.abs() > 1e-9) < Some(&0.0)
    };
    all.filter(|&pair| square(apart(positions, pair)) < (CUTOFF + SKIN).powi(2) && is_ours(pair))
        .collect()
}

/// The forces on the local atoms, and this rank's share of the potential energy.
async fn forces(
    border: &mut Border,
    positions: &[Vector],
    pairs: &[(usize, usize)],
) -> Result<(Vec<Vector>, f64)> {
    let (mut forces, mut potential) = (vec![[0.0; 3]; positions.len()], 0.0);
    for &(i, j) in pairs {
        let apart = apart(positions, (i, j));
        let distance = square(apart).sqrt();
        if distance < CUTOFF {
            let (energy, force) = lennard_jones(distance);
            potential += energy;
            forces[i] = from_fn(|axis| forces[i][axis] + force * apart[axis] / distance);
            forces[j] = from_fn(|axis| forces[j][axis] - force * apart[axis] / distance);
        }
    }
    border.reverse(forces.as_flattened_mut(), 3).await?;
    Ok((forces, potential))
}

/// Some steps of velocity Verlet on one plan. Gives the potential and the kinetic energy.
async fn advance(
    group: &mut Group,
    bricks: &Bricks,
    border: &mut Border,
    atoms: &mut [Atom],
) -> Result<Vec<f64>> {
    let mut positions: Vec<_> = atoms.iter().map(|atom| atom.position).collect();
    border.replan(&bricks.swaps(group, &positions).await?).await?;
    positions.resize(border.rows(), [0.0; 3]);
    border.forward_positions(&mut positions).await?;
    let pairs = pairs(&positions, atoms.len());
    let kick = |atoms: &mut [Atom], forces: &[Vector]| {
        for (Atom { velocity, .. }, force) in atoms.iter_mut().zip(forces) {
            *velocity = from_fn(|axis| velocity[axis] + force[axis] * TIME_STEP / 2.0);
        }
    };
    let (mut pulls, mut potential) = forces(border, &positions, &pairs).await?;
    for _ in 0..STEPS_PER_PLAN {
        kick(atoms, &pulls);
        for (atom, position) in atoms.iter_mut().zip(&mut positions) {
            atom.position = from_fn(|axis| atom.position[axis] + atom.velocity[axis] * TIME_STEP);
            *position = atom.position;
        }
        border.forward_positions(&mut positions).await?;
        (pulls, potential) = forces(border, &positions, &pairs).await?;
        kick(atoms, &pulls);
    }
    let mut energies = vec![potential, atoms.iter().map(|atom| square(atom.velocity) / 2.0).sum()];
    group.allreduce(&mut energies, Sum).await?;
    Ok(energies)
}

fn main() {
    rankwire::run(|comm| async move {
        let lengths = [SIDE as f64 * SPACING; 3];
        let bricks = Bricks::new(
            lengths,
            [true; 3],
            Bricks::best_grid(lengths, comm.size()),
            CUTOFF + SKIN,
        )?;
        let mut random = fastrand::Rng::with_seed(1);
        let lattice = (0..SIDE.pow(3)).map(|site| Atom {
            position: from_fn(|axis| (site / SIDE.pow(axis as u32) % SIDE) as f64 * SPACING),
            velocity: from_fn(|_| 4.0 * (random.f64() - 0.5)),
        });
        let mut atoms: Vec<_> = lattice.filter(|_| comm.rank() == Rank(0)).collect();

        let (mut group, mut totals) = (Group::new(&comm, "dynamics").await?, Vec::new());
        let mut border = Border::new(&comm, "atoms", &Swaps::default()).await?;
        for plan in 1..=PLANS {
            atoms = migrate(&mut group, &bricks, atoms).await?;
            let [potential, kinetic] =
                advance(&mut group, &bricks, &mut border, &mut atoms).await?[..]
            else {
                unreachable!()
            };
            totals.push(potential + kinetic);
            if comm.rank() == Rank(0) && plan % 5 == 0 {
                println!(
                    "step {:>3}: potential {potential:.7}, kinetic {kinetic:.7}",
                    plan * STEPS_PER_PLAN
                );
            }
        }
        let drift = totals.iter().map(|total| (total / totals[0] - 1.0).abs()).fold(0.0, f64::max);
        if drift > 1e-3 {
            return Err(format!("the energy has drifted by {drift:.1e} of itself").into());
        }
        if comm.rank() == Rank(0) {
            println!("energy is conserved to {drift:.1e} of itself");
        }
        Ok(())
    });
}
