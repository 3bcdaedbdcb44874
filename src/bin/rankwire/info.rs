//! `rankwire info`.

use rankwire::collective::Group;
use rankwire::comm::Launcher;
use rankwire::memory::{Device, GpuInfo};
use rankwire::{Comm, Communicator, Cores, Error, Rank};

pub async fn run(comm: &Comm, json: bool) -> rankwire::Result<String> {
    let cores = Group::new(comm, "cores").await?.allgather_serde(&comm.cores()).await?;
    let launcher = Launcher::detect().map(|launcher| launcher.name);
    let (version, backend, nodes) =
        (env!("CARGO_PKG_VERSION"), comm.backend(), comm.topology().nodes());
    let gpus = if comm.config().simulate_gpu {
        comm.device().await.map(|device| vec![device.info().clone()])
    } else {
        Device::list()
    };
    let (nccl, cuda_aware) = (Device::nccl_version(), comm.is_cuda_aware());
    if json {
        return Ok(serde_json::json!({
            "version": version,
            "backend": backend,
            "launcher": launcher,
            "ranks": comm.size(),
            "nodes": nodes,
            "tag_bound": comm.tag_bound(),
            "cores": cores, "memory_limit": comm.budget().limit(),
            "gpus": gpus.unwrap_or_default(),
            "cuda_aware_mpi": cuda_aware,
            "nccl": nccl,
            "config": comm.config(),
        })
        .to_string());
    }
    let config =
        toml::to_string(comm.config()).map_err(|cause| Error::Config(cause.to_string()))?;
    Ok(format!(
        "rankwire   {version}\nbackend    {backend}\nlauncher   {}\nranks      {}\nnodes      {nodes}\ntag bound  {}\ncores      {}\nmemory     {} per rank\n{}\n\n# Settings in force\n{}",
        launcher.unwrap_or("none"),
        comm.size(),
        comm.tag_bound(),
        describe_cores(comm, &cores),
        indicatif::HumanBytes(comm.budget().limit() as u64),
        describe_gpus(gpus, cuda_aware, nccl),
        config.trim_end(),
    ))
}

/// Those of this rank's node.
fn describe_gpus(
    gpus: rankwire::Result<Vec<GpuInfo>>,
    cuda_aware: bool,
    nccl: Option<u32>,
) -> String {
    let describe =
        |gpu: &GpuInfo| format!("{} ({})", gpu.name, indicatif::HumanBytes(gpu.memory as u64));
    let gpus = match gpus {
        Ok(gpus) => gpus.iter().map(describe).collect::<Vec<_>>().join(", "),
        Err(Error::Device(cause)) => format!("none: {cause}"),
        Err(other) => format!("none: {other}"),
    };
    let nccl = nccl.map_or("none".into(), |code| {
        format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
    });
    format!(
        "GPUs       {gpus}\nCUDA-aware {}\nNCCL       {nccl}",
        if cuda_aware { "yes" } else { "no" }
    )
}

/// The cores per rank, and what is amiss if most of a node sits idle or too many share it.
pub fn describe_cores(comm: &Comm, cores: &[Cores]) -> String {
    let (least, most) = cores.iter().fold((usize::MAX, 0), |(least, most), cores| {
        (least.min(cores.per_rank), most.max(cores.per_rank))
    });
    let each = if least == most {
        format!("{least} per rank")
    } else {
        format!("{least} to {most} per rank")
    };
    let mut nodes = vec![(0, 0); comm.topology().nodes()];
    for (node, cores) in
        Rank::all(comm.size()).filter_map(|rank| comm.topology().node_of(rank)).zip(cores)
    {
        nodes[node] = (nodes[node].0 + cores.per_rank, cores.per_node);
    }
    if let Some((used, all)) = nodes.iter().find(|(used, all)| used > all) {
        return format!("{each}, so {used} threads take turns on a node's {all}");
    }
    match (nodes.iter().find(|(used, all)| used * 2 <= *all), Launcher::detect()) {
        (Some((used, all)), Some(launcher)) if comm.config().threads == 0 => {
            format!(
                "{each}, only {used} of a node's {all}; start more ranks, or use {}",
                launcher.more_cores
            )
        }
        _ => each,
    }
}
