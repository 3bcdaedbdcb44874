//! Arithmetic on slices of floats, with the same bits whichever vector instructions do it.
//!
//! Each result is worked out in f64 from its own two inputs, with no fused operation, and every NaN
//! is made the same one.

use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// `f16`, `bf16`, `f32` or `f64`.
pub trait Float: Widen {}

impl<T: Widen> Float for T {}

/// A float that is worked on in blocks of a type that CPUs know.
pub trait Widen: Pod + Send + Sync {
    type Wide: Native;
    /// The most values that the methods take.
    const BLOCK: usize;

    fn read<R>(block: &[Self], read: impl FnOnce(&[Self::Wide]) -> R) -> R;
    fn update(block: &mut [Self], update: impl FnOnce(&mut [Self::Wide]));
}

pub trait Native: Pod + Into<f64> {
    fn round(value: f64) -> Self;
}

macro_rules! native {
    ($($type:ty),*) => {$(
        impl Native for $type {
            #[inline(always)]
            fn round(value: f64) -> Self {
                let rounded = value as Self;
                if rounded.is_nan() { Self::NAN } else { rounded }
            }
        }

        impl Widen for $type {
            type Wide = Self;
            const BLOCK: usize = usize::MAX;

            #[inline(always)]
            fn read<R>(block: &[Self], read: impl FnOnce(&[Self]) -> R) -> R {
                read(block)
            }

            #[inline(always)]
            fn update(block: &mut [Self], update: impl FnOnce(&mut [Self])) {
                update(block);
            }
        }
    )*};
}
native!(f32, f64);

macro_rules! narrow {
    ($($type:ty),*) => {$(
        impl Widen for $type {
            type Wide = f32;
            const BLOCK: usize = 512;

            fn read<R>(block: &[Self], read: impl FnOnce(&[f32]) -> R) -> R {
                let wide = &mut [0.0; Self::BLOCK][..block.len()];
                block.convert_to_f32_slice(wide);
                read(wide)
            }

            fn update(block: &mut [Self], update: impl FnOnce(&mut [f32])) {
                let wide = &mut [0.0; Self::BLOCK][..block.len()];
                block.convert_to_f32_slice(wide);
                update(wide);
                block.convert_from_f32_slice(wide);
            }
        }
    )*};
}
narrow!(f16, bf16);

/// Replaces each of `own` by `combine` of it and its like in `other`.
#[inline]
pub(crate) fn zip<T: Float>(own: &mut [T], other: &[T], combine: impl Fn(f64, f64) -> f64 + Copy) {
    for (own, other) in own.chunks_mut(T::BLOCK).zip(other.chunks(T::BLOCK)) {
        let combine =
            move |own: T::Wide, other: T::Wide| Native::round(combine(own.into(), other.into()));
        T::read(other, |other| T::update(own, |own| elementwise(own, other, combine)));
    }
}

/// The same for any type.
#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl+avx512bw", "x86_64+avx2"))]
pub(super) fn elementwise<T: Copy, F: Fn(T, T) -> T>(own: &mut [T], other: &[T], combine: F) {
    for (own, &other) in own.iter_mut().zip(other) {
        *own = combine(*own, other);
    }
}
