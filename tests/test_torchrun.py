"""Runs the tests in `ranks/` on every rank: over NCCL if there is a GPU, else over gloo."""

import os
import subprocess
import sys

from tests.harness import DEVICE, each


@each("ranks", 1, 2, 3, 4)
def test_on_ranks(ranks, pytestconfig):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    # A rank that fails exits, and torchrun then ends the others, which would wait for it.
    tests = ["pytest", "tests/ranks", "--exitfirst", "--quiet", "-p", "no:cacheprovider"]
    if DEVICE == "cpu" and ranks != 2:  # the interpreter is slow
        tests += ["-k", "not triton" + " or random_calls or uneven" * (ranks == 3)]
    result = subprocess.run(
        [sys.executable, "-m", *torchrun, f"--nproc-per-node={ranks}", "-m", *tests],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    assert result.stdout.count(" passed") == ranks
