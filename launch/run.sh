#!/usr/bin/env bash
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"

usage="Usage: launch/run.sh [OPTION...]

Train a small transformer with a vocabulary-sharded embedding and head, under torchrun.

  --ranks N          processes (default: one for each GPU, or 2 on the CPU)
  --text FILE        what to learn (default: Python's documentation)
  --steps N          in all (default: 100)
  --precision P      fp32 (the default), bf16, or fp16 with a loss scale
  --max-norm X       clip the gradients to this 2-norm (default: 1), or with inf not at all
  --losses FILE      write each step's loss there, one to a line
  --checkpoints DIR  resume from the latest one there, and save one at the end
  --save-every N     also save one after every N steps"

arguments=()
while (($#)); do
    case $1 in
    -h | --help) echo "$usage" && exit ;;
    --ranks) ranks=${2-} && shift $(($# > 1)) ;;
    --ranks=*) ranks=${1#*=} ;;
    *) arguments+=("$1") ;;
    esac
    shift
done
if [[ ! ${ranks-1} =~ ^[1-9][0-9]*$ ]]; then
    echo "launch/run.sh: --ranks must be a whole number from 1 up, got '$ranks'" >&2
    exit 2
fi

use_environment
check='import sys, vp_xent.cli; sys.exit(vp_xent.cli.main(only_check=True))'
"$python" -c "$check" train ${arguments[@]+"${arguments[@]}"}
: "${ranks:=$("$python" -c 'import torch; print(torch.cuda.device_count() or 2)')}"
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}
exec "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
    --nproc-per-node "$ranks" -m vp_xent train ${arguments[@]+"${arguments[@]}"}
