//! The partition function is a stored format: these values must never change.

use std::sync::Arc;

use rankwire::arrow::array::types::Int32Type;
use rankwire::arrow::array::*;
use rankwire::arrow::cast::cast;
use rankwire::arrow::schema::{DataType, Field, TimeUnit};
use rankwire::frame::Partitioner;

use crate::sandbox::batch;

fn numbers(key: impl Array + 'static, partitions: usize) -> Vec<u32> {
    let batch = batch([("key", Arc::new(key))]);
    Partitioner::new(batch.schema(), ["key"], partitions).unwrap().assign(&batch).unwrap()
}

/// `tests/interop` checks these kinds of key against PyIceberg and the written specification.
#[test]
fn golden_values() {
    const N: usize = 1_000_003;
    assert_eq!(numbers(Int32Array::from(vec![34]), 100), [79]);
    assert_eq!(numbers(StringArray::from(vec!["iceberg"]), 100), [89]);
    assert_eq!(numbers(Int64Array::from(vec![0, -1, i64::MAX]), N), [666669, 855759, 977479]);
    assert_eq!(numbers(StringArray::from(vec!["", "a", "żółw"]), N), [0, 81823, 122200]);
    assert_eq!(numbers(BinaryArray::from_vec(vec![&[0, 1, 2, 255, 128]]), N), [835714]);
    assert_eq!(numbers(Date32Array::from(vec![17_486]), N), [148744]);
    assert_eq!(numbers(TimestampMicrosecondArray::from(vec![1_510_871_468_000_001]), N), [284018]);
    assert_eq!(
        numbers(
            Float64Array::from(vec![Some(-0.0), Some(0.1), Some(f64::NAN), Some(1e30), None]),
            N
        ),
        [666669, 28649, 783953, 464624, 0]
    );
    assert_eq!(numbers(UInt64Array::from(vec![u64::MAX]), N), [697193]);
    assert_eq!(
        numbers(Decimal128Array::from(vec![1420]).with_precision_and_scale(9, 2).unwrap(), N),
        [375285]
    );
    assert_eq!(
        numbers(
            ListArray::from_iter_primitive::<Int32Type, _, _>([
                Some(vec![Some(1), None]),
                Some(vec![])
            ]),
            N
        ),
        [896646, 0]
    );
    let pair = batch([
        ("a", Arc::new(Int8Array::from(vec![1]))),
        ("b", Arc::new(StringArray::from(vec!["x"]))),
    ]);
    assert_eq!(
        Partitioner::new(pair.schema(), ["a", "b"], N).unwrap().assign(&pair).unwrap(),
        [577442]
    );
}

#[test]
fn equal_values_get_equal_partitions_whatever_their_type() {
    use DataType::*;
    let dictionary = |values| Dictionary(Box::new(Int8), Box::new(values));
    let runs = |values| {
        RunEndEncoded(
            Arc::new(Field::new("run_ends", Int16, false)),
            Arc::new(Field::new("values", values, true)),
        )
    };
    let element = |data_type| Arc::new(Field::new_list_field(data_type, true));
    let integers = Int64Array::from(vec![Some(5), Some(0), Some(0), None, Some(100), Some(7)]);
    let texts = StringArray::from(vec![
        Some("-"),
        Some(""),
        None,
        Some("longer than twelve bytes"),
        Some("é"),
    ]);
    let instants =
        TimestampSecondArray::from(vec![Some(1), Some(-86_401), None, Some(1_700_000_000)])
            .with_timezone("+00:00");
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>([
        Some([Some(9), None]),
        Some([Some(1), None]),
        None,
        Some([Some(2), Some(3)]),
    ]);
    let families: [(ArrayRef, Vec<DataType>); 6] = [
        (
            Arc::new(integers),
            vec![
                Int8,
                UInt16,
                UInt64,
                Float16,
                Float32,
                Float64,
                Decimal32(9, 2),
                Decimal128(38, 30),
                Decimal256(70, 60),
                dictionary(Int32),
                runs(Int32),
            ],
        ),
        (
            Arc::new(texts),
            vec![
                LargeUtf8,
                Utf8View,
                Binary,
                LargeBinary,
                BinaryView,
                dictionary(Utf8),
                runs(Utf8),
            ],
        ),
        (
            Arc::new(instants),
            vec![
                Timestamp(TimeUnit::Millisecond, Some("+09:00".into())),
                Timestamp(TimeUnit::Nanosecond, None),
            ],
        ),
        (
            Arc::new(Float32Array::from(vec![1.0, 0.1, -f32::NAN, f32::INFINITY, 1e30])),
            vec![Float64],
        ),
        (
            Arc::new(
                Decimal64Array::from(vec![1, 1420, -5]).with_precision_and_scale(9, 2).unwrap(),
            ),
            vec![Decimal128(38, 25), Decimal256(76, 50)],
        ),
        (
            Arc::new(lists),
            vec![
                LargeList(element(Int64)),
                ListView(element(Int32)),
                FixedSizeList(element(Int32), 2),
            ],
        ),
    ];
    for (values, types) in families {
        for data_type in types {
            let converted = cast(&values, &data_type).unwrap();
            assert_eq!(
                numbers(converted.slice(1, values.len() - 1), 65_537),
                numbers(values.clone(), 65_537)[1..],
                "{data_type}"
            );
        }
    }
}

#[test]
fn keys_that_are_multiples_of_the_count_spread_evenly() {
    let mut sizes = [0; 16];
    numbers(Int64Array::from_iter_values((0..16_000).map(|n| 16 * n)), 16)
        .into_iter()
        .for_each(|number| sizes[number as usize] += 1);
    assert!(sizes.iter().all(|size| (850..1150).contains(size)), "{sizes:?}");
}
