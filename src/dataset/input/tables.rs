//! Refusing Delta, Iceberg and Hudi tables, whose folders also hold rows that were deleted.

use std::path::Path;

use crate::dataset::at;
use crate::error::Result;

/// Fails if `folder` is the root of such a table.
pub(super) fn refuse_table(folder: &Path) -> Result<()> {
    let has_iceberg_metadata = || {
        let entries = std::fs::read_dir(folder.join("metadata")).into_iter().flatten().flatten();
        entries
            .into_iter()
            .any(|entry| entry.file_name().to_string_lossy().contains(".metadata.json"))
    };
    let (kind, export) = if folder.join("_delta_log").is_dir() {
        ("a Delta", "spark.read.format(\"delta\").load(TABLE).write.parquet(DIR)")
    } else if folder.join(".hoodie").is_dir() {
        ("a Hudi", "spark.read.format(\"hudi\").load(TABLE).write.parquet(DIR)")
    } else if has_iceberg_metadata() {
        ("an Iceberg", "spark.table(TABLE).write.parquet(DIR)")
    } else {
        return Ok(());
    };
    Err(at(folder)(format!(
        "this is {kind} table, and reading its files would bring deleted rows back; \
         export it to plain Parquet first, for example with {export}"
    )))
}
