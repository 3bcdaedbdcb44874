//! Dictionaries across files: whether their keys must widen, and the order of ordered ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, DictionaryArray, Int32Array};
use arrow_row::{RowConverter, SortField};
use arrow_schema::{DataType, Field, Schema};
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use super::cast;
use super::rewrite::{Part, map_dictionaries, map_leaves, map_parts};
use crate::dataset::at;
use crate::dataset::input::InputFile;
use crate::error::{Error, Result};

/// Past this many values a dictionary gets 32-bit keys, so the rest need not be counted.
const NARROW_VALUES: usize = 1 << 16;

/// Values in Arrow's row format, which gives every type comparable bytes.
type Values = IndexSet<Vec<u8>>;

/// The values of the input's ordered or narrow dictionaries.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::dataset) struct Dictionaries {
    found: BTreeMap<Part, Found>,
    /// The dictionary that each part had last, since batches usually share theirs.
    #[serde(skip)]
    last: BTreeMap<Part, ArrayRef>,
}

#[derive(Serialize, Deserialize)]
struct Found {
    values: Values,
    ordered: bool,
    /// A file that has these values.
    file: usize,
}

/// The whole dictionary of each ordered part.
pub(super) struct Orders(BTreeMap<Part, (ArrayRef, Values)>);

/// Polars keeps the order of an enum in its field's metadata, and not in its dictionaries.
pub(in crate::dataset) fn is_ordered(field: &Field) -> bool {
    field.dict_is_ordered() == Some(true)
        && !field.metadata().keys().any(|key| key.starts_with("_PL_ENUM"))
}

fn is_narrow(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Dictionary(key, _) if key.primitive_width() < Some(4))
}

/// Whether the values of the field's dictionaries must be known before the run.
pub(in crate::dataset) fn needs_survey(field: &Field) -> bool {
    let mut needed = false;
    map_leaves(field, &mut |leaf| {
        needed |= is_ordered(leaf) || is_narrow(leaf.data_type());
        leaf.data_type().clone()
    });
    needed
}

/// The field with 32-bit keys in all its dictionaries.
pub(in crate::dataset) fn with_wide_keys(field: &Field) -> Field {
    map_leaves(field, &mut |leaf| match leaf.data_type() {
        DataType::Dictionary(_, values) => {
            DataType::Dictionary(Box::new(DataType::Int32), values.clone())
        }
        other => other.clone(),
    })
}

/// The type whose row format stands for `values`, the same for all that files may be unified from.
fn common_type(values: &DataType) -> DataType {
    match values {
        DataType::Utf8 | DataType::Utf8View => DataType::LargeUtf8,
        DataType::Binary | DataType::BinaryView => DataType::LargeBinary,
        integer if integer.is_integer() => DataType::Decimal128(20, 0),
        other => other.clone(),
    }
}

fn converter(values: &DataType) -> Result<RowConverter> {
    Ok(RowConverter::new(vec![SortField::new(common_type(values))])?)
}

/// Each of `values` as bytes that are equal where the values are.
fn comparable(values: &ArrayRef) -> Result<Vec<Vec<u8>>> {
    let rows = converter(values.data_type())?
        .convert_columns(&[cast(values, &common_type(values.data_type()))?])?;
    Ok(rows.iter().map(|row| row.as_ref().to_vec()).collect())
}

/// The array that [`comparable`] gave `values` for.
pub(in crate::dataset) fn from_comparable<'a>(
    values: impl IntoIterator<Item = &'a Vec<u8>>,
    data_type: &DataType,
) -> Result<ArrayRef> {
    let converter = converter(data_type)?;
    let parser = converter.parser();
    cast(
        &converter.convert_rows(values.into_iter().map(|bytes| parser.parse(bytes)))?[0],
        data_type,
    )
}

fn is_subsequence(part: &Values, whole: &Values) -> bool {
    let places = part.iter().map(|value| whole.get_index_of(value)).collect::<Option<Vec<_>>>();
    places.is_some_and(|places| places.is_sorted())
}

impl Dictionaries {
    /// Takes note of the dictionaries in one column of `files[file]`.
    pub fn note(
        &mut self,
        field: &Field,
        array: &ArrayRef,
        file: usize,
        files: &[InputFile],
    ) -> Result<()> {
        let mut note = |part: &Part, leaf: &Field, array: &ArrayRef| {
            let values = array.as_any_dictionary().values();
            let known = self
                .last
                .insert(part.clone(), values.clone())
                .is_some_and(|last| last.to_data().ptr_eq(&values.to_data()));
            if !known && (is_ordered(leaf) || is_narrow(leaf.data_type())) {
                let found = Found {
                    values: comparable(values)?.into_iter().collect(),
                    ordered: is_ordered(leaf),
                    file,
                };
                self.add(part.clone(), found, files)?;
            }
            Ok(array.clone())
        };
        map_dictionaries(field, array, &mut note).map(drop)
    }

