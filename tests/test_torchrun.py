"""Run the tests in `ranks/` on every rank, and make one rank fail."""

import re
import time

import pytest

from tests.faulty_rank import TIMEOUT
from tests.harness import DEVICE, each, slow
from tests.processes import pytest_on_ranks, torchrun


@pytest.mark.timeout(1800)  # hundreds of tests, whose kernels may all have to be compiled
@each("ranks", slow(1), 2, slow(3), slow(4))
def test_on_ranks(ranks, pytestconfig):
    flags = ["--slow"] * pytestconfig.getoption("slow")
    if DEVICE == "cpu" and ranks != 2:  # the interpreter is slow
        flags += ["-k", "not triton" + " or random_calls or uneven" * (ranks == 3)]
    pytest_on_ranks(ranks, "tests/ranks", *flags)


@pytest.mark.quick
def test_the_gate_on_two_ranks(pytestconfig):
    if not pytestconfig.getoption("quick"):
        pytest.skip("test_on_ranks includes it")
    pytest_on_ranks(2, "tests/ranks", "--quick")


@each("fault", slow("killed"), "stalled")
@each("phase", slow("forward"), "backward")
def test_the_others_fail_in_time_when_one_rank_does(fault, phase):
    # NCCL's watchdog would otherwise linger, for the sake of its debug dump.
    result = torchrun(
        2, "tests.faulty_rank", fault, phase, check=False, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500"
    )
    taken = time.time() - float(re.search(r"fault at ([\d.]+)", result.stdout)[1])
    assert result.returncode != 0
    assert "finished" not in result.stdout
    assert taken < TIMEOUT + 20  # torchrun would kill the survivor only after 30 s
    assert re.search(
        "Timed out|Connection (closed|reset)|NCCL error|Watchdog caught", result.stderr
    )
