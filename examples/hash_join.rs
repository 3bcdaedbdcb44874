//! Joins TPC-H's orders and lineitem on two concurrent shuffles, and counts items by priority.
//!
//! ```sh
//! cargo build --example hash_join && mpiexec -n 3 target/debug/examples/hash_join
//! ```

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::TryStreamExt;
use rankwire::arrow::array::cast::AsArray;
use rankwire::arrow::array::types::Int64Type;
use rankwire::arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use rankwire::frame::{FramePartition, FrameShuffle};
use rankwire::{Comm, Communicator, Rank, Result, Tag};
use tpchgen::generators::{LineItemGenerator, OrderGenerator};

const SCALE: f64 = 0.01;
const PARTITIONS: usize = 8;

async fn shuffle(
    comm: &Comm,
    name: &str,
    columns: Vec<(&str, ArrayRef)>,
) -> Result<Vec<FramePartition>> {
    let batch = RecordBatch::try_from_iter(columns)?;
    let (input, partitions) =
        FrameShuffle::new(name, batch.schema()).by(["orderkey"], PARTITIONS).start(comm).await?;
    input.insert(batch).await?;
    input.finish().await?;
    Ok(partitions)
}

fn main() {
    rankwire::run(|comm| async move {
        // Each rank makes unrelated parts of the two tables.
        let (part, parts) = (comm.rank().0 as i32 + 1, comm.size() as i32);
        let orders = OrderGenerator::new(SCALE, part, parts)
            .iter()
            .map(|order| (order.o_orderkey, order.o_orderpriority));
        let (keys, priorities): (Vec<_>, Vec<_>) = orders.unzip();
        let items = Int64Array::from_iter_values(
            LineItemGenerator::new(SCALE, parts + 1 - part, parts)
                .iter()
                .map(|item| item.l_orderkey),
        );
        let (orders, items) = futures::try_join!(
            shuffle(
                &comm,
                "orders",
                vec![
                    ("orderkey", Arc::new(Int64Array::from(keys))),
                    ("priority", Arc::new(StringArray::from(priorities)))
                ]
            ),
            shuffle(&comm, "lineitem", vec![("orderkey", Arc::new(items))]),
        )?;

        let mut counts = BTreeMap::<String, u64>::new();
        for (orders, mut items) in orders.into_iter().zip(items) {
            let orders: Vec<RecordBatch> = orders.try_collect().await?;
            let mut priority_of = HashMap::new();
            for batch in &orders {
                priority_of.extend(
                    batch["orderkey"]
                        .as_primitive::<Int64Type>()
                        .values()
                        .iter()
                        .zip(batch["priority"].as_string::<i32>().iter().flatten()),
                );
            }
            while let Some(batch) = items.try_next().await? {
                for key in batch["orderkey"].as_primitive::<Int64Type>().values() {
                    *counts.entry(priority_of[key].to_string()).or_default() += 1;
                }
            }
        }

        comm.send(Rank(0), Tag(0), serde_json::to_vec(&counts)?.into()).await?;
        if comm.rank() == Rank(0) {
            let mut total = BTreeMap::<String, u64>::new();
            for _ in 0..comm.size() {
                let counts: BTreeMap<String, u64> =
                    serde_json::from_slice(comm.recv_any(Tag(0)).await?.data())?;
                counts
                    .into_iter()
                    .for_each(|(priority, count)| *total.entry(priority).or_default() += count);
            }
            println!("joined {} items: {total:?}", total.values().sum::<u64>());
        }
        Ok(())
    });
}
