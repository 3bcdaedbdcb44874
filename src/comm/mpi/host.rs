//! A communicator that belongs to the program that we live in.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::sync::Arc;

use ::mpi::ffi;

use super::background::Background;
use super::raw::{Called, Handle, RawComm, check, output};
use crate::error::{Error, Result};

/// A host application's MPI communicator, for [`Mpi::duplicate`](super::Mpi::duplicate) or
/// [`Mpi::attach`](super::Mpi::attach). One of the `mpi` crate's converts into it by reference.
#[derive(Clone, Copy)]
pub struct HostComm<'a>(RawComm, PhantomData<&'a ()>);

impl<'a, C: ::mpi::traits::Communicator> From<&'a C> for HostComm<'a> {
    fn from(comm: &'a C) -> Self {
        Self(Handle(comm.as_raw()), PhantomData)
    }
}

impl HostComm<'_> {
    /// From C's `MPI_Comm`.
    ///
    /// # Safety
    ///
    /// `comm` is a valid handle or `MPI_COMM_NULL`, and stays so while the result is in use.
    pub unsafe fn from_raw(comm: ffi::MPI_Comm) -> Self {
        Self(Handle(comm), PhantomData)
    }

    /// From a Fortran handle, which is also what mpi4py's `comm.py2f()` gives.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw), and MPI is initialised.
    pub unsafe fn from_fortran(comm: i32) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::from_raw(ffi::RSMPI_Comm_f2c(comm)) }
    }

    /// The handle, if it is one of a single group of ranks.
    pub(super) fn checked(self) -> Result<RawComm> {
        // SAFETY: the handle is valid if it is not null, and MPI writes the flag.
        let usable = unsafe {
            self.0.0 != ffi::RSMPI_COMM_NULL
                && output(|inter| ffi::MPI_Comm_test_inter(self.0.0, inter))
                    .is_ok_and(|inter| inter == 0)
        };
        if usable {
            Ok(self.0)
        } else {
            Err(Error::Invalid("the host's communicator is null, or an intercommunicator".into()))
        }
    }
}

impl std::fmt::Debug for HostComm<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("HostComm")
    }
}

/// Makes `MPI_Finalize` stop `background` first, whoever calls it. The standard has it delete the
/// attributes of `MPI_COMM_SELF` before anything else, for this purpose.
pub(super) fn stop_at_finalize(background: &Arc<Background>) -> Called<()> {
    unsafe extern "C" fn on_delete(
        _: ffi::MPI_Comm,
        _: c_int,
        value: *mut c_void,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: this is the reference that was leaked below, and MPI deletes it once.
        unsafe { Arc::from_raw(value.cast::<Background>()) }.stop();
        ffi::MPI_SUCCESS as c_int
    }
    unsafe extern "C" fn never_copy(
        _: ffi::MPI_Comm,
        _: c_int,
        _: *mut c_void,
        _: *mut c_void,
        _: *mut c_void,
        copied: *mut c_int,
    ) -> c_int {
        // SAFETY: MPI passes a valid flag.
        unsafe { copied.write(0) };
        ffi::MPI_SUCCESS as c_int
    }
    // SAFETY: the callbacks have MPI's signatures. A key may be freed while an attribute uses it.
    unsafe {
        let mut key = output(|key| {
            ffi::MPI_Comm_create_keyval(
                Some(never_copy),
                Some(on_delete),
                key,
                std::ptr::null_mut(),
            )
        })?;
        check(ffi::MPI_Comm_set_attr(
            ffi::RSMPI_COMM_SELF,
            key,
            Arc::into_raw(Arc::clone(background)).cast_mut().cast(),
        ))?;
        check(ffi::MPI_Comm_free_keyval(&mut key))
    }
}
