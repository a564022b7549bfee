"""Random mixes of all options, on random cuts of the vocabulary, against float64."""

import torch.distributed as dist
from hypothesis import given

from tests.cases import cases, check_case, seeded
from tests.harness import DEVICE


def test_random_calls(world, backend):
    examples = 60 if backend == "torch" and DEVICE == "cpu" else 20
    drawn = []

    @seeded(examples)
    @given(cases(backend, world.size))
    def collect(case):
        drawn.append(case)

    # One rank draws for all: after a failure, each would shrink in its own direction.
    message = [drawn]
    if world.rank == 0:
        collect()
    dist.broadcast_object_list(message, group=world.group, device=world.device)
    assert len(message[0]) == examples
    for case in message[0]:
        print(case)
        check_case(case, world.group)
