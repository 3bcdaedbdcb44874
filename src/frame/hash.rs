//! The hash of a key, which depends on its value and never on its encoding.
//!
//! This is a stored format: `docs/partitioning.md` specifies it, and golden values pin it.

use std::fmt::Display;
use std::ops::Range;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, OffsetSizeTrait, UnionArray, downcast_integer,
    downcast_run_array,
};
use arrow_buffer::{ArrowNativeType, i256};
use arrow_schema::{DataType, IntervalUnit, TimeUnit};

use super::murmur3::Murmur3;
use crate::error::Result;

const NULL: u32 = 0;

/// One hash for each of `rows` rows of the key columns.
pub(super) fn hash_keys(keys: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
    if let [key] = keys { hash_column(key) } else { hash_tuples(keys, rows) }
}

fn hash_tuples(columns: &[ArrayRef], rows: usize) -> Result<Vec<u32>> {
    let mut states = vec![Murmur3::new(0); rows];
    for column in columns {
        states
            .iter_mut()
            .zip(hash_column(column)?)
            .for_each(|(state, hash)| *state = state.word(hash));
    }
    Ok(states.into_iter().map(Murmur3::finish).collect())
}

pub(crate) fn hash_column(array: &dyn Array) -> Result<Vec<u32>> {
    macro_rules! integers {
        ($type:ty) => {
            each::<$type>(array, |value| whole(value.into()))
        };
    }
    let data_type = array.data_type();
    let mut hashes = downcast_integer! {
        data_type => (integers),
        DataType::Null => vec![NULL; array.len()],
        DataType::Boolean => array.as_boolean().values().iter().map(|value| long(value.into())).collect(),
        DataType::Float16 => each::<Float16Type>(array, |value| float(value.into())),
        DataType::Float32 => each::<Float32Type>(array, |value| float(value.into())),
        DataType::Float64 => each::<Float64Type>(array, float),
        DataType::Decimal32(_, scale) => each::<Decimal32Type>(array, |value| decimal(value.into(), *scale)),
        DataType::Decimal64(_, scale) => each::<Decimal64Type>(array, |value| decimal(value.into(), *scale)),
        DataType::Decimal128(_, scale) => each::<Decimal128Type>(array, |value| decimal(value, *scale)),
        DataType::Decimal256(_, scale) => each::<Decimal256Type>(array, |value| wide_decimal(value, *scale)),
        DataType::Date32 => integers!(Date32Type),
        DataType::Date64 => each::<Date64Type>(array, |value| long(value.div_euclid(86_400_000))),
        DataType::Time32(unit) => times::<i32>(array, *unit),
        DataType::Time64(unit) | DataType::Timestamp(unit, _) | DataType::Duration(unit) => times::<i64>(array, *unit),
        DataType::Interval(IntervalUnit::YearMonth) => each::<IntervalYearMonthType>(array, |months| interval(months, 0, 0)),
        DataType::Interval(IntervalUnit::DayTime) => {
            each::<IntervalDayTimeType>(array, |value| interval(0, value.days, i64::from(value.milliseconds) * 1_000_000))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each::<IntervalMonthDayNanoType>(array, |value| interval(value.months, value.days, value.nanoseconds))
        }
        DataType::Utf8 => strings(array.as_string::<i32>()),
        DataType::LargeUtf8 => strings(array.as_string::<i64>()),
        DataType::Utf8View => strings(array.as_string_view()),
        DataType::Binary => strings(array.as_binary::<i32>()),
        DataType::LargeBinary => strings(array.as_binary::<i64>()),
        DataType::BinaryView => strings(array.as_binary_view()),
        DataType::FixedSizeBinary(_) => strings(array.as_fixed_size_binary()),
        DataType::Struct(_) => hash_tuples(array.as_struct().columns(), array.len())?,
        DataType::List(_) => lists(array.as_list::<i32>().values(), between(array.as_list::<i32>().offsets()), in_order)?,
        DataType::LargeList(_) => lists(array.as_list::<i64>().values(), between(array.as_list::<i64>().offsets()), in_order)?,
        DataType::ListView(_) => list_views::<i32>(array)?,
        DataType::LargeListView(_) => list_views::<i64>(array)?,
        DataType::FixedSizeList(_, size) => {
            let size = *size as usize;
            lists(array.as_fixed_size_list().values(), (0..array.len()).map(|row| row * size..(row + 1) * size), in_order)?
        }
        DataType::Map(..) => lists(array.as_map().entries(), between(array.as_map().offsets()), in_any_order)?,
        DataType::Dictionary(..) => dictionary(array)?,
        DataType::RunEndEncoded(..) => downcast_run_array! {
            array => {
                let (values, first) = (hash_column(&array.values_slice())?, array.get_start_physical_index());
                (0..array.len()).map(|row| values[array.get_physical_index(row) - first]).collect()
            },
            _ => unreachable!("run ends are integers"),
        },
        DataType::Union(..) => union(array.as_union())?,
    };
    if let Some(nulls) = array.nulls().filter(|nulls| nulls.null_count() > 0) {
        (!nulls.inner()).set_indices().for_each(|row| hashes[row] = NULL);
    }
    Ok(hashes)
}

