#!/usr/bin/env bash
# Run the tests: on the GPU if there is one, else on the CPU. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
extras=(test)
[[ " $* " != *" --frameworks "* ]] || extras+=(transformers megatron test-frameworks)
use_environment "${extras[@]}"
cd "$root"
exec "$python" -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
