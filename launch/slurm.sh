#!/usr/bin/env bash
#SBATCH --job-name=vp_xent
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#
# Run a command of vp_xent on many nodes: one torchrun agent on each, and a rank for each GPU.
#
#     sbatch --nodes=4 launch/slurm.sh verify
#     sbatch --nodes=4 launch/slurm.sh train --steps 1000 --checkpoints DIR
#
# PYTHON          an interpreter that can import vp_xent on every node (default: python3)
# RANKS_PER_NODE  default: one for each GPU
# PORT            of the rendezvous, on the first node (default: from the job's id)
set -euo pipefail

if [[ ${1-} == -h || ${1-} == --help ]]; then
    sed -n '/^# /,/^[^#]/s/^# \{0,1\}//p' "$0" && exit
fi
: "${SLURM_JOB_ID:?submit this script with sbatch}"
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
(($#)) || set -- train

exec srun --kill-on-bad-exit "${PYTHON:-python3}" -m torch.distributed.run \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-endpoint "${nodes%%$'\n'*}:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m vp_xent "$@"
