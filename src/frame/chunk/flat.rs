//! Columns that are scattered straight into the chunks: numbers, booleans, strings and the keys of
//! small dictionaries. Each input is read once, in order.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, OffsetSizeTrait};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::{ArrayData, MAX_INLINE_VIEW_LEN};
use arrow_schema::{ArrowError, DataType, Field};
use bytemuck::Pod;

use super::layout::{ChunkWriter, Extent, Node};
use super::{Column, Routes};
use crate::error::Result;
use crate::memory::prefetch;

/// A flat column: what all kinds share, and the values of its own kind.
struct Flat<'a> {
    /// Each input array, with the routes of its rows.
    inputs: Vec<(ArrayData, &'a [(u32, u32)])>,
    has_nulls: bool,
    kind: Kind,
}

enum Kind {
    Bits,
    /// Values of this width, and what they refer to.
    Fixed(usize, Shared),
    /// Offsets of this width, and each chunk's bytes of text.
    Offsets(usize, Vec<usize>),
    /// Each chunk's bytes of text that do not fit in their views.
    Views(Vec<usize>),
}

/// What every chunk gets a whole copy of.
enum Shared {
    Nothing,
    Dictionary(ArrayData),
    /// The text of views.
    Buffers(Vec<Buffer>),
}

/// Gives `None` for a column that needs the general path.
pub(super) fn column<'a>(
    field: &Field,
    arrays: &[&ArrayRef],
    routes: &'a Routes,
) -> Result<Option<Box<dyn Column + 'a>>> {
    let mut rest = &routes.rows[..];
    let with_routes = |array: &&ArrayRef| {
        (array.to_data(), rest.split_off(..array.len()).expect("a route for each row"))
    };
    let inputs: Vec<_> = arrays.iter().map(with_routes).collect();
    let chunks = routes.counts.len();
    let is_worth_sharing = |bytes: usize| bytes.saturating_mul(chunks) <= 4 * routes.rows.len();
    let kind = match field.data_type() {
        DataType::Boolean => Kind::Bits,
        DataType::Utf8 | DataType::Binary => Kind::Offsets(4, text_sizes::<i32>(&inputs, chunks)?),
        DataType::LargeUtf8 | DataType::LargeBinary => {
            Kind::Offsets(8, text_sizes::<i64>(&inputs, chunks)?)
        }
        DataType::Utf8View | DataType::BinaryView => {
            let text = &inputs[0].0.buffers()[1..];
            let places = |text: &[Buffer]| {
                text.iter().map(|buffer| buffer.as_ptr_range()).collect::<Vec<_>>()
            };
            if is_worth_sharing(text.iter().map(|buffer| buffer.len() + 16).sum())
                && inputs.iter().all(|(data, _)| places(&data.buffers()[1..]) == places(text))
            {
                Kind::Fixed(size_of::<u128>(), Shared::Buffers(text.to_vec()))
            } else {
                let Some(sizes) = view_sizes(&inputs, &routes.counts) else { return Ok(None) };
                Kind::Views(sizes)
            }
        }
        DataType::Dictionary(key, _) => {
            let values = arrays[0].as_any_dictionary().values().to_data();
            let mut extent = Extent::new();
            extent.array(&values);
            if !is_worth_sharing(extent.body()) {
                return Ok(None);
            }
            Kind::Fixed(key.primitive_width().unwrap_or(0), Shared::Dictionary(values))
        }
        DataType::FixedSizeBinary(width @ (1 | 2 | 4 | 8 | 16 | 32)) => {
            Kind::Fixed(*width as usize, Shared::Nothing)
        }
        other => {
            let Some(width) = other.primitive_width() else { return Ok(None) };
            Kind::Fixed(width, Shared::Nothing)
        }
    };
    let has_nulls = inputs.iter().any(|(data, _)| data.null_count() > 0);
    Ok(Some(Box::new(Flat { inputs, has_nulls, kind })))
}

