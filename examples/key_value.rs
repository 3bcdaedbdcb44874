//! A key-value store that is sharded over all ranks, on tarpc as it comes.
//!
//! ```sh
//! cargo build --example key_value && mpiexec -n 3 target/debug/examples/key_value
//! ```

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use futures::future::try_join_all;
use rankwire::service::Shutdown;
use rankwire::{BoxError, Comm, Communicator, Rank};
use tarpc::context::{self, Context};
use tarpc::server::{BaseChannel, Channel};

#[tarpc::service]
trait Store {
    async fn put(key: u64, value: String);
    async fn get(key: u64) -> Option<String>;
}

#[derive(Clone, Default)]
struct Shard(Arc<Mutex<HashMap<u64, String>>>);

impl Store for Shard {
    async fn put(self, _: Context, key: u64, value: String) {
        self.0.lock().unwrap().insert(key, value);
    }

    async fn get(self, _: Context, key: u64) -> Option<String> {
        self.0.lock().unwrap().get(&key).cloned()
    }
}

async fn use_the_store(comm: &Comm) -> Result<(), BoxError> {
    let connections =
        try_join_all(Rank::all(comm.size()).map(|rank| comm.connect(rank, "store"))).await?;
    let client = |connection: rankwire::service::Connection| {
        StoreClient::new(Default::default(), connection.typed()).spawn()
    };
    let shards: Vec<StoreClient> = connections.into_iter().map(client).collect();
    let shard = |key: u64| &shards[key as usize % shards.len()];

    let keys = (0..200).map(|number| 1000 * u64::from(comm.rank().0) + number);
    try_join_all(
        keys.clone().map(|key| shard(key).put(context::current(), key, format!("value {key}"))),
    )
    .await?;
    for key in keys {
        assert_eq!(shard(key).get(context::current(), key).await?, Some(format!("value {key}")));
    }
    Ok(())
}

fn main() {
    rankwire::run(|comm| async move {
        let shutdown = Shutdown::start(&comm, "store")?.on_sigterm()?;
        let shard = Shard::default();
        let served = shard.clone();
        tokio::spawn(comm.listen("store")?.for_each_concurrent(None, move |connection| {
            let requests =
                BaseChannel::with_defaults(connection.typed()).execute(served.clone().serve());
            requests.for_each_concurrent(None, |request| request)
        }));

        let ending = tokio::select! {
            used = use_the_store(&comm) => {
                used?;
                shutdown.finish();
                shutdown.wait().await?
            }
            stopped = shutdown.wait() => stopped?,
        };
        let (node, keys) = (comm.topology().node(), shard.0.lock().unwrap().len());
        println!("rank {} on node {node} holds {keys} keys ({ending:?})", comm.rank());
        Ok(())
    });
}
