//! Columns from Hive's `name=value` folders.

use arrow_schema::{DataType, Field};
use indexmap::IndexMap;

use crate::dataset::input::InputFile;

/// Adds a column for each folder name that is not a column of the files already.
pub(super) fn add_columns(fields: &mut Vec<Field>, files: &[InputFile]) {
    let mut integers: IndexMap<&str, Option<bool>> = IndexMap::new();
    for (name, value) in files.iter().flat_map(|file| &file.hive) {
        let all = integers.entry(name).or_default();
        if let Some(value) = value {
            // `00501` must stay as it is written.
            *all = Some(
                all.unwrap_or(true)
                    && value.parse::<i64>().is_ok_and(|number| number.to_string() == *value),
            );
        }
    }
    for (name, integers) in integers {
        if !fields.iter().any(|field| field.name() == name) {
            fields.push(Field::new(
                name,
                if integers == Some(true) { DataType::Int64 } else { DataType::Utf8 },
                true,
            ));
        }
    }
}
