"""Test launch/slurm.sh, with stand-ins for Slurm that start two agents on this machine."""

import os
import socket

import pytest

from tests.processes import run

SLURM = {
    "scontrol": '[ "$*" = "show hostnames both" ] && echo 127.0.0.1 && echo second',
    "srun": 'shift; "$@" & first=$!; "$@"; second=$?; wait $first && exit $second',
}


@pytest.mark.slow
def test_two_agents_train_as_four_ranks(tmp_path):
    for name, script in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "both",
        "SLURM_JOB_NUM_NODES": "2",
        "RANKS_PER_NODE": "2",
        "PORT": str(port),
        "PET_LOCAL_ADDR": "127.0.0.1",
        "CUDA_VISIBLE_DEVICES": "",  # the agents would each take the same GPUs
    }
    output = run("launch/slurm.sh", "train", "--steps=2", **environment).stdout
    assert "ranks   4 on the CPU" in output
    assert "step 1 matches the dense float64 reference" in output
