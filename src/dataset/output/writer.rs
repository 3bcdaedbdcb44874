//! Writing a rank's partitions with all of its cores.
//!
//! Row groups are encoded side by side, whether they belong to one partition or to many, and are
//! appended in order. Only one file is open for writing, and a few more for syncing.

use std::collections::VecDeque;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::RecordBatch;
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};

use super::format::{OutputFile, Prepared};
use super::{Output, Record};
use crate::dataset::allowance::Allowance;
use crate::dataset::steps::blocking;
use crate::dataset::{Control, PartitionSummary, at};
use crate::error::Result;
use crate::frame::{FramePartition, logical_size};

const GROUP_ROWS: usize = 1 << 20;

const MAX_SYNCING: usize = 32;

/// Writes each of `partitions` to its file in `folder`, and syncs it.
pub(in crate::dataset) async fn write_partitions(
    partitions: Vec<FramePartition>,
    output: Arc<Output>,
    folder: &Path,
    record: &Record,
    allowance: &Allowance,
    control: &Control,
) -> Result<Vec<PartitionSummary>> {
    let mut writer = Writer {
        output,
        folder,
        record,
        allowance,
        control,
        encoding: VecDeque::new(),
        open: None,
        syncing: VecDeque::new(),
        written: Vec::new(),
    };
    let result = writer.write_all(partitions).await.inspect_err(|error| control.fail(error));
    // No thread may outlive the step.
    futures::future::join_all(writer.encoding.into_iter().map(|group| group.encoded)).await;
    let synced = futures::future::join_all(writer.syncing).await;
    result.and(synced.into_iter().collect()).map(|()| writer.written)
}

struct Writer<'a> {
    output: Arc<Output>,
    folder: &'a Path,
    record: &'a Record,
    allowance: &'a Allowance,
    control: &'a Control,
    encoding: VecDeque<Group>,
    open: Option<Open>,
    syncing: VecDeque<BoxFuture<'static, Result<()>>>,
    written: Vec<PartitionSummary>,
}

struct Group {
    partition: usize,
    rows: usize,
    ends_partition: bool,
    encoded: BoxFuture<'static, Result<Prepared>>,
}

struct Open {
    file: OutputFile,
    rows: u64,
}

impl Writer<'_> {
    async fn write_all(&mut self, partitions: Vec<FramePartition>) -> Result<()> {
        for partition in partitions {
            let (number, mut partition) = (partition.number(), partition.in_order());
            let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
            while let Some(batch) = partition.try_next().await? {
                let size = logical_size(&batch);
                if rows > 0
                    && (rows + batch.num_rows() > GROUP_ROWS
                        || bytes + size > self.allowance.group_bytes)
                {
                    self.encode(number, std::mem::take(&mut batches), false).await?;
                    (rows, bytes) = (0, 0);
                }
                (rows, bytes) = (rows + batch.num_rows(), bytes + size);
                batches.push(batch);
            }
            self.encode(number, batches, true).await?;
        }
        while !self.encoding.is_empty() {
            self.append_oldest().await?;
        }
        Ok(())
    }

    async fn encode(
        &mut self,
        partition: usize,
        batches: Vec<RecordBatch>,
        ends_partition: bool,
    ) -> Result<()> {
        let (output, control) = (Arc::clone(&self.output), self.control.clone());
        let rows = batches.iter().map(RecordBatch::num_rows).sum();
        let encoded = blocking(move || {
            let _span = tracing::debug_span!("encode", partition, rows).entered();
            output.prepare(batches, &control)
        });
        self.encoding.push_back(Group {
            partition,
            rows,
            ends_partition,
            encoded: encoded.boxed(),
        });
        if self.encoding.len() >= self.allowance.writers {
            self.append_oldest().await
        } else {
            Ok(())
        }
    }

    async fn append_oldest(&mut self) -> Result<()> {
        let Some(Group { partition, rows, ends_partition, encoded }) = self.encoding.pop_front()
        else {
            return Ok(());
        };
        let encoded = encoded.await?;
        let record = Record { partition, ..self.record.clone() };
        let path: PathBuf = self.folder.join(record.file_name(self.output.format()));
        let (output, open, file_path) = (Arc::clone(&self.output), self.open.take(), path.clone());
        let append = move || {
            let _span = tracing::debug_span!("append", partition, rows).entered();
            let create = || {
                output.create(
                    File::create_new(&file_path)
                        .map_err(|cause| crate::Error::Arrow(cause.to_string()))?,
                    &record,
                )
            };
            let Open { mut file, rows: before } =
                open.map_or_else(|| create().map(|file| Open { file, rows: 0 }), Ok)?;
            file.append(encoded)?;
            let rows = before + rows as u64;
            Ok(if ends_partition { Err((file.finish()?, rows)) } else { Ok(Open { file, rows }) })
        };
        match blocking(append).await.map_err(at(&path))? {
            Ok(open) => self.open = Some(open),
            Err((file, rows)) => {
                let bytes = file.metadata().map_err(at(&path))?.len();
                tracing::debug!(partition, rows, bytes, "partition written");
                self.written.push(PartitionSummary { partition, rows, bytes });
                self.syncing
                    .push_back(blocking(move || file.sync_all().map_err(at(&path))).boxed());
            }
        }
        self.control.advance(0, rows as u64);
        if self.syncing.len() > MAX_SYNCING
            && let Some(oldest) = self.syncing.pop_front()
        {
            oldest.await?;
        }
        Ok(())
    }
}
