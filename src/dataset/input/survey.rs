//! A first look at the input files, shared among the ranks: schemas, sizes and dictionaries.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{Schema, TimeUnit};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::ipc::IpcInput;
use super::parquet::ParquetInput;
use super::{Input, InputFile};
use crate::dataset::plan::Group;
use crate::dataset::schema::{
    Dictionaries, RangeIndex, needs_survey, separate_metadata, with_wide_keys,
};
use crate::dataset::{Control, at};
use crate::error::Result;
use crate::frame::logical_size;

/// What is known of a stretch of the input files.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::dataset) struct Survey {
    /// The different schemas as Arrow IPC, each with the first file that has it.
    schemas: IndexMap<Vec<u8>, usize>,
    pub files: Vec<FileSurvey>,
    /// By column name.
    pub usage: BTreeMap<String, Usage>,
    pub dictionaries: Dictionaries,
    /// The most memory that decoding any one file takes.
    pub decoder_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(in crate::dataset) struct FileSurvey {
    pub groups: Vec<Group>,
    pub index: Option<RangeIndex>,
}

/// How the input stores a column, in rows. It decides which strings travel as dictionaries.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(in crate::dataset) struct Usage {
    pub rows: u64,
    /// Rows whose dictionary is tiny beside them.
    pub in_small_dictionary: u64,
}

impl Usage {
    fn add(&mut self, other: Self) {
        self.rows = self.rows.saturating_add(other.rows);
        self.in_small_dictionary =
            self.in_small_dictionary.saturating_add(other.in_small_dictionary);
    }
}

impl Survey {
    /// Looks at the files in `range`.
    pub fn of(
        files: &[InputFile],
        range: std::ops::Range<usize>,
        int96: TimeUnit,
        control: &Control,
    ) -> Result<Self> {
        let mut survey = Self::default();
        let mut last = None;
        for number in range {
            control.check()?;
            let path = files[number].path();
            let mut input = Input::open(path, int96)?;
            let schema = input.schema();
            let columns: Vec<usize> = (0..schema.fields().len())
                .filter(|&column| needs_survey(schema.field(column)))
                .collect();
            let mut note = |survey: &mut Self, batch: &RecordBatch| {
                control.check()?;
                columns.iter().zip(batch.columns()).try_for_each(|(&column, array)| {
                    survey.dictionaries.note(schema.field(column), array, number, files)
                })
            };
            let groups = match &mut input {
                Input::Parquet(parquet) => survey.of_parquet(parquet, &columns, &mut note)?,
                Input::Ipc(ipc) => survey.of_ipc(ipc, &columns, &mut note)?,
            };
            let rows = groups.iter().try_fold(0_u64, |rows, group| {
                rows.checked_add(group.rows).filter(|&rows| rows < 1 << 44)
            });
            let rows = rows.ok_or_else(|| at(path)("its footer gives an impossible row count"))?;
            let (schema, index) = separate_metadata(&schema, rows);
            if last.as_ref() != Some(&schema) {
                let encoded =
                    arrow_ipc::writer::StreamWriter::try_new(Vec::new(), &schema)?.into_inner()?;
                survey.schemas.entry(encoded).or_insert(number);
            }
            survey.files.push(FileSurvey { groups, index });
            last = Some(schema);
        }
        Ok(survey)
    }

    /// Gives the file's groups, and calls `note` with all values of `columns`.
    fn of_parquet(
        &mut self,
        input: &mut ParquetInput,
        columns: &[usize],
        mut note: impl FnMut(&mut Self, &RecordBatch) -> Result<()>,
    ) -> Result<Vec<Group>> {
        self.decoder_bytes = self.decoder_bytes.max(input.decoder_bytes());
        for (name, usage) in input.usage() {
            match self.usage.get_mut(name) {
                Some(total) => total.add(usage),
                None => drop(self.usage.insert(name.into(), usage)),
            }
        }
        let groups = input.groups()?;
        if !columns.is_empty() {
            let wide: Vec<_> =
                input.schema().fields().iter().map(|field| with_wide_keys(field)).collect();
            input.read_as(Arc::new(Schema::new(wide)))?;
            for (group, Group { rows, .. }) in groups.iter().enumerate() {
                input
                    .read(group, 0..*rows, Some(columns), 1 << 16)?
                    .try_for_each(|batch| note(self, &batch?))?;
            }
        }
        Ok(groups)
    }

    /// The same. Arrow has no footer with row counts, so this reads the file.
    fn of_ipc(
        &mut self,
        input: &mut IpcInput,
        columns: &[usize],
        mut note: impl FnMut(&mut Self, &RecordBatch) -> Result<()>,
    ) -> Result<Vec<Group>> {
        let mut groups = Vec::new();
        while let Some(batch) = input.batch(groups.len())? {
            note(self, &batch.project(columns)?)?;
            let bytes = logical_size(&batch);
            self.decoder_bytes = self.decoder_bytes.max(bytes);
            groups.push(Group { rows: batch.num_rows() as u64, bytes: bytes as u64 });
        }
        Ok(groups)
    }

    /// Joins the surveys of successive stretches.
    pub fn join(parts: Vec<Self>, files: &[InputFile]) -> Result<Self> {
        let mut whole = Self::default();
        for part in parts {
            part.schemas
                .into_iter()
                .for_each(|(schema, first)| _ = whole.schemas.entry(schema).or_insert(first));
            whole.files.extend(part.files);
            whole.decoder_bytes = whole.decoder_bytes.max(part.decoder_bytes);
            part.usage
                .into_iter()
                .for_each(|(name, usage)| whole.usage.entry(name).or_default().add(usage));
            whole.dictionaries.join(part.dictionaries, files)?;
        }
        Ok(whole)
    }

    /// The different schemas, each with the number of the first file that has it.
    pub fn schemas(&self) -> Result<Vec<(Schema, usize)>> {
        let decode = |bytes: &[u8]| {
            arrow_ipc::reader::StreamReader::try_new(bytes, None)
                .map(|reader| Schema::clone(&reader.schema()))
        };
        self.schemas.iter().map(|(bytes, &first)| Ok((decode(bytes)?, first))).collect()
    }
}
