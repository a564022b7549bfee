#!/usr/bin/env bash
# Usage: launch/run.sh [--ranks N] [OPTION...]
#
# Train a small transformer with a vocabulary-sharded embedding and head, under torchrun.
#
#   --ranks N  the number of processes (default: one for each GPU, or 2 on the CPU)
#
# Every other option goes to `python -m vp_xent train`, whose help follows once its requirements
# are installed.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"

arguments=()
while (($#)); do
    case $1 in
    -h | --help)
        (offer_help --help)
        find_environment && echo && "$python" -m vp_xent train --help
        exit 0
        ;;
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
