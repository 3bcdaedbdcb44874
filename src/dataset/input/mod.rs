//! Finding and reading the input files.

mod file;
mod ipc;
mod listing;
mod parquet;
mod reader;
mod survey;
mod tables;

pub(super) use file::Input;
pub(super) use listing::{InputFile, check_visible, list};
pub(super) use reader::Reader;
pub(super) use survey::{FileSurvey, Survey, Usage};
