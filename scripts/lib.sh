# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

target=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# Lets Open MPI run as root, and with more ranks than cores.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe

# install WHAT PACKAGE...: installs Debian packages, or says what to install.
install() {
    local what=$1 root=()
    shift
    if ! command -v apt-get >/dev/null; then
        echo "Please install $what, and run this again. Debian calls the packages: $*" >&2
        exit 1
    fi
    echo "Installing $what with apt-get: $*" >&2
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq >&2
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

has_libclang() {
    [ -n "${LIBCLANG_PATH:-}" ] && return
    local folder
    for folder in /usr/lib/llvm*/lib /usr/lib64 /usr/lib /usr/local/lib /Library/Developer/CommandLineTools/usr/lib; do
        compgen -G "$folder/libclang.*" >/dev/null && return
    done
    return 1
}

# What building with the `mpi` feature and running under mpiexec need.
need_mpi() {
    command -v cc >/dev/null || install "a C compiler" build-essential
    if ! command -v "${MPICC:-mpicc}" >/dev/null || ! command -v "${MPIEXEC:-mpiexec}" >/dev/null ||
        ! echo '#include <mpi.h>' | "${MPICC:-mpicc}" -E -x c - >/dev/null 2>&1; then
        install "Open MPI (on Fedora, openmpi-devel)" libopenmpi-dev openmpi-bin
    fi
    has_libclang || install "libclang (on Fedora, clang-devel)" libclang-dev
}

# need_python REQUIREMENTS: puts a virtual environment that has them first on the PATH.
need_python() {
    python3 -c 'import ensurepip' 2>/dev/null || install "Python with venv" python3-venv
    [ -x "$target/venv/bin/pip" ] || python3 -m venv "$target/venv"
    "$target/venv/bin/pip" install --quiet --requirement "$1" >&2
    export PATH=$target/venv/bin:$PATH
}

need_java() {
    command -v java >/dev/null || install "Java, for Spark" default-jre-headless
}
