//! The Rust side of `scripts/bench`, which starts it under `mpiexec` with the name of a case.
//!
//! A case times rankwire and hand-written MPI in turn, and rank 0 prints one JSON object for it.

mod adasum;
mod border;
mod bytes;
mod channel;
mod collective;
mod frames;
mod p2p;
mod peer;
mod scale;
mod timing;

fn main() {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if arguments.is_empty() {
        return println!("run scripts/bench");
    }
    if let [case, ranks] = &arguments[..]
        && case == "scale"
    {
        return scale::count(ranks.parse().expect("a rank count")).expect("it runs");
    }
    rankwire::run(|comm| async move {
        match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["latency_8b"] => p2p::latency(&comm).await,
            ["bandwidth", case, bytes] => p2p::bandwidth(&comm, case, bytes.parse()?).await,
            ["probe_64mib"] => p2p::probe(&comm).await,
            ["overlap"] => p2p::overlap(&comm).await,
            ["idle"] => p2p::idle(&comm).await,
            ["rate_64b"] => channel::rate(&comm, "rate_64b", 1 << 20).await,
            ["rate_64b_tcp"] => channel::rate(&comm, "rate_64b_tcp", 1 << 15).await,
            ["echo"] => channel::echo(&comm).await,
            ["bytes"] => bytes::shuffle(&comm).await,
            ["allreduce", case, bytes] => collective::allreduce(&comm, case, bytes.parse()?).await,
            ["broadcast", case, bytes] => collective::broadcast(&comm, case, bytes.parse()?).await,
            ["allgatherv", case, bytes] => {
                collective::allgatherv(&comm, case, bytes.parse()?).await
            }
            ["alltoallv", case, bytes] => collective::alltoallv(&comm, case, bytes.parse()?).await,
            ["adasum_transfers", case, len] => {
                adasum::beside_transfers(&comm, case, len.parse()?).await
            }
            ["adasum", lens @ ..] => adasum::time(&comm, lens).await,
            ["border", case, width] => border::exchange(&comm, case, width.parse()?).await,
            ["border_delay"] => border::delayed().await,
            ["frames", rest @ ..] => frames::serve(&comm, rest).await,
            other => Err(format!("no case {other:?}").into()),
        }
    });
}
