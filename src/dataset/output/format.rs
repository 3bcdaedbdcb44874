//! An output of either format.

use std::fs::File;

use arrow_array::RecordBatch;

use super::ipc::IpcFile;
use super::parquet::{Encoded, ParquetFile};
use super::{IpcOutput, ParquetOutput, Record};
use crate::dataset::{Control, Format};
use crate::error::Result;

pub(in crate::dataset) enum Output {
    Parquet(Box<ParquetOutput>),
    Ipc(IpcOutput),
}

pub(super) enum OutputFile {
    Parquet(Box<ParquetFile>),
    Ipc(Box<IpcFile>),
}

/// Rows that are ready for their file.
pub(super) enum Prepared {
    Nothing,
    RowGroup(Vec<Encoded>),
    Batches(Vec<RecordBatch>),
}

impl Output {
    pub(super) fn format(&self) -> Format {
        if let Self::Parquet(_) = self { Format::Parquet } else { Format::Arrow }
    }

    /// Does the work that needs no file.
    pub(super) fn prepare(&self, batches: Vec<RecordBatch>, control: &Control) -> Result<Prepared> {
        control.check()?;
        match self {
            _ if batches.is_empty() => Ok(Prepared::Nothing),
            Self::Parquet(parquet) => parquet.encode(&batches, control).map(Prepared::RowGroup),
            Self::Ipc(_) => Ok(Prepared::Batches(batches)),
        }
    }

    pub(super) fn create(&self, file: File, record: &Record) -> Result<OutputFile> {
        Ok(match self {
            Self::Parquet(parquet) => OutputFile::Parquet(Box::new(parquet.create(file, record)?)),
            Self::Ipc(ipc) => OutputFile::Ipc(Box::new(ipc.create(file, record)?)),
        })
    }
}

impl OutputFile {
    pub fn append(&mut self, rows: Prepared) -> Result<()> {
        match (self, rows) {
            (_, Prepared::Nothing) => Ok(()),
            (Self::Parquet(file), Prepared::RowGroup(group)) => file.append(group),
            (Self::Ipc(file), Prepared::Batches(batches)) => file.append(&batches),
            _ => unreachable!("rows are prepared by the output that made the file"),
        }
    }

    pub fn finish(self) -> Result<File> {
        match self {
            Self::Parquet(file) => file.finish(),
            Self::Ipc(file) => file.finish(),
        }
    }
}
