"""Compare random combinations of options, on random shardings of the vocabulary, with float64."""

import torch.distributed as dist
from hypothesis import given

from tests.cases import cases, check_case, draw_distillation, seeded
from tests.harness import DEVICE
from tests.logit_cases import check_loss, logit_cases


def drawn_once(world, strategy, examples):
    """One rank draws for all: after a failure, each would shrink in its own direction."""
    drawn = []

    @seeded(examples)
    @given(strategy)
    def collect(case):
        drawn.append(case)

    message = [drawn]
    if world.rank == 0:
        collect()
    dist.broadcast_object_list(message, group=world.group, device=world.device)
    assert len(message[0]) == examples
    for case in message[0]:
        print(case)
        yield case


def test_random_calls(world, backend):
    examples = 60 if backend == "torch" and DEVICE == "cpu" else 20
    for case in drawn_once(world, cases(backend, world.size), examples):
        check_case(case, world.group)


def test_random_calls_with_a_teacher(world, backend):
    examples = 40 if backend == "torch" and DEVICE == "cpu" else 10
    for case in drawn_once(world, cases(backend, world.size, draw_distillation), examples):
        check_case(case, world.group)


def test_random_calls_on_logits(world, backend):
    for case in drawn_once(
        world, logit_cases(backend, world.size), 40 if backend == "torch" else 12
    ):
        check_loss(case, world.group)
