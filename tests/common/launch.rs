//! Starting a program under the real `mpiexec`.

use std::ffi::OsStr;
use std::process::{Command, Output, Stdio};
use std::sync::{Mutex, PoisonError};

/// A command that runs `program` on `ranks` ranks, with a deadline. `MPIEXEC` names another launcher.
pub fn mpiexec(ranks: usize, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(std::env::var_os("MPIEXEC").unwrap_or("mpiexec".into()));
    command.args(["-n", &ranks.to_string()]).arg(program).envs([
        ("MPIEXEC_TIMEOUT", "300"),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ]);
    command
}

/// Runs one job at a time: two launchers race for their temporary folder, and bind to the same cores.
pub fn finish(command: &mut Command) -> Output {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    command
        .stdin(Stdio::null())
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
}
