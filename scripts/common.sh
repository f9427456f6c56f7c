# Set-up that scripts/run, scripts/test and .ci/run share. Source it; it leaves the folder as it is.
# shellcheck shell=bash
set -euo pipefail

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." && pwd)
python=${PYTHON:-python3}

say() { echo "tokenmill: $*" >&2; }
die() {
  say "$@"
  exit 1
}

# Installs those of the named Debian packages that are missing. Other systems bring their own.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq >&2 || say "some package lists could not be updated"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2 </dev/null
}

# Arguments are further packages.
install_build_tools() {
  install_packages ca-certificates g++ cmake ninja-build libfmt-dev nlohmann-json3-dev \
    libpcre2-dev libssl-dev python3-dev python3-venv "$@"
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "$python is older than Python 3.10: set PYTHON to a newer one"
}

# One test joins the processes of OpenMPI's mpirun. Ray comes with the package's test extra.
install_test_tools() { install_build_tools libgtest-dev libgmock-dev openmpi-bin "$@"; }

# Prints the path of an nvcc that can build the kernels, or fails.
find_nvcc() {
  local nvcc
  for nvcc in "${CUDACXX:-}" nvcc /usr/local/cuda/bin/nvcc; do
    if [[ $("$nvcc" --version 2>/dev/null) =~ release\ ([0-9]+)\.([0-9]+) ]] &&
      ((BASH_REMATCH[1] * 100 + BASH_REMATCH[2] >= 1204)); then
      command -v "$nvcc"
      return
    fi
  done
  return 1
}

# Sets `architectures` to this machine's GPUs as CMake takes them, empty for a CPU-only build, and
# `device_flags` to match. TOKENMILL_CUDA=OFF or TOKENMILL_CUDA_ARCHITECTURES overrides it.
choose_architectures() {
  architectures=
  device_flags=(-DTOKENMILL_CUDA=OFF)
  [[ ${TOKENMILL_CUDA:-} != OFF ]] || return 0
  local wanted=${TOKENMILL_CUDA_ARCHITECTURES:-} capabilities capability nvcc
  capabilities=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    tr -d '. ' | awk '/^[0-9]+$/ && $1 >= 80') || true
  [[ -n $wanted$capabilities ]] || return 0
  if ! nvcc=$(find_nvcc); then
    say "using the CPU: the GPU needs nvcc from CUDA 12.4 or later, on PATH or in CUDACXX"
    return 0
  fi
  if [[ -z $wanted ]]; then
    wanted=$(for capability in $capabilities; do
      # A card newer than the toolkit runs the portable kernels from PTX.
      [[ $("$nvcc" --list-gpu-code) == *"sm_$capability"* ]] || capability=80
      [[ $capability == 90 ]] && echo 90a || echo "$capability"
    done | sort -nu | paste -sd ';')
  fi
  export CUDACXX=$nvcc
  architectures=$wanted
  device_flags=(-DTOKENMILL_CUDA=ON "-DTOKENMILL_CUDA_ARCHITECTURES=$architectures")
}

# Ubuntu 22.04's pip cannot pass settings to a build.
create_environment() {
  "$python" -m venv --clear "$1"
  "$1/bin/python" -m pip install -q 'pip>=23.1'
}

# The tests' environment, with the package's sources, its test tools and torch, the reference.
test_environment=$root/.venv-test

# PyPI's torch brings gigabytes of CUDA libraries, which only tests on a GPU need.
create_test_environment() {
  local index=https://download.pytorch.org/whl/cpu conda version
  create_environment "$test_environment"
  [[ -z $architectures ]] || return 0
  say "installing torch for the CPU"
  if "$test_environment/bin/python" -m pip install -q --retries 1 --timeout 20 --no-deps \
    --index-url $index torch 2>/dev/null; then
    return
  fi
  if conda=$(command -v micromamba || command -v mamba || command -v conda); then
    say "PyTorch's CPU index is out of reach: using conda-forge"
    version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    rm -rf "$test_environment"
    "$conda" create -q -y -p "$test_environment" --override-channels -c conda-forge \
      "python=$version" pip pytorch-cpu >&2
    return
  fi
  say "PyTorch's CPU index is out of reach and there is no conda: using PyPI's torch, with CUDA"
}

# Call `choose_architectures` first.
prepare_test_environment() {
  local stamp=$test_environment/stamp kind="$root $python ${architectures:+gpu}"
  if [[ $(cat "$stamp" 2>/dev/null) != "$kind" ]]; then
    create_test_environment
  elif [[ $stamp -nt $root/pyproject.toml ]]; then
    return 0
  fi
  say "installing the test tools"
  PIP_ROOT_USER_ACTION=ignore "$test_environment/bin/python" -m pip install -q \
    --config-settings=wheel.cmake=false -e "${root}[test,dev]"
  echo "$kind" >"$stamp"
}
