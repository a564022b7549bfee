from datetime import timedelta

import pytest
import torch.distributed as dist

from vp_xent.cli.ranks import joined


@pytest.fixture(scope="session")
def world():
    with joined(timeout=timedelta(minutes=3)) as world:  # a rank may be compiling kernels
        yield world


@pytest.fixture
def several(world):
    if world.size == 1:
        pytest.skip("needs two ranks")
    return world


@pytest.fixture(scope="session")
def alone(world):
    """Return a group of this rank alone, which stands for the data-parallel ranks."""
    return [dist.new_group([rank]) for rank in range(world.size)][world.rank]
