//! Compressing whole buffers, for the wire and for spill.
//!
//! A compressed buffer is its plain length as 8 little-endian bytes, then the codec's block.

use super::{Buffer, Memory};
use crate::config::Codec;
use crate::error::{Error, Result};

/// Shorter buffers are not worth the attempt.
const LEAST_BYTES: usize = 512;
const PREFIX: usize = size_of::<u64>();
const ZSTD_LEVEL: i32 = 1;

/// Gives `data` compressed, or as it is if that would save less than an eighth.
pub(crate) fn compress(codec: Codec, data: Buffer, memory: &Memory) -> Result<(Codec, Buffer)> {
    if codec == Codec::None || data.len() < LEAST_BYTES {
        return Ok((Codec::None, data));
    }
    let mut scratch =
        memory.allocate(PREFIX + lz4_flex::block::get_maximum_output_size(data.len()))?;
    let (prefix, block) = scratch.split_at_mut(PREFIX);
    prefix.copy_from_slice(&(data.len() as u64).to_le_bytes());
    let len = match codec {
        Codec::Zstd => zstd::bulk::compress_to_buffer(&data, block, ZSTD_LEVEL).ok(),
        _ => lz4_flex::block::compress_into(&data, block).ok(),
    };
    match len.filter(|&len| len < data.len() / 8 * 7) {
        // A copy, so that the result does not keep the scratch buffer alive.
        Some(len) => Ok((codec, memory.copy(&scratch[..PREFIX + len])?)),
        None => Ok((Codec::None, data)),
    }
}

pub(crate) fn decompress(codec: Codec, data: Buffer, memory: &Memory) -> Result<Buffer> {
    if codec == Codec::None {
        return Ok(data);
    }
    let damaged = || Error::Malformed(format!("{codec:?} block"));
    let (len, block) = data.split_first_chunk().ok_or_else(damaged)?;
    // Neither codec can shrink anything this much.
    let len = usize::try_from(u64::from_le_bytes(*len))
        .ok()
        .filter(|len| len >> 16 <= block.len())
        .ok_or_else(damaged)?;
    let mut plain = memory.allocate(len)?;
    let written = match codec {
        Codec::Zstd => zstd::bulk::decompress_to_buffer(block, &mut plain).ok(),
        _ => lz4_flex::block::decompress_into(block, &mut plain).ok(),
    };
    if written == Some(len) { Ok(plain.freeze()) } else { Err(damaged()) }
}
