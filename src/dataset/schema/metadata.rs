//! Schema metadata that would be false after a shuffle: pandas', Spark's, GeoParquet's and our own.

use arrow_schema::{DataType, Field, Metadata, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::unify::undisputed;
use crate::dataset::output::RECORD_KEY;
use crate::error::{Error, Result};

const PANDAS: &str = "pandas";
const SPARK: &str = "org.apache.spark.sql.parquet.row.metadata";
const GEO: &str = "geo";
const UNNAMED_INDEX: &str = "__index_level_0__";

/// A pandas index that exists only as metadata, and labels rows by their position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(in crate::dataset) struct RangeIndex {
    name: Option<String>,
    pub start: i64,
    pub step: i64,
}

fn parse(metadata: &Metadata, key: &str) -> Option<Value> {
    serde_json::from_str(metadata.get(key)?).ok().filter(Value::is_object)
}

/// Takes out of a file's schema what is true of that file's `rows` rows only.
pub(in crate::dataset) fn separate_metadata(
    schema: &Schema,
    rows: u64,
) -> (Schema, Option<RangeIndex>) {
    let mut metadata = schema.metadata().clone();
    metadata.remove(RECORD_KEY);
    if let Some(mut geo) = parse(&metadata, GEO) {
        let columns =
            geo["columns"].as_object_mut().into_iter().flat_map(|columns| columns.values_mut());
        columns.filter_map(Value::as_object_mut).for_each(|column| drop(column.remove("bbox")));
        metadata.insert(GEO, geo.to_string());
    }
    let mut index = None;
    if let Some(mut pandas) = parse(&metadata, PANDAS)
        && let range = pandas["index_columns"][0].clone()
        && let [Some(start), Some(stop), Some(step)] =
            ["start", "stop", "step"].map(|key| range[key].as_i64())
    {
        // pandas itself ignores a range of the wrong length.
        let (span, stride) = (
            (i128::from(stop) - i128::from(start)) * i128::from(step.signum()),
            u128::from(step.unsigned_abs()),
        );
        let fits = step != 0 && (span.max(0) as u128).div_ceil(stride) == rows.into();
        let name = range["name"]
            .as_str()
            .map(String::from)
            .or_else(|| range["name"].as_number().map(ToString::to_string));
        index = fits.then_some(RangeIndex { name, start, step });
        pandas["index_columns"] = json!([]);
        metadata.insert(PANDAS, pandas.to_string());
    }
    (schema.clone().with_metadata(metadata), index)
}

/// Makes a column of the files' range indexes, unless they only count from 0. Gives its name.
pub(super) fn add_index(
    fields: &mut Vec<Field>,
    schemas: &[(Schema, usize)],
    ranges: &[Option<&RangeIndex>],
) -> Result<Option<String>> {
    let Some(first) = ranges.iter().flatten().next() else { return Ok(None) };
    if let Some(other) = ranges.iter().flatten().find(|other| other.name != first.name) {
        return Err(Error::Arrow(format!(
            "the files' pandas indexes have different names: {:?} and {:?}",
            first.name, other.name
        )));
    }
    let is_stored_index = |name: &str| {
        schemas
            .iter()
            .filter_map(|(schema, _)| parse(schema.metadata(), PANDAS))
            .any(|pandas| pandas["index_columns"] == json!([name]))
    };
    let is_free =
        |name: &&str| is_stored_index(name) || fields.iter().all(|field| field.name() != name);
    let name = first.name.as_deref().filter(is_free).unwrap_or(UNNAMED_INDEX);
    if !is_stored_index(name)
        && ranges
            .iter()
            .flatten()
            .all(|range| range.name.is_none() && (range.start, range.step) == (0, 1))
    {
        return Ok(None);
    }
    if fields.iter().all(|field| field.name() != name) {
        let label = first.name.iter().map(|label| (INDEX_LABEL.to_owned(), label.clone()));
        fields.push(
            Field::new(name, DataType::Int64, true)
                .with_metadata(label.filter(|(_, label)| label != name).collect::<Metadata>()),
        );
    }
    Ok(Some(name.into()))
}

/// Field metadata for the name of an index whose column had to be called something else.
const INDEX_LABEL: &str = "pandas_index_name";

