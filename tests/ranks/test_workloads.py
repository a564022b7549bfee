"""Run the workloads that take a shard, on one rank and on two."""

import pytest

from tests.harness import each
from tests.workloads import check_stability, check_tied_head


@pytest.fixture
def group(world):
    if world.size > 2:
        pytest.skip("two ranks show it")
    return world.group


def test_stability(group, backend):
    check_stability(group, backend)


@each("master_gradients", False, True)
def test_a_tied_head_under_float16(group, backend, master_gradients):
    check_tied_head(group, backend, master_gradients)
