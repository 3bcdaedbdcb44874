//! What a reduction does with two ranks' values.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use num_complex::{Complex32, Complex64};

use super::float::{elementwise, zip};
use super::tree::Step;

/// A way to combine values of `T`: [`Sum`], [`Mean`], [`Min`], [`Max`], or a function
/// `Fn(T, T) -> T`. The first four take arrays too, value by value.
///
/// A function must be associative and the same on every rank, which is not checked.
/// It need not commute: its first argument stands for lower ranks than its second.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce values of `{T}`",
    note = "`Mean` takes floats and complex numbers, and `Min` and `Max` integers and floats",
    note = "for a struct, give a closure"
)]
pub trait Reduction<T>: Apply<T> {}

#[diagnostic::do_not_recommend]
impl<T, R: Apply<T>> Reduction<T> for R {}

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot reduce values of `{T}`",
    note = "`Mean` takes floats and complex numbers, and `Min` and `Max` integers and floats",
    note = "for a struct, give a closure"
)]
pub trait Apply<T>: Sync {
    const NAME: &'static str;

    /// Gives both ranks of a step the same bits.
    fn apply(&self, own: &mut [T], other: &[T], step: &Step);
}

/// The sum of integers, floats or complex numbers. Integers wrap around, as in MPI.
#[derive(Clone, Copy, Debug)]
pub struct Sum;

/// The mean of floats or complex numbers. It is finite even where the sum would overflow.
#[derive(Clone, Copy, Debug)]
pub struct Mean;

/// The least of integers or floats. Any NaN gives NaN, and −0 is less than 0.
#[derive(Clone, Copy, Debug)]
pub struct Min;

/// The greatest of integers or floats. Any NaN gives NaN, and 0 is greater than −0.
#[derive(Clone, Copy, Debug)]
pub struct Max;

#[diagnostic::do_not_recommend]
impl<T: Pod, F: Fn(T, T) -> T + Sync> Apply<T> for F {
    const NAME: &'static str = "a function";

    fn apply(&self, own: &mut [T], other: &[T], step: &Step) {
        if step.first {
            elementwise(own, other, self);
        } else {
            elementwise(own, other, |own, other| self(other, own));
        }
    }
}

macro_rules! apply {
    ($reduction:ident for $($type:ty),* => $apply:expr) => {$(
        impl Apply<$type> for $reduction {
            const NAME: &'static str = stringify!($reduction);

            #[inline]
            fn apply(&self, own: &mut [$type], other: &[$type], step: &Step) {
                let apply: fn(&mut [$type], &[$type], &Step) = $apply;
                apply(own, other, step);
            }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        apply!(Sum for $type => |own, other, _| elementwise(own, other, <$type>::wrapping_add));
        apply!(Min for $type => |own, other, _| elementwise(own, other, Ord::min));
        apply!(Max for $type => |own, other, _| elementwise(own, other, Ord::max));
    )*};
}
integers!(i8, i16, i32, i64, i128, isize, u8, u16, u32, u64, u128, usize);

apply!(Sum for f16, bf16, f32, f64 => |own, other, _| zip(own, other, |a, b| a + b));
apply!(Min for f16, bf16, f32, f64 => |own, other, _| zip(own, other, least));
apply!(Max for f16, bf16, f32, f64 => |own, other, _| zip(own, other, |a, b| -least(-a, -b)));
apply!(Mean for f16, bf16, f32, f64 => |own, other, step| {
    let [own_share, other_share] = step.shares();
    // Shares such as a third are not exact, and equal values must stay as they are.
    zip(own, other, |a, b| if a == b { least(a, b) } else { own_share * a + other_share * b });
});

macro_rules! complex {
    ($($type:ty: $part:ty),*) => {$(
        apply!(Sum for $type => |own, other, step| Sum.apply(cast_slice_mut::<_, $part>(own), cast_slice(other), step));
        apply!(Mean for $type => |own, other, step| Mean.apply(cast_slice_mut::<_, $part>(own), cast_slice(other), step));
    )*};
}
complex!(Complex32: f32, Complex64: f64);

macro_rules! arrays {
    ($($reduction:ident),*) => {$(
        impl<T: Pod, const N: usize> Apply<[T; N]> for $reduction where Self: Apply<T> {
            const NAME: &'static str = stringify!($reduction);

            fn apply(&self, own: &mut [[T; N]], other: &[[T; N]], step: &Step) {
                self.apply(own.as_flattened_mut(), other.as_flattened(), step);
            }
        }
    )*};
}
arrays!(Sum, Mean, Min, Max);

#[inline(always)]
fn least(a: f64, b: f64) -> f64 {
    match (a < b, b < a, a == b) {
        (true, ..) => a,
        (_, true, _) => b,
        (.., true) => f64::from_bits(a.to_bits() | b.to_bits()),
        _ => f64::NAN,
    }
}