fn each<T: ArrowPrimitiveType>(array: &dyn Array, hash: impl Fn(T::Native) -> u32) -> Vec<u32> {
    map(array.as_primitive::<T>().values(), hash)
}

#[multiversion::multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn map<T: Copy, F: Fn(T) -> u32>(values: &[T], hash: F) -> Vec<u32> {
    let mut hashes = vec![0; values.len()];
    for (slot, &value) in hashes.iter_mut().zip(values) {
        *slot = hash(value);
    }
    hashes
}

#[inline(always)]
fn long(value: i64) -> u32 {
    Murmur3::new(0).long(value as u64).finish()
}

#[inline(always)]
fn whole(value: i128) -> u32 {
    i64::try_from(value).map_or_else(|_| digits(value), long)
}

/// A whole number outside 64 bits, by its decimal digits.
#[cold]
fn digits(value: impl Display) -> u32 {
    Murmur3::new(0).finish_with(value.to_string().as_bytes())
}

fn float(value: f64) -> u32 {
    const LIMIT: f64 = (1_u64 << 63) as f64;
    if (-LIMIT..LIMIT).contains(&value) {
        let integer = value as i64;
        long(if integer as f64 == value { integer } else { value.to_bits() as i64 })
    } else if value.is_finite() {
        digits(format_args!("{value:.0}"))
    } else {
        long(if value.is_nan() { 0x7ff8 << 48 } else { value.to_bits() as i64 })
    }
}

fn decimal(unscaled: i128, mut scale: i8) -> u32 {
    // Division of 64 bits by a constant is a multiplication, and nearly every value fits.
    let (Ok(mut small), 0..) = (i64::try_from(unscaled), scale) else {
        return wide_decimal(i256::from_i128(unscaled), scale);
    };
    while scale > 0 && small % 10 == 0 {
        (small, scale) = (small / 10, scale - 1);
    }
    with_scale(long(small), scale)
}

fn wide_decimal(mut unscaled: i256, mut scale: i8) -> u32 {
    let ten = i256::from_i128(10);
    while scale > 0 && unscaled % ten == i256::ZERO {
        (unscaled, scale) = (unscaled / ten, scale - 1);
    }
    if scale < 0 && unscaled != i256::ZERO {
        let text = format!("{unscaled}{}", "0".repeat(scale.unsigned_abs().into()));
        return text.parse().map_or_else(|_| digits(text), long);
    }
    with_scale(unscaled.to_i128().map_or_else(|| digits(unscaled), whole), scale)
}

