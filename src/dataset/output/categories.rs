//! A Parquet column chunk for an ordered dictionary of strings.
//!
//! Readers take the order of such categories from the dictionary page. The `parquet` crate fills
//! that page with values as they first appear, so this one kind of chunk is put together here.

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, LargeBinaryArray};
use arrow_schema::DataType;
use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::Result;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

const PAGE_ROWS: usize = 20_000;

/// `arrays` are dictionaries with 32-bit keys into `categories`.
pub(super) fn encode(
    column: ColumnDescPtr,
    categories: &ArrayRef,
    arrays: &[&ArrayRef],
) -> Result<(Bytes, ColumnCloseResult)> {
    let categories = arrow_cast::cast(categories, &DataType::LargeBinary)?;
    let categories: &LargeBinaryArray = categories.as_binary();
    let keys = arrays.iter().flat_map(|array| array.as_dictionary::<Int32Type>().keys());
    let keys: Vec<Option<u32>> = keys
        .map(|key| key.filter(|&key| categories.is_valid(key as usize)).map(|key| key as u32))
        .collect();

    let mut sink = TrackedWrite::new(Vec::new());
    let mut pages = SerializedPageWriter::new(&mut sink);
    let mut write =
        |page: Page| pages.write_page(CompressedPage::new(page.clone(), page.buffer().len()));
    let plain = categories.iter().flat_map(|value| {
        let value = value.unwrap_or_default();
        (value.len() as u32).to_le_bytes().into_iter().chain(value.iter().copied())
    });
    let num_values = categories.len() as u32;
    let dictionary = write(Page::DictionaryPage {
        buf: plain.collect(),
        num_values,
        encoding: Encoding::PLAIN,
        is_sorted: false,
    })?;
    let width = num_values.next_power_of_two().ilog2().max(1);
    for keys in keys.chunks(PAGE_ROWS) {
        let mut page = Vec::new();
        if column.max_def_level() > 0 {
            let levels = if keys.contains(&None) {
                bit_packed(keys.iter().map(|key| key.is_some().into()), 1)
            } else {
                ones(keys.len())
            };
            page.extend((levels.len() as u32).to_le_bytes().into_iter().chain(levels));
        }
        page.push(width as u8);
        page.extend(bit_packed(keys.iter().flatten().copied(), width));
        write(Page::DataPage {
            buf: page.into(),
            num_values: keys.len() as u32,
            encoding: Encoding::RLE_DICTIONARY,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
    }
    let bytes = sink.into_inner()?;

    let mut used = vec![false; categories.len()];
    keys.iter().flatten().for_each(|&key| used[key as usize] = true);
    let used = categories.iter().zip(used).filter_map(|(value, used)| value.filter(|_| used));
    let (least, most) = (
        used.clone().min().map(|value| value.to_vec().into()),
        used.max().map(|value| value.to_vec().into()),
    );
    let nulls = keys.iter().filter(|key| key.is_none()).count() as u64;
    let metadata = ColumnChunkMetaData::builder(column)
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
        .set_num_values(keys.len() as i64)
        .set_total_compressed_size(bytes.len() as i64)
        .set_total_uncompressed_size(bytes.len() as i64)
        .set_dictionary_page_offset(Some(0))
        .set_data_page_offset(dictionary.bytes_written as i64)
        .set_statistics(Statistics::byte_array(least, most, None, Some(nulls), false))
        .build()?;
    let (bytes_written, rows_written) = (bytes.len() as u64, keys.len() as u64);
    Ok((
        bytes.into(),
        ColumnCloseResult {
            bytes_written,
            rows_written,
            metadata,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        },
    ))
}

/// Parquet's hybrid encoding of `count` ones, as one run. Postcard's integers are ULEB128 too.
fn ones(count: usize) -> Vec<u8> {
    postcard::to_stdvec(&(count << 1, 1_u8)).expect("numbers")
}

/// Parquet's hybrid encoding, as bit-packed runs only. At most 63 groups of eight values keep a
/// run's header to one byte.
fn bit_packed(values: impl Iterator<Item = u32>, width: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    for run in values.collect::<Vec<_>>().chunks(63 * 8) {
        let groups = run.len().div_ceil(8);
        bytes.push((groups << 1 | 1) as u8);
        let (mut pending, mut bits) = (0_u64, 0);
        for value in run.iter().copied().chain(std::iter::repeat(0)).take(groups * 8) {
            (pending, bits) = (pending | u64::from(value) << bits, bits + width);
            while bits >= 8 {
                bytes.push(pending as u8);
                (pending, bits) = (pending >> 8, bits - 8);
            }
        }
    }
    bytes
}
