#!/usr/bin/env bash
# Usage: scripts/test.sh [OPTION...]
#
# Run the tests: on the GPU if there is one, else on the CPU. Other options go to pytest.
#
#   --quick           only the GPU gate, which launches every kernel and two ranks
#   --slow            on a CPU, also more ranks, GPUs, draws, options, and large or compiled cases
#   --frameworks      also Transformers, trl, DeepSpeed, torchtitan and Megatron, which it installs
#   --random-calls N  also N numbered draws against float64
#   --with SPECS      as the first option: put these releases, such as 'triton==3.9.*', in front of
#                     the installed ones
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
offer_help "$@"
if [[ ${1-} == --with ]]; then
    others=${2?--with needs a requirement} && shift 2
fi
extras=(test)
if [[ " $* " == *" --frameworks "* ]]; then
    extras+=(transformers trl test-transformers)
    [[ " $* " == *" -m short "* ]] || extras+=(megatron test-frameworks)
fi
use_environment "${extras[@]}"
[[ -z ${others-} ]] || put_in_front "$others"
cd "$root"
exec "$python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
