//! Starting and ending MPI.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::thread::JoinHandle;

use ::mpi::Threading;
use ::mpi::environment::{self, Universe};

use super::background::Background;
use super::raw::RawComm;
use super::{MpiCommunicator, Settings, setup};
use crate::comm::Launcher;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::memory::Memory;

/// This process's use of MPI, from start to [`finalize`](Self::finalize).
///
/// [`run`](crate::run) makes one for you. It cannot leave its thread, because MPI must be finalized
/// on the thread that initialised it. If it is dropped instead, as on an error or a panic, MPI is
/// not finalized, since that would wait for the other ranks: the launcher then ends the job when
/// this process exits.
pub struct Mpi {
    /// Present if we initialised MPI.
    universe: Option<ManuallyDrop<Universe>>,
    settings: Settings,
    thread: JoinHandle<()>,
    not_send: PhantomData<*const ()>,
}

impl Mpi {
    /// Initialises MPI with `MPI_THREAD_MULTIPLE`, unless it is already initialised.
    ///
    /// # Errors
    ///
    /// If MPI's thread level is lower, its tag bound is too small, it has been finalized, or the
    /// launcher belongs to another MPI.
    pub fn init(config: &Config) -> Result<Self> {
        config.check()?;
        if environment::is_finalized() {
            return Err(Error::Launch(
                "MPI has been finalized, and cannot start twice in one process".into(),
            ));
        }
        let universe = ::mpi::initialize_with_threading(Threading::Multiple)
            .map(|(universe, _)| ManuallyDrop::new(universe));
        let level = environment::threading_support();
        if level != Threading::Multiple {
            return Err(Error::Launch(format!(
                "MPI runs at thread level {level:?}, and rankwire needs MPI_THREAD_MULTIPLE"
            )));
        }
        let failed = |code: super::raw::Code| code.during("starting MPI");
        let (rank, size) = RawComm::world().rank_and_size().map_err(failed)?;
        if universe.is_some() {
            RawComm::world().make_errors_return().map_err(failed)?;
            if let Some(launcher) = Launcher::detect() {
                launcher.check_world(
                    size,
                    &format!("it was built for {}, so use that MPI's launcher", library()),
                )?;
            }
        }
        let tag_bound = setup::tag_bound()?;
        tracing::debug!(%rank, size, %tag_bound, library = library(), "MPI is up");
        let (background, thread) = Background::spawn(rank, config.idle_poll)?;
        let settings =
            Settings { background, memory: Memory::pooled(config), tag_bound, spin: config.spin };
        Ok(Self { universe, settings, thread, not_send: PhantomData })
    }

    /// A duplicate of `MPI_COMM_WORLD`. Every rank must call this, and it blocks until they have.
    ///
    /// # Errors
    ///
    /// If MPI cannot make the communicator.
    pub fn world(&self) -> Result<MpiCommunicator> {
        let made = RawComm::world().duplicate().and_then(|comm| {
            comm.make_errors_return()?;
            let nodes = comm.all_gather(comm.node_leader()?)?;
            MpiCommunicator::new(
                comm,
                &nodes,
                self.settings.for_node_of(comm.rank_and_size()?.0, &nodes),
            )
        });
        made.map_err(|code| code.during("duplicating MPI_COMM_WORLD"))
    }

    /// Closes every communicator, which blocks until the other ranks close theirs. Then finalizes
    /// MPI if [`init`](Self::init) initialised it.
    pub fn finalize(self) {
        self.settings.background.stop();
        // A panic there has already aborted the job.
        let _ = self.thread.join();
        drop(self.universe.map(ManuallyDrop::into_inner));
    }
}

impl Settings {
    /// With more ranks than cores, a rank that spins keeps the one that it waits for from running.
    fn for_node_of(&self, rank: crate::comm::Rank, nodes: &[u32]) -> Self {
        let neighbours = crate::comm::Topology::new(rank, nodes).ranks_on_node();
        let spin = if neighbours > crate::runtime::node_cores() {
            std::time::Duration::ZERO
        } else {
            self.spin
        };
        Self {
            spin,
            background: Arc::clone(&self.background),
            memory: self.memory.clone(),
            ..*self
        }
    }
}

/// The MPI library's name and version.
pub(super) fn library() -> String {
    let text = environment::library_version().unwrap_or_default();
    let first = text.split([',', '\n', '\0']).next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}

impl std::fmt::Debug for Mpi {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Mpi({})", library())
    }
}
