//! One schema for all input files, and the bringing of each file's batches to it.
//!
//! The *output* schema is what a reader of the result sees. The *working* schema has the same
//! values in the encodings that are cheapest to move.

mod conform;
mod dictionaries;
mod hive;
mod metadata;
mod rewrite;
mod unify;

use std::sync::Arc;

use arrow_schema::{DataType, Field, Schema, SchemaRef};
pub(super) use conform::{Conformer, cast};
pub(super) use dictionaries::{
    Dictionaries, KeyMaps, from_comparable, is_ordered, needs_survey, renumber, with_wide_keys,
};
pub(super) use metadata::{RangeIndex, separate_metadata};
pub(super) use rewrite::{Part, map_dictionaries, map_leaves};

use self::dictionaries::Orders;
use super::input::{InputFile, Survey, Usage};
use crate::error::Result;

/// The columns of a run.
pub(super) struct Layout {
    pub output: SchemaRef,
    pub working: SchemaRef,
    /// For each column, the first input file that has it with the output's type.
    pub models: Vec<Option<usize>>,
    /// The column that holds pandas' range index, if that became one.
    index: Option<String>,
    orders: Orders,
}

impl Layout {
    /// `decodes_freely` says that the output's writer takes any encoding of a column's values.
    pub fn new(survey: &Survey, files: &[InputFile], decodes_freely: bool) -> Result<Self> {
        let schemas = survey.schemas()?;
        let mut fields = unify::unify(&schemas, files)?;
        let ranges: Vec<_> = survey.files.iter().map(|file| file.index.as_ref()).collect();
        let index = metadata::add_index(&mut fields, &schemas, &ranges)?;
        hive::add_columns(&mut fields, files);

        let has = |schema: &Schema, field: &Field| {
            schema
                .fields()
                .find(field.name())
                .is_some_and(|(_, own)| own.data_type() == field.data_type())
        };
        let models = fields
            .iter()
            .map(|field| {
                schemas.iter().find(|(schema, _)| has(schema, field)).map(|(_, file)| *file)
            })
            .collect();
        let fields: Vec<Field> =
            fields.iter().map(|field| survey.dictionaries.widen(field)).collect();
        let usage = |field: &Field| survey.usage.get(field.name()).copied().unwrap_or_default();
        let working = fields.iter().map(|field| working_field(field, usage(field), decodes_freely));
        let working = Arc::new(Schema::new(working.collect::<Vec<_>>()));
        let orders = survey.dictionaries.orders(&working)?;
        let metadata = metadata::merge(&schemas, &fields, index.as_deref());
        Ok(Self {
            output: Arc::new(Schema::new_with_metadata(fields, metadata)),
            working,
            models,
            index,
            orders,
        })
    }

    /// The whole dictionary of a part that is an ordered one.
    pub fn order(&self, part: &Part) -> Option<&arrow_array::ArrayRef> {
        self.orders.values(part)
    }
}

fn working_field(field: &Field, usage: Usage, decodes_freely: bool) -> Field {
    let repetitive = usage.in_small_dictionary > usage.rows / 10 * 9;
    let data_type = match field.data_type() {
        _ if !decodes_freely => return with_wide_keys(field),
        &DataType::Decimal128(precision @ ..=18, scale) => DataType::Decimal64(precision, scale),
        DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View if repetitive => {
            DataType::Dictionary(Box::new(DataType::Int32), Box::new(DataType::Utf8))
        }
        DataType::Utf8View => DataType::LargeUtf8,
        _ => return with_wide_keys(field),
    };
    field.clone().with_data_type(data_type)
}