impl Flat<'_> {
    /// The lengths of a chunk's buffers, other than the validity bitmap.
    fn buffers(&self, chunk: usize, rows: usize) -> (usize, Option<usize>) {
        match &self.kind {
            Kind::Bits => (rows.div_ceil(8), None),
            Kind::Fixed(width, _) => (rows * width, None),
            Kind::Offsets(width, text) => ((rows + 1) * width, Some(text[chunk])),
            Kind::Views(text) => (rows * size_of::<u128>(), Some(text[chunk])),
        }
    }

    fn shared_text(&self) -> &[Buffer] {
        if let Kind::Fixed(_, Shared::Buffers(text)) = &self.kind { text } else { &[] }
    }

    fn scatter_fixed<const WIDTH: usize>(&self, outputs: Vec<&mut [u8]>) {
        let mut outputs: Vec<_> =
            outputs.into_iter().map(|output| output.as_chunks_mut::<WIDTH>().0).collect();
        for (data, routes) in &self.inputs {
            let values = &data.buffers()[0].as_chunks::<WIDTH>().0[data.offset()..];
            for (value, &(chunk, row)) in values.iter().zip(*routes) {
                let slot = &mut outputs[chunk as usize][row as usize];
                prefetch_after(slot);
                *slot = *value;
            }
        }
    }

    fn scatter_text<O: OffsetSizeTrait + Pod>(
        &self,
        offsets: Vec<&mut [u8]>,
        texts: Vec<&mut [u8]>,
    ) {
        let mut outputs: Vec<(&mut [O], Text<'_>)> = offsets
            .into_iter()
            .map(bytemuck::cast_slice_mut)
            .zip(texts.into_iter().map(Text::new))
            .collect();
        outputs.iter_mut().for_each(|(offsets, _)| offsets[0] = O::zero());
        for (data, routes) in &self.inputs {
            let source = data.buffers()[1].as_slice();
            for (bounds, &(chunk, row)) in data.buffer::<O>(0).windows(2).zip(*routes) {
                let (offsets, text) = &mut outputs[chunk as usize];
                text.append(&source[bounds[0].as_usize()..], (bounds[1] - bounds[0]).as_usize());
                prefetch_after(&offsets[row as usize]);
                offsets[row as usize + 1] = O::usize_as(text.len);
            }
        }
    }

    fn scatter_views(&self, views: Vec<&mut [u8]>, texts: Vec<&mut [u8]>) {
        let mut outputs: Vec<(&mut [u128], Text<'_>)> = views
            .into_iter()
            .map(bytemuck::cast_slice_mut)
            .zip(texts.into_iter().map(Text::new))
            .collect();
        for (data, routes) in &self.inputs {
            let sources = &data.buffers()[1..];
            for (&view, &(chunk, row)) in data.buffer::<u128>(0).iter().zip(*routes) {
                let (views, text) = &mut outputs[chunk as usize];
                prefetch_after(&views[row as usize]);
                views[row as usize] = if view as u32 <= MAX_INLINE_VIEW_LEN {
                    view
                } else {
                    // The length and the prefix stay. The buffer becomes 0, and the offset ours.
                    let moved = u128::from(view as u64) | (text.len as u128) << 96;
                    text.append(
                        &sources[(view >> 64) as u32 as usize][(view >> 96) as usize..],
                        view as u32 as usize,
                    );
                    moved
                };
            }
        }
    }

    /// Copies the bits that `bits` gives for each input. `None` stands for all ones.
    fn scatter_bits(
        &self,
        mut outputs: Vec<&mut [u8]>,
        bits: impl Fn(&ArrayData) -> Option<BooleanBuffer>,
    ) {
        let zeros = |data| bits(data).map_or(0, |bits| bits.len() - bits.count_set_bits());
        let mostly_ones = self
            .inputs
            .iter()
            .map(|(data, _)| data.len() as isize - 2 * zeros(data) as isize)
            .sum::<isize>()
            >= 0;
        outputs.iter_mut().for_each(|output| output.fill(if mostly_ones { 0xff } else { 0 }));
        for (data, routes) in &self.inputs {
            let bits = bits(data).unwrap_or_else(|| BooleanBuffer::new_set(data.len()));
            let exceptions = if mostly_ones { !&bits } else { bits };
            for (chunk, row) in exceptions.set_indices().map(|index| routes[index]) {
                outputs[chunk as usize][row as usize / 8] ^= 1 << (row % 8);
            }
        }
    }
}

impl Column for Flat<'_> {
    fn measure(&self, routes: &Routes, extents: &mut [Extent]) {
        for (chunk, (extent, &rows)) in extents.iter_mut().zip(&routes.counts).enumerate() {
            let (values, text) = self.buffers(chunk, rows);
            extent.node();
            [self.has_nulls.then(|| rows.div_ceil(8)), Some(values), text]
                .into_iter()
                .flatten()
                .for_each(|len| extent.buffer(len));
            self.shared_text().iter().for_each(|buffer| extent.buffer(buffer.len()));
            if let Kind::Fixed(_, Shared::Dictionary(dictionary)) = &self.kind {
                extent.array(dictionary);
            }
        }
    }

    fn write(&self, routes: &Routes, chunks: &mut [ChunkWriter<'_>]) {
        let (mut validity, mut values, mut texts) =
            (Vec::new(), Vec::with_capacity(chunks.len()), Vec::new());
        for (chunk, (writer, &rows)) in chunks.iter_mut().zip(&routes.counts).enumerate() {
            let (len, text) = self.buffers(chunk, rows);
            writer.node(Node {
                len: rows,
                offset: 0,
                has_nulls: self.has_nulls,
                buffers: 1 + usize::from(text.is_some()) + self.shared_text().len(),
            });
            validity.extend(self.has_nulls.then(|| writer.buffer(rows.div_ceil(8))));
            values.push(writer.buffer(len));
            texts.extend(text.map(|len| writer.buffer(len)));
            self.shared_text()
                .iter()
                .for_each(|buffer| writer.buffer(buffer.len()).copy_from_slice(buffer));
            if let Kind::Fixed(_, Shared::Dictionary(dictionary)) = &self.kind {
                writer.array(dictionary);
            }
        }
        if self.has_nulls {
            self.scatter_bits(validity, |data| data.nulls().cloned().map(NullBuffer::into_inner));
        }
        match self.kind {
            Kind::Bits => self.scatter_bits(values, |data| {
                Some(BooleanBuffer::new(data.buffers()[0].clone(), data.offset(), data.len()))
            }),
            Kind::Fixed(1, _) => self.scatter_fixed::<1>(values),
            Kind::Fixed(2, _) => self.scatter_fixed::<2>(values),
            Kind::Fixed(4, _) => self.scatter_fixed::<4>(values),
            Kind::Fixed(8, _) => self.scatter_fixed::<8>(values),
            Kind::Fixed(16, _) => self.scatter_fixed::<16>(values),
            Kind::Fixed(32, _) => self.scatter_fixed::<32>(values),
            Kind::Fixed(width, _) => unreachable!("no Arrow value is {width} bytes wide"),
            Kind::Offsets(4, _) => self.scatter_text::<i32>(values, texts),
            Kind::Offsets(..) => self.scatter_text::<i64>(values, texts),
            Kind::Views(_) => self.scatter_views(values, texts),
        }
    }
}

/// The CPU follows only a few streams of writes by itself, and without this each new cache line of
/// each chunk would stall the scatter.
#[inline(always)]
fn prefetch_after<T: ?Sized>(place: &T) {
    prefetch(place, 128);
}

/// A chunk's buffer of text, being filled.
struct Text<'a> {
    bytes: &'a mut [u8],
    len: usize,
}

