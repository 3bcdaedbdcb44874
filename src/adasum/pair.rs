//! The arithmetic of one pair of vectors.

use bytemuck::{Pod, Zeroable};

use crate::collective::{Float, Widen, zip};
use crate::memory::prefetch;

/// Sums are kept apart in this many lanes, whatever the CPU's vectors hold, which fixes their order.
const LANES: usize = 16;

/// A vector whose squared norm is below this, √(smallest normal f64), keeps a coefficient of 1.
const NEGLIGIBLE: f64 = power_of_two(-511);

/// From this squared norm on, a sum may have overflowed.
const HUGE: f64 = power_of_two(1000);

/// What a huge vector is scaled by. The squares of the largest f64 then add up without overflow.
const SHRINK: f64 = power_of_two(-600);

const fn power_of_two(exponent: i64) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The dot product of this rank's vector and the other, and their squared norms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Products {
    dot: f64,
    squares: [f64; 2],
}

impl std::ops::AddAssign for Products {
    fn add_assign(&mut self, more: Self) {
        self.dot += more.dot;
        self.squares = [0, 1].map(|side| self.squares[side] + more.squares[side]);
    }
}

/// What this rank's vector and the other are multiplied by before their products are taken.
pub(super) type Scales = [f64; 2];
pub(super) const UNSCALED: Scales = [1.0; 2];

impl Products {
    pub fn of<T: Float>(own: &[T], other: &[T], scales: Scales) -> Self {
        let mut sum = Self::default();
        for (own, other) in own.chunks(T::BLOCK).zip(other.chunks(T::BLOCK)) {
            sum += T::read(own, |own| {
                T::read(other, |other| match scales {
                    UNSCALED => products(own, other, |a, b| [a, b]),
                    _ => products(own, other, |a, b| [a * scales[0], b * scales[1]]),
                })
            });
        }
        sum
    }

    /// As the other rank sees them.
    pub fn mirrored(self) -> Self {
        Self { squares: [self.squares[1], self.squares[0]], ..self }
    }

    /// The scales with which these can be taken safely.
    pub fn safe_scales(&self) -> Scales {
        self.squares.map(|square| if square >= HUGE { SHRINK } else { 1.0 })
    }

    /// `self` was taken with `scales`.
    pub fn blend(&self, scales: Scales) -> Blend {
        let side = |side: usize| {
            if self.squares[side] < NEGLIGIBLE {
                return (1.0, 1.0);
            }
            let (ratio, unscale) =
                (self.dot / self.squares[side] / 2.0, scales[side] / scales[1 - side]);
            // A tiny vector's coefficient against a huge one can overflow, though its share cannot.
            match 1.0 - ratio * unscale {
                factor if factor.is_infinite() => (-ratio, unscale),
                factor => (factor, 1.0),
            }
        };
        let (own, other) = (side(0), side(1));
        Blend { factors: [own.0, other.0], boosts: [own.1, other.1] }
    }
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn products<W: Pod + Into<f64>, S: Fn(f64, f64) -> [f64; 2]>(
    own: &[W],
    other: &[W],
    scale: S,
) -> Products {
    let (mut dots, mut owns, mut others) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
    let ((own, own_rest), (other, other_rest)) =
        (own.as_chunks::<LANES>(), other.as_chunks::<LANES>());
    for (own, other) in own.iter().zip(other) {
        // So much arithmetic lies between the loads that the CPU would not look far enough ahead.
        prefetch(own, 4096);
        prefetch(other, 4096);
        for lane in 0..LANES {
            let [a, b] = scale(own[lane].into(), other[lane].into());
            dots[lane] += a * b;
            owns[lane] += a * a;
            others[lane] += b * b;
        }
    }
    let total = |lanes: [f64; LANES]| lanes.into_iter().sum();
    let mut sum = Products { dot: total(dots), squares: [total(owns), total(others)] };
    for (&own, &other) in own_rest.iter().zip(other_rest) {
        let [a, b] = scale(own.into(), other.into());
        sum += Products { dot: a * b, squares: [a * a, b * b] };
    }
    sum
}

/// How much of this rank's vector and of the other goes into the result.
#[derive(Clone, Copy)]
pub(super) struct Blend {
    factors: [f64; 2],
    /// What each is multiplied by first.
    boosts: Scales,
}

impl Blend {
    pub fn plain(factors: [f64; 2]) -> Self {
        Self { factors, boosts: UNSCALED }
    }

    pub fn apply<T: Widen>(&self, own: &mut [T], other: &[T]) {
        let Self { factors: [p, q], boosts } = *self;
        if boosts == UNSCALED {
            zip(own, other, |a, b| p * a + q * b);
        } else {
            zip(own, other, |a, b| p * (boosts[0] * a) + q * (boosts[1] * b));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn the_kernel_for_this_cpu_gives_the_bits_of_scalar_code() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in [0, 1, 15, 16, 17, 100, 4099] {
            let [a, b] = [(); 2].map(|()| (0..len).map(|_| random.f64() - 0.5).collect::<Vec<_>>());
            let scalar = |a: &[f64], b: &[f64]| {
                let whole = len / LANES * LANES;
                let add = |sum: f64, index: usize| black_box(sum + black_box(a[index] * b[index]));
                let lanes = (0..LANES).map(|lane| (lane..whole).step_by(LANES).fold(0.0, add));
                (whole..len).fold(lanes.sum(), add)
            };
            let found = Products::of(&a, &b, UNSCALED);
            assert_eq!(
                found,
                Products { dot: scalar(&a, &b), squares: [scalar(&a, &a), scalar(&b, &b)] }
            );

            let mut blended = a.clone();
            Blend::plain([0.3, 0.9]).apply(&mut blended, &b);
            let expected = a.iter().zip(&b).map(|(a, b)| black_box(0.3 * a) + black_box(0.9 * b));
            assert!(expected.eq(blended));
        }
    }
}
