//! Telling from the environment whether a launcher started this process.

use crate::error::{Error, Result};

/// The program that started this process as one rank of a job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launcher {
    /// Its name, such as "Open MPI".
    pub name: &'static str,
    /// The rank that it gave this process.
    pub rank: usize,
    /// How many processes it started, if it says.
    pub size: Option<usize>,
    /// Its way to let a rank use more than one core.
    pub more_cores: &'static str,
}

/// The name of the thread that every MPI rank has.
pub(super) const MPI_THREAD: &str = "rankwire-mpi";

/// This process's parent, its parent and so on, as far as `/proc` tells.
fn ancestors() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(std::os::unix::process::parent_id()), |process| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    })
}

struct Signs {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// One of these must be set too, if there are any.
    proof: &'static [&'static str],
    more_cores: &'static str,
}

/// An `mpiexec` inside a Slurm step inherits the step's variables, so Slurm comes late.
/// `SLURM_PROCID` alone is only a batch script.
const SIGNS: [Signs; 6] = [
    Signs {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        proof: &[],
        more_cores: "mpiexec --bind-to none",
    },
    Signs {
        name: "PALS",
        rank: "PALS_RANKID",
        size: "PMI_SIZE",
        proof: &[],
        more_cores: "mpiexec --cpu-bind depth --depth N",
    },
    Signs {
        name: "MPICH",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        proof: &["MPI_LOCALRANKID"],
        more_cores: "mpiexec -bind-to none",
    },
    Signs {
        name: "Slurm",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        proof: &["SLURM_STEP_ID"],
        more_cores: "srun --cpus-per-task N",
    },
    Signs {
        name: "PMI",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        proof: &["PMI_FD", "PMI_PORT"],
        more_cores: "the launcher's binding option",
    },
    Signs {
        name: "PMIx",
        rank: "PMIX_RANK",
        size: "PMIX_JOB_SIZE",
        proof: &[],
        more_cores: "the launcher's binding option",
    },
];

impl Launcher {
    /// Looks for Open MPI, MPICH, Slurm, PMIx and PALS. A process that one of our ranks has started
    /// inherits that rank's variables, but has no launcher.
    pub fn detect() -> Option<Self> {
        let launcher = Self::from_variables(|name| std::env::var(name).ok())?;
        (!launcher.started_an_ancestor()).then_some(launcher)
    }

    /// Goes up through the processes that have this launcher's variables, which may be just wrapper
    /// scripts, and looks for one that is running a rank.
    fn started_an_ancestor(&self) -> bool {
        let has_variables = |process: &u32| {
            let block = std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
            let block = String::from_utf8_lossy(&block);
            let lookup = |name: &str| {
                block
                    .split('\0')
                    .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
            };
            Self::from_variables(lookup).as_ref() == Some(self)
        };
        ancestors().take_while(has_variables).any(|process| {
            let mut threads =
                std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
            threads.any(|thread| {
                std::fs::read_to_string(thread.path().join("comm"))
                    .is_ok_and(|name| name.trim_end() == MPI_THREAD)
            })
        })
    }

    /// The process of the launcher that the user started, if it is on this node and can be told.
    pub fn process(&self) -> Option<u32> {
        // MPICH starts its ranks through a proxy.
        ancestors().nth(usize::from(self.name == "MPICH"))
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name| variable(name)?.parse().ok();
        SIGNS.iter().find_map(|signs| {
            let proven =
                signs.proof.is_empty() || signs.proof.iter().any(|name| variable(name).is_some());
            let rank = number(signs.rank).filter(|_| proven)?;
            Some(Self {
                name: signs.name,
                rank,
                size: number(signs.size),
                more_cores: signs.more_cores,
            })
        })
    }

    /// Fails if this process found a world of `size` while the launcher started other copies too.
    pub(crate) fn check_world(&self, size: usize, remedy: &str) -> Result<()> {
        if size == 1 && (self.rank > 0 || self.size.is_some_and(|started| started > 1)) {
            let name = self.name;
            return Err(Error::Launch(format!(
                "the {name} launcher started several copies of this program, but each would run alone: {remedy}"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(variables: &str) -> Option<(&'static str, usize, Option<usize>)> {
        let lookup = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        };
        Launcher::from_variables(lookup).map(|found| (found.name, found.rank, found.size))
    }

    #[test]
    fn launchers_are_told_apart_and_a_batch_script_is_none() {
        let step = "SLURM_PROCID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
        assert_eq!(detect(step), Some(("Slurm", 1, Some(2))));
        let nested = format!("{step} OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=3");
        assert_eq!(detect(&nested), Some(("Open MPI", 3, Some(4))));
        assert_eq!(
            detect("PMI_RANK=0 PMI_SIZE=2 PMI_FD=6 MPI_LOCALRANKID=0"),
            Some(("MPICH", 0, Some(2)))
        );
        assert_eq!(detect("PMI_RANK=1 PMI_PORT=node:1"), Some(("PMI", 1, None)));
        assert_eq!(detect("PALS_RANKID=5"), Some(("PALS", 5, None)));
        assert_eq!(detect("PMIX_RANK=2"), Some(("PMIx", 2, None)));
        assert_eq!(detect("SLURM_PROCID=0 PMI_RANK=0"), None);
    }
}
