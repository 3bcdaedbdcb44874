//! One Parquet input file: its schema as we read it, its row groups, and its rows.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Field, Schema, SchemaRef, TimeUnit};
use base64::Engine;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, ProjectionMask};
use parquet::basic::{ConvertedType, Encoding, Type as Physical};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::Int96Type;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

use super::survey::Usage;
use crate::dataset::at;
use crate::dataset::plan::Group;
use crate::dataset::schema::map_leaves;
use crate::error::Result;

pub(in crate::dataset) struct ParquetInput {
    path: PathBuf,
    file: File,
    /// The schema that the file declares, with its annotations.
    pub declared: TypePtr,
    metadata: ArrowReaderMetadata,
    int96: TimeUnit,
}

impl ParquetInput {
    pub fn open(path: &Path, int96: TimeUnit) -> Result<Self> {
        let file = File::open(path).map_err(at(path))?;
        let unreadable = |cause| {
            at(path)(format!("neither Parquet nor Arrow, or cut short or damaged ({cause})"))
        };
        let mut footer =
            ParquetMetaDataReader::new().parse_and_finish(&file).map_err(unreadable)?;
        let declared = footer.file_metadata().schema_descr().root_schema_ptr();
        let written = written_schema(&footer);
        if written.is_none()
            && footer
                .file_metadata()
                .schema_descr()
                .columns()
                .iter()
                .any(|leaf| is_interval(leaf.self_type()))
        {
            let plain =
                Arc::new(SchemaDescriptor::new(intervals_as_bytes(&declared).map_err(at(path))?));
            let options = parquet::file::metadata::ParquetMetaDataOptions::new().with_schema(plain);
            footer = ParquetMetaDataReader::new()
                .with_metadata_options(Some(options))
                .parse_and_finish(&file)
                .map_err(at(path))?;
        }
        let metadata = ArrowReaderMetadata::try_new(Arc::new(footer), ArrowReaderOptions::new())
            .map_err(|cause| {
                at(path)(format!(
                    "a column has a type that is not standard Arrow; cast it first ({cause})"
                ))
            })?;

        let mut leaves = metadata.parquet_schema().columns().iter();
        let fields = metadata.schema().fields().iter().enumerate().map(|(index, field)| {
            let field = map_leaves(field, &mut |leaf| match leaves
                .next()
                .map(|leaf| leaf.physical_type())
            {
                Some(Physical::INT96) => DataType::Timestamp(int96, Some("UTC".into())),
                physical => match leaf.data_type() {
                    // The decoder has no dictionaries of these, and PyArrow too reads them as plain values.
                    DataType::Dictionary(_, values)
                        if values.is_decimal()
                            || matches!(
                                physical,
                                Some(Physical::BOOLEAN | Physical::FIXED_LEN_BYTE_ARRAY)
                            ) =>
                    {
                        DataType::clone(values)
                    }
                    other => other.clone(),
                },
            });
            with_written_zone(
                field,
                written.as_ref().and_then(|schema| schema.fields().get(index)).map(AsRef::as_ref),
            )
        });
        let schema = Schema::new_with_metadata(
            fields.collect::<Vec<_>>(),
            metadata.schema().metadata().clone(),
        );
        let mut input = Self { path: path.into(), file, declared, metadata, int96 };
        input.read_as(Arc::new(schema))?;
        Ok(input)
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    /// Reads in other encodings of the same types, where the decoder has them.
    pub fn read_as(&mut self, schema: SchemaRef) -> Result<()> {
        let columns =
            schema.fields().iter().zip(self.schema().fields()).zip(self.declared.get_fields());
        let fields = columns.map(|((wanted, own), stored)| match wanted.data_type() {
            DataType::Decimal64(..)
                if stored.is_primitive() && stored.get_physical_type() == Physical::BYTE_ARRAY =>
            {
                own.clone()
            }
            _ => wanted.clone(),
        });
        let schema = Arc::new(Schema::new_with_metadata(
            fields.collect::<Vec<_>>(),
            schema.metadata().clone(),
        ));
        if schema != *self.schema() {
            let options = ArrowReaderOptions::new().with_schema(schema);
            self.metadata = ArrowReaderMetadata::try_new(self.metadata.metadata().clone(), options)
                .map_err(at(&self.path))?;
        }
        Ok(())
    }

    pub fn groups(&self) -> Result<Vec<Group>> {
        let group = |group: &parquet::file::metadata::RowGroupMetaData| {
            let bytes = group.columns().iter().map(decoded_size).fold(0, u64::saturating_add);
            Ok(Group { rows: group.num_rows().try_into().map_err(at(&self.path))?, bytes })
        };
        self.metadata.metadata().row_groups().iter().map(group).collect()
    }

    /// About the most that the decoders hold at once: a page and a dictionary for each column.
    pub fn decoder_bytes(&self) -> usize {
        let held =
            |chunk: &ColumnChunkMetaData| chunk.uncompressed_size().clamp(0, 2 << 20) as usize;
        self.metadata
            .metadata()
            .row_groups()
            .iter()
            .map(|group| group.columns().iter().map(held).sum())
            .max()
            .unwrap_or(0)
    }

    /// How each flat column is stored.
    pub fn usage(&self) -> impl Iterator<Item = (&str, Usage)> {
        let chunks = self.metadata.metadata().row_groups().iter().flat_map(|group| group.columns());
        chunks.filter_map(|chunk| {
            let [name] = chunk.column_path().parts() else { return None };
            let rows = chunk.num_values().max(0) as u64;
            let small = dictionary_bytes(chunk).is_some_and(|bytes| bytes <= rows / 64);
            let usage = Usage { rows, in_small_dictionary: if small { rows } else { 0 } };
            Some((name.as_str(), usage))
        })
    }

    /// The `rows` of one group, of all columns or of the listed ones.
    pub fn read(
        &self,
        group: usize,
        rows: Range<u64>,
        columns: Option<&[usize]>,
        batch_rows: usize,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + '_> {
        let file = self.file.try_clone().map_err(at(&self.path))?;
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone());
        builder = builder.with_row_groups(vec![group]).with_batch_size(batch_rows);
        if let Some(columns) = columns {
            builder = builder.with_projection(ProjectionMask::roots(
                self.metadata.parquet_schema(),
                columns.iter().copied(),
            ));
        }
        if rows != (0..self.metadata.metadata().row_group(group).num_rows() as u64) {
            builder = builder
                .with_offset(rows.start as usize)
                .with_limit((rows.end - rows.start) as usize);
        }
        Ok(builder.build().map_err(at(&self.path))?.map(|batch| {
            batch.map_err(|cause| at(&self.path)(format!("cannot decode its rows: {cause}")))
        }))
    }

