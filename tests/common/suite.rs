//! Runs cases that are written once, against a `Comm`, on every backend.
//!
//! Each case runs in one process on real threads, and on a simulated network with a paused clock.
//! Each module of cases also runs under `mpiexec`, which starts this same binary as the ranks.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, try_join_all};
use libtest_mimic::Trial;
use rankwire::comm::{LocalCommunicator, Simulation};
use rankwire::{BoxError, Comm, Communicator, Config};
use tokio::runtime::{Builder, Runtime};

pub type Outcome = Result<(), BoxError>;

const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
pub struct Case {
    pub module: &'static str,
    pub name: &'static str,
    pub run: fn(Comm) -> BoxFuture<'static, Outcome>,
}

/// Lists a module's cases as `CASES`.
macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub const CASES: &[$crate::suite::Case] = &[$($crate::suite::Case {
            module: module_path!(),
            name: stringify!($name),
            run: |comm| Box::pin($name(comm)),
        }),*];
    };
}
pub(crate) use cases;

impl Case {
    fn module(&self) -> &'static str {
        self.module.rsplit("::").next().unwrap()
    }

    /// Runs the case on a `Comm` of its own.
    pub async fn on(self, backend: Arc<dyn Communicator>, config: Config) -> Outcome {
        let place = format!("{} on rank {} of {}", self.name, backend.rank(), backend.size());
        let run = async {
            let comm = Comm::new(backend, &config).await?;
            tokio::spawn((self.run)(comm.clone())).await??;
            comm.shutdown().await;
            Outcome::Ok(())
        };
        let ended =
            tokio::time::timeout(DEADLINE, run).await.unwrap_or(Err("no end in sight".into()));
        Ok(ended.map_err(|error| format!("{place}: {error}"))?)
    }

    pub fn on_all<C: Communicator>(
        self,
        runtime: &Runtime,
        ranks: Vec<C>,
        config: &Config,
    ) -> Outcome {
        runtime
            .block_on(try_join_all(
                ranks.into_iter().map(|rank| self.on(Arc::new(rank), config.clone())),
            ))
            .map(drop)
    }
}

pub fn threads() -> Runtime {
    Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap()
}

/// One thread, and a clock that jumps ahead when every task waits, so a deadlock fails at once.
pub fn paused() -> Runtime {
    Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}

pub fn jitter(seed: u64) -> Simulation {
    Simulation { seed, delay: Duration::ZERO..=Duration::from_millis(4), ..Simulation::default() }
}

/// Little credit, so that modest cases run out of it, and several nodes.
pub fn config() -> Config {
    let mut config = Config::default();
    config.send_credit = rankwire::config::ByteSize::mib(1);
    config.receive_credit = config.send_credit;
    config.ranks_per_node = 3;
    config
}

/// `sizes` are the rank counts.
pub fn trials(modules: &[&[Case]], config: &Config, sizes: &'static [usize]) -> Vec<Trial> {
    let mut trials = Vec::new();
    for &case in modules.iter().copied().flatten() {
        let name = |backend| format!("{}::{}::{backend}", case.module(), case.name);
        let (real, simulated) = (config.clone(), config.clone());
        trials.push(Trial::test(name("threads"), move || {
            let run = |size| case.on_all(&threads(), LocalCommunicator::world(size, &real), &real);
            Ok(sizes.iter().copied().try_for_each(run)?)
        }));
        trials.push(Trial::test(name("simulated"), move || {
            let ranks = |size| LocalCommunicator::simulated(size, &simulated, jitter(size as u64));
            Ok(sizes
                .iter()
                .copied()
                .try_for_each(|size| case.on_all(&paused(), ranks(size), &simulated))?)
        }));
    }
    #[cfg(feature = "mpi")]
    for (cases, size) in
        modules.iter().flat_map(|cases| sizes.iter().map(move |&size| (cases, size)))
    {
        let module = cases[0].module();
        trials.push(Trial::test(format!("{module}::mpi::{size}_ranks"), move || {
            let mut job = crate::launch::mpiexec(size, std::env::current_exe()?);
            let output = crate::launch::finish(job.args(["--as-rank", module]));
            let printed =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let passed =
                output.status.success() && printed.matches("all cases passed").count() == size;
            if passed { Ok(()) } else { Err(printed.into()) }
        }));
    }
    trials
}

/// More rank counts, on the simulated network alone.
#[allow(dead_code, reason = "not every test binary has such cases")]
pub fn simulated_trials(modules: &[&[Case]], sizes: std::ops::RangeInclusive<usize>) -> Vec<Trial> {
    let trial = |&case: &Case| {
        let (mut sizes, config) = (sizes.clone(), config());
        Trial::test(format!("{}::{}::more_ranks", case.module(), case.name), move || {
            let ranks = |size| LocalCommunicator::simulated(size, &config, jitter(size as u64));
            Ok(sizes.try_for_each(|size| case.on_all(&paused(), ranks(size), &config))?)
        })
    };
    modules.iter().copied().flatten().map(trial).collect()
}

/// Runs `program` on simulated ranks, and gives each one's result.
#[allow(dead_code, reason = "as above")]
pub fn simulate<T, F: Future<Output = T>>(
    size: usize,
    config: &Config,
    network: Simulation,
    program: impl Fn(Comm) -> F,
) -> Vec<T> {
    let run = async |backend| {
        let comm = Comm::new(Arc::new(backend), config).await.unwrap();
        let result =
            tokio::time::timeout(DEADLINE, program(comm.clone())).await.expect("no end in sight");
        comm.shutdown().await;
        result
    };
    let ranks = LocalCommunicator::simulated(size, config, network);
    paused().block_on(futures::future::join_all(ranks.into_iter().map(run)))
}

/// If `mpiexec` started this process, runs its module's cases and says so. `CASE` picks some by name.
pub fn serve_as_rank(modules: &[&[Case]], config: &Config) -> bool {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, flag, module] = &arguments[..] else { return false };
    if flag != "--as-rank" || modules.iter().all(|cases| cases[0].module() != module) {
        return false;
    }
    let picked = std::env::var("CASE").unwrap_or_default();
    let cases = modules
        .iter()
        .copied()
        .flatten()
        .filter(|case| case.module() == module && case.name.contains(&picked));
    let cases: Vec<Case> = cases.copied().collect();
    let mut config = config.clone();
    // Odd rank counts get several threads per rank, and even ones a single thread.
    config.threads = 1 + 2 * (rankwire::comm::Launcher::detect().unwrap().size.unwrap() % 2);
    let program = |world: Comm| async move {
        assert!(world.backend().contains("MPI"));
        for case in cases {
            case.on(Communicator::split(&world, 0, 0).await?, world.config().clone()).await?;
        }
        Ok(())
    };
    rankwire::run_with(&config, program).unwrap();
    println!("all cases passed");
    true
}
