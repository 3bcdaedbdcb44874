//! One Arrow IPC input, a file or a stream. Each of its record batches is a group.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, SchemaRef};

use crate::dataset::at;
use crate::error::Result;

pub(in crate::dataset) struct IpcInput {
    path: PathBuf,
    reader: Reader,
    /// The number of the batch that a stream gives next.
    next: usize,
}

enum Reader {
    File(FileReader<BufReader<File>>),
    Stream(StreamReader<BufReader<File>>),
}

impl IpcInput {
    /// `None` if the file does not start as Arrow's formats do.
    pub fn open(path: &Path, start: &[u8]) -> Option<Result<Self>> {
        let file = || File::open(path).map_err(ArrowError::from);
        let reader = match start {
            [b'A', b'R', b'R', b'O', b'W', b'1', ..] => {
                file().and_then(|file| FileReader::try_new_buffered(file, None)).map(Reader::File)
            }
            [0xff, 0xff, 0xff, 0xff, ..] => file()
                .and_then(|file| StreamReader::try_new_buffered(file, None))
                .map(Reader::Stream),
            _ => return None,
        };
        Some(reader.map(|reader| Self { path: path.into(), reader, next: 0 }).map_err(|cause| {
            at(path)(format!(
                "Arrow data that is cut short, damaged, or of a type that is not standard ({cause})"
            ))
        }))
    }

    pub fn schema(&self) -> SchemaRef {
        match &self.reader {
            Reader::File(file) => file.schema(),
            Reader::Stream(stream) => stream.schema(),
        }
    }

    /// A value from a file's footer.
    pub fn footer(&self, key: &str) -> Option<String> {
        if let Reader::File(file) = &self.reader {
            file.custom_metadata().get(key).cloned()
        } else {
            None
        }
    }

    /// The batch of this number, if there is one. A stream can only go forward.
    pub fn batch(&mut self, number: usize) -> Result<Option<RecordBatch>> {
        let batch = match &mut self.reader {
            Reader::File(file) if number >= file.num_batches() => Ok(None),
            Reader::File(file) => file.set_index(number).and_then(|()| file.next().transpose()),
            Reader::Stream(stream) => {
                stream.nth(number - std::mem::replace(&mut self.next, number + 1)).transpose()
            }
        };
        batch.map_err(|cause| at(&self.path)(format!("cannot decode its rows: {cause}")))
    }
}
