//! Encoding row groups, which any thread can do, and joining them into Parquet files.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::BufWriter;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use arrow_select::concat::concat;
use bytes::Bytes;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves,
};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, encode_arrow_schema};
use parquet::basic::{Compression as Codec, Encoding as Stored, Type as Physical};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{WriterProperties, WriterPropertiesBuilder, WriterPropertiesPtr};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnPath, SchemaDescriptor, Type};
use rustc_hash::{FxHashMap, FxHashSet};

use super::encoding::{Encoding, choose, leaves};
use super::parquet_schema::{column_type, storable};
use super::{RECORD_KEY, Record, categories};
use crate::dataset::input::{Input, InputFile};
use crate::dataset::schema::{Layout, cast};
use crate::dataset::{Compression, Control, DatasetShuffle};
use crate::error::{Error, Result};
use crate::frame::types::contains;

/// The encoders work on so many rows at a time.
const WRITE_ROWS: usize = 4096;

/// What all the files of an output share.
pub(in crate::dataset) struct ParquetOutput {
    layout: Arc<Layout>,
    /// The working fields, in the types that the encoders get.
    stored: Vec<Field>,
    /// The leaves that may be stored as deltas.
    deltas: FxHashSet<ColumnPath>,
    schema: SchemaDescriptor,
    properties: WriterPropertiesPtr,
    /// One for each [`Encoding`].
    encoders: [ArrowRowGroupWriterFactory; 3],
}

/// One leaf column of an encoded row group.
pub(super) enum Encoded {
    Usual(ArrowColumnChunk),
    Categories(Bytes, ColumnCloseResult),
}

pub(super) struct ParquetFile(SerializedFileWriter<BufWriter<File>>);

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        Self::Arrow(match error {
            ParquetError::External(cause) => cause.to_string(),
            other => other.to_string(),
        })
    }
}

impl ParquetOutput {
    /// Fails if Parquet cannot hold a column.
    pub fn new(
        layout: Arc<Layout>,
        files: &[InputFile],
        job: &DatasetShuffle,
        deltas: bool,
    ) -> Result<Self> {
        if layout.output.fields().is_empty() {
            return Err(Error::Invalid(
                "Parquet cannot hold rows that have no columns; use --format arrow".into(),
            ));
        }
        let mut declared = FxHashMap::default();
        let mut columns = Vec::new();
        for (field, &model) in layout.output.fields().iter().zip(&layout.models) {
            if let Some(Entry::Vacant(entry)) = model.map(|file| declared.entry(file)) {
                let columns = match Input::open(files[*entry.key()].path(), TimeUnit::Microsecond)?
                {
                    Input::Parquet(model) => model.declared.get_fields().to_vec(),
                    Input::Ipc(_) => Vec::new(),
                };
                entry.insert(
                    columns
                        .into_iter()
                        .rev()
                        .map(|column| (column.name().to_owned(), column))
                        .collect::<FxHashMap<_, _>>(),
                );
            }
            columns.push(column_type(
                field,
                model.and_then(|file| declared[&file].get(field.name())),
            )?);
        }
        let root = Arc::new(Type::group_type_builder("schema").with_fields(columns).build()?);

        let stored: Vec<Field> =
            layout.working.fields().iter().map(|field| storable(field)).collect();
        let (properties, schema) = (properties(&layout, job), SchemaDescriptor::new(root));
        let factory = |properties: WriterPropertiesBuilder| {
            let template = SerializedFileWriter::new(
                std::io::sink(),
                schema.root_schema_ptr(),
                Arc::new(properties.build()),
            )?;
            ArrowRowGroupWriterFactory::try_new(&template, Arc::new(Schema::new(stored.clone())))
        };
        let plain = properties.clone().set_dictionary_enabled(false);
        let deltas = if deltas { integer_leaves(&schema) } else { FxHashSet::default() };
        let delta = deltas.iter().fold(plain.clone(), |delta, path| {
            delta.set_column_encoding(path.clone(), Stored::DELTA_BINARY_PACKED)
        });
        let encoders = [factory(properties.clone())?, factory(plain)?, factory(delta)?];
        Ok(Self {
            layout,
            stored,
            deltas,
            schema,
            properties: Arc::new(properties.build()),
            encoders,
        })
    }

