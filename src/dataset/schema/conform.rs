//! Bringing one file's batches to the working schema.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, Int64Array, RecordBatch, RecordBatchOptions, StringArray, UInt32Array, new_null_array,
};
use arrow_cast::CastOptions;
use arrow_schema::{DataType, Field, Schema, SchemaRef};

use super::dictionaries::{KeyMaps, with_wide_keys};
use super::unify::by_name;
use super::{Layout, RangeIndex, map_dictionaries};
use crate::dataset::input::InputFile;
use crate::error::Result;

/// A cast that fails where Arrow's default would give a null.
pub(in crate::dataset) fn cast(array: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if array.data_type() == to {
        return Ok(array.clone());
    }
    Ok(arrow_cast::cast_with_options(
        array,
        to,
        &CastOptions { safe: false, ..CastOptions::default() },
    )?)
}

pub(in crate::dataset) struct Conformer<'a> {
    layout: &'a Layout,
    /// One for each working column.
    sources: Vec<Source<'a>>,
    decoded: Vec<Field>,
    key_maps: KeyMaps,
}

enum Source<'a> {
    Column(usize),
    Folder(&'a str),
    Index(&'a RangeIndex),
    Nulls,
}

impl<'a> Conformer<'a> {
    pub fn new(
        layout: &'a Layout,
        schema: &Schema,
        file: &'a InputFile,
        index: Option<&'a RangeIndex>,
    ) -> Self {
        let own = by_name(schema.fields().iter().map(AsRef::as_ref));
        let mut decoded: Vec<Field> = own.values().map(|field| with_wide_keys(field)).collect();
        let columns = by_name(layout.output.fields().iter().map(AsRef::as_ref))
            .into_iter()
            .zip(layout.working.fields());
        let sources = columns.map(|((name, output), working)| {
            if let Some((column, _, field)) = own.get_full(&name) {
                if field.data_type() == output.data_type() {
                    decoded[column].set_data_type(working.data_type().clone());
                }
                return Source::Column(column);
            }
            let folder = file
                .hive
                .iter()
                .find(|(folder, _)| folder == name.0)
                .and_then(|(_, value)| value.as_deref());
            let index = index.filter(|_| layout.index.as_deref() == Some(name.0));
            folder.map(Source::Folder).or(index.map(Source::Index)).unwrap_or(Source::Nulls)
        });
        Self { layout, sources: sources.collect(), decoded, key_maps: KeyMaps::new() }
    }

    /// The file's schema, with the working types where a decoder can give them at no cost.
    pub fn decoded_schema(&self) -> SchemaRef {
        Arc::new(Schema::new(self.decoded.clone()))
    }

    /// `first_row` is the number of the batch's first row in its file.
    pub fn conform(&mut self, batch: &RecordBatch, first_row: u64) -> Result<RecordBatch> {
        let rows = batch.num_rows();
        let columns =
            self.sources.iter().zip(self.layout.working.fields()).map(|(source, field)| {
                let data_type = field.data_type();
                let array = match source {
                    Source::Column(column) => {
                        // Arrow's cast does not reach the dictionaries in every nested type.
                        let mut widen = |_: &_, leaf: &Field, part: &ArrayRef| {
                            cast(part, with_wide_keys(leaf).data_type())
                        };
                        cast(
                            &map_dictionaries(
                                batch.schema_ref().field(*column),
                                batch.column(*column),
                                &mut widen,
                            )?,
                            data_type,
                        )?
                    }
                    Source::Folder(value) => {
                        let value =
                            cast(&(Arc::new(StringArray::from(vec![*value])) as _), data_type)?;
                        arrow_select::take::take(&value, &UInt32Array::from_value(0, rows), None)?
                    }
                    Source::Index(RangeIndex { start, step, .. }) => {
                        let labels = (first_row as i64..)
                            .take(rows)
                            .map(|row| start.wrapping_add(step.wrapping_mul(row)));
                        cast(&(Arc::new(Int64Array::from_iter_values(labels)) as _), data_type)?
                    }
                    Source::Nulls => new_null_array(data_type, rows),
                };
                self.layout.orders.apply(field, array, &mut self.key_maps)
            });
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(
            self.layout.working.clone(),
            columns.collect::<Result<_>>()?,
            &options,
        )?)
    }
}
