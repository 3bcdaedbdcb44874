//! Loading and launching the kernel. It ships as PTX, so that it needs no compiler but the driver's.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};

use super::{bind, failed};
use crate::error::Result;
use crate::memory::device::driver::{Precision, RowSums};

const PTX: &str = concat!(include_str!("kernels.ptx"), "\0");
const THREADS: usize = 256;
/// Enough to fill any GPU. Each thread then takes several values.
const MAX_BLOCKS: usize = 1 << 16;

pub(super) struct Kernels {
    context: Arc<CudaContext>,
    module: sys::CUmodule,
    single: sys::CUfunction,
    double: sys::CUfunction,
}

// SAFETY: the driver's handles may be used from any thread that has their context.
unsafe impl Send for Kernels {}
// SAFETY: as above.
unsafe impl Sync for Kernels {}

impl Kernels {
    pub fn load(context: &Arc<CudaContext>) -> Result<Self> {
        bind(context)?;
        // SAFETY: the text ends with a zero, and the module is the driver's own.
        let loaded = unsafe {
            result::module::load_data(PTX.as_ptr().cast()).and_then(|module| {
                let single = result::module::get_function(module, c"sum_rows_f32".into())?;
                let double = result::module::get_function(module, c"sum_rows_f64".into())?;
                Ok(Self { context: Arc::clone(context), module, single, double })
            })
        };
        loaded.map_err(failed("loading the kernels"))
    }

    /// # Safety
    ///
    /// The job's memory is valid until it is done, and the stream's context is current.
    pub unsafe fn sum_rows(&self, job: RowSums, stream: sys::CUstream) -> Result<()> {
        let RowSums { to, from, targets, bounds, sources, rows, width, precision, accumulate } =
            job;
        let blocks = (rows * width).div_ceil(THREADS).min(MAX_BLOCKS) as u32;
        if blocks == 0 {
            return Ok(());
        }
        let function = if precision == Precision::Single { self.single } else { self.double };
        let mut arguments = [to, from, targets, bounds, sources, rows, width, accumulate.into()]
            .map(|word| word as u64);
        let mut pointers = arguments.each_mut().map(|argument| std::ptr::from_mut(argument).cast());
        // SAFETY: the kernel takes these eight words, which the driver copies during the call.
        let launched = unsafe {
            result::launch_kernel(
                function,
                (blocks, 1, 1),
                (THREADS as u32, 1, 1),
                0,
                stream,
                &mut pointers,
            )
        };
        launched.map_err(failed("cuLaunchKernel"))
    }
}

impl Drop for Kernels {
    fn drop(&mut self) {
        if bind(&self.context).is_ok() {
            // SAFETY: the module is ours, and each stream that could launch from it is gone.
            let _ = unsafe { result::module::unload(self.module) };
        }
    }
}
