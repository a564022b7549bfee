# Sourced by the other scripts. `use_environment [EXTRA...]` sets $python to an interpreter that
# can import this package's requirements and those of the extras: the current one if it will do,
# else the one in .venv, which is made or completed as needed. Only that needs a network.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"

cpu_torch=2.13.0
cpu_triton=3.6.0 # without a GPU only its interpreter runs, and that needs NumPy before 2.4

# offer_help ARGUMENT...: for --help, print the script's opening comment and exit
offer_help() {
    if [[ ${1-} == -h || ${1-} == --help ]]; then
        sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" && exit
    fi
}

has_gpu() {
    [[ ${CUDA_VISIBLE_DEVICES-0} ]] && nvidia-smi -L 2>/dev/null | grep '^GPU' >/dev/null
}

# probe PYTHON [EXTRA...]: succeed if it can import what the package and those extras need
probe() {
    "$1" - "$(has_gpu && echo gpu || echo cpu)" "${@:2}" 2>/dev/null <<'END'
import sys
from importlib.util import find_spec

import charset_normalizer, numpy, torch, tqdm

machine, *extras = sys.argv[1:]
modules = {
    "test": "hypothesis pytest pytest_timeout xdist" + " triton" * (sys.platform == "linux"),
    "transformers": "transformers",
    "test-transformers": "accelerate peft",
    "megatron": "megatron.core" * (sys.version_info >= (3, 12)),
    "trl": "trl",
    "test-frameworks": "bitsandbytes deepspeed lightning torchtitan",
    "benchmark": "matplotlib",
    "lint": "ruff mypy",
}
fit = all(find_spec(name) for extra in extras for name in modules[extra].split())
fit &= sys.version_info >= (3, 11) and torch.__version__ >= "2.11"
if machine == "gpu":
    fit &= "+cpu" not in torch.__version__
elif "test" in extras and sys.platform == "linux":
    import triton

    if triton.__version__.startswith("3.6."):
        fit &= numpy.lib.NumpyVersion(numpy.__version__) < "2.4.0"
sys.exit(not fit)
END
}

# find_environment [EXTRA...]: set $python to the current interpreter or to .venv's, if one will do
find_environment() {
    for python in "${PYTHON:-python3}" "$root/.venv/bin/python"; do
        probe "$python" "$@" && return
    done
    return 1
}

pip_install() {
    "$python" -m pip install --quiet --disable-pip-version-check "$@"
}

# On Linux the default build brings gigabytes of CUDA libraries, even where there is no GPU.
install_cpu_torch() {
    if ! has_gpu && [[ $(uname) == Linux ]] && ! "$python" -m pip show torch &>/dev/null; then
        echo "Installing the CPU build of torch" >&2
        pip_install "torch==$cpu_torch+cpu" 2>/dev/null ||
            pip_install "torch==$cpu_torch" --index-url https://download.pytorch.org/whl/cpu
    fi
}

use_environment() {
    find_environment "$@" && return

    local current=${PYTHON:-python3} extras=$* pins=()
    if ! "$python" -m pip --version &>/dev/null; then
        if ! "$current" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "Python 3.11 or later is needed. Name one in the variable PYTHON." >&2
            exit 1
        fi
        echo "Making a virtual environment in $root/.venv" >&2
        "$current" -m venv "$root/.venv"
    fi
    install_cpu_torch
    if has_gpu && "$python" -m pip show torch 2>/dev/null | grep '^Version: .*+cpu' >/dev/null; then
        "$python" -m pip uninstall --quiet --yes torch # pip would be content with the CPU build
    elif ! has_gpu && [[ $(uname) == Linux && " $* " == *" test "* ]]; then
        pins=("triton==$cpu_triton" "numpy<2.4")
    fi
    echo "Installing the requirements in $root/.venv" >&2
    pip_install --editable "$root${extras:+[${extras// /,}]}" ${pins[@]+"${pins[@]}"}
}

# put_in_front 'REQUIREMENT...': import those releases, without changing what $python has installed
put_in_front() {
    local folder=$root/build/releases/${1//[^a-zA-Z0-9.]/_} requirements
    read -ra requirements <<<"$1"
    if [[ ! -d $folder ]]; then
        echo "Installing $1 in $folder" >&2
        pip_install --no-warn-conflicts --target "$folder" "${requirements[@]}"
    fi
    PYTHONPATH=$folder:$PYTHONPATH
}
