//! Writing Arrow IPC files.
//!
//! The format allows no replaced dictionary, and several readers take no deltas. It does let
//! dictionaries stand anywhere, so each file numbers its values as they come, and writes its
//! dictionaries last. A batch of bare keys has the same bytes as one of dictionaries.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array, new_empty_array};
use arrow_ipc::convert::{IpcSchemaEncoder, metadata_to_fb};
use arrow_ipc::writer::{
    DictionaryTracker, EncodedData, IpcDataGenerator, IpcWriteContext, IpcWriteOptions,
    write_message,
};
use arrow_ipc::{Block, CompressionType, FooterBuilder, MetadataVersion};
use arrow_schema::{ArrowError, DataType, Field, Metadata, Schema};
use indexmap::IndexSet;

use super::{RECORD_KEY, Record};
use crate::dataset::Compression;
use crate::dataset::schema::{
    KeyMaps, Layout, Part, cast, from_comparable, map_dictionaries, renumber,
};
use crate::error::{Error, Result};
use crate::frame::types::contains;

const MAGIC: &[u8] = b"ARROW1";

#[derive(Clone)]
pub(in crate::dataset) struct IpcOutput {
    layout: Arc<Layout>,
    options: IpcWriteOptions,
}

pub(super) struct IpcFile {
    output: IpcOutput,
    file: BufWriter<File>,
    position: usize,
    record: String,
    tracker: DictionaryTracker,
    context: IpcWriteContext,
    batches: Vec<Block>,
    values: BTreeMap<Part, IndexSet<Vec<u8>>>,
    key_maps: KeyMaps,
}

impl IpcOutput {
    pub fn new(layout: Arc<Layout>, compression: Option<Compression>) -> Result<Self> {
        let codec = match compression {
            None | Some(Compression::None) => None,
            Some(Compression::Lz4) => Some(CompressionType::LZ4_FRAME),
            Some(Compression::Zstd) => Some(CompressionType::ZSTD),
            Some(_) => {
                return Err(Error::Invalid(
                    "Arrow files can be compressed only with lz4 or zstd".into(),
                ));
            }
        };
        Ok(Self {
            layout,
            options: IpcWriteOptions::try_new(8, false, MetadataVersion::V5)?
                .try_with_compression(codec)?,
        })
    }

    pub(super) fn create(&self, file: File, record: &Record) -> Result<IpcFile> {
        let mut file = IpcFile {
            output: self.clone(),
            file: BufWriter::with_capacity(1 << 20, file),
            position: MAGIC.len() + 2,
            record: record.to_json(),
            tracker: DictionaryTracker::new(true),
            context: IpcWriteContext::default(),
            batches: Vec::new(),
            values: BTreeMap::new(),
            key_maps: KeyMaps::new(),
        };
        file.file.write_all(&[MAGIC, &[0, 0]].concat()).map_err(ArrowError::from)?;
        let schema = IpcDataGenerator::default().schema_to_bytes_with_dictionary_tracker(
            &self.layout.output,
            &mut file.tracker,
            &self.options,
        );
        file.write(schema)?;
        Ok(file)
    }
}

