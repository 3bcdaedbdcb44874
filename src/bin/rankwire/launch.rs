//! Sparing a short run the waits in Open MPI's start and end. These reach into the whole process,
//! so the library leaves them alone.

use std::env::var_os;

/// Keeps a job on one node from looking for network cards, which takes 0.2 s, and from reading each
/// PCI device again on every rank.
///
/// # Safety
///
/// No other thread has been started.
pub unsafe fn spare_network_probes() {
    let [all, here] = ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"].map(var_os);
    let is_chosen = ["OMPI_MCA_pml", "OMPI_MCA_mtl", "OMPI_MCA_btl", "HWLOC_COMPONENTS"]
        .iter()
        .any(|name| var_os(name).is_some());
    if all.is_some() && all == here && !is_chosen {
        // SAFETY: the caller's promise.
        unsafe {
            std::env::set_var("OMPI_MCA_pml", "ob1");
            std::env::set_var("HWLOC_COMPONENTS", "-linux:pci,-linux:io,-pci");
        }
    }
}

/// Turns Nagle's algorithm off on this process's sockets. `MPI_Finalize` makes several short writes
/// to the launcher, and would wait 40 ms for the first to be acknowledged.
pub fn send_without_delay() {
    let files = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    for file in files.filter_map(|file| file.file_name().to_str()?.parse().ok()) {
        let (on, len) = (1 as libc::c_int, size_of::<libc::c_int>() as libc::socklen_t);
        // SAFETY: it reads one integer, and fails on whatever is no TCP socket.
        unsafe {
            libc::setsockopt(
                file,
                libc::IPPROTO_TCP,
                libc::TCP_NODELAY,
                (&raw const on).cast(),
                len,
            )
        };
    }
}
