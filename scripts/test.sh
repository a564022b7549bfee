#!/usr/bin/env bash
# Usage: scripts/test.sh [OPTION...]
#
# Run the tests: on the GPU if there is one, else on the CPU. Other options go to pytest.
#
#   --slow            on a CPU, also more ranks, cards, draws, options, and large or compiled cases
#   --frameworks      also Transformers, PEFT, torchtitan and Megatron-core, which it installs
#   --random-calls N  also N numbered draws against float64
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
offer_help "$@"
extras=(test)
[[ " $* " != *" --frameworks "* ]] || extras+=(transformers megatron test-frameworks)
use_environment "${extras[@]}"
cd "$root"
exec "$python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
