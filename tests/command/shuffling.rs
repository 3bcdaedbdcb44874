//! The main job.

use rankwire::arrow::array::UInt32Array;
use rankwire::arrow::select::take::take_record_batch;
use rankwire::frame::Partitioner;
use serde_json::{Value, json};

use crate::sandbox::{Sandbox, Start, orders, starts};

#[test]
fn every_rank_count_gives_the_same_partitions_in_input_order() {
    let sandbox = Sandbox::new();
    for (name, ids) in
        [("a", 0..45_000), ("b/c", 45_000..45_000), ("b/d", 45_000..45_007), ("e", 45_007..50_000)]
    {
        sandbox.write(&format!("in/{name}.parquet"), &orders(ids));
    }
    let all = orders(0..50_000);
    let keyed = Partitioner::new(all.schema(), ["customer"], 5).unwrap().split(&all).unwrap();
    let dealt = |first| {
        take_record_batch(&all, &UInt32Array::from_iter_values((first..50_000).step_by(3))).unwrap()
    };
    for start in [1, 2, 3, 4, 8].into_iter().flat_map(starts) {
        sandbox.succeed(start, "shuffle --key customer --partitions 5 --overwrite --output out in");
        assert!(sandbox.parts("out") == keyed, "{start:?}");
        sandbox.succeed(start, "shuffle --partitions 3 --overwrite --output out in");
        assert!(sandbox.parts("out") == [0, 1, 2].map(dealt), "{start:?}");
    }
}

#[test]
fn the_output_has_a_file_with_a_record_for_each_partition_even_without_rows() {
    let sandbox = Sandbox::new();
    sandbox.write("in.parquet", &orders(0..0));
    sandbox.succeed(
        Start::Threads(4),
        "shuffle --key id --key customer --partitions 2 --output first in.parquet",
    );
    assert_eq!(sandbox.names("first"), ["_SUCCESS", "part-00000.parquet", "part-00001.parquet"]);
    assert_eq!(sandbox.parts("first"), [orders(0..0), orders(0..0)]);
    sandbox.succeed(Start::Threads(3), "shuffle --output second first");
    assert_eq!(sandbox.names("."), ["first", "in.parquet", "second"]);

    let records = |name| {
        let file = std::fs::File::open(sandbox.path(name)).unwrap();
        let footer =
            parquet::file::metadata::ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
        let pairs = footer
            .file_metadata()
            .key_value_metadata()
            .unwrap()
            .iter()
            .filter(|pair| pair.key == "rankwire");
        pairs
            .map(|pair| serde_json::from_str(pair.value.as_ref().unwrap()).unwrap())
            .collect::<Vec<Value>>()
    };
    let first = json!({"version": 1, "hash": "iceberg", "keys": ["id", "customer"], "partition": 1, "partitions": 2});
    assert_eq!(records("first/part-00001.parquet"), [first]);
    let second = json!({"version": 1, "hash": null, "keys": [], "partition": 2, "partitions": 3});
    assert_eq!(records("second/part-00002.parquet"), [second]);
}

#[test]
fn one_rank_prints_a_summary_or_one_json_object() {
    let sandbox = Sandbox::with_orders();
    for start in starts(3) {
        let text = sandbox.succeed(start, "shuffle --partitions 7 --overwrite --output out in");
        assert_eq!(text.matches("Shuffled 600 rows into 7 partitions").count(), 1, "{text}");
        assert!(text.contains("partition 0, with 86 rows") && text.contains("per rank"), "{text}");

        let summary: Value = serde_json::from_str(
            &sandbox.succeed(start, "shuffle --json --overwrite --output out in"),
        )
        .unwrap();
        let on_disk = sandbox
            .names("out")
            .into_iter()
            .map(|name| sandbox.path("out").join(name).metadata().unwrap().len());
        assert_eq!(summary["output_bytes"], on_disk.sum::<u64>());
        assert_eq!(
            [&summary["rows"], &summary["input_files"], &summary["largest_partition"]["rows"]],
            [600, 2, 200]
        );
    }
}

#[test]
fn settings_come_from_flags_then_variables_then_the_file() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("my.toml"), "ranks = 7\nthreads = 2\nspin = '5us'").unwrap();
    let mut command = sandbox.command(Start::Threads(3), "info --json --config my.toml");
    let output =
        command.envs([("RANKWIRE_RANKS", "5"), ("RANKWIRE_THREADS", "4")]).output().unwrap();
    let info: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        [&info["ranks"], &info["cores"][2]["per_rank"], &info["config"]["spin"]],
        [&json!(3), &json!(4), &json!("5us")]
    );
}

#[test]
fn rust_log_shows_each_layer() {
    let sandbox = Sandbox::with_orders();
    let output = sandbox
        .command(Start::Threads(2), "shuffle --output out in")
        .env("RUST_LOG", "trace")
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    for word in [
        "::memory",
        "::comm",
        "::channel",
        "::shuffle",
        "split{",
        "::dataset",
        "rank=1",
        "peer=",
        "tag=",
        "bytes=",
    ] {
        assert!(log.contains(word), "no {word} in the log");
    }
}
