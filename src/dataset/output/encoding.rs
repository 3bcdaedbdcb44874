//! Which Parquet encoding suits a column of one row group, judged from a sample of its values.
//!
//! A dictionary is the slowest to build where it saves the least, so it is not built on trial.

use arrow_array::{Array, ArrayRef, make_array};
use arrow_data::ArrayData;
use arrow_schema::DataType;

use parquet::file::properties::DEFAULT_DICTIONARY_PAGE_SIZE_LIMIT;

use crate::error::Result;
use crate::frame::types::child_fields;
use crate::frame::{array_size, hash_column};

/// A dictionary of fewer values is always kept: it is quick to build, and readers filter by it.
const FEW_VALUES: usize = 256;

/// Deltas may take this many more bits per value than a dictionary, since they are far quicker.
const DELTA_ALLOWANCE: f64 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Encoding {
    Dictionary,
    Plain,
    /// `DELTA_BINARY_PACKED`, for integers.
    Delta,
}

/// The values of each leaf of a column, in Parquet's order.
pub(super) fn leaves(arrays: Vec<ArrayRef>) -> Vec<Vec<ArrayRef>> {
    let children = child_fields(arrays[0].data_type()).len();
    if children == 0 {
        return vec![arrays];
    }
    let parents: Vec<_> = arrays.iter().map(|array| array.to_data()).collect();
    let child = |number: usize| {
        parents.iter().map(|parent| make_array(parent.child_data()[number].clone())).collect()
    };
    (0..children).map(child).flat_map(leaves).collect()
}

/// `arrays` hold the values of one leaf. `deltas` says whether those are allowed.
pub(super) fn choose(arrays: &[ArrayRef], deltas: bool) -> Result<Encoding> {
    let arrays: Vec<&dyn Array> = arrays.iter().map(AsRef::as_ref).collect();
    let values: usize = arrays.iter().map(|array| array.len() - array.null_count()).sum();
    let data_type = arrays[0].data_type();
    if values < FEW_VALUES
        || matches!(data_type, DataType::Dictionary(..) | DataType::Boolean | DataType::Null)
    {
        return Ok(Encoding::Dictionary);
    }
    let places = sample(&arrays, values);
    let picked = arrow_select::interleave::interleave(&arrays, &places)?;
    let distinct = distinct(hash_column(&picked)?, values);
    if distinct < FEW_VALUES as f64 {
        return Ok(Encoding::Dictionary);
    }
    let bytes = array_size(&picked) as f64 / picked.len() as f64;
    let dictionary = if distinct * bytes <= DEFAULT_DICTIONARY_PAGE_SIZE_LIMIT as f64 {
        distinct.log2().ceil() + 8.0 * bytes * distinct / values as f64
    } else {
        f64::INFINITY
    };
    let delta = deltas.then(|| delta_bits(&arrays, &places)).flatten();
    Ok(match delta {
        Some(delta) if delta < (8.0 * bytes).min(dictionary + DELTA_ALLOWANCE) => Encoding::Delta,
        _ if dictionary < 8.0 * bytes => Encoding::Dictionary,
        _ => Encoding::Plain,
    })
}

/// Random places of values, as array and row. There are so many that a column in which each value
/// stands twice shows about eight equal pairs.
fn sample(arrays: &[&dyn Array], values: usize) -> Vec<(usize, usize)> {
    let (mut random, share) = (fastrand::Rng::with_seed(0), 4.0 / (values as f64).sqrt());
    let mut gap = || ((1.0 - random.f64()).ln() / (1.0 - share).ln()) as usize;
    let (mut places, mut row) = (Vec::new(), 0);
    for (number, array) in arrays.iter().enumerate() {
        while row < array.len() {
            places.extend(array.is_valid(row).then_some((number, row)));
            row += 1 + gap();
        }
        row -= array.len();
    }
    places
}

/// About how many of all `values` differ, from the `hashes` of a sample. It errs low under skew.
fn distinct(mut hashes: Vec<u32>, values: usize) -> f64 {
    let pairs = |count: usize| (count * count.saturating_sub(1)) as f64;
    hashes.sort_unstable();
    let equal: f64 = hashes.chunk_by(u32::eq).map(|run| pairs(run.len())).sum();
    values as f64 / (1.0 + values as f64 * equal / pairs(hashes.len()))
}

/// About how many bits a delta takes: enough for the spread of all but the rarest.
fn delta_bits(arrays: &[&dyn Array], places: &[(usize, usize)]) -> Option<f64> {
    let mut deltas = Vec::with_capacity(places.len());
    for places in places.chunk_by(|a, b| a.0 == b.0) {
        let data = arrays[places[0].0].to_data();
        for &(_, row) in places {
            if let Some(next) = (row + 1..data.len()).find(|&next| data.is_valid(next)) {
                deltas.push(integer(&data, next)?.wrapping_sub(integer(&data, row)?));
            }
        }
    }
    deltas.sort_unstable();
    let usual = &deltas[deltas.len() / 256..deltas.len() - deltas.len() / 256];
    Some((usual.last()?.abs_diff(*usual.first()?) as f64 + 1.0).log2().ceil())
}

/// Gives `None` for a width that the encoder would first convert.
fn integer(data: &ArrayData, row: usize) -> Option<i64> {
    match data.data_type().primitive_width()? {
        4 => Some(data.buffer::<i32>(0)[row].into()),
        8 => Some(data.buffer::<i64>(0)[row]),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{Float64Array, Int64Array, StringArray};

    use super::Encoding::{Delta, Dictionary, Plain};
    use super::*;

    const ROWS: i64 = 100_000;

    fn chosen(array: impl Array + 'static, deltas: bool) -> Encoding {
        let array: ArrayRef = Arc::new(array);
        let parts: Vec<_> = (0..50).map(|part| array.slice(2000 * part, 2000)).collect();
        choose(&parts, deltas).unwrap()
    }

    #[test]
    fn each_kind_of_column_gets_an_encoding_that_is_small_for_it() {
        let one_of = |count: i64, row: i64| fastrand::Rng::with_seed(row as u64).i64(0..count);
        let scattered = |value: i64| fastrand::Rng::with_seed(value as u64).i64(..);
        let integers: [(&dyn Fn(i64) -> Option<i64>, _); 7] = [
            (&|row| Some(7 * row), Delta),
            (&|row| (row % 20 == 0).then_some(row), Delta),
            (&|row| Some(one_of(20_000, row)), Delta),
            (&|row| Some(one_of(50, row)), Dictionary),
            (&|row| Some(scattered(one_of(20_000, row))), Dictionary),
            (&|row| Some(scattered(row / 30)), Dictionary),
            (&|row| Some(scattered(row)), Plain),
        ];
        for (number, (value, expected)) in integers.into_iter().enumerate() {
            let column: Int64Array = (0..ROWS).map(value).collect();
            assert_eq!(chosen(column, true), expected, "column {number}");
        }
        for (count, expected) in [(5000, Dictionary), (1 << 40, Plain)] {
            let numbers = || (0..ROWS).map(|row| one_of(count, row));
            let floats = Float64Array::from_iter_values(numbers().map(|number| number as f64));
            let names =
                StringArray::from_iter_values(numbers().map(|number| format!("no. {number}")));
            assert_eq!(chosen(floats, false), expected);
            assert_eq!(chosen(names, false), expected);
        }
    }
}
