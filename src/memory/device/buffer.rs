//! Values on a GPU.
//!
//! Invariant: all work that writes a buffer is on its stream, or is waited for there.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use super::driver::Address;
use super::{Device, Event, Stream};
use crate::error::{Error, Result};
use crate::memory::{Block, Resource};

/// Values of `T` on a GPU. It knows its stream, and the event of its last use there.
///
/// Dropping it frees it in the order of that stream, and only once no transfer uses it.
pub struct DeviceBuffer<T = u8> {
    device: Device,
    allocation: Arc<Allocation>,
    len: usize,
    /// `None` stands for all that the stream has been given by the time that somebody asks.
    last_use: Option<Event>,
    values: PhantomData<T>,
}

/// A block, which goes back when the last user drops it.
pub(crate) struct Allocation {
    block: Option<Block>,
    resource: Arc<dyn Resource>,
    stream: Mutex<Stream>,
    copies: Stream,
}

impl Allocation {
    /// Copies between this memory, which no stream is using, and any other, and blocks until it has.
    ///
    /// # Safety
    ///
    /// Both stretches are valid, and do not overlap.
    pub unsafe fn copy_now(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise, which holds until the wait below is over.
        unsafe { self.copies.queue().copy(to, from, bytes) }?;
        let done = self.copies.record()?;
        done.block();
        done.has_passed().map(drop)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            // SAFETY: the block is from this resource, and only its stream can still use it.
            unsafe { self.resource.free(block, Some(self.stream.get_mut())) }
        }
    }
}

impl Device {
    /// A buffer of `len` values. It is not zeroed: it holds whatever its last user left.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`], with the sizes.
    pub fn allocate<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>()).max(1);
        let allocate = || self.resource.allocate(bytes, Some(&self.stream));
        let block = allocate().or_else(|_| {
            self.reap();
            allocate()
        })?;
        let allocation = Allocation {
            block: Some(block),
            resource: Arc::clone(&self.resource),
            stream: Mutex::new(self.stream.clone()),
            copies: self.shared.copies.clone(),
        };
        Ok(DeviceBuffer {
            device: self.clone(),
            allocation: Arc::new(allocation),
            len,
            last_use: None,
            values: PhantomData,
        })
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// How many values it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its GPU and its stream.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits until its last use on its stream is over.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the GPU has failed.
    pub async fn ready(&mut self) -> Result<()> {
        self.last_use.insert(self.last_use()?).passed().await?;
        self.device.reap();
        Ok(())
    }

    /// Its address, for work that you enqueue on its stream before you next pass it to rankwire.
    pub fn as_device_ptr(&mut self) -> u64 {
        self.last_use = None;
        self.address() as u64
    }

    /// Makes it a buffer of the stream of `device`, whose later work waits for its last use.
    ///
    /// # Errors
    ///
    /// If that is a handle on another device.
    pub fn move_to(&mut self, device: &Device) -> Result<()> {
        self.device.check_same_gpu(device)?;
        device.stream.wait(&self.last_use()?)?;
        *self.allocation.stream.lock() = device.stream.clone();
        self.device = device.clone();
        Ok(())
    }

    /// The same bytes as values of `U`.
    ///
    /// # Errors
    ///
    /// Returns the buffer if they are no whole number of those.
    pub fn cast<U: Pod>(self) -> Result<DeviceBuffer<U>, Self> {
        if self.bytes().checked_rem(size_of::<U>()) != Some(0) {
            return Err(self);
        }
        let len = self.bytes() / size_of::<U>();
        let Self { device, allocation, last_use, .. } = self;
        Ok(DeviceBuffer { device, allocation, len, last_use, values: PhantomData })
    }

    /// Enqueues setting every byte to zero.
    ///
    /// # Errors
    ///
    /// [`Error::Device`].
    pub fn zero(&mut self) -> Result<()> {
        self.zero_range(0..self.len)
    }

    pub(crate) fn zero_range(&mut self, values: Range<usize>) -> Result<()> {
        let (start, bytes) = self.locate(values.start, values.len())?;
        // SAFETY: the range is ours, and is freed in this stream's order.
        self.enqueue(|stream| unsafe { stream.queue().zero(start, bytes) })
    }

    /// Enqueues a copy of `source` over the values from index `at` on.
    ///
    /// # Errors
    ///
    /// If it does not fit, or is of another device.
    pub fn copy_from(&mut self, at: usize, source: &mut Self) -> Result<()> {
        self.device.check_same_gpu(&source.device)?;
        let (start, bytes) = self.locate(at, source.len)?;
        self.device.stream.wait(&source.last_use()?)?;
        // SAFETY: two buffers are apart. The source's stream waits for the copy, just below.
        self.enqueue(|stream| unsafe { stream.queue().copy(start, source.address(), bytes) })?;
        source.used_until(self.last_use()?)
    }

    /// Gives the length before. It may only shrink, or go back to what it was.
    pub(crate) fn set_len(&mut self, len: usize) -> usize {
        std::mem::replace(&mut self.len, len)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    pub(crate) fn address(&self) -> Address {
        self.allocation.block.as_ref().map_or(0, |block| block.start.expose_provenance().get())
    }

    pub(crate) fn allocation(&self) -> Arc<Allocation> {
        Arc::clone(&self.allocation)
    }

    /// The address and the bytes of `count` values from index `at` on.
    pub(crate) fn locate(&self, at: usize, count: usize) -> Result<(Address, usize)> {
        if at.checked_add(count).is_none_or(|end| end > self.len) {
            return Err(Error::Invalid(format!(
                "{count} values at index {at} do not fit a device buffer of {}",
                self.len
            )));
        }
        Ok((self.address() + at * size_of::<T>(), count * size_of::<T>()))
    }

    pub(crate) fn last_use(&self) -> Result<Event> {
        self.last_use.clone().map_or_else(|| self.device.stream.record(), Ok)
    }

    /// Lets `work` use the buffer on its stream.
    pub(crate) fn enqueue<R>(&mut self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        self.last_use = None;
        let result = work(&self.device.stream)?;
        self.last_use = Some(self.device.stream.record()?);
        Ok(result)
    }

    /// Notes work on another stream, which has waited for the last use and ends with `event`.
    pub(crate) fn used_until(&mut self, event: Event) -> Result<()> {
        self.device.stream.wait(self.last_use.insert(event))
    }
}

impl<T> std::fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "DeviceBuffer({} of {})", self.len, std::any::type_name::<T>())
    }
}
