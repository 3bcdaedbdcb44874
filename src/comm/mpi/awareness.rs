//! Whether the MPI library takes GPU memory. Its version says nothing about that.

use std::ffi::{CStr, c_int, c_void};

use crate::config::Choice;

/// MPICH's and Cray's number for CUDA.
const MPIX_GPU_SUPPORT_CUDA: c_int = 0;

/// MPI must be initialised.
pub(in crate::comm) fn is_cuda_aware(awareness: Choice) -> bool {
    type ByKind = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
    type ForCuda = unsafe extern "C" fn() -> c_int;
    if awareness != Choice::Auto {
        return awareness == Choice::Yes;
    }
    // SAFETY: the libraries that have these functions declare them so, and they only answer.
    unsafe {
        let find = |name: &CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let by_kind =
            std::mem::transmute::<*mut c_void, Option<ByKind>>(find(c"MPIX_GPU_query_support"));
        let for_cuda =
            std::mem::transmute::<*mut c_void, Option<ForCuda>>(find(c"MPIX_Query_cuda_support"));
        let mut answer = 0;
        match by_kind {
            Some(ask) => ask(MPIX_GPU_SUPPORT_CUDA, &mut answer) == 0 && answer != 0,
            None => for_cuda.is_some_and(|ask| ask() != 0),
        }
    }
}