/// The metadata of an output with `fields`.
pub(super) fn merge(
    schemas: &[(Schema, usize)],
    fields: &[Field],
    index: Option<&str>,
) -> Metadata {
    let mut metadata = undisputed(schemas.iter().map(|(schema, _)| schema.metadata()));
    metadata.remove(SPARK);
    if let Some(mut pandas) =
        describe(schemas, fields, PANDAS, "columns", "field_name", |field, old| {
            Some(pandas_column(field, old))
        })
    {
        let stored = schemas
            .iter()
            .filter_map(|(schema, _)| parse(schema.metadata(), PANDAS))
            .map(|mut pandas| pandas["index_columns"].take());
        let stored = stored.into_iter().find(|columns| columns[0].is_string());
        pandas["index_columns"] = index.map(|name| json!([name])).or(stored).unwrap_or(json!([]));
        metadata.insert(PANDAS, pandas.to_string());
    }
    // Without its metadata Spark goes by the Parquet schema, which is right.
    if let Some(spark) = describe(schemas, fields, SPARK, "fields", "name", spark_column) {
        metadata.insert(SPARK, spark.to_string());
    }
    metadata
}

/// The first file's JSON under `key`, with one entry in its `list` for each of `fields`. An entry
/// comes from a file whose column has the same type, or else from `write`, given any older entry.
fn describe(
    schemas: &[(Schema, usize)],
    fields: &[Field],
    key: &str,
    list: &str,
    name: &str,
    write: impl Fn(&Field, Option<&Value>) -> Option<Value>,
) -> Option<Value> {
    let described: Vec<_> = schemas
        .iter()
        .filter_map(|(schema, _)| Some((schema, parse(schema.metadata(), key)?)))
        .collect();
    let mut known: rustc_hash::FxHashMap<&str, Vec<(&DataType, &Value)>> = Default::default();
    for (schema, json) in &described {
        let types: rustc_hash::FxHashMap<_, _> = schema
            .fields()
            .iter()
            .map(|field| (field.name().as_str(), field.data_type()))
            .collect();
        for entry in json[list].as_array().into_iter().flatten() {
            if let Some((name, data_type)) =
                entry[name].as_str().and_then(|name| types.get_key_value(name))
            {
                known.entry(name).or_default().push((data_type, entry));
            }
        }
    }
    let entry = |field: &Field| {
        let known = known.get(field.name().as_str()).map_or(&[][..], Vec::as_slice);
        let same = known.iter().find(|(data_type, _)| *data_type == field.data_type());
        let mut entry = same
            .map(|(_, entry)| Value::clone(entry))
            .or_else(|| write(field, known.first().map(|(_, entry)| *entry)))?;
        if entry["nullable"] == false {
            entry["nullable"] = field.is_nullable().into();
        }
        Some(entry)
    };
    // A file with no columns says nothing true about the names of columns.
    let mut json = described
        .iter()
        .find(|(schema, _)| !schema.fields().is_empty())
        .or(described.first())?
        .1
        .clone();
    json[list] = fields.iter().map(entry).collect::<Option<_>>()?;
    Some(json)
}

fn pandas_column(field: &Field, old: Option<&Value>) -> Value {
    let was_nullable = old
        .and_then(|old| old["numpy_type"].as_str())
        .is_some_and(|name| name.starts_with(['I', 'U']));
    let arrow_name = |data_type: &DataType| data_type.to_string();
    let (pandas_type, numpy_type) = match field.data_type() {
        integer if integer.is_integer() && was_nullable => {
            (arrow_name(integer).to_lowercase(), arrow_name(integer))
        }
        integer if integer.is_integer() => {
            (arrow_name(integer).to_lowercase(), arrow_name(integer).to_lowercase())
        }
        DataType::Dictionary(key, _) => ("categorical".into(), arrow_name(key).to_lowercase()),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => {
            ("unicode".into(), "object".into())
        }
        _ => ("object".into(), "object".into()),
    };
    let label = field
        .metadata()
        .get(INDEX_LABEL)
        .or(Some(field.name()).filter(|name| *name != UNNAMED_INDEX));
    let metadata = old.filter(|old| old["pandas_type"] == pandas_type).map(|old| &old["metadata"]);
    json!({"name": label, "field_name": field.name(), "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": metadata})
}

fn spark_column(field: &Field, old: Option<&Value>) -> Option<Value> {
    let name = match field.data_type() {
        DataType::Int16 => "short",
        DataType::Int32 => "integer",
        DataType::Int64 => "long",
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View => "string",
        _ => return None,
    };
    let metadata = old.map_or(json!({}), |old| old["metadata"].clone());
    Some(
        json!({"name": field.name(), "type": name, "nullable": field.is_nullable(), "metadata": metadata}),
    )
}
