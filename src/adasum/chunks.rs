//! Tensors as a list of chunks. A large tensor is cut in place, and small ones are copied together.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::collective::{Call, Lendable, cut};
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
pub(super) fn gather(
    call: &mut Call<'_>,
    tensors: &mut [&mut dyn Lendable],
    value_bytes: usize,
    chunk_bytes: usize,
    ranks: usize,
) -> Result<Vec<Chunk>> {
    let total: usize = tensors.iter_mut().map(|values| values.bytes().len()).sum();
    let most = total.div_ceil(ranks).max(FUSED_BYTES).min(chunk_bytes) / value_bytes * value_bytes;
    let (mut chunks, mut fusions) = (Vec::new(), Vec::<Contents>::new());
    for (tensor, values) in tensors.iter_mut().enumerate() {
        let bytes = values.bytes().len();
        if bytes == 0 {
            continue;
        }
        if bytes > FUSED_BYTES.min(most) {
            let each = bytes.div_ceil(bytes.div_ceil(most)).next_multiple_of(value_bytes);
            chunks.extend(cut(call.lend(*values), each).into_iter().map(|data| Chunk {
                contents: Contents { parts: smallvec![(tensor, 0..data.len())], fused: false },
                data,
            }));
            continue;
        }
        match fusions.last_mut().map(|last| (last.parts[last.parts.len() - 1].1.end, last)) {
            Some((end, last)) if end + bytes <= most => last.parts.push((tensor, end..end + bytes)),
            _ => fusions.push(Contents { parts: smallvec![(tensor, 0..bytes)], fused: true }),
        }
    }
    for contents in fusions {
        let mut data = call.lane().allocate(contents.parts[contents.parts.len() - 1].1.end)?;
        for (tensor, bytes) in contents.parts.iter().cloned() {
            data[bytes].copy_from_slice(tensors[tensor].bytes());
        }
        chunks.push(Chunk { data, contents });
    }
    // Ranks take chunks in turn, so this evens out their shares.
    chunks.sort_by_key(|chunk| std::cmp::Reverse(chunk.data.len()));
    Ok(chunks)
}

/// Puts the chunks, in any order, back into the tensors.
pub(super) fn scatter(chunks: Vec<Chunk>, tensors: &mut [&mut dyn Lendable]) {
    let mut pieces: Vec<Vec<BufferMut>> = tensors.iter().map(|_| Vec::new()).collect();
    for Chunk { data, contents } in chunks {
        if contents.fused {
            for (tensor, bytes) in contents.parts {
                tensors[tensor].bytes().copy_from_slice(&data[bytes]);
            }
        } else {
            pieces[contents.parts[0].0].push(data);
        }
    }
    for (values, pieces) in tensors.iter_mut().zip(pieces).filter(|(_, pieces)| !pieces.is_empty())
    {
        values.restore(pieces);
    }
}