    /// Encodes batches of the working schema as one row group. It goes column by column, so that one
    /// encoder's tables at a time are in the cache.
    pub(super) fn encode(
        &self,
        batches: &[RecordBatch],
        control: &Control,
    ) -> Result<Vec<Encoded>> {
        let mut unused = <[Vec<Option<ArrowColumnWriter>>; 3]>::default();
        let mut encoder = |leaf: usize, encoding: Encoding| -> Result<_> {
            let unused = &mut unused[encoding as usize];
            if unused.is_empty() {
                unused.extend(
                    self.encoders[encoding as usize]
                        .create_column_writers(0)?
                        .into_iter()
                        .map(Some),
                );
            }
            Ok(unused[leaf].take().expect("each leaf is encoded once"))
        };
        let mut encoded = Vec::new();
        for (column, field) in self.stored.iter().enumerate() {
            control.check()?;
            let arrays: Vec<&ArrayRef> = batches.iter().map(|batch| batch.column(column)).collect();
            let first_leaf = self.schema.column(encoded.len());
            if let Some(values) = self
                .layout
                .order(&(field.name().clone(), Vec::new()))
                .filter(|_| first_leaf.physical_type() == Physical::BYTE_ARRAY)
            {
                let (bytes, close) = categories::encode(first_leaf, values, &arrays)?;
                encoded.push(Encoded::Categories(bytes, close));
                continue;
            }
            let arrays = joined(&arrays)?
                .iter()
                .map(|array| to_stored(array, field))
                .collect::<Result<Vec<_>>>()?;
            let mut encoders = Vec::new();
            for (values, leaf) in leaves(arrays.clone()).into_iter().zip(encoded.len()..) {
                let deltas = self.deltas.contains(self.schema.column(leaf).path());
                encoders.push(encoder(leaf, choose(&values, deltas)?)?);
            }
            for array in arrays {
                for (encoder, leaf) in encoders.iter_mut().zip(compute_leaves(field, &array)?) {
                    encoder.write(&leaf)?;
                }
            }
            for encoder in encoders {
                encoded.push(Encoded::Usual(encoder.close()?));
            }
        }
        Ok(encoded)
    }

    pub(super) fn create(&self, file: File, record: &Record) -> Result<ParquetFile> {
        let file = BufWriter::with_capacity(1 << 20, file);
        let mut writer = SerializedFileWriter::new(
            file,
            self.schema.root_schema_ptr(),
            self.properties.clone(),
        )?;
        writer.append_key_value_metadata(KeyValue::new(RECORD_KEY.into(), record.to_json()));
        Ok(ParquetFile(writer))
    }
}

fn properties(layout: &Layout, job: &DatasetShuffle) -> WriterPropertiesBuilder {
    let schema = (ARROW_SCHEMA_META_KEY.to_owned(), encode_arrow_schema(&layout.output));
    let metadata = layout
        .output
        .metadata()
        .iter()
        .map(|(key, value)| (key.clone(), value.clone()))
        .chain([schema]);
    WriterProperties::builder()
        .set_compression(match job.compression.unwrap_or(Compression::Snappy) {
            Compression::None => Codec::UNCOMPRESSED,
            Compression::Snappy => Codec::SNAPPY,
            Compression::Gzip => Codec::GZIP(Default::default()),
            Compression::Brotli => Codec::BROTLI(Default::default()),
            Compression::Lz4 => Codec::LZ4_RAW,
            Compression::Zstd => Codec::ZSTD(Default::default()),
        })
        .set_write_batch_size(WRITE_ROWS)
        .set_key_value_metadata(Some(
            metadata.map(|(key, value)| KeyValue::new(key, value)).collect(),
        ))
}

/// Two columns may have one name, and an encoding that is set for it must suit both.
fn integer_leaves(schema: &SchemaDescriptor) -> FxHashSet<ColumnPath> {
    let mut paths: FxHashSet<_> = schema.columns().iter().map(|leaf| leaf.path().clone()).collect();
    for leaf in schema.columns() {
        if !matches!(leaf.physical_type(), Physical::INT32 | Physical::INT64) {
            paths.remove(leaf.path());
        }
    }
    paths
}

/// Joins runs of short arrays of numbers, since each array costs the encoder as much as hundreds of values.
fn joined(arrays: &[&ArrayRef]) -> Result<Vec<ArrayRef>> {
    let rows = arrays.iter().map(|array| array.len()).sum::<usize>();
    let each = if arrays[0].data_type().is_primitive() {
        (WRITE_ROWS * arrays.len() / rows.max(1)).max(1)
    } else {
        1
    };
    let join =
        |run: &[&ArrayRef]| concat(&run.iter().map(|array| array.as_ref()).collect::<Vec<_>>());
    Ok(arrays.chunks(each).map(join).collect::<Result<_, _>>()?)
}

fn to_stored(array: &ArrayRef, stored: &Field) -> Result<ArrayRef> {
    let converted = cast(array, stored.data_type())?;
    if contains(array.data_type(), &|part| *part == DataType::Date64)
        && *cast(&converted, array.data_type())? != **array
    {
        let name = stored.name();
        return Err(Error::Arrow(format!(
            "column {name:?} has a date with a time of day, which Parquet cannot hold; use --format arrow"
        )));
    }
    Ok(converted)
}

impl ParquetFile {
    pub fn append(&mut self, group: Vec<Encoded>) -> Result<()> {
        let mut writer = self.0.next_row_group()?;
        for column in group {
            match column {
                Encoded::Usual(chunk) => chunk.append_to_row_group(&mut writer)?,
                Encoded::Categories(bytes, close) => writer.append_column(&bytes, close)?,
            }
        }
        writer.close()?;
        Ok(())
    }

    /// Writes the footer.
    pub fn finish(self) -> Result<File> {
        self.0.into_inner()?.into_inner().map_err(|failed| Error::Arrow(failed.error().to_string()))
    }
}
