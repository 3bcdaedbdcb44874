//! The command line.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use rankwire::comm::Launcher;
use rankwire::{Config, Error};

/// Shuffles Parquet datasets across MPI ranks. Start it with mpiexec or srun, or alone.
#[derive(Clone, Parser)]
#[command(name = "rankwire", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,

    /// How many ranks to run in this process, without a launcher [default: 1]
    #[arg(long, global = true, value_name = "N", help_heading = "Common options")]
    ranks: Option<usize>,

    /// A TOML file of settings; `rankwire info` shows them all
    #[arg(long, global = true, value_name = "FILE", help_heading = "Common options")]
    config: Option<PathBuf>,

    /// Print one JSON object instead of the summary
    #[arg(long, global = true, help_heading = "Common options")]
    pub json: bool,
}

#[derive(Clone, Subcommand)]
pub enum Command {
    /// Repartition files into one file per partition
    Shuffle(Shuffle),
    /// Show the MPI library, the nodes and cores, and the settings in force
    Info,
}

#[derive(Clone, Args)]
pub struct Shuffle {
    /// A key column; repeat it for several. Without one, rows are dealt evenly
    #[arg(long = "key", value_name = "COLUMN")]
    pub keys: Vec<String>,

    /// How many partitions; needed with --key, and otherwise one per rank
    #[arg(long, value_name = "N")]
    pub partitions: Option<usize>,

    /// The folder to make; it appears only once it is whole
    #[arg(long, value_name = "DIR")]
    pub output: PathBuf,

    /// Replace an earlier result of rankwire's in the output folder
    #[arg(long)]
    pub overwrite: bool,

    /// Parquet files, or folders of them
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
}

impl Arguments {
    /// The settings: flags, then variables, then the file, then defaults.
    pub fn config(&self) -> rankwire::Result<Config> {
        let mut config = Config::load(self.config.as_deref())?;
        if let (Some(_), Some(launcher)) = (self.ranks, Launcher::detect()) {
            return Err(Error::Invalid(format!(
                "--ranks is for runs without a launcher; here {} sets the number of ranks",
                launcher.name
            )));
        }
        config.ranks = self.ranks.unwrap_or(config.ranks);
        config.check().map(|()| config)
    }
}
