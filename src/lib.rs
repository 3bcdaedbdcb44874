#![doc = include_str!("../README.md")]

pub mod adasum;
pub mod border;
pub mod channel;
pub mod collective;
pub mod comm;
pub mod config;
#[cfg(feature = "cli")]
pub mod dataset;
mod error;
#[cfg(feature = "arrow")]
pub mod frame;
#[cfg(test)]
mod fuzz;
mod job;
pub mod memory;
mod runtime;
pub mod service;
pub mod shuffle;
#[cfg(feature = "timeline")]
pub mod timeline;

/// The Arrow crates that this build uses.
#[cfg(feature = "arrow")]
pub mod arrow {
    pub use {
        arrow_array as array, arrow_buffer as buffer, arrow_cast as cast, arrow_data as data,
        arrow_ipc as ipc, arrow_schema as schema, arrow_select as select,
    };
}

/// The cudarc that this build uses.
#[cfg(feature = "cuda")]
pub use cudarc;

pub use comm::{Communicator, CommunicatorExt, Rank, Tag};
pub use config::Config;
pub use error::{Error, Result};
/// For the methods of streams and sinks.
pub use futures;
pub use job::{BoxError, Comm, Cores, DeviceTransferError, run, run_with};
pub use memory::{Buffer, BufferMut, DeviceBuffer};
/// Plain number types that the standard library lacks.
pub use {
    half::{bf16, f16},
    num_complex::{Complex32, Complex64},
};
