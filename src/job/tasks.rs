//! The two tasks of a `Comm`: one routes its channels, and the other closes it.

use std::sync::Arc;

use tokio::sync::watch;

use super::comm::Shared;
use crate::channel::Router;
use crate::comm::{Communicator, Leftovers};
use crate::error::Error;
use crate::runtime::{OnDrop, logging_long_wait};

/// Runs the router. However that ends, no channel is left waiting for it.
pub(super) async fn route(router: Arc<Router>) {
    let _stopped = OnDrop(|| router.stop(Error::ShutDown));
    let error = router.serve().await;
    router.stop(error.clone());
    match error {
        // Peers would wait for ever for what this rank still owes them.
        Error::ShutDown if router.was_cut_short() => {
            router
                .backend()
                .abort("MPI was finalized with data unsent; await `Comm::shutdown` first");
        }
        Error::ShutDown | Error::JobAborted { .. } => {}
        error => router.backend().abort(&error.to_string()),
    }
}

/// Closes the group when it is asked to, or when nobody needs the group any more. Until then it
/// looks out for long waits.
pub(super) async fn keep(
    backend: Arc<dyn Communicator>,
    shared: Arc<Shared>,
    closed: watch::Sender<bool>,
) {
    let long_wait = shared.config.long_wait;
    loop {
        tokio::select! {
            () = closed.closed() => break,
            () = shared.shutdown.notified() => break,
            () = tokio::time::sleep(long_wait) => {
                backend.log_long_waits();
                shared.router.log_long_waits();
            }
        }
    }
    tracing::debug!(rank = %backend.rank(), "closing");
    shared.router.close();
    shared.held.all_started().await;
    // The router goes on serving until every rank has come this far.
    logging_long_wait(backend.rank().0, "shutdown", long_wait, backend.close(Leftovers::Report))
        .await;
    shared.router.all_closed();
    shared.router.backend().close(Leftovers::Ignore).await;
    closed.send_replace(true);
}
