//! The part of a rank's budget that reads and writes files. The rest is the shuffle's.

use bytesize::ByteSize;

use crate::error::{Error, Result};
use crate::memory::{Budget, Reservation};

const LEAST_BUDGET: usize = 32 << 20;

/// A batch of this size, and the chunks made from it, stay in the cache.
const BATCH_BYTES: usize = 4 << 20;
const GROUP_BYTES: usize = 128 << 20;

/// Reading ends before writing begins, so they use the same bytes.
pub(super) struct Allowance {
    pub readers: usize,
    pub batch_bytes: usize,
    pub writers: usize,
    /// The size of an output row group before it is encoded.
    pub group_bytes: usize,
    _reserved: Reservation,
}

impl Allowance {
    /// `decoder_bytes` is the most that a decoder holds for any input file.
    pub fn new(budget: &Budget, cores: usize, decoder_bytes: usize) -> Result<Self> {
        let least = LEAST_BUDGET.max(decoder_bytes.saturating_mul(3)).next_multiple_of(1 << 20);
        if budget.limit() < least {
            let limit = ByteSize(budget.limit() as u64);
            return Err(Error::Invalid(format!(
                "a memory limit of {limit} per rank is too small for this input; the smallest that works is {}MiB",
                least >> 20
            )));
        }
        let bytes =
            (budget.limit() / 8 * 3).min((cores + 1) * (2 * GROUP_BYTES).max(2 * decoder_bytes));
        let batch_bytes = BATCH_BYTES.min(bytes / 8);
        let readers = (bytes / (decoder_bytes + 2 * batch_bytes)).clamp(1, cores);
        // Each writer holds a group and its encoding, while one more group is gathered.
        let writers = (bytes / (16 << 20)).clamp(1, cores);
        let group_bytes = (bytes / (2 * writers + 1)).min(GROUP_BYTES);
        Ok(Self { readers, batch_bytes, writers, group_bytes, _reserved: budget.reserve(bytes) })
    }
}
