# Sourced by the other scripts. `use_environment [EXTRA...]` sets $python to an interpreter that
# has this package's requirements and those of the extras: the current one if it will do, else
# the one in .venv, which is made or completed as needed. Only that last case needs a network.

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

# missing PYTHON [EXTRA...]: the requirements that it lacks, one to a line
missing() {
    "$1" "$root/scripts/requirements.py" "$(has_gpu && echo gpu || echo cpu)" "${@:2}"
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
    local current=${PYTHON:-python3} lacking
    for python in "$current" "$root/.venv/bin/python"; do
        if lacking=$(missing "$python" "$@" 2>/dev/null) && [[ -z $lacking ]]; then
            return
        fi
    done

    if ! "$python" -m pip --version &>/dev/null; then
        if ! "$current" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "Python 3.11 or later is needed. Name one in the variable PYTHON." >&2
            exit 1
        fi
        echo "Making a virtual environment in $root/.venv" >&2
        "$current" -m venv "$root/.venv"
    fi
    install_cpu_torch
    if ! has_gpu && [[ $(uname) == Linux && " $* " == *" test "* ]]; then
        pip_install "triton==$cpu_triton"
    fi
    lacking=$(missing "$python" "$@")
    if [[ $lacking ]]; then
        echo "Installing" $lacking >&2
        pip_install $lacking
    fi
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
