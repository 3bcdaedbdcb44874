//! Writing the partitions, and publishing them.

mod categories;
mod parquet;
mod parquet_schema;
mod publish;
mod record;
mod writer;

pub(super) use parquet::ParquetOutput;
pub(super) use publish::{Staging, Target, check_staging_visible};
pub(super) use record::{RECORD_KEY, Record};
pub(super) use writer::write_partitions;
