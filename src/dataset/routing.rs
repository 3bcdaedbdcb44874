//! Which partition each row goes to, as the options and `--like` say.

use std::path::Path;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Schema, SchemaRef, TimeUnit};
use serde::{Deserialize, Serialize};

use super::input::Input;
use super::output::{FORMAT_VERSION, Record};
use super::{DatasetShuffle, Hash, MAX_PARTITIONS};
use crate::error::{Error, Result};
use crate::frame::types::child_fields;
use crate::frame::{Partitioner, spark_buckets, spark_type};

pub(super) enum Routing {
    Iceberg(Partitioner),
    /// The key columns, and the partition count.
    Spark(Vec<usize>, u32),
    Even(u32),
}

impl Routing {
    pub fn new(Goal { record, model }: &Goal, schema: &SchemaRef) -> Result<Self> {
        let Some(hash) = record.hash else { return Ok(Self::Even(record.partitions as u32)) };
        let partitioner = Partitioner::new(schema.clone(), &record.keys, record.partitions)?;
        let ours = key_kinds(schema, &record.keys, hash)?;
        if let Some(Model { folder, keys, kinds }) =
            model.as_ref().filter(|model| model.kinds != ours)
        {
            return Err(Error::Invalid(format!(
                "the keys {:?} ({}) cannot match the keys {keys:?} ({}) of {folder}",
                record.keys,
                ours.join(", "),
                kinds.join(", ")
            )));
        }
        let columns =
            record.keys.iter().map(|key| schema.index_of(key)).collect::<Result<_, _>>()?;
        Ok(if hash == Hash::Spark {
            Self::Spark(columns, record.partitions as u32)
        } else {
            Self::Iceberg(partitioner)
        })
    }

    /// The partition of each row. `first_row` is the batch's place in the whole input, so that rows
    /// without a key are dealt alike whatever the ranks.
    pub fn assign(&self, batch: &RecordBatch, first_row: u64) -> Result<Vec<u32>> {
        match *self {
            Self::Iceberg(ref partitioner) => partitioner.assign(batch),
            Self::Spark(ref keys, count) => {
                spark_buckets(batch.project(keys)?.columns(), batch.num_rows(), count)
            }
            Self::Even(count) => Ok((0..count)
                .cycle()
                .skip((first_row % u64::from(count)) as usize)
                .take(batch.num_rows())
                .collect()),
        }
    }
}

/// What the options ask for, before anything is known of the input.
#[derive(Serialize, Deserialize)]
pub(super) struct Goal {
    /// What the output's files get, but for their own numbers.
    pub record: Record,
    model: Option<Model>,
}

/// The keys of the earlier output that `--like` names.
#[derive(Serialize, Deserialize)]
struct Model {
    folder: String,
    keys: Vec<String>,
    kinds: Vec<String>,
}

impl Goal {
    pub fn new(job: &DatasetShuffle, ranks: usize) -> Result<Self> {
        let keyed = !job.keys.is_empty();
        let plain =
            |hash, count| Ok(Self { record: Record::new(hash, &job.keys, count), model: None });
        let problem = match (job.partitions, &job.like) {
            _ if job.inputs.is_empty() => "no input is given".into(),
            _ if !keyed && (job.like.is_some() || job.hash.is_some()) => "--like and --hash need --key".into(),
            (None, Some(folder)) if job.hash.is_none() => return Self::like(folder, &job.keys),
            (_, Some(_)) => "--like sets the partition count and the hash, so give neither with it".into(),
            (Some(count @ 1..=MAX_PARTITIONS), _) => return plain(job.hash.or(keyed.then_some(Hash::Iceberg)), count),
            (Some(count), _) => format!("--partitions is {count}, and must be from 1 to {MAX_PARTITIONS}"),
            (None, _) if !keyed => return plain(None, ranks.min(MAX_PARTITIONS)),
            (None, _) => "--key needs --partitions or --like: tables that are to be joined must have the same count, so there is no default".into(),
        };
        Err(Error::Invalid(problem))
    }

    fn like(folder: &Path, keys: &[String]) -> Result<Self> {
        let refuse = |why: &str| Error::Invalid(format!("--like {}: {why}", folder.display()));
        let mut paths = std::fs::read_dir(folder)
            .map_err(|cause| refuse(&cause.to_string()))?
            .flatten()
            .map(|entry| entry.path());
        let (record, path) = paths
            .find_map(|path| Some((Record::read(&path)?, path)))
            .ok_or_else(|| refuse("it is no output of rankwire's"))?;
        match record {
            Record { version, .. } if version > FORMAT_VERSION => Err(refuse(&format!(
                "it has format version {version}, which needs a newer rankwire"
            ))),
            Record { hash: None, .. } => Err(refuse("it was shuffled without a key")),
            Record { hash: Some(hash), keys: theirs, partitions, .. } => {
                let kinds =
                    key_kinds(&Input::open(&path, TimeUnit::Microsecond)?.schema(), &theirs, hash)?;
                let model = Model { folder: folder.display().to_string(), keys: theirs, kinds };
                Ok(Self { record: Record::new(Some(hash), keys, partitions), model: Some(model) })
            }
        }
    }
}

/// For each key, a name that is the same for types whose equal values hash alike.
fn key_kinds(schema: &Schema, keys: &[String], hash: Hash) -> Result<Vec<String>> {
    let kind = |key: &String| match (schema.field_with_name(key)?.data_type(), hash) {
        (data_type, Hash::Iceberg) => Ok(kind_of(data_type)),
        (data_type, Hash::Spark) => spark_type(data_type)
            .map(|hashed| if hashed.is_numeric() { hashed.to_string() } else { kind_of(&hashed) }),
    };
    keys.iter().map(kind).collect()
}

fn kind_of(data_type: &DataType) -> String {
    use DataType::*;
    let parts = || {
        child_fields(data_type)
            .iter()
            .map(|child| kind_of(child.data_type()))
            .collect::<Vec<_>>()
            .join(", ")
    };
    match data_type {
        Dictionary(_, values) => kind_of(values),
        RunEndEncoded(_, values) => kind_of(values.data_type()),
        number if number.is_numeric() => "number".into(),
        Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => {
            "string".into()
        }
        Date32 | Date64 => "date".into(),
        Timestamp(..) => "timestamp".into(),
        Time32(_) | Time64(_) => "time".into(),
        Duration(_) => "duration".into(),
        Interval(_) => "interval".into(),
        Struct(_) | Union(..) => format!("{{{}}}", parts()),
        nested if nested.is_nested() => format!("[{}]", parts()),
        other => other.to_string(),
    }
}
