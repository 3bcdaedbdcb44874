//! Whole programs, judged from outside: how a job starts and ends.

use std::process::{Command, Output};

use libtest_mimic::Trial;
use rankwire::{Comm, Communicator, Rank, Tag};

use crate::suite::Outcome;

/// Runs the program that the command line names, if it names one.
pub fn serve() -> bool {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, flag, name] = &arguments[..] else { return false };
    if flag != "--program" {
        return false;
    }
    match name.as_str() {
        "hello" => rankwire::run(hello),
        "fail" => {
            rankwire::run(|comm| last_rank_ends_badly(comm, || Err("the disk is full".into())))
        }
        "panic" => {
            rankwire::run(|comm| last_rank_ends_badly(comm, || panic!("the sky is falling")))
        }
        #[cfg(feature = "mpi")]
        "guest" => as_guest(mpi::Threading::Multiple),
        #[cfg(feature = "mpi")]
        "funneled" => as_guest(mpi::Threading::Funneled),
        _ => panic!("no program {name}"),
    }
    true
}

async fn hello(comm: Comm) -> Outcome {
    println!("hello from {comm}");
    Ok(())
}

async fn last_rank_ends_badly(comm: Comm, end: fn() -> Outcome) -> Outcome {
    if comm.rank().index() == comm.size() - 1 {
        return end();
    }
    comm.recv_from(Rank(0), Tag(0)).await?;
    Ok(())
}

/// Runs inside a program that owns MPI, and goes on using it afterwards.
#[cfg(feature = "mpi")]
fn as_guest(level: mpi::Threading) {
    let (universe, _) = mpi::initialize_with_threading(level).unwrap();
    rankwire::run(hello);
    mpi::collective::CommunicatorCollectives::barrier(&universe.world());
    println!("MPI is still up");
}

#[derive(Clone, Copy, Debug)]
enum Start {
    Threads(usize),
    #[cfg(feature = "mpi")]
    Mpiexec(usize),
}

fn run(start: Start, program: &str, variables: &[(&str, &str)]) -> Output {
    let this = std::env::current_exe().unwrap();
    match start {
        Start::Threads(ranks) => {
            let mut command = Command::new(this);
            command.env("RANKWIRE_RANKS", ranks.to_string()).envs(variables.iter().copied());
            command.args(["--program", program]).output().unwrap()
        }
        #[cfg(feature = "mpi")]
        Start::Mpiexec(ranks) => crate::launch::finish(
            crate::launch::mpiexec(ranks, this)
                .args(["--program", program])
                .envs(variables.iter().copied()),
        ),
    }
}

/// A test that the program ends with or without success, having printed each of `says`.
fn expect(
    name: &str,
    start: Start,
    program: &'static str,
    variables: &'static [(&str, &str)],
    succeeds: bool,
    says: &'static [&str],
) -> Trial {
    Trial::test(format!("programs::{name}::{start:?}"), move || {
        let output = run(start, program, variables);
        let printed =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let as_expected =
            output.status.success() == succeeds && says.iter().all(|text| printed.contains(text));
        if as_expected && !printed.contains("time limit") {
            Ok(())
        } else {
            Err(format!("{}\n{printed}", output.status).into())
        }
    })
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        expect(
            "without_a_launcher_ranks_share_the_process",
            Start::Threads(2),
            "hello",
            &[],
            true,
            &["rank 1 of 2 on in-process"],
        ),
        expect(
            "an_unknown_variable_is_named",
            Start::Threads(1),
            "hello",
            &[("RANKWIRE_TREADS", "2")],
            false,
            &["RANKWIRE_TREADS"],
        ),
        expect(
            "a_foreign_launcher_is_an_error",
            Start::Threads(1),
            "hello",
            &[("PALS_RANKID", "1")],
            false,
            &["PALS", "each would run alone"],
        ),
    ];
    for start in [
        Start::Threads(3),
        #[cfg(feature = "mpi")]
        Start::Mpiexec(3),
    ] {
        trials.push(expect(
            "an_error_ends_the_job",
            start,
            "fail",
            &[],
            false,
            &["error on rank 2: the disk is full"],
        ));
        trials.push(expect(
            "a_panic_ends_the_job",
            start,
            "panic",
            &[],
            false,
            &["error on rank 2: panicked: the sky is falling"],
        ));
    }
    #[cfg(feature = "mpi")]
    trials.extend([
        expect(
            "under_a_launcher_ranks_use_mpi",
            Start::Mpiexec(2),
            "hello",
            &[],
            true,
            &["rank 1 of 2", "MPI_THREAD_MULTIPLE"],
        ),
        expect(
            "a_host_keeps_its_mpi",
            Start::Mpiexec(2),
            "guest",
            &[],
            true,
            &["rank 1 of 2", "MPI is still up"],
        ),
        expect(
            "a_low_thread_level_is_refused",
            Start::Mpiexec(2),
            "funneled",
            &[],
            false,
            &["Funneled", "MPI_THREAD_MULTIPLE"],
        ),
    ]);
    trials
}
