//! Encoding row groups, which any thread can do, and joining them into Parquet files.

use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::BufWriter;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{DataType, Field, Schema, TimeUnit};
use bytes::Bytes;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::arrow::{ARROW_SCHEMA_META_KEY, encode_arrow_schema};
use parquet::basic::{Compression as Codec, Type as Physical};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::types::{ColumnPath, SchemaDescriptor, Type};
use rustc_hash::FxHashMap;

use super::parquet_schema::{column_type, storable};
use super::{RECORD_KEY, Record, categories};
use crate::dataset::input::{Input, InputFile};
use crate::dataset::schema::{Layout, cast};
use crate::dataset::{Compression, Control, DatasetShuffle};
use crate::error::{Error, Result};
use crate::frame::types::contains;

/// Where the input shows that a dictionary does not pay, the writer gives up on it at this size.
const DOUBTFUL_DICTIONARY_BYTES: usize = 64 << 10;

/// What all the files of an output share.
pub(in crate::dataset) struct ParquetOutput {
    layout: Arc<Layout>,
    /// The working fields, in the types that the encoders get.
    stored: Vec<Field>,
    schema: SchemaDescriptor,
    properties: WriterPropertiesPtr,
    encoders: ArrowRowGroupWriterFactory,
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
    pub fn new(layout: Arc<Layout>, files: &[InputFile], job: &DatasetShuffle) -> Result<Self> {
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
        let properties = Arc::new(properties(&layout, job));
        let template =
            SerializedFileWriter::new(std::io::sink(), root.clone(), properties.clone())?;
        let encoders =
            ArrowRowGroupWriterFactory::try_new(&template, Arc::new(Schema::new(stored.clone())))?;
        Ok(Self { layout, stored, schema: SchemaDescriptor::new(root), properties, encoders })
    }

    /// Encodes batches of the working schema as one row group. It goes column by column, so that one
    /// encoder's tables at a time are in the cache.
    pub(super) fn encode(
        &self,
        batches: &[RecordBatch],
        control: &Control,
    ) -> Result<Vec<Encoded>> {
        let mut encoders =
            self.encoders.create_column_writers(0)?.into_iter().enumerate().peekable();
        let mut encoded = Vec::new();
        for (column, field) in self.stored.iter().enumerate() {
            control.check()?;
            let in_column =
                |(leaf, _): &(usize, _)| self.schema.get_column_root_idx(*leaf) == column;
            let mut leaves: Vec<_> = std::iter::from_fn(|| encoders.next_if(in_column)).collect();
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
            for array in arrays {
                for ((_, encoder), leaf) in
                    leaves.iter_mut().zip(compute_leaves(field, &to_stored(array, field)?)?)
                {
                    encoder.write(&leaf)?;
                }
            }
            for (_, encoder) in leaves {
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

fn properties(layout: &Layout, job: &DatasetShuffle) -> WriterProperties {
    let schema = (ARROW_SCHEMA_META_KEY.to_owned(), encode_arrow_schema(&layout.output));
    let metadata = layout
        .output
        .metadata()
        .iter()
        .map(|(key, value)| (key.clone(), value.clone()))
        .chain([schema]);
    let mut properties = WriterProperties::builder()
        .set_compression(match job.compression.unwrap_or(Compression::Snappy) {
            Compression::None => Codec::UNCOMPRESSED,
            Compression::Snappy => Codec::SNAPPY,
            Compression::Gzip => Codec::GZIP(Default::default()),
            Compression::Brotli => Codec::BROTLI(Default::default()),
            Compression::Lz4 => Codec::LZ4_RAW,
            Compression::Zstd => Codec::ZSTD(Default::default()),
        })
        .set_write_batch_size(4096)
        .set_key_value_metadata(Some(
            metadata.map(|(key, value)| KeyValue::new(key, value)).collect(),
        ));
    for (field, usage) in layout.output.fields().iter().zip(&layout.usage) {
        // A key has far fewer values in one partition than in the input.
        if usage.in_good_dictionary < usage.rows / 2 && !job.keys.contains(field.name()) {
            let path = ColumnPath::from(field.name().as_str());
            properties =
                properties.set_column_dictionary_page_size_limit(path, DOUBTFUL_DICTIONARY_BYTES);
        }
    }
    properties.build()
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
