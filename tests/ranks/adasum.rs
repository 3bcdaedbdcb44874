//! Adasum against the direct evaluation of its tree.

use fastrand::Rng;
use rankwire::adasum::Adasum;
use rankwire::collective::{Float, Group};
use rankwire::{Comm, Communicator, Rank, bf16, f16};

use crate::suite::{Outcome, cases};

cases![
    many_tensors_match_the_direct_tree,
    the_hierarchical_mode_takes_the_mean_of_each_node,
    orthogonal_inputs_add_up_and_equal_ones_stay,
    a_tensor_that_is_not_finite_spoils_only_itself,
    huge_values_give_finite_results,
];

pub trait Real: Float {
    const EPSILON: f64;
    fn from_f64(value: f64) -> Self;
    fn to_f64(self) -> f64;
}

macro_rules! real {
    ($($type:ty: $from:expr),*) => {$(
        impl Real for $type {
            const EPSILON: f64 = 1.0 / (1_u64 << (<$type>::MANTISSA_DIGITS - 1)) as f64;

            fn from_f64(value: f64) -> Self {
                $from(value)
            }

            fn to_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}
real!(f16: f16::from_f64, bf16: bf16::from_f64, f32: |x| x as f32, f64: |x| x);

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn pair(a: &[f64], b: &[f64]) -> Vec<f64> {
    let factor = |v| if dot(v, v) < 1.49e-154 { 1.0 } else { 1.0 - dot(a, b) / (2.0 * dot(v, v)) };
    let (p, q) = (factor(a), factor(b));
    a.iter().zip(b).map(|(a, b)| p * a + q * b).collect()
}

fn direct(mut vectors: Vec<Vec<f64>>) -> Vec<f64> {
    while vectors.len() > 1 {
        let extra = vectors.len() - (1 << vectors.len().ilog2());
        let rest = vectors.split_off(if extra > 0 { 2 * extra } else { vectors.len() });
        vectors = vectors.chunks(2).map(|two| pair(&two[0], &two[1])).chain(rest).collect();
    }
    vectors.remove(0)
}

/// Within 20 ε of the largest input's norm.
#[track_caller]
pub fn assert_close<T: Real>(found: &[T], expected: &[f64], inputs: &[Vec<f64>]) {
    let norm = inputs.iter().map(|input| dot(input, input).sqrt()).fold(0.0, f64::max);
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().map(|found| found.to_f64()).zip(expected) {
        assert!((found - expected).abs() <= 20.0 * T::EPSILON * norm, "{found} is not {expected}");
    }
}

/// Each rank's values of one tensor: exact in `T`, and neither parallel nor orthogonal.
fn inputs<T: Real>(size: usize, tensor: usize, len: usize) -> Vec<Vec<f64>> {
    let mut random = Rng::with_seed(tensor as u64);
    (0..size)
        .map(|_| (0..len).map(|_| T::from_f64(random.f64() - 0.3).to_f64()).collect())
        .collect()
}

async fn check<T: Real>(
    group: &mut Group,
    adasum: Adasum,
    lens: &[usize],
    model: impl Fn(Vec<Vec<f64>>) -> Vec<f64>,
) -> Outcome {
    let (rank, size) = (group.comm().rank().index(), group.comm().size());
    let all: Vec<_> =
        lens.iter().enumerate().map(|(tensor, &len)| inputs::<T>(size, tensor, len)).collect();
    let mut tensors: Vec<Vec<T>> =
        all.iter().map(|inputs| inputs[rank].iter().copied().map(T::from_f64).collect()).collect();
    let addresses = |tensors: &[Vec<T>]| {
        tensors.iter().map(|tensor| tensor.as_ptr().addr()).collect::<Vec<_>>()
    };
    let before = addresses(&tensors);
    adasum
        .reduce(group, tensors.iter_mut().enumerate().map(|(n, values)| (n.to_string(), values)))
        .await?;
    assert_eq!(addresses(&tensors), before);
    for (found, inputs) in tensors.iter().zip(all) {
        assert_close(found, &model(inputs.clone()), &inputs);
    }
    let bits: Vec<u8> = bytemuck::cast_slice(&tensors.concat()).to_vec();
    assert!(group.broadcast_bytes(Rank(0), bits.clone()).await?[..] == bits);
    Ok(())
}

async fn many_tensors_match_the_direct_tree(comm: Comm) -> Outcome {
    let group = &mut Group::new(&comm, "tree").await?;
    let short: Vec<_> = (0..=17).collect();
    for chunk_bytes in [64, 1000, 1 << 20] {
        let adasum = Adasum::new().chunk_bytes(chunk_bytes);
        check::<f64>(group, adasum, &short, direct).await?;
        check::<f32>(group, adasum, &[3, 6 * chunk_bytes.min(900), 40], direct).await?;
    }
    for len in short {
        check::<f32>(group, Adasum::new(), &[len], direct).await?;
    }
    if comm.size() < 6 {
        // Chunks that are long enough to be copied under MPI, and some of another length.
        check::<f64>(group, Adasum::new().chunk_bytes(20_000), &[27_500, 4400], direct).await?;
    }
    check::<f16>(group, Adasum::new(), &[5, 700], direct).await?;
    check::<bf16>(group, Adasum::new(), &[5, 700], direct).await?;
    check::<f32>(group, Adasum::new(), &[], direct).await?;
    let some = comm.split(u32::from(comm.rank().0.is_multiple_of(3)), 0).await?;
    check::<f64>(&mut Group::new(&some, "tree").await?, Adasum::new(), &[9, 300], direct).await
}

async fn the_hierarchical_mode_takes_the_mean_of_each_node(comm: Comm) -> Outcome {
    // In another order, a node's ranks are no longer neighbours.
    for comm in [comm.clone(), comm.split(0, comm.rank().0 as i32 % 2).await?] {
        let topology = comm.topology();
        let model = |inputs: Vec<Vec<f64>>| {
            let mean = |node| {
                let of_node =
                    Rank::all(comm.size()).filter(|&rank| topology.node_of(rank) == Some(node));
                let members: Vec<_> = of_node.map(|rank| &inputs[rank.index()]).collect();
                let column = |index: usize| members.iter().map(|member| member[index]).sum::<f64>();
                (0..inputs[0].len()).map(|index| column(index) / members.len() as f64).collect()
            };
            direct((0..topology.nodes()).map(mean).collect())
        };
        let adasum = Adasum::new().hierarchical(true).chunk_bytes(128);
        check::<f64>(&mut Group::new(&comm, "nodes").await?, adasum, &[1, 300, 5], model).await?;
    }
    Ok(())
}

async fn orthogonal_inputs_add_up_and_equal_ones_stay(comm: Comm) -> Outcome {
    let (mut group, size) = (Group::new(&comm, "laws").await?, comm.size());
    let whole: Vec<f32> = (0..5000).map(|index| index as f32 - 77.5).collect();
    let own = |(index, &value): (usize, &f32)| {
        if index % size == comm.rank().index() { value } else { 0.0 }
    };
    let (mut apart, mut equal, mut zero) =
        (whole.iter().enumerate().map(own).collect(), whole.clone(), vec![0.0; 9]);
    let mut tensors = [("apart", &mut apart), ("equal", &mut equal), ("zero", &mut zero)];
    tensors.rotate_left(comm.rank().index() % 3);
    Adasum::new().reduce(&mut group, tensors).await?;
    assert!(apart == whole && equal == whole && zero == [0.0; 9]);
    Ok(())
}

async fn a_tensor_that_is_not_finite_spoils_only_itself(comm: Comm) -> Outcome {
    let mut group = Group::new(&comm, "spoilt").await?;
    for (bad, culprit) in [(f32::INFINITY, 0), (f32::NAN, comm.size() - 1)] {
        let [mut before, mut spoilt, mut after] = [1.0, 0.0, 3.0].map(|value| vec![value; 20]);
        spoilt[7] = if comm.rank().index() == culprit { bad } else { 0.0 };
        Adasum::new()
            .reduce(
                &mut group,
                [("before", &mut before), ("spoilt", &mut spoilt), ("after", &mut after)],
            )
            .await?;
        assert!(before == [1.0; 20] && after == [3.0; 20] && !spoilt[7].is_finite());
        assert!(comm.size() == 1 || spoilt.iter().all(|value| value.is_nan()));
    }
    Ok(())
}

async fn huge_values_give_finite_results(comm: Comm) -> Outcome {
    let (mut group, rank) = (Group::new(&comm, "huge").await?, comm.rank().index());
    let inputs = inputs::<f64>(comm.size(), 0, 100);
    let scaled = |scale: f64| inputs[rank].iter().map(|value| value * scale).collect::<Vec<_>>();
    let (huge, tiny) = (2.0_f64.powi(1010), 2.0_f64.powi(-200));
    let [mut plain, mut large, mut mixed] =
        [1.0, huge, if rank == 0 { huge } else { tiny }].map(scaled);
    let tensors = [("plain", &mut plain), ("large", &mut large), ("mixed", &mut mixed)];
    Adasum::new().chunk_bytes(256).reduce(&mut group, tensors).await?;
    // Scaling all inputs by a power of two scales the result by the same.
    assert!(large.iter().map(|value| value / huge).eq(plain));
    let modest = |(rank, input): (usize, &Vec<f64>)| {
        input.iter().map(|value| value * if rank == 0 { 1.0 } else { 1e-30 }).collect()
    };
    let mixed: Vec<_> = mixed.iter().map(|value| value / huge).collect();
    assert_close(&mixed, &direct(inputs.iter().enumerate().map(modest).collect()), &inputs);

    let mut narrow = vec![f32::MAX; 50];
    Adasum::new().reduce(&mut group, [("narrow", &mut narrow)]).await?;
    assert_eq!(narrow, [f32::MAX; 50]);
    Ok(())
}