fn with_scale(unscaled: u32, scale: i8) -> u32 {
    if scale > 0 { in_order(&[unscaled, long(scale.into())]) } else { unscaled }
}

/// Any column of times whose values are `T`s, by their microseconds.
fn times<T: ArrowNativeType + Into<i64>>(array: &dyn Array, unit: TimeUnit) -> Vec<u32> {
    let data = array.to_data();
    let values = &data.buffer::<T>(0)[..array.len()];
    let scaled = |factor: i128| map(values, |value| whole(i128::from(value.into()) * factor));
    match unit {
        TimeUnit::Second => scaled(1_000_000),
        TimeUnit::Millisecond => scaled(1000),
        TimeUnit::Microsecond => map(values, |value| long(value.into())),
        TimeUnit::Nanosecond => map(values, |value| long(value.into().div_euclid(1000))),
    }
}

fn interval(months: i32, days: i32, nanoseconds: i64) -> u32 {
    in_order(&[months.into(), days.into(), nanoseconds].map(long))
}

fn strings<'a, T: AsRef<[u8]> + ?Sized + 'a>(
    values: impl IntoIterator<Item = Option<&'a T>>,
) -> Vec<u32> {
    let hash = |value: &T| Murmur3::new(0).finish_with(value.as_ref());
    values.into_iter().map(|value| value.map_or(NULL, hash)).collect()
}

fn in_order(hashes: &[u32]) -> u32 {
    hashes.iter().fold(Murmur3::new(0), |state, &hash| state.word(hash)).finish()
}

fn in_any_order(hashes: &[u32]) -> u32 {
    let mut hashes = hashes.to_vec();
    hashes.sort_unstable();
    in_order(&hashes)
}

fn between<O: OffsetSizeTrait>(offsets: &[O]) -> impl Iterator<Item = Range<usize>> + Clone {
    offsets.windows(2).map(|pair| pair[0].as_usize()..pair[1].as_usize())
}

fn list_views<O: OffsetSizeTrait>(array: &dyn Array) -> Result<Vec<u32>> {
    let views = array.as_list_view::<O>();
    let ranges = views.offsets().iter().zip(views.sizes());
    lists(
        views.values(),
        ranges.map(|(start, len)| start.as_usize()..start.as_usize() + len.as_usize()),
        in_order,
    )
}

/// Hashes only the elements that the rows span, since a slice keeps all of its parent's.
fn lists(
    elements: &dyn Array,
    rows: impl Iterator<Item = Range<usize>> + Clone,
    combine: fn(&[u32]) -> u32,
) -> Result<Vec<u32>> {
    let span =
        rows.clone().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
    let hashes = hash_column(&elements.slice(span.start, span.len()))?;
    Ok(rows.map(|row| combine(&hashes[row.start - span.start..row.end - span.start])).collect())
}

fn dictionary(array: &dyn Array) -> Result<Vec<u32>> {
    let dictionary = array.as_any_dictionary();
    if dictionary.values().is_empty() {
        return Ok(vec![NULL; array.len()]);
    }
    let keys = dictionary.normalized_keys();
    if dictionary.values().len() > array.len() {
        let keys =
            arrow_array::UInt64Array::from_iter_values(keys.into_iter().map(|key| key as u64));
        return hash_column(&arrow_select::take::take(dictionary.values(), &keys, None)?);
    }
    let values = hash_column(dictionary.values())?;
    Ok(keys.into_iter().map(|key| values[key]).collect())
}

fn union(array: &UnionArray) -> Result<Vec<u32>> {
    let mut hashes = vec![NULL; array.len()];
    for (id, _) in array.fields().iter() {
        let rows = (0..array.len()).filter(|&row| array.type_id(row) == id);
        let values = rows.clone().map(|row| array.value_offset(row)..array.value_offset(row) + 1);
        rows.zip(lists(array.child(id), values, |one| one[0])?)
            .for_each(|(row, hash)| hashes[row] = hash);
    }
    Ok(hashes)
}
