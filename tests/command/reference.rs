//! Every public Arrow and Parquet test file, shuffled by each of its columns.

use std::fs::File;
use std::path::PathBuf;

use rankwire::arrow::array::cast::AsArray;
use rankwire::arrow::array::types::TimestampMicrosecondType;
use rankwire::arrow::array::{RecordBatch, RecordBatchReader};
use rankwire::arrow::cast::display::{ArrayFormatter, FormatOptions};
use rankwire::arrow::ipc::reader::{FileReader, StreamReader};
use rankwire::arrow::schema::{DataType, SchemaRef, TimeUnit};

use crate::sandbox::{Sandbox, Start, concat, read};

/// The files of one folder of `REFERENCE_DIR`, or none if that is not set.
fn files(folder: &str) -> Vec<PathBuf> {
    let Some(root) = std::env::var_os("REFERENCE_DIR") else { return Vec::new() };
    let files: Vec<_> = std::fs::read_dir(PathBuf::from(root).join(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!files.is_empty());
    files
}

fn read_arrow(path: &PathBuf) -> (SchemaRef, Vec<RecordBatch>) {
    let reader: Box<dyn RecordBatchReader> =
        match FileReader::try_new(File::open(path).unwrap(), None) {
            Ok(file) => Box::new(file),
            Err(_) => Box::new(StreamReader::try_new(File::open(path).unwrap(), None).unwrap()),
        };
    (reader.schema(), reader.map(Result::unwrap).collect())
}

/// Each row as text, by Arrow's own formatter.
fn rows(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("<null>").with_display_error(true);
    let of = |batch: &RecordBatch| {
        let column = |column: &rankwire::arrow::array::ArrayRef| {
            // The formatter lacks the names of time zones, and the range of dates.
            let is_instant = matches!(column.data_type(), DataType::Timestamp(..));
            let column = if is_instant {
                rankwire::arrow::cast::cast(column, &DataType::Int64).unwrap()
            } else {
                column.clone()
            };
            let formatter = ArrayFormatter::try_new(&column, &options).unwrap();
            (0..column.len()).map(|row| formatter.value(row).to_string()).collect::<Vec<_>>()
        };
        let columns: Vec<_> = batch.columns().iter().map(column).collect();
        (0..batch.num_rows())
            .map(|row| columns.iter().map(|column| column[row].clone()).collect())
            .collect::<Vec<_>>()
    };
    batches.iter().flat_map(of).collect()
}

/// Shuffles `path` by each column, and compares what `read` gives for the parts with `expected`.
fn check(
    path: &PathBuf,
    format: &str,
    (schema, expected): (SchemaRef, Vec<RecordBatch>),
    read: fn(&PathBuf) -> (SchemaRef, Vec<RecordBatch>),
) {
    let mut expected = rows(&expected);
    expected.sort();
    for (column, field) in schema.fields().iter().enumerate() {
        let sandbox = Sandbox::new();
        let mut command = sandbox.command(
            Start::Threads(2),
            &format!("shuffle --partitions 3 --format {format} --output out"),
        );
        let output = command.args(["--key", field.name()]).arg(path).output().unwrap();
        let place = format!("{} by {}", path.display(), field.name());
        assert!(output.status.success(), "{place}: {}", String::from_utf8_lossy(&output.stderr));
        let (mut all, mut homes) = (Vec::new(), std::collections::HashMap::new());
        for part in 0..3 {
            let (found, batches) = read(&sandbox.path(&format!("out/part-0000{part}.{format}")));
            assert_eq!(found.fields(), schema.fields(), "{place}");
            for row in rows(&batches) {
                assert_eq!(*homes.entry(row[column].clone()).or_insert(part), part, "{place}");
                all.push(row);
            }
        }
        all.sort();
        assert!(all == expected, "{place}");
    }
}

#[test]
fn reference_arrow_files_keep_every_row_value_and_type() {
    files("arrow").iter().for_each(|path| check(path, "arrow", read_arrow(path), read_arrow));
}

#[test]
fn reference_parquet_files_keep_every_row_value_and_type() {
    let read_parquet = |path: &PathBuf| (read(path).schema(), vec![read(path)]);
    for path in files("parquet") {
        if path.ends_with("int96_from_spark.parquet") {
            let sandbox = Sandbox::new();
            sandbox.succeed(
                Start::Threads(2),
                &format!("shuffle --key a --partitions 1 --output out {}", path.display()),
            );
            let micros = [
                1704141296123456,
                1704070800000000,
                253402225200000000,
                1735599600000000,
                0,
                9089380393200000000,
            ];
            let found = concat(&sandbox.parts("out"));
            assert!(
                found["a"]
                    .as_primitive::<TimestampMicrosecondType>()
                    .iter()
                    .eq(micros.map(|value| (value != 0).then_some(value)))
            );
            continue;
        }
        // Nanoseconds with no zone in these files are INT96, which becomes microseconds in UTC.
        let input = read(&path);
        let columns =
            input.schema_ref().fields().iter().zip(input.columns()).map(|(field, column)| {
                let is_int96 =
                    *field.data_type() == DataType::Timestamp(TimeUnit::Nanosecond, None);
                let column = if is_int96 {
                    let micros = rankwire::arrow::cast::cast(
                        column,
                        &DataType::Timestamp(TimeUnit::Microsecond, None),
                    )
                    .unwrap();
                    std::sync::Arc::new(
                        micros
                            .as_primitive::<TimestampMicrosecondType>()
                            .clone()
                            .with_timezone("UTC"),
                    )
                } else {
                    column.clone()
                };
                (field.as_ref().clone().with_data_type(column.data_type().clone()), column)
            });
        let (fields, columns): (Vec<_>, _) = columns.unzip();
        let expected =
            RecordBatch::try_new(rankwire::arrow::schema::Schema::new(fields).into(), columns)
                .unwrap();
        check(&path, "parquet", (expected.schema(), vec![expected]), read_parquet);
    }
}
