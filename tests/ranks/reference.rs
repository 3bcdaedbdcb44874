//! Results recorded from Horovod and LAMMPS, in `tests/data` or in `REFERENCE_DIR`.

use std::f64::consts::PI;
use std::path::PathBuf;

use libtest_mimic::{Failed, Trial};
use rankwire::adasum::Adasum;
use rankwire::border::{Border, Bricks};
use rankwire::collective::Group;
use rankwire::{Comm, Communicator, Config, f16};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::adasum::{Real, assert_close};
use crate::suite::{Outcome, jitter, simulate};

pub fn trials() -> Vec<Trial> {
    vec![
        Trial::test("reference::adasum_matches_horovod", || {
            each_file("adasum", |file: &Horovod| file.ranks, horovod)
        }),
        Trial::test("reference::border_matches_lammps", || {
            each_file("border", |file: &Lammps| file.ranks.len(), lammps)
        }),
    ]
}

fn each_file<F: DeserializeOwned>(
    folder: &str,
    ranks: fn(&F) -> usize,
    check: impl AsyncFn(Comm, &F) -> Outcome,
) -> Result<(), Failed> {
    let root = std::env::var_os("REFERENCE_DIR")
        .unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data").into());
    let entries =
        std::fs::read_dir(PathBuf::from(root).join(folder))?.collect::<Result<Vec<_>, _>>()?;
    assert!(!entries.is_empty());
    for path in entries.iter().map(|entry| entry.path()) {
        let file: F = serde_json::from_slice(&std::fs::read(&path)?)?;
        let results =
            simulate(ranks(&file), &Config::default(), jitter(0), |comm| check(comm, &file));
        results
            .into_iter()
            .collect::<Outcome>()
            .map_err(|error| format!("{}: {error}", path.display()))?;
    }
    Ok(())
}

#[derive(Deserialize)]
struct Horovod {
    ranks: usize,
    cases: Vec<Gradients>,
}

#[derive(Deserialize)]
struct Gradients {
    dtype: String,
    inputs: Vec<Vec<f64>>,
    expected: Vec<f64>,
}

async fn horovod(comm: Comm, file: &Horovod) -> Outcome {
    async fn check<T: Real>(group: &mut Group, adasum: Adasum, case: &Gradients) -> Outcome {
        let mut values =
            case.inputs[group.comm().rank().index()].iter().copied().map(T::from_f64).collect();
        adasum.reduce(group, [("gradient", &mut values)]).await?;
        assert_close(&values, &case.expected, &case.inputs);
        Ok(())
    }
    let mut group = Group::new(&comm, "horovod").await?;
    for (case, adasum) in file
        .cases
        .iter()
        .flat_map(|case| [(case, Adasum::new()), (case, Adasum::new().chunk_bytes(64))])
    {
        match &case.dtype[..] {
            "f16" => check::<f16>(&mut group, adasum, case).await?,
            "f32" => check::<f32>(&mut group, adasum, case).await?,
            "f64" => check::<f64>(&mut group, adasum, case).await?,
            other => return Err(format!("no type {other}").into()),
        }
    }
    Ok(())
}

#[derive(Deserialize)]
struct Lammps {
    r#box: [f64; 3],
    periodic: [bool; 3],
    grid: [usize; 3],
    cutoff: f64,
    ranks: Vec<Atoms>,
}

/// An atom is its id and its position.
#[derive(Deserialize)]
struct Atoms {
    local: Vec<[f64; 4]>,
    ghosts: Vec<[f64; 4]>,
    forces: Vec<[f64; 3]>,
}

async fn lammps(comm: Comm, file: &Lammps) -> Outcome {
    let Atoms { local, ghosts, forces: expected } = &file.ranks[comm.rank().index()];
    let close = |a: &[f64], b: &[f64]| {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-12)
    };
    let (mut ids, mut positions): (Vec<_>, Vec<_>) =
        local.iter().map(|&[id, x, y, z]| (id, [x, y, z])).unzip();
    let bricks = Bricks::new(file.r#box, file.periodic, file.grid, file.cutoff)?;
    let swaps = bricks.swaps(&mut Group::new(&comm, "bricks").await?, &positions).await?;
    let mut border = Border::new(&comm, "atoms", &swaps).await?;
    ids.resize(border.rows(), 0.0);
    positions.resize(border.rows(), [0.0; 3]);
    border.forward(&mut ids, 1).await?;
    border.forward_positions(&mut positions).await?;
    let found: Vec<_> = ids.iter().zip(&positions).map(|(&id, &[x, y, z])| [id, x, y, z]).collect();
    assert!(close(found[local.len()..].as_flattened(), ghosts.as_flattened()));

    // Each pair counts once, where its lower id is local. An atom's own images pull evenly.
    let mut forces = vec![[0.0; 3]; border.rows()];
    for (i, j) in (0..local.len()).flat_map(|i| (0..ids.len()).map(move |j| (i, j))) {
        let apart = [0, 1, 2].map(|axis| positions[i][axis] - positions[j][axis]);
        let distance = apart.iter().map(|x| x * x).sum::<f64>().sqrt();
        if ids[i] < ids[j] && distance < file.cutoff {
            let push = PI / file.cutoff * (PI * distance / file.cutoff).sin() / distance;
            for (axis, apart) in apart.into_iter().enumerate() {
                forces[i][axis] += push * apart;
                forces[j][axis] -= push * apart;
            }
        }
    }
    border.reverse(forces.as_flattened_mut(), 3).await?;
    assert!(close(forces[..local.len()].as_flattened(), expected.as_flattened()));
    Ok(())
}
