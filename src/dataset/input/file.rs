//! An input file of either format, told by its first bytes and not by its name.

use std::io::Read;
use std::path::Path;

use arrow_schema::{SchemaRef, TimeUnit};

use super::ipc::IpcInput;
use super::parquet::ParquetInput;
use crate::dataset::at;
use crate::error::Result;

pub(in crate::dataset) enum Input {
    Parquet(ParquetInput),
    Ipc(Box<IpcInput>),
}

impl Input {
    /// `int96` is the unit for Parquet's INT96 timestamps.
    pub fn open(path: &Path, int96: TimeUnit) -> Result<Self> {
        let mut start = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(8).read_to_end(&mut start))
            .map_err(at(path))?;
        match IpcInput::open(path, &start) {
            Some(ipc) => Ok(Self::Ipc(Box::new(ipc?))),
            None => ParquetInput::open(path, int96).map(Self::Parquet),
        }
    }

    pub fn schema(&self) -> SchemaRef {
        match self {
            Self::Parquet(parquet) => parquet.schema().clone(),
            Self::Ipc(ipc) => ipc.schema(),
        }
    }

    /// A value from the file's footer.
    pub fn footer(&self, key: &str) -> Option<String> {
        match self {
            Self::Parquet(parquet) => parquet.schema().metadata().get(key).cloned(),
            Self::Ipc(ipc) => ipc.footer(key),
        }
    }
}