    /// Fails if an INT96 value does not fit the unit that it is read in. The decoder would cut or
    /// wrap it without a word.
    pub fn check_int96(&self, group: usize) -> Result<()> {
        let group = self.metadata.metadata().row_group(group);
        for chunk in group.columns().iter().filter(|chunk| chunk.column_type() == Physical::INT96) {
            let file = Arc::new(self.file.try_clone().map_err(at(&self.path))?);
            let pages = SerializedPageReader::new(file, chunk, group.num_rows() as usize, None)
                .map_err(at(&self.path))?;
            let mut column =
                ColumnReaderImpl::<Int96Type>::new(chunk.column_descr_ptr(), Box::new(pages));
            let (mut definitions, mut repetitions, mut values) =
                (Vec::new(), Vec::new(), Vec::new());
            while column
                .read_records(8192, Some(&mut definitions), Some(&mut repetitions), &mut values)
                .map_err(at(&self.path))?
                .0
                > 0
            {
                let problem = match self.int96 {
                    TimeUnit::Nanosecond => values.iter().any(|value| value.to_nanos().div_euclid(1000) != value.to_micros())
                        .then_some("outside the years 1677 to 2262, which nanoseconds cannot hold; turn `int96_nanoseconds` off"),
                    _ => values.iter().any(|value| (i64::from(value.data()[1] as i32) << 32 | i64::from(value.data()[0])) % 1000 != 0)
                        .then_some("finer than a microsecond; set RANKWIRE_INT96_NANOSECONDS=true to keep nanoseconds"),
                };
                if let Some(problem) = problem {
                    return Err(at(&self.path)(format!(
                        "column {} has an INT96 timestamp {problem}",
                        chunk.column_path()
                    )));
                }
                values.clear();
                definitions.clear();
                repetitions.clear();
            }
        }
        Ok(())
    }
}

