"""Test clipping and loss scaling where ranks hold different rows."""

import math

import pytest
import torch

from tests.harness import FP16, each
from tests.ranks.test_errors import raises_everywhere
from tests.test_clipping import holding
from vp_xent import clip_grad_norm_
from vp_xent.cli.model import CONTEXT, Learner, Transformer
from vp_xent.distributed import collectives


@each("host_sync", True, False)
def test_shards_add_up_and_replicas_count_once(world, host_sync):
    replica, shard = holding(3), holding(*[2] * world.rank)  # the first rank's is empty
    if world.rank == 0:
        shard.grad = None
    want = math.sqrt(9 + 4 * sum(range(world.size)))
    norm = clip_grad_norm_(
        [replica, shard], 1, sharded=shard, group=world.group, host_sync=host_sync
    )
    assert norm.item() == pytest.approx(want)
    assert (collectives.all_gather(norm, world.group) == norm).all()
    assert replica.grad.item() == pytest.approx(3 / want)
    assert world.rank == 0 or shard.grad.tolist() == pytest.approx([2 / want] * world.rank)


@each("value", math.inf, math.nan)
@each("index", 0, 1)
def test_every_rank_sees_a_gradient_that_is_not_finite_on_one(world, index, value):
    parameters = [holding(3), holding(4)]
    if world.rank == world.size - 1:
        parameters[index].grad.fill_(value)
    assert not clip_grad_norm_(parameters, 1, sharded=parameters[1], group=world.group).isfinite()


def test_one_rank_is_wrong_or_differs(several):
    last, parameter = several.rank == several.size - 1, holding(3, 4)
    for message, change in {
        "max_norm must be": {"max_norm": -1},
        "max_norm is 1.0 on .* but 2.0 on": {"max_norm": 2},
        "replicated parameters is 1 on .* but 0 on": {"sharded": parameter},
    }.items():
        with raises_everywhere(several, ValueError, message):
            arguments = {"max_norm": 1} | (change if last else {})
            clip_grad_norm_(parameter, **arguments, group=several.group)
    assert parameter.grad.tolist() == [3, 4]


def test_an_iterator_of_shards_cannot_serve_twice(world):
    shard = holding(2)
    sharded = iter([shard])
    norm = clip_grad_norm_(shard, math.inf, sharded=sharded, group=world.group)
    assert norm.item() == pytest.approx(2 * world.size**0.5)
    with raises_everywhere(world, ValueError, "sharded is an empty iterator"):
        clip_grad_norm_(shard, 1, sharded=sharded, group=world.group)
    assert shard.grad == 2


def test_an_overflow_in_one_shard_skips_the_trainers_step_on_all(world):
    torch.manual_seed(0)
    model = Transformer(24, world.group).to(world.device)
    learner = Learner(model, world, FP16)
    ids = torch.arange(CONTEXT, device=world.device)[None] % 24
    for overflows in True, False:
        before = [parameter.clone() for parameter in model.parameters()]
        factor = math.inf if overflows and world.rank == world.size - 1 else 1
        with model.head.weight.register_hook(lambda gradient, by=factor: gradient * by):
            learner.forward_backward(ids, ids.roll(-1))
        assert learner.overflowed() == overflows
        assert learner.update(1.0) != overflows
        assert set(map(torch.equal, before, model.parameters())) == {overflows}
        assert learner.scaler.get_scale() == 2**15
