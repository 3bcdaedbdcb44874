//! The handle that users hold, and running a program on every rank of a job.

mod comm;
mod run;

pub use comm::{Comm, Cores};
pub use run::{BoxError, run, run_with};
