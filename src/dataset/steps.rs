//! Doing one step of a run on all ranks, and agreeing on how it went.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::channel::{Receiver, Sender};
use crate::comm::{Communicator, Rank};
use crate::error::{Error, Result, panic_cause};
use crate::job::Comm;
use crate::memory::Buffer;

const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Watches and stops a run from outside. Clones refer to the same run.
#[derive(Clone, Debug, Default)]
pub struct Control(Arc<Counters>);

#[derive(Debug, Default)]
struct Counters {
    rows: AtomicU64,
    read: AtomicU64,
    written: AtomicU64,
    stop: OnceLock<Failure>,
}

/// How far a run has come. Rank 0 counts for all ranks, and each other rank for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The rows of the whole input, or 0 until that is known.
    pub rows: u64,
    /// Rows that have been read.
    pub read: u64,
    /// Rows that have been written.
    pub written: u64,
}

/// Why a step failed on a rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
enum Failure {
    WrongCall(String),
    Cause(String),
    /// The shuffle failed, on this rank and for this cause, which may itself follow from another.
    Echo(u32, String),
    /// It stopped because another rank had reported a failure.
    Followed,
}

/// The error to report for the ranks' `failures`: the one that is nearest to the first cause.
fn first_cause<'a>(failures: impl Iterator<Item = (&'a Failure, u32)>) -> Option<Error> {
    let remoteness = |failure: &Failure| match failure {
        Failure::WrongCall(_) | Failure::Cause(_) => 0,
        Failure::Echo(..) => 1,
        Failure::Followed => 2,
    };
    let aborted =
        |rank, cause: &str| Error::Aborted { name: "shuffle".into(), rank, cause: cause.into() };
    Some(match failures.min_by_key(|(failure, _)| remoteness(failure))? {
        (Failure::WrongCall(cause), _) => Error::Invalid(cause.clone()),
        (Failure::Cause(cause), rank) => aborted(rank, cause),
        (Failure::Echo(origin, cause), _) => aborted(*origin, cause),
        (Failure::Followed, rank) => aborted(rank, "another rank failed"),
    })
}

#[derive(Serialize, Deserialize)]
enum Report<T> {
    Advanced { read: u64, written: u64 },
    Done(Result<T, Failure>),
}

impl Control {
    /// How far the run has come.
    pub fn progress(&self) -> Progress {
        let [rows, read, written] = [&self.0.rows, &self.0.read, &self.0.written]
            .map(|count| count.load(Ordering::Relaxed));
        Progress { rows, read, written }
    }

    /// Makes the run fail soon on every rank, with `cause`, unless it is already publishing.
    pub fn cancel(&self, cause: &str) {
        self.0.stop.get_or_init(|| Failure::Cause(cause.into()));
    }

    /// Fails once the run is to stop. Long work calls this often.
    pub(super) fn check(&self) -> Result<()> {
        if self.0.stop.get().is_some() { Err(Error::ShutDown) } else { Ok(()) }
    }

    pub(super) fn expect_rows(&self, rows: u64) {
        self.0.rows.store(rows, Ordering::Relaxed);
    }

    pub(super) fn advance(&self, read: u64, written: u64) {
        self.0.read.fetch_add(read, Ordering::Relaxed);
        self.0.written.fetch_add(written, Ordering::Relaxed);
    }

    /// Stops this rank's other work, and keeps the first real cause.
    pub(super) fn fail(&self, error: &Error) {
        self.0.stop.get_or_init(|| match error {
            Error::Invalid(cause) => Failure::WrongCall(cause.clone()),
            Error::Aborted { rank, cause, .. } => Failure::Echo(*rank, cause.clone()),
            other => Failure::Cause(other.to_string()),
        });
    }
}

/// Runs `work` here while every other rank runs its own, and gives all their results by rank.
///
/// Work is always waited for, even when another rank has failed, so that no rank still writes when
/// rank 0 clears up. It learns from [`Control::check`] that it may stop.
pub(super) async fn together<T: Serialize + DeserializeOwned>(
    comm: &Comm,
    control: &Control,
    name: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<Vec<T>> {
    let (sender, receiver) = comm.channel(name)?;
    receiver.expect_long_waits();
    let ours = async {
        let outcome = tokio::select! {
            outcome = work => outcome,
            never = report_progress(comm, control, &sender) => match never {},
        };
        let outcome = outcome.map_err(|error| {
            control.fail(&error);
            control.0.stop.get().cloned().expect("it was just set")
        });
        let report = encode(&Report::Done(outcome));
        for peer in Rank::all(comm.size()) {
            sender.send(peer, report.clone()).await?;
        }
        sender.finish()
    };
    let (sent, outcomes) = tokio::join!(ours, collect(comm, control, receiver));
    let outcomes = sent.and(outcomes)?;
    let failures = outcomes
        .iter()
        .zip(0..)
        .filter_map(|(outcome, rank)| Some((outcome.as_ref().err()?, rank)));
    first_cause(failures).map_or_else(|| Ok(outcomes.into_iter().flatten().collect()), Err)
}

fn encode<T: Serialize>(report: &Report<T>) -> Buffer {
    postcard::to_stdvec(report).expect("reports are plain data").into()
}

async fn report_progress(
    comm: &Comm,
    control: &Control,
    sender: &Sender,
) -> std::convert::Infallible {
    let mut reported = control.progress();
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        let now = control.progress();
        if comm.rank() != Rank(0) && now != reported {
            let advanced = Report::<()>::Advanced {
                read: now.read - reported.read,
                written: now.written - reported.written,
            };
            // If the channel has failed, the step's own report finds that out.
            drop(sender.send(Rank(0), encode(&advanced)).await);
            reported = now;
        }
    }
}

async fn collect<T: DeserializeOwned>(
    comm: &Comm,
    control: &Control,
    mut receiver: Receiver,
) -> Result<Vec<Result<T, Failure>>> {
    let mut outcomes = Vec::with_capacity(comm.size());
    while let Some(message) = receiver.recv().await.inspect_err(|error| control.fail(error))? {
        let report = postcard::from_bytes(&message.data);
        match report
            .map_err(|_| Error::Malformed(format!("report from rank {}", message.source)))?
        {
            Report::Advanced { read, written } => control.advance(read, written),
            Report::Done(outcome) => {
                if outcome.is_err() {
                    control.0.stop.get_or_init(|| Failure::Followed);
                }
                outcomes.push((message.source, outcome));
            }
        }
    }
    outcomes.sort_by_key(|(source, _)| *source);
    Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
}

/// Runs work that blocks on a thread of its own, starting now. A panic in it becomes an error.
pub(super) fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    let span = tracing::Span::current();
    let task = tokio::task::spawn_blocking(move || span.in_scope(work));
    async {
        task.await.unwrap_or_else(|ended| {
            Err(ended
                .try_into_panic()
                .map_or(Error::ShutDown, |panic| Error::Arrow(panic_cause(&*panic))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reported_failure_is_the_one_nearest_to_the_cause() {
        let failures = [
            Failure::Followed,
            Failure::Echo(7, "disk full".into()),
            Failure::Cause("bad file".into()),
        ];
        let reported =
            |count| first_cause(failures[..count].iter().zip(0..)).map(|error| error.to_string());
        assert_eq!(reported(0), None);
        assert_eq!(reported(2).unwrap(), "`shuffle` failed on rank 7: disk full");
        assert_eq!(reported(3).unwrap(), "`shuffle` failed on rank 2: bad file");
    }
}
