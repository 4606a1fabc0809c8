# shellcheck shell=bash
# What the scripts share. Source it; it moves to the repository's root.

set -Eeuo pipefail
# Says which command ended the script. A subshell stays silent, since its failure may be expected.
trap '((BASH_SUBSHELL)) || echo "${BASH_SOURCE[0]}:$LINENO: this failed: $BASH_COMMAND" >&2' ERR
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The crates that need a system library to build.
native_crates=(farput-backend-ibverbs farput-backend-ro-mpi)

# Cargo builds a crate again for each set of features, and the set depends on which packages are
# named. So every check that needs only the default features names these, and they share one build.
# The Python module is built once, for its wheel.
shared_build=(--locked --workspace "${native_crates[@]/#/--exclude=}" --exclude=farput-python)

# Tools that are not installed on the system are kept here.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/farput

# apt_get ARGUMENT...: runs apt-get as root. It fails rather than remove a package.
apt_get() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq --no-remove --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "$@" </dev/null >/dev/null
}

# download_packages NAME...: fetches those Debian packages into the working folder.
download_packages() {
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download "$@" >&2
}

# unpack_package NAME: unpacks the package, and all that installing it would bring, into the cache.
unpack_package() (
    local work package
    mkdir -p "$cache/unpacked"
    work=$(mktemp -d "$cache/unpacked/.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    # shellcheck disable=SC2046 # several names
    download_packages $(apt-get --simulate --no-install-recommends install "$1" | awk '$1 == "Inst" { print $2 }')
    for package in ./*.deb; do
        dpkg --extract "$package" root
    done
    # Another script may have been faster.
    mv -T root "$cache/unpacked/$1" || [[ -d $cache/unpacked/$1 ]]
)

is_installed() {
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$1" 2>/dev/null || :) == installed ]]
}

# need_packages NAME...: installs the Debian packages that are missing. One that conflicts with an
# installed package is unpacked into the cache instead, and put on the search paths.
need_packages() {
    local package root missing=()
    for package in "$@"; do
        is_installed "$package" || [[ -d $cache/unpacked/$package ]] || missing+=("$package")
    done
    if ((${#missing[@]})); then
        apt_get update
        apt_get install -y "${missing[@]}" 2>/dev/null || for package in "${missing[@]}"; do
            if apt-get --simulate --no-remove --no-install-recommends install "$package" &>/dev/null; then
                apt_get install -y "$package"
            else
                unpack_package "$package"
            fi
        done
    fi
    for package in "$@"; do
        root=$cache/unpacked/$package
        if [[ -d $root ]] && ! is_installed "$package"; then
            local libraries=("$root"{,/usr}/lib{,/"$(uname -m)"-linux-gnu}) IFS=:
            export PATH=$root/usr/bin:$root/usr/sbin:$root/bin:$root/sbin:$PATH
            export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${libraries[*]}
            export LIBRARY_PATH=${LIBRARY_PATH:+$LIBRARY_PATH:}${libraries[*]}
            export CPATH=${CPATH:+$CPATH:}$root/usr/include
        fi
    done
}

# need_verbs: installs what the verbs backend is built with.
need_verbs() {
    need_packages libibverbs-dev librdmacm-dev pkg-config clang-14 libclang-14-dev
}

# need_mpi: installs what the crates need to build against Open MPI.
need_mpi() {
    need_packages libclang-dev libopenmpi-dev
}

# need_hip: installs what the feature `hip` is built with.
need_hip() {
    need_packages hipcc libamdhip64-dev
}

# from_pypi NAME ARGUMENT...: has pip install into the folder `$cache/NAME`, once.
from_pypi() {
    [[ -e $cache/$1/complete ]] && return
    python3 -m pip install --quiet --upgrade --target "$cache/$1" "${@:2}"
    touch "$cache/$1/complete"
}

# from_conda_forge NAME ARGUMENT...: has micromamba install into the folder `$cache/NAME`, once.
from_conda_forge() {
    [[ -e $cache/$1/complete ]] && return
    micromamba create --quiet --yes --prefix "$cache/$1" --channel conda-forge "${@:2}"
    touch "$cache/$1/complete"
}

# need_cuda: installs CUDA's compilers, which need no GPU, and sets `cuda` to their folder.
need_cuda() {
    from_pypi cuda-13.0 nvidia-{cuda-nvcc,cuda-nvrtc,cuda-runtime,cuda-cccl,cuda-crt,nvvm}=='13.0.*'
    cuda=$cache/cuda-13.0/nvidia/cu13
}

# need_nvshmem VERSION: installs NVSHMEM's headers and libraries, and sets `nvshmem` to their folder.
need_nvshmem() {
    from_pypi "nvshmem-$1" --no-deps "nvidia-nvshmem-cu13==$1"
    # shellcheck disable=SC2034 # for the caller
    nvshmem=$cache/nvshmem-$1/nvidia/nvshmem
}

# need_python_lints: installs ruff and mypy, and sets `python_lints` to their folder.
need_python_lints() {
    from_pypi python-lints-1 'ruff==0.14.*' 'mypy==1.18.*'
    # shellcheck disable=SC2034 # for the caller
    python_lints=$cache/python-lints-1
}

# need_pytorch: installs a Python that has PyTorch for the CPU, NumPy, pytest and pip, and sets `pytorch`
# to its folder. conda-forge's build is a tenth of the size of PyPI's, which brings all of CUDA.
need_pytorch() {
    from_conda_forge pytorch-2.10 python=3.11 'pytorch=2.10.*=cpu_generic*' numpy pytest pip
    # shellcheck disable=SC2034 # for the caller
    pytorch=$cache/pytorch-2.10
}

# need_wheel: installs the Python package under target/wheel, and puts it and its command on the search
# paths. Unless the source is unchanged, pip first builds its wheel from a git URL, which is then gone.
need_wheel() {
    local folder=$PWD/target/wheel source pip=(python3 -m pip --quiet --disable-pip-version-check)
    source=$(git ls-files -z --cached --others --exclude-standard ':!docs' ':!examples' ':!scripts' ':!python/tests' |
        { xargs -0 sha256sum 2>/dev/null || :; } | sha256sum)
    if [[ $(cat "$folder/source" 2>/dev/null) != "$source" ]]; then
        rm -rf "$folder"
        commit_checkout "$folder/repository"
        CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}") "${pip[@]}" wheel \
            --config-settings profile=dev --wheel-dir "$folder" "git+file://$folder/repository"
        rm -rf "$folder/repository"
        "${pip[@]}" install --no-index --target "$folder/installed" "$folder"/*.whl
        echo "$source" >"$folder/source"
    fi
    export PYTHONPATH=$folder/installed${PYTHONPATH:+:$PYTHONPATH} PATH=$folder/installed/bin:$PATH
}

# need_matplotlib: installs it, and sets `matplotlib` to its folder.
need_matplotlib() {
    from_pypi matplotlib-3.10 'matplotlib==3.10.*'
    # shellcheck disable=SC2034 # for the caller
    matplotlib=$cache/matplotlib-3.10
}

# says TEXT COMMAND...: the command succeeds, and prints TEXT.
says() {
    local said
    said=$(timeout 300 "${@:2}" 2>&1) && [[ $said == *"$1"* ]] && return
    echo "expected '$1' from: ${*:2}"$'\n'"$said" >&2
    exit 1
}

# refuses TEXT COMMAND...: the command fails, and prints TEXT. A command that hangs does not count as failing.
refuses() {
    # shellcheck disable=SC2016 # the inner shell expands it
    says "$1" sh -c '! "$@"' - "${@:2}"
}

# shared_cargo COMMAND ARGUMENT...: runs `cargo build` or `cargo test` in the shared build.
shared_cargo() {
    timeout 1800 cargo "$1" "${shared_build[@]}" "${@:2}"
}

# built NAME: brings the shared build up to date, and prints the path of a program, example or library.
built() {
    local folder=${CARGO_TARGET_DIR:-$PWD/target}/debug
    # With the examples, the dependencies have the same features as for `cargo test`.
    shared_cargo build --quiet --lib --bins --examples >&2 || return
    if [[ -e $folder/examples/$1 ]]; then echo "$folder/examples/$1"; else echo "$folder/$1"; fi
}

# executable NAME: reads Cargo's JSON messages, and prints the path of that target's program. It needs jq.
executable() {
    # Without --slurp, the status of jq 1.6 tells only whether the last message matched.
    jq --slurp --exit-status --raw-output --arg name "$1" \
        '.[] | select(.executable and .target.name == $name).executable'
}

# kernels_for_cpu LIBRARY FLAG...: builds the device tests' kernels as plain C++. Checks that ask for
# the same source and flags share one build.
kernels_for_cpu() {
    local compile=(g++ -std=c++17 -Igpu/include -O1 -Wall -Wextra -Werror -shared -fPIC "${@:2}"
        -x c++ tests/device/kernels.cu)
    local kept
    kept=target/kernels/$({ g++ --version && echo "${compile[*]}" && "${compile[@]}" -E; } | sha256sum | cut -c -16).so
    if [[ ! -e $kept ]]; then
        mkdir -p target/kernels
        "${compile[@]}" -o "$kept.$BASHPID"
        mv "$kept.$BASHPID" "$kept"
    fi
    cp --remove-destination "$kept" "$1"
}

# device_tests ARGUMENT...: builds and runs them.
device_tests() {
    local program
    program=$(built farput-device-tests)
    timeout 900 "$program" "$@"
}

# rust_ptx CRATE PTX: builds the kernels in a crate's folder. It uses the options of a nightly compiler,
# and takes Rust's sources from conda-forge if the toolchain has none.
rust_ptx() (
    local version
    if [[ ! -d $(rustc --print sysroot)/lib/rustlib/src ]]; then
        version=$(rustc --version | cut -d ' ' -f 2)
        from_conda_forge "rust-src-$version" --no-deps "rust-src=$version"
        export __CARGO_TESTS_ONLY_SRC_ROOT=$cache/rust-src-$version/lib/rustlib/src/rust/library
    fi
    # Cargo does not know of the PTX file, so the crate must be compiled again to write it.
    touch "$1/src/lib.rs"
    # A developer's own Cargo configuration must not turn off the manifest's link-time optimisation.
    export CARGO_PROFILE_RELEASE_LTO=fat CARGO_INCREMENTAL=0
    RUSTC_BOOTSTRAP=1 CARGO_TARGET_NVPTX64_NVIDIA_CUDA_RUSTFLAGS='-C target-cpu=sm_75' \
        cargo rustc --quiet --release --manifest-path "$1/Cargo.toml" --target-dir target/rust-kernels \
        --target nvptx64-nvidia-cuda -Z build-std=core --crate-type staticlib -- --emit "asm=$(realpath -m "$2")"
)

# copy_checkout DIR: copies the files that git tracks or would add, as they are now.
copy_checkout() {
    mkdir -p "$1"
    git ls-files -z --cached --others --exclude-standard |
        tar -c --null --ignore-failed-read -T - | tar -x -C "$1"
}

# commit_checkout DIR: the same, as a new git repository.
commit_checkout() {
    copy_checkout "$1"
    git -C "$1" init --quiet
    git -C "$1" add --all
    git -C "$1" -c user.name=check -c user.email=check@localhost commit --quiet --message check
}

# features_of MANIFEST: lists a crate's features, but for `default`.
features_of() {
    sed -n '/^\[features\]/,/^\[/ { /^default /d; s/^\([a-z0-9-]*\) = .*/\1/p }' "$1"
}

# nvshmem_cubin VERSION SOURCE CUBIN [OPTION...]: builds kernels against NVSHMEM, for farput to attach.
nvshmem_cubin() {
    need_cuda
    need_nvshmem "$1"
    local nvcc=("$cuda/bin/nvcc" -arch="${CUDA_ARCH:-sm_90}" -cubin)
    "${nvcc[@]}" -std=c++17 -rdc=true -isystem "$nvshmem/include" -Werror all-warnings \
        -Ibackend-nvshmem-compat/include -include farput/nvshmem.cuh "${@:4}" "$2" -o "$3.part.cubin"
    "${nvcc[@]}" -dlink "$3.part.cubin" -L"$cuda/lib" -L"$nvshmem/lib" -lnvshmem_device -o "$3"
    rm "$3.part.cubin"
}
