//! Which files are read, and how their schemas become one.

use std::fs;
use std::sync::Arc;

use rankwire::arrow::array::types::Int8Type;
use rankwire::arrow::array::*;

use crate::sandbox::{Sandbox, Start, batch, orders};

const THREE: Start = Start::Threads(3);

fn gathered(sandbox: &Sandbox, inputs: &str) -> RecordBatch {
    sandbox.succeed(THREE, &format!("shuffle --partitions 1 --overwrite --output out {inputs}"));
    sandbox.parts("out").remove(0)
}

#[test]
fn hidden_names_are_skipped_and_a_file_reached_twice_is_read_once() {
    let sandbox = Sandbox::with_orders();
    for name in ["in/_SUCCESS", "in/.a.parquet.crc", "in/_temporary/0/x.parquet"] {
        fs::write(sandbox.path(name), "not Parquet").unwrap();
    }
    std::os::unix::fs::symlink(".", sandbox.path("in/loop")).unwrap();
    std::os::unix::fs::symlink("in/a.parquet", sandbox.path("link")).unwrap();
    sandbox.write("z/_named", &orders(600..610));
    assert_eq!(gathered(&sandbox, "z/_named in in/b.parquet ./in/ link"), orders(0..610));
}

#[test]
fn files_are_unified_by_column_name() {
    let sandbox = Sandbox::new();
    let words = || [Some("x"), None];
    sandbox.write(
        "in/a",
        &batch([
            ("n", Arc::new(Int32Array::from(vec![-1, 2]))),
            ("s", Arc::new(StringViewArray::from_iter(words()))),
        ]),
    );
    sandbox.write(
        "in/b",
        &batch([
            ("s", Arc::new(DictionaryArray::<Int8Type>::from_iter(words()))),
            ("n", Arc::new(UInt32Array::from(vec![3, u32::MAX]))),
        ]),
    );
    sandbox.write(
        "in/c",
        &batch([
            ("s", Arc::new(NullArray::new(1))),
            ("new", Arc::new(BooleanArray::from(vec![true]))),
        ]),
    );
    let expected = batch([
        (
            "n",
            Arc::new(Int64Array::from(vec![
                Some(-1),
                Some(2),
                Some(3),
                Some(u32::MAX.into()),
                None,
            ])),
        ),
        ("s", Arc::new(LargeStringArray::from(vec![Some("x"), None, Some("x"), None, None]))),
        ("new", Arc::new(BooleanArray::from(vec![None, None, None, None, Some(true)]))),
    ]);
    assert_eq!(gathered(&sandbox, "in"), expected);
}

#[test]
fn schemas_that_conflict_are_refused_with_both_files_and_the_column() {
    let conflicts: [ArrayRef; 3] = [
        Arc::new(StringArray::from(vec!["1"])),
        Arc::new(Float64Array::from(vec![1.0])),
        Arc::new(UInt64Array::from(vec![1])),
    ];
    for ids in conflicts {
        let sandbox = Sandbox::with_orders();
        sandbox.write("in/c.parquet", &batch([("id", ids)]));
        sandbox.refuse(THREE, "shuffle --output out in", 1, &["a.parquet", "c.parquet", r#""id""#]);
    }
}

#[test]
fn hive_folders_below_the_input_become_columns() {
    let sandbox = Sandbox::new();
    for (id, folders) in (0..).zip([
        "year=2023/zip=00501",
        "year=2024/zip=10%2F1",
        "year=__HIVE_DEFAULT_PARTITION__/zip=7",
    ]) {
        sandbox
            .write(&format!("above=1/{folders}/data"), &orders(id..id + 1).project(&[0]).unwrap());
    }
    let expected = batch([
        ("id", Arc::new(Int64Array::from(vec![0, 1, 2]))),
        ("year", Arc::new(Int64Array::from(vec![Some(2023), Some(2024), None]))),
        ("zip", Arc::new(StringArray::from(vec!["00501", "10/1", "7"]))),
    ]);
    assert_eq!(gathered(&sandbox, "above=1"), expected);
}

#[test]
fn folders_that_are_hold_or_lie_in_a_table_are_refused() {
    for (marker, kind) in [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("lake/table/data/a.parquet", &orders(0..3));
        fs::write(sandbox.path(&format!("lake/table/{marker}")), "{}").unwrap();
        for input in ["lake", "lake/table", "lake/table/data"] {
            sandbox.refuse(THREE, &format!("shuffle --output out {input}"), 1, &[kind, "export"]);
        }
    }
}
