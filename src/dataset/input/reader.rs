//! Reading one stretch of the input as batches of the working schema.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::TimeUnit;

use super::{FileSurvey, InputFile, ParquetInput};
use crate::dataset::at;
use crate::dataset::plan::Piece;
use crate::dataset::schema::{Conformer, Layout};
use crate::error::Result;

/// A batch of this size, and the chunks made from it, stay in the cache.
const BATCH_BYTES: u64 = 4 << 20;
const MAX_BATCH_ROWS: u64 = 1 << 16;

/// What every reading thread needs.
pub(in crate::dataset) struct Reader {
    pub files: Arc<Vec<InputFile>>,
    pub surveys: Vec<FileSurvey>,
    pub layout: Arc<Layout>,
    pub int96: TimeUnit,
}

impl Reader {
    /// Calls `take` with each batch, and the number that its first row has in the whole input.
    pub fn read(
        &self,
        pieces: &[Piece],
        mut take: impl FnMut(RecordBatch, u64) -> Result<()>,
    ) -> Result<()> {
        for pieces in pieces.chunk_by(|a, b| a.file == b.file) {
            let (file, survey) = (&self.files[pieces[0].file], &self.surveys[pieces[0].file]);
            let _span =
                tracing::debug_span!("read", path = %file.path().display(), bytes = file.bytes)
                    .entered();
            let mut input = ParquetInput::open(file.path(), self.int96)?;
            if !input
                .groups()?
                .iter()
                .map(|group| group.rows)
                .eq(survey.groups.iter().map(|group| group.rows))
            {
                return Err(at(file.path())("it has changed since the run began"));
            }
            let mut conformer =
                Conformer::new(&self.layout, input.schema(), file, survey.index.as_ref());
            input.read_as(conformer.decoded_schema())?;
            for piece in pieces {
                if piece.rows.start == 0 {
                    input.check_int96(piece.group)?;
                }
                let batch_rows = (BATCH_BYTES / piece.bytes_per_row).clamp(1, MAX_BATCH_ROWS);
                let mut row = piece.rows.start;
                for batch in
                    input.read(piece.group, piece.rows.clone(), None, batch_rows as usize)?
                {
                    let batch = conformer
                        .conform(&batch?, piece.rows_before_in_file + row)
                        .map_err(at(file.path()))?;
                    let first_row = piece.rows_before + row;
                    row += batch.num_rows() as u64;
                    take(batch, first_row)?;
                }
                if row != piece.rows.end {
                    return Err(at(file.path())(format!(
                        "row group {} does not have the rows that the footer promises",
                        piece.group
                    )));
                }
            }
        }
        Ok(())
    }
}
