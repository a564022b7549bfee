"""What needs several processes: over NCCL if there is a GPU, else over gloo."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.faulty_rank import TIMEOUT
from tests.harness import DEVICE, each, slow


def torchrun(ranks, *module, **environment):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [sys.executable, "-m", *launcher, f"--nproc-per-node={ranks}", "-m", *module],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    print(result.stdout, result.stderr)
    return result


@pytest.mark.timeout(1800)  # hundreds of tests, whose kernels may all have to be compiled
@each("ranks", slow(1), 2, slow(3), slow(4))
def test_on_ranks(ranks, pytestconfig):
    """The tests in `ranks/`, on every rank."""
    # A rank that fails exits, and torchrun then ends the others, which would wait for it.
    tests = ["pytest", "tests/ranks", "--exitfirst", "--quiet", "-p", "no:cacheprovider"]
    tests += ["--slow"] * pytestconfig.getoption("slow")
    if DEVICE == "cpu" and ranks != 2:  # the interpreter is slow
        tests += ["-k", "not triton" + " or random_calls or uneven" * (ranks == 3)]
    result = torchrun(ranks, *tests)
    assert result.returncode == 0
    assert result.stdout.count(" passed") == ranks


@pytest.mark.quick
def test_the_gate_on_two_ranks(pytestconfig):
    if not pytestconfig.getoption("quick"):
        pytest.skip("test_on_ranks includes it")
    result = torchrun(2, "pytest", "tests/ranks", "--quick", "-xq", "-p", "no:cacheprovider")
    assert result.returncode == 0
    assert result.stdout.count(" passed") == 2


@each("fault", slow("killed"), "stalled")
@each("phase", slow("forward"), "backward")
def test_the_others_fail_in_time_when_one_rank_does(fault, phase):
    # NCCL's watchdog would otherwise linger, for the sake of its debug dump.
    result = torchrun(
        2, "tests.faulty_rank", fault, phase, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500"
    )
    taken = time.time() - float(re.search(r"fault at ([\d.]+)", result.stdout)[1])
    assert result.returncode != 0
    assert "finished" not in result.stdout
    assert taken < TIMEOUT + 20  # torchrun would kill the survivor only after 30 s
    assert re.search(
        "Timed out|Connection (closed|reset)|NCCL error|Watchdog caught", result.stderr
    )
