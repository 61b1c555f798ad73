#!/usr/bin/env bash
# Fetches what the tests or the linters need into .deps/, at pinned versions and
# without root. What cannot be fetched is left out, and the tests that need it
# are skipped.
set -u
cd "$(dirname "$0")/.." && mkdir -p .deps && cd .deps || exit

conda=$(command -v micromamba || command -v mamba || command -v conda)

# fetch FOLDER PIN COMMAND...: runs the command unless the folder has that pin.
fetch() {
    local folder=$1 pin=$2
    shift 2
    [ "$(cat "$folder/.pin" 2>/dev/null)" = "$pin" ] && return
    rm -rf "$folder"
    if "$@" >"$folder.log" 2>&1; then
        echo "$pin" >"$folder/.pin"
    else
        rm -rf "$folder"
        echo "Not fetched: $pin (see .deps/$folder.log)"
    fi
}

conda_create() {
    [ -n "$conda" ] || { echo "needs micromamba, mamba or conda"; return 1; }
    "$conda" create --yes --override-channels --channel conda-forge --prefix "$PWD/$1" "${@:2}"
}

deb_unpack() {
    mkdir "$1" && (cd "$1" && apt-get download "${@:2}" && for deb in *.deb; do dpkg --extract "$deb" . || exit; done)
}

# In the order of loading. Without crc32_generic, Soft-RoCE fails with ENOENT.
guest_modules=(virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci failover net_failover virtio_net netfs fscache
    9pnet 9pnet_virtio 9p crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe macvlan)

# Debian keeps only its newest kernel, so that has no pin. The cloud one lacks Soft-RoCE and 9p.
guest_unpack() {
    local kernel number=10 patterns=("${guest_modules[@]/#/*/}")
    kernel=$(apt-cache depends linux-image-amd64 | awk '$1 == "Depends:" { print $2 }')
    deb_unpack guest busybox-static && (
        cd guest && apt-get download "$kernel" && mkdir modules || exit
        dpkg --fsys-tarfile "$kernel"_*.deb | tar -x --wildcards './boot/vmlinuz-*' "${patterns[@]/%/.ko}" || exit
        for name in "${guest_modules[@]}"; do mv "$(find lib -name "$name.ko")" "modules/$((number++))-$name.ko" || exit; done
        rm ./*.deb
    )
}

verbs() {
    from_debian verbs libibverbs-dev=44.0-2 libibverbs1=44.0-2 ibverbs-providers=44.0-2 libnl-3-200 libnl-route-3-200 \
        perftest librdmacm1 libibumad3 libpci3
}

from_conda() { fetch "$1" "${*:2}" conda_create "$@"; }
from_debian() { fetch "$1" "${*:2}" deb_unpack "$@"; }

case ${1-} in
test)
    from_conda cuda --no-deps cuda-cudart-dev_linux-64=12.9.79
    from_conda ptxas --no-deps cuda-nvcc-tools=13.2.51
    from_conda nvdisasm --no-deps cuda-nvdisasm=13.2.51
    from_conda rocm hip-runtime-amd=6.3.3
    from_conda amdgpu clang-22=22.1.0 lld=22.1.0
    from_debian hip libamdhip64-dev=5.2.3-8
    from_debian ze-old libze1=1.8.12-1 libze-dev=1.8.12-1
    from_conda ze-new level-zero=1.33.1
    from_debian ocloc intel-opencl-icd=22.43.24595.41-1 libigc{1,-tools}=1.0.12504.6-1+deb12u1 libllvmspirvlib14 libllvm14 \
        libz3-4 libedit2 libbsd0 libxml2 libicu72
    verbs
    from_conda pocl pocl-cpu=7.1
    from_debian fabric libfabric-dev=1.17.0-3 libfabric-bin=1.17.0-3 libfabric1=1.17.0-3 libibverbs1 librdmacm1 \
        ibverbs-providers libpsm-infinipath1 libpsm2-2 libnl-3-200 libnl-route-3-200 libnuma1 libuuid1 libatomic1
    [ ! -d fabric ] || ln -sf ../libpsm1/libpsm_infinipath.so.1.16 fabric/usr/lib/x86_64-linux-gnu/libpsm_infinipath.so.1
    from_debian ucx-1.13 libucx0=1.13.1-1 libucx-dev=1.13.1-1 ucx-utils=1.13.1-1
    for version in 1.16.0 1.18.1 1.20.1; do from_conda "ucx-${version%.*}" --no-deps "ucx=$version"; done
    from_conda mpi openmpi=5.0.11 libfabric=2.6.0 ucx=1.22.0 ucc=1.8.0
    from_conda openmpi-4 openmpi=4.1.6
    from_conda mpich mpich=5.0.2
    from_conda mpich-3 mpich=3.4.3
    from_conda sycl dpcpp_impl_linux-64=2025.3.2 intel-opencl-rt=2025.3.2
    from_conda torch pytorch-cpu=2.13.0 python=3.12 pip wheel
    from_conda nccl --no-deps nccl # the newest, whose exports the preload must keep up with
    from_debian promtool prometheus
    from_conda glibc --no-deps sysroot_linux-64=2.34
    ;&
kernels)
    from_conda llvm clang-15=15.0.7 llvm-spirv-15=15.0.5
    ;;
guest)
    verbs
    fetch guest "${guest_modules[*]}" guest_unpack
    ;;
lint)
    from_conda lint golangci-lint=2.12.2 ruff=0.16.9 mypy=2.3.0
    ;;
*)
    echo "usage: $0 test|kernels|guest|lint" >&2
    exit 2
    ;;
esac
