//! What each output file says about itself, and its name. Both are a stored format.

use std::fs::File;
use std::path::Path;

use parquet::file::metadata::ParquetMetaDataReader;
use serde::{Deserialize, Serialize};

/// The key of the record in a file's footer.
pub(in crate::dataset) const RECORD_KEY: &str = "rankwire";

/// The empty file that Hadoop's tools look for in a finished folder.
pub(super) const SUCCESS: &str = "_SUCCESS";

/// Stored as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::dataset) struct Record {
    pub version: u32,
    /// The partition function, or `None` if rows were dealt evenly.
    pub hash: Option<String>,
    pub keys: Vec<String>,
    pub partition: usize,
    pub partitions: usize,
}

impl Record {
    pub fn new(keys: &[String], partitions: usize) -> Self {
        let hash = (!keys.is_empty()).then(|| "iceberg".into());
        Self { version: 1, hash, keys: keys.to_vec(), partition: 0, partitions }
    }

    pub fn file_name(&self) -> String {
        format!("part-{:05}.parquet", self.partition)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a record is plain data")
    }

    /// The record of a file that rankwire wrote under that name.
    pub fn read(path: &Path) -> Option<Self> {
        let footer = ParquetMetaDataReader::new().parse_and_finish(&File::open(path).ok()?).ok()?;
        let stored = footer
            .file_metadata()
            .key_value_metadata()?
            .iter()
            .find(|pair| pair.key == RECORD_KEY)?;
        let record: Self = serde_json::from_str(stored.value.as_ref()?).ok()?;
        (path.file_name()? == record.file_name().as_str()).then_some(record)
    }
}
