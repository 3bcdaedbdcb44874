//! Reading one stretch of the input as batches of the working schema.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::TimeUnit;

use super::{FileSurvey, Input, InputFile};
use crate::dataset::at;
use crate::dataset::plan::Piece;
use crate::dataset::schema::{Conformer, Layout};
use crate::error::Result;

const MAX_BATCH_ROWS: u64 = 1 << 16;

/// What every reading thread needs.
pub(in crate::dataset) struct Reader {
    pub files: Arc<Vec<InputFile>>,
    pub surveys: Vec<FileSurvey>,
    pub layout: Arc<Layout>,
    pub int96: TimeUnit,
    pub batch_bytes: usize,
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
            let mut input = Input::open(file.path(), self.int96)?;
            let changed = || at(file.path())("it has changed since the run began");
            let mut conformer =
                Conformer::new(&self.layout, &input.schema(), file, survey.index.as_ref());
            if let Input::Parquet(parquet) = &mut input {
                if !parquet
                    .groups()?
                    .iter()
                    .map(|group| group.rows)
                    .eq(survey.groups.iter().map(|group| group.rows))
                {
                    return Err(changed());
                }
                parquet.read_as(conformer.decoded_schema())?;
            }
            for piece in pieces {
                let batch_rows = (self.batch_bytes as u64 / piece.bytes_per_row)
                    .clamp(1, MAX_BATCH_ROWS) as usize;
                let batches: Box<dyn Iterator<Item = Result<RecordBatch>>> = match &mut input {
                    Input::Parquet(parquet) => {
                        if piece.rows.start == 0 {
                            parquet.check_int96(piece.group)?;
                        }
                        Box::new(parquet.read(piece.group, piece.rows.clone(), None, batch_rows)?)
                    }
                    Input::Ipc(ipc) => {
                        let whole = ipc.batch(piece.group)?.filter(|batch| {
                            batch.num_rows() as u64 == survey.groups[piece.group].rows
                        });
                        let (whole, end) = (whole.ok_or_else(changed)?, piece.rows.end as usize);
                        Box::new(
                            (piece.rows.start as usize..end).step_by(batch_rows).map(
                                move |start| Ok(whole.slice(start, batch_rows.min(end - start))),
                            ),
                        )
                    }
                };
                let mut row = piece.rows.start;
                for batch in batches {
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
