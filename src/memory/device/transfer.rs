//! Copies between a GPU and the host, through pinned memory.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use futures::{Stream, StreamExt, TryStreamExt};

use super::{Device, DeviceBuffer, Event};
use crate::error::Result;
use crate::memory::{Buffer, BufferMut};

/// A long copy goes in pieces of at most this size, so that one is on the bus while the last is used.
pub(crate) const PIECE_BYTES: usize = 2 << 20;

impl Device {
    /// A buffer with a copy of `values`. The copy is enqueued, and not waited for.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) or [`Error::Device`](crate::Error::Device).
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer<T>> {
        let mut buffer = self.allocate(values.len())?;
        buffer.write(0, values)?;
        Ok(buffer)
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// Enqueues a copy of `values` over those from index `at` on.
    ///
    /// # Errors
    ///
    /// If they do not fit, or as for [`Device::upload`].
    pub fn write(&mut self, at: usize, values: &[T]) -> Result<()> {
        self.locate(at, values.len())?;
        let offsets = (at * size_of::<T>()..).step_by(PIECE_BYTES);
        for (offset, piece) in offsets.zip(cast_slice(values).chunks(PIECE_BYTES)) {
            self.write_pinned(offset, self.device().pinned().copy(piece)?)?;
        }
        Ok(())
    }

    /// A copy of the values, once their last write is done.
    ///
    /// # Errors
    ///
    /// As for [`Device::upload`].
    pub async fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(self.len());
        let (mut rest, mut pieces) = (cast_slice_mut(&mut values), std::pin::pin!(self.pieces(0)));
        while let Some(piece) = pieces.try_next().await? {
            rest.split_off_mut(..piece.len()).expect("the pieces add up").copy_from_slice(&piece);
        }
        Ok(values)
    }

    /// Enqueues a copy of `pinned` to the byte `offset`.
    pub(crate) fn write_pinned(&mut self, offset: usize, pinned: Buffer) -> Result<()> {
        assert!(offset + pinned.len() <= self.bytes());
        let (device, to) = (self.device().clone(), self.address() + offset);
        device.reap();
        self.enqueue(|stream| {
            // SAFETY: the place is ours, and the source is kept until the copy is done.
            unsafe { stream.queue().copy(to, pinned.as_ptr().expose_provenance(), pinned.len()) }?;
            device.retire(stream, pinned).map(drop)
        })
    }

    /// A pinned copy of some bytes, with `spare` more after them, once their last write is done.
    pub(crate) fn read_pinned(
        &self,
        bytes: Range<usize>,
        spare: usize,
    ) -> impl Future<Output = Result<BufferMut>> + Send + use<T> {
        assert!(bytes.end <= self.bytes());
        let (device, allocation, from, written) = (
            self.device().clone(),
            self.allocation(),
            self.address() + bytes.start,
            self.last_use(),
        );
        async move {
            // Waiting on the stream for copies would hold up those of other buffers.
            written?.passed().await?;
            device.reap();
            let (mut pinned, copies) =
                (device.pinned().allocate(bytes.len() + spare)?, &device.shared.copies);
            let to = pinned.as_mut_ptr().expose_provenance();
            let mut copying = Copying { device: &device, used: Some((pinned, allocation)) };
            // SAFETY: both sides are kept until the copy is done, even if this future is dropped.
            unsafe { copies.queue().copy(to, from, bytes.len()) }?;
            copies.record().as_ref().map(Event::passed).map_err(Clone::clone)?.await?;
            Ok(copying.used.take().expect("it is taken once").0)
        }
    }

    /// The whole as pinned pieces of about equal length, at least one. The next ones are copied
    /// while the caller has one.
    pub(crate) fn pieces(
        &self,
        spare: usize,
    ) -> impl Stream<Item = Result<BufferMut>> + Send + use<T> {
        let (bytes, count) = (self.bytes(), self.bytes().div_ceil(PIECE_BYTES).max(1));
        let bound = |piece: usize| (piece * bytes.div_ceil(count)).min(bytes);
        let reads: Vec<_> = (0..count)
            .map(|piece| self.read_pinned(bound(piece)..bound(piece + 1), spare))
            .collect();
        futures::stream::iter(reads).buffered(3)
    }
}

/// Retires what a copy uses, if that is not waited for.
struct Copying<'a, U: Send + 'static> {
    device: &'a Device,
    used: Option<U>,
}

impl<U: Send + 'static> Drop for Copying<'_, U> {
    fn drop(&mut self) {
        if let Some(used) = self.used.take() {
            drop(self.device.retire(&self.device.shared.copies, used));
        }
    }
}

/// A message whose pieces go to a GPU as they come.
pub(crate) struct Arriving {
    buffer: DeviceBuffer,
    filled: usize,
}

impl Arriving {
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        Ok(Self { buffer: device.allocate(len)?, filled: 0 })
    }

    pub fn append(&mut self, piece: &[u8]) -> Result<()> {
        self.buffer.write(self.filled, piece)?;
        self.filled += piece.len();
        Ok(())
    }

    pub fn is_for(&self, device: &Device) -> bool {
        self.buffer.device().stream() == device.stream()
    }

    pub fn is_whole(&self) -> bool {
        self.filled == self.buffer.len()
    }

    pub fn into_buffer(self) -> DeviceBuffer {
        self.buffer
    }
}