impl<'a> Text<'a> {
    fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, len: 0 }
    }

    /// Appends the first `len` bytes of `source`. A short string is copied as a block of fixed size,
    /// which needs no call and no branch on its length. The next string overwrites the excess.
    #[inline(always)]
    fn append(&mut self, source: &[u8], len: usize) {
        const BLOCK: usize = 48;
        let target = &mut self.bytes[self.len..];
        prefetch_after(target);
        match (source.first_chunk::<BLOCK>(), target.first_chunk_mut::<BLOCK>()) {
            (Some(source), Some(target)) if len <= BLOCK => *target = *source,
            _ => target[..len].copy_from_slice(&source[..len]),
        }
        self.len += len;
    }
}

fn text_sizes<O: OffsetSizeTrait>(
    inputs: &[(ArrayData, &[(u32, u32)])],
    chunks: usize,
) -> Result<Vec<usize>> {
    let mut sizes = vec![0; chunks];
    for (data, routes) in inputs {
        for (bounds, &(chunk, _)) in data.buffer::<O>(0).windows(2).zip(*routes) {
            sizes[chunk as usize] += (bounds[1] - bounds[0]).as_usize();
        }
    }
    match sizes.iter().find(|&&size| size > O::MAX_OFFSET) {
        Some(&size) => Err(ArrowError::OffsetOverflowError(size).into()),
        None => Ok(sizes),
    }
}

/// Gives `None` if copying the strings out is not worth it, because views share their bytes, or not
/// possible in one buffer.
fn view_sizes(inputs: &[(ArrayData, &[(u32, u32)])], counts: &[usize]) -> Option<Vec<usize>> {
    let (mut sizes, mut shared) = (vec![0; counts.len()], 0);
    for (data, routes) in inputs {
        shared += data.buffers()[1..].iter().map(|buffer| buffer.len()).sum::<usize>();
        for (&view, &(chunk, _)) in data.buffer::<u128>(0).iter().zip(*routes) {
            sizes[chunk as usize] +=
                if view as u32 > MAX_INLINE_VIEW_LEN { view as u32 as usize } else { 0 };
        }
    }
    let limit = |rows: usize| (2 * shared).max(64 * rows).min(i32::MAX as usize);
    sizes.iter().zip(counts).all(|(&size, &rows)| size <= limit(rows)).then_some(sizes)
}
