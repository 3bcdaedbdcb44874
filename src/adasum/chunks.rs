//! Tensors as a list of chunks. A large tensor is cut in place, and small ones are copied together.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use smallvec::{SmallVec, smallvec};

use crate::collective::{Float, Lane, cut, join};
use crate::error::Result;
use crate::memory::BufferMut;

/// A message costs as much as copying a tensor of this size there and back.
const FUSED_BYTES: usize = 16 << 10;

pub(super) struct Chunk {
    pub data: BufferMut,
    pub contents: Contents,
}

pub(super) struct Contents {
    /// Each tensor's number, and its bytes within the chunk.
    pub parts: SmallVec<[(usize, Range<usize>); 1]>,
    /// Whether it is a copy of whole tensors.
    fused: bool,
}

/// Takes the large tensors. There are enough chunks for `ranks` to share, unless they would be tiny.
pub(super) fn gather<T: Float>(
    lane: Lane<'_>,
    tensors: &mut [&mut Vec<T>],
    chunk_bytes: usize,
    ranks: usize,
) -> Result<Vec<Chunk>> {
    let total: usize = tensors.iter().map(|values| size_of_val(&values[..])).sum();
    let most = total.div_ceil(ranks).max(FUSED_BYTES).min(chunk_bytes) / size_of::<T>();
    let (mut chunks, mut fusions) = (Vec::new(), Vec::<Contents>::new());
    for (tensor, values) in tensors.iter_mut().enumerate().filter(|(_, values)| !values.is_empty())
    {
        let bytes = size_of_val(&values[..]);
        if bytes > FUSED_BYTES || values.len() > most {
            let each = values.len().div_ceil(values.len().div_ceil(most)) * size_of::<T>();
            chunks.extend(cut(std::mem::take(*values).into(), each).into_iter().map(|data| {
                Chunk {
                    contents: Contents { parts: smallvec![(tensor, 0..data.len())], fused: false },
                    data,
                }
            }));
            continue;
        }
        match fusions.last_mut().map(|last| (last.parts[last.parts.len() - 1].1.end, last)) {
            Some((end, last)) if end + bytes <= most * size_of::<T>() => {
                last.parts.push((tensor, end..end + bytes))
            }
            _ => fusions.push(Contents { parts: smallvec![(tensor, 0..bytes)], fused: true }),
        }
    }
    for contents in fusions {
        let parts: Vec<&[u8]> =
            contents.parts.iter().map(|(tensor, _)| cast_slice(tensors[*tensor])).collect();
        chunks.push(Chunk { data: lane.concatenate(&parts)?, contents });
    }
    // Ranks take chunks in turn, so this evens out their shares.
    chunks.sort_by_key(|chunk| std::cmp::Reverse(chunk.data.len()));
    Ok(chunks)
}

/// Puts the chunks, in any order, back into the tensors.
pub(super) fn scatter<T: Float>(chunks: Vec<Chunk>, tensors: &mut [&mut Vec<T>]) {
    let mut pieces: Vec<Vec<BufferMut>> = tensors.iter().map(|_| Vec::new()).collect();
    for Chunk { data, contents } in chunks {
        if contents.fused {
            for (tensor, bytes) in contents.parts {
                cast_slice_mut(tensors[tensor]).copy_from_slice(&data[bytes]);
            }
        } else {
            pieces[contents.parts[0].0].push(data);
        }
    }
    for (values, pieces) in tensors.iter_mut().zip(pieces).filter(|(_, pieces)| !pieces.is_empty())
    {
        **values = join(pieces);
    }
}