fn batch_of(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields: Vec<_> =
        columns.iter().map(|column| Field::new("", column.data_type().clone(), true)).collect();
    Ok(RecordBatch::try_new_with_options(
        Arc::new(Schema::new(fields)),
        columns,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

impl IpcFile {
    pub fn append(&mut self, batches: &[RecordBatch]) -> Result<()> {
        let mut bare =
            batches.iter().map(|batch| self.with_bare_keys(batch)).collect::<Result<Vec<_>>>()?;
        // Joined runs could overflow their ends.
        let has_runs = |field: &arrow_schema::FieldRef| {
            contains(field.data_type(), &|part| matches!(part, DataType::RunEndEncoded(..)))
        };
        if !self.output.layout.output.fields().iter().any(has_runs) {
            bare = vec![arrow_select::concat::concat_batches(bare[0].schema_ref(), &bare)?];
        }
        for batch in bare {
            let (_, message) = IpcDataGenerator::default().encode(
                &batch,
                &mut DictionaryTracker::new(true),
                &self.output.options,
                &mut self.context,
            )?;
            let block = self.write(message)?;
            self.batches.push(block);
        }
        Ok(())
    }

    /// The batch with this file's keys in place of each dictionary.
    fn with_bare_keys(&mut self, batch: &RecordBatch) -> Result<RecordBatch> {
        let layout = &self.output.layout;
        let mut keys = |part: &Part, field: &Field, dictionary: &ArrayRef| {
            let DataType::Dictionary(key, _) = field.data_type() else {
                unreachable!("it is called for dictionaries")
            };
            if layout.order(part).is_some() {
                return cast(
                    &make_array(
                        arrow_array::cast::AsArray::as_any_dictionary(dictionary).keys().to_data(),
                    ),
                    key,
                );
            }
            let values = self.values.entry(part.clone()).or_default();
            let number = |value| {
                i32::try_from(values.insert_full(value).0)
                    .map_err(|_| ArrowError::DictionaryKeyOverflowError.into())
            };
            cast(&(Arc::new(renumber(&mut self.key_maps, part, dictionary, number)?) as _), key)
        };
        let columns = layout
            .output
            .fields()
            .iter()
            .zip(batch.columns())
            .map(|(field, column)| map_dictionaries(field, column, &mut keys));
        batch_of(columns.collect::<Result<_>>()?, batch.num_rows())
    }

    fn write(&mut self, message: EncodedData) -> Result<Block> {
        let (header, body) = write_message(&mut self.file, message, &self.output.options)?;
        let block = Block::new(self.position as i64, header as i32, body as i64);
        self.position += header + body;
        Ok(block)
    }

    /// Writes the dictionaries and the footer.
    pub fn finish(mut self) -> Result<File> {
        let layout = Arc::clone(&self.output.layout);
        let mut filled = |part: &Part, field: &Field, empty: &ArrayRef| {
            let DataType::Dictionary(_, data_type) = field.data_type() else {
                unreachable!("it is called for dictionaries")
            };
            let values = match layout.order(part) {
                Some(order) => order.clone(),
                None => from_comparable(self.values.get(part).into_iter().flatten(), data_type)?,
            };
            Ok(arrow_array::cast::AsArray::as_any_dictionary(empty).with_values(values))
        };
        let columns =
            layout.output.fields().iter().map(|field| {
                map_dictionaries(field, &new_empty_array(field.data_type()), &mut filled)
            });
        let empty = batch_of(columns.collect::<Result<_>>()?, 0)?;
        let (dictionaries, _) = IpcDataGenerator::default().encode(
            &empty,
            &mut self.tracker,
            &self.output.options,
            &mut self.context,
        )?;
        let dictionaries = dictionaries
            .into_iter()
            .map(|message| self.write(message))
            .collect::<Result<Vec<_>>>()?;

        let mut builder = flatbuffers::FlatBufferBuilder::new();
        let (dictionaries, batches) =
            (builder.create_vector(&dictionaries), builder.create_vector(&self.batches));
        let schema = IpcSchemaEncoder::new()
            .with_dictionary_tracker(&mut DictionaryTracker::new(true))
            .schema_to_fb_offset(&mut builder, &layout.output);
        let metadata =
            metadata_to_fb(&mut builder, &Metadata::default().with(RECORD_KEY, self.record));
        let mut footer = FooterBuilder::new(&mut builder);
        footer.add_version(MetadataVersion::V5);
        footer.add_schema(schema);
        footer.add_dictionaries(dictionaries);
        footer.add_recordBatches(batches);
        footer.add_custom_metadata(metadata);
        let footer = footer.finish();
        builder.finish(footer, None);

        let (end_of_stream, footer) =
            ([0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0], builder.finished_data());
        self.file
            .write_all(
                &[&end_of_stream, footer, &(footer.len() as i32).to_le_bytes(), MAGIC].concat(),
            )
            .map_err(ArrowError::from)?;
        Ok(self.file.into_inner().map_err(|failed| ArrowError::from(failed.into_error()))?)
    }
}
