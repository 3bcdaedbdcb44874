//! How many bytes the rows of an array need, as against how many its buffers keep alive.

use arrow_array::cast::AsArray;
use arrow_array::types::ByteViewType;
use arrow_array::{Array, GenericByteViewArray, OffsetSizeTrait, RecordBatch};
use arrow_schema::DataType;

/// About how many bytes the batch's rows take once they are copied out of their parents.
pub(crate) fn logical_size(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| array_size(column)).sum()
}

pub(crate) fn array_size(array: &dyn Array) -> usize {
    let rows = array.len();
    let share = |child: &dyn Array, used: usize| {
        array_size(child).div_ceil(child.len().max(1)).saturating_mul(used)
    };
    match array.data_type() {
        DataType::Null | DataType::Boolean => rows.div_ceil(8),
        DataType::Utf8 => spanned(array.as_string::<i32>().offsets(), |_, len| len),
        DataType::LargeUtf8 => spanned(array.as_string::<i64>().offsets(), |_, len| len),
        DataType::Binary => spanned(array.as_binary::<i32>().offsets(), |_, len| len),
        DataType::LargeBinary => spanned(array.as_binary::<i64>().offsets(), |_, len| len),
        DataType::Utf8View => views_size(array.as_string_view()),
        DataType::BinaryView => views_size(array.as_binary_view()),
        DataType::FixedSizeBinary(width) => rows * *width as usize,
        DataType::List(_) => {
            list_size(array.as_list::<i32>().offsets(), array.as_list::<i32>().values())
        }
        DataType::LargeList(_) => {
            list_size(array.as_list::<i64>().offsets(), array.as_list::<i64>().values())
        }
        DataType::Map(..) => list_size(array.as_map().offsets(), array.as_map().entries()),
        DataType::ListView(_) => {
            let views = array.as_list_view::<i32>();
            8 * rows + share(views.values(), views.sizes().iter().map(|&len| len as usize).sum())
        }
        DataType::LargeListView(_) => {
            let views = array.as_list_view::<i64>();
            16 * rows + share(views.values(), views.sizes().iter().map(|&len| len as usize).sum())
        }
        DataType::FixedSizeList(..) => array_size(array.as_fixed_size_list().values()),
        DataType::Struct(_) => {
            array.as_struct().columns().iter().map(|column| array_size(column)).sum()
        }
        DataType::Dictionary(..) => {
            let dictionary = array.as_any_dictionary();
            array_size(dictionary.keys())
                + share(dictionary.values(), rows.min(dictionary.values().len()))
        }
        DataType::Union(..) | DataType::RunEndEncoded(..) => {
            let children = array.to_data().into_parts().5.into_iter().map(arrow_array::make_array);
            rows + children.map(|child| share(&child, rows.min(child.len()))).sum::<usize>()
        }
        primitive => rows * primitive.primitive_width().unwrap_or(0),
    }
}

/// The offsets' own bytes, and `size` of the start and length of what they span.
fn spanned<O: OffsetSizeTrait>(offsets: &[O], size: impl FnOnce(usize, usize) -> usize) -> usize {
    let (first, last) = (offsets[0].as_usize(), offsets[offsets.len() - 1].as_usize());
    size_of_val(offsets) + size(first, last - first)
}

fn list_size<O: OffsetSizeTrait>(offsets: &[O], elements: &dyn Array) -> usize {
    spanned(offsets, |start, len| array_size(&elements.slice(start, len)))
}

/// Views are only read if their text is so large that they may be using just a part of it.
fn views_size<T: ByteViewType + ?Sized>(views: &GenericByteViewArray<T>) -> usize {
    let text: usize = views.data_buffers().iter().map(|buffer| buffer.len()).sum();
    16 * views.len() + if text <= 64 * views.len() { text } else { views.total_buffer_bytes_used() }
}