/// The size of the chunk's dictionary page, if all of its values are in it.
fn dictionary_bytes(chunk: &ColumnChunkMetaData) -> Option<u64> {
    let fell_back = chunk.page_encoding_stats_mask().is_some_and(|mask| {
        !mask.is_only(Encoding::RLE_DICTIONARY) && !mask.is_only(Encoding::PLAIN_DICTIONARY)
    });
    let bytes = chunk.data_page_offset().checked_sub(chunk.dictionary_page_offset()?)?;
    u64::try_from(bytes).ok().filter(|_| !fell_back)
}

fn decoded_size(chunk: &ColumnChunkMetaData) -> u64 {
    let width = match chunk.column_type() {
        Physical::BOOLEAN => 1,
        Physical::INT32 | Physical::FLOAT | Physical::BYTE_ARRAY => 4,
        Physical::INT64 | Physical::INT96 | Physical::DOUBLE => 8,
        Physical::FIXED_LEN_BYTE_ARRAY => chunk.column_descr().type_length().into(),
    };
    let values = chunk
        .num_values()
        .saturating_mul(width)
        .saturating_add(chunk.unencoded_byte_array_data_bytes().unwrap_or(0));
    values.max(chunk.uncompressed_size()).max(0) as u64
}

/// The Arrow schema that the writer stored, if it stored one.
fn written_schema(footer: &ParquetMetaData) -> Option<Schema> {
    let stored = footer
        .file_metadata()
        .key_value_metadata()?
        .iter()
        .find(|pair| pair.key == ARROW_SCHEMA_META_KEY)?;
    let bytes = base64::prelude::BASE64_STANDARD.decode(stored.value.as_ref()?).ok()?;
    arrow_ipc::convert::try_schema_from_ipc_buffer(&bytes).ok()
}

/// PyArrow stores seconds as milliseconds, and the decoder then forgets the time zone.
fn with_written_zone(field: Field, written: Option<&Field>) -> Field {
    match (field.data_type(), written.map(Field::data_type)) {
        (&DataType::Timestamp(unit, Some(_)), Some(DataType::Timestamp(_, zone @ Some(_)))) => {
            field.with_data_type(DataType::Timestamp(unit, zone.clone()))
        }
        _ => field,
    }
}

fn is_interval(leaf: &Type) -> bool {
    leaf.get_basic_info().converted_type() == ConvertedType::INTERVAL
}

/// The decoder would drop an interval's months. As plain bytes it stays whole, and the writer puts
/// the annotation back.
fn intervals_as_bytes(node: &TypePtr) -> parquet::errors::Result<TypePtr> {
    let info = node.get_basic_info();
    Ok(Arc::new(match &**node {
        Type::GroupType { basic_info, fields } => Type::GroupType {
            basic_info: basic_info.clone(),
            fields: fields.iter().map(intervals_as_bytes).collect::<Result<_, _>>()?,
        },
        leaf if is_interval(leaf) => {
            Type::primitive_type_builder(info.name(), Physical::FIXED_LEN_BYTE_ARRAY)
                .with_length(12)
                .with_repetition(info.repetition())
                .with_id(info.has_id().then(|| info.id()))
                .build()?
        }
        leaf => leaf.clone(),
    }))
}