    pub fn join(&mut self, other: Self, files: &[InputFile]) -> Result<()> {
        other.found.into_iter().try_for_each(|(part, found)| self.add(part, found, files))
    }

    fn add(&mut self, part: Part, new: Found, files: &[InputFile]) -> Result<()> {
        match self.found.get_mut(&part) {
            Some(old) if !(old.ordered && new.ordered) => {
                if old.values.len() <= NARROW_VALUES {
                    old.values.extend(new.values);
                }
            }
            Some(old) if is_subsequence(&new.values, &old.values) => {}
            Some(old) if !is_subsequence(&old.values, &new.values) => {
                let (name, other) = (&part.0, files[old.file].path().display());
                return Err(at(files[new.file].path())(format!(
                    "the ordered dictionary of column {name:?} has other values or another order than one in {other}"
                )));
            }
            _ => drop(self.found.insert(part, new)),
        }
        Ok(())
    }

    /// The field with keys that can number all the values of its dictionaries.
    pub fn widen(&self, field: &Field) -> Field {
        map_parts(field, &mut |part, leaf| match (leaf.data_type(), self.found.get(part)) {
            (DataType::Dictionary(key, values), Some(found)) => {
                let holds = |key: &DataType| {
                    let bits = 8 * key.primitive_width().unwrap_or(0)
                        - usize::from(key.is_signed_integer());
                    (found.values.len() as u128) < 1 << bits
                };
                let wider = if key.is_signed_integer() {
                    [DataType::Int16, DataType::Int32]
                } else {
                    [DataType::UInt16, DataType::UInt32]
                };
                let key = std::iter::once(DataType::clone(key))
                    .chain(wider)
                    .find(holds)
                    .unwrap_or(DataType::Int64);
                DataType::Dictionary(Box::new(key), values.clone())
            }
            (other, _) => other.clone(),
        })
    }

    pub(super) fn orders(&self, working: &Schema) -> Result<Orders> {
        let mut ordered = Vec::new();
        for field in working.fields() {
            map_parts(field, &mut |part, leaf| {
                if let (DataType::Dictionary(_, values), true) =
                    (leaf.data_type(), is_ordered(leaf))
                {
                    ordered.push((part.clone(), values.clone()));
                }
                leaf.data_type().clone()
            });
        }
        let order = |(part, data_type): (Part, Box<DataType>)| {
            let values =
                self.found.get(&part).map(|found| found.values.clone()).unwrap_or_default();
            Ok((part, (from_comparable(&values, &data_type)?, values)))
        };
        Ok(Orders(ordered.into_iter().map(order).collect::<Result<_>>()?))
    }
}

/// The new key for each value of the dictionary that a part had last.
pub(in crate::dataset) type KeyMaps = BTreeMap<Part, (ArrayRef, Int32Array)>;

/// The dictionary's keys, renumbered by `number` of each value's comparable bytes.
pub(in crate::dataset) fn renumber(
    maps: &mut KeyMaps,
    part: &Part,
    dictionary: &ArrayRef,
    number: impl FnMut(Vec<u8>) -> Result<i32>,
) -> Result<Int32Array> {
    let (keys, values) =
        (dictionary.as_any_dictionary().keys(), dictionary.as_any_dictionary().values());
    if !maps.get(part).is_some_and(|(last, _)| last.to_data().ptr_eq(&values.to_data())) {
        let numbers = comparable(values)?.into_iter().map(number).collect::<Result<Vec<_>>>()?;
        maps.insert(part.clone(), (values.clone(), numbers.into()));
    }
    if values.is_empty() {
        return Ok(Int32Array::new_null(keys.len()));
    }
    Ok(arrow_select::take::take(&maps[part].1, keys, None)?.as_primitive().clone())
}

impl Orders {
    /// The whole dictionary of an ordered part.
    pub fn values(&self, part: &Part) -> Option<&ArrayRef> {
        self.0.get(part).map(|(values, _)| values)
    }

    /// Makes the ordered dictionaries of a working column refer to the whole ones.
    pub fn apply(&self, field: &Field, array: ArrayRef, maps: &mut KeyMaps) -> Result<ArrayRef> {
        if self.0.is_empty() {
            return Ok(array);
        }
        map_dictionaries(field, &array, &mut |part, _, dictionary| {
            let Some((values, places)) = self.0.get(part) else { return Ok(dictionary.clone()) };
            let unknown = || {
                Error::Arrow(format!(
                    "column {:?} has a value that its ordered dictionary lacks",
                    part.0
                ))
            };
            let keys = renumber(maps, part, dictionary, |value| {
                places.get_index_of(&value).map(|place| place as i32).ok_or_else(unknown)
            })?;
            Ok(Arc::new(DictionaryArray::try_new(keys, values.clone())?))
        })
    }
}
