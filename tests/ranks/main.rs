//! Everything that takes several ranks and the library alone.

mod channel;
mod comm;
#[cfg(feature = "arrow")]
mod frame;
#[cfg(feature = "mpi")]
#[path = "../common/launch.rs"]
mod launch;
mod model;
mod pattern;
mod programs;
mod shuffle;
#[path = "../common/suite.rs"]
mod suite;

const MODULES: &[&[suite::Case]] = &[
    comm::CASES,
    channel::CASES,
    shuffle::CASES,
    #[cfg(feature = "arrow")]
    frame::CASES,
];

fn main() {
    if suite::serve_as_rank(MODULES, &suite::config()) || programs::serve() {
        return;
    }
    let mut trials = suite::trials(MODULES, &suite::config());
    trials.extend(model::trials());
    trials.extend(programs::trials());
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit();
}
