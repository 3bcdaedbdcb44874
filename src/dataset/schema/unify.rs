//! The columns of several files as one list, where that loses nothing.

use arrow_schema::{DataType, Field, Metadata, Schema};
use indexmap::IndexMap;

use super::rewrite::with_children;
use crate::dataset::at;
use crate::dataset::input::InputFile;
use crate::error::Result;
use crate::frame::types::child_fields;

/// Each of `fields` under its name and the count of earlier fields with that name.
pub(super) fn by_name<'a>(
    fields: impl IntoIterator<Item = &'a Field>,
) -> IndexMap<(&'a str, usize), &'a Field> {
    let mut counts = rustc_hash::FxHashMap::default();
    let named = fields.into_iter().map(|field| {
        let count = counts.entry(field.name()).and_modify(|count| *count += 1).or_insert(0);
        ((field.name().as_str(), *count), field)
    });
    named.collect()
}

/// `schemas` come with the number of a file that has each.
pub(super) fn unify(schemas: &[(Schema, usize)], files: &[InputFile]) -> Result<Vec<Field>> {
    let mut columns: IndexMap<_, Vec<(&Field, usize)>> = IndexMap::new();
    for (schema, file) in schemas {
        for (name, field) in by_name(schema.fields().iter().map(AsRef::as_ref)) {
            columns.entry(name).or_default().push((field, *file));
        }
    }
    let column = |versions: Vec<(&Field, usize)>| {
        let mut unified = versions[0].0.clone();
        for &(field, file) in &versions[1..] {
            unified = join(&unified, field).ok_or_else(|| {
                let (other, other_file) = versions
                    .iter()
                    .find(|(other, _)| join(other, field).is_none())
                    .unwrap_or(&versions[0]);
                let (name, path) = (field.name(), files[*other_file].path().display());
                at(files[file].path())(format!(
                    "column {name:?} is {} here, but {} in {path}",
                    describe(field),
                    describe(other)
                ))
            })?;
        }
        let nullable = unified.is_nullable() || versions.len() < schemas.len();
        Ok(unified
            .with_nullable(nullable)
            .with_metadata(undisputed(versions.iter().map(|(field, _)| field.metadata()))))
    };
    columns.into_values().map(column).collect()
}

fn describe(field: &Field) -> String {
    let ordered = if field.dict_is_ordered() == Some(true) { "ordered " } else { "" };
    format!(
        "{ordered}{}{}",
        field.data_type(),
        field.extension_type_name().map(|name| format!(" ({name})")).unwrap_or_default()
    )
}

/// The entries that no other map contradicts.
pub(super) fn undisputed<'a>(maps: impl Iterator<Item = &'a Metadata> + Clone) -> Metadata {
    let mut merged = Metadata::default();
    maps.clone().flat_map(Metadata::iter).for_each(|(key, value)| drop(merged.insert(key, value)));
    merged.retain(|key, value| {
        maps.clone().all(|map| map.get(key).is_none_or(|other| other == value))
    });
    merged
}

/// A field that holds the values of both. It has the first one's name.
fn join(first: &Field, second: &Field) -> Option<Field> {
    match (first.data_type(), second.data_type()) {
        (_, DataType::Null) => return Some(first.clone().with_nullable(true)),
        (DataType::Null, _) => {
            return Some(second.clone().with_name(first.name()).with_nullable(true));
        }
        _ => {}
    }
    let meaning = |field: &'_ Field| {
        let extension = [field.extension_type_name(), field.extension_type_metadata()]
            .map(|text| text.unwrap_or_default().to_owned());
        (extension, field.dict_is_ordered() == Some(true))
    };
    let data_type = join_types(first.data_type(), second.data_type())
        .filter(|_| meaning(first) == meaning(second))?;
    let metadata = undisputed([first.metadata(), second.metadata()].into_iter());
    Some(
        first
            .clone()
            .with_data_type(data_type)
            .with_nullable(first.is_nullable() || second.is_nullable())
            .with_metadata(metadata),
    )
}

fn join_types(first: &DataType, second: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (first, second) {
        (a, b) if a == b && !a.is_nested() => a.clone(),
        (a, b) if a.is_integer() && b.is_integer() => join_integers(a, b)?,
        (Null, other) | (other, Null) => other.clone(),
        (Dictionary(a, values), Dictionary(b, others)) => Dictionary(
            Box::new(join_integers(a, b).unwrap_or(Int64)),
            Box::new(join_types(values, others)?),
        ),
        (Dictionary(_, values), plain) | (plain, Dictionary(_, values)) => {
            join_types(values, plain)?
        }
        (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View) => LargeUtf8,
        (Binary | LargeBinary | BinaryView, Binary | LargeBinary | BinaryView) => LargeBinary,
        (List(a), LargeList(b)) | (LargeList(a), List(b)) => LargeList(join(a, b)?.into()),
        (Struct(a), Struct(b))
            if a.iter().map(|field| field.name()).ne(b.iter().map(|field| field.name())) =>
        {
            return None;
        }
        (a, b) if a.is_nested() || matches!(a, RunEndEncoded(..)) => {
            let (ours, theirs) = (child_fields(a), child_fields(b));
            let same_shape = ours.len() == theirs.len()
                && with_children(b, ours.iter().map(|field| Field::clone(field)).collect()) == *a;
            // Writers have different names for the parts of a map.
            let children = ours.into_iter().zip(theirs).map(|(ours, theirs)| {
                match (a, ours.data_type(), theirs.data_type()) {
                    (Map(..), Struct(entry), Struct(other)) => {
                        let entry = entry
                            .iter()
                            .zip(other)
                            .map(|(part, other)| join(part, other))
                            .collect::<Option<_>>()?;
                        Some(Field::clone(ours).with_data_type(Struct(entry)))
                    }
                    _ => join(ours, theirs),
                }
            });
            with_children(a, children.collect::<Option<_>>().filter(|_| same_shape)?)
        }
        _ => return None,
    })
}

fn join_integers(first: &DataType, second: &DataType) -> Option<DataType> {
    use DataType::*;
    let holds = |wide: &DataType, narrow: &DataType| match (
        wide.is_signed_integer(),
        narrow.is_signed_integer(),
    ) {
        (false, true) => false,
        (true, false) => wide.primitive_width() > narrow.primitive_width(),
        _ => wide.primitive_width() >= narrow.primitive_width(),
    };
    [UInt8, Int8, UInt16, Int16, UInt32, Int32, UInt64, Int64]
        .into_iter()
        .find(|wide| holds(wide, first) && holds(wide, second))
}
