"""Compare the sharded loss, dX and dW with the single-device float64 reference."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import vp_xent
from tests.cases import all_rows, own_rows
from tests.harness import (
    BF16,
    FP16,
    FP32,
    FP64,
    assert_matches,
    assert_same_bits,
    cannot_take,
    check,
    draw,
    each,
    exact,
    fused,
    leaf,
    run,
    with_logits,
)
from vp_xent import VocabShard, functional
from vp_xent.core.accumulators import BlockScaledAccumulator, DenseAccumulator
from vp_xent.distributed import collectives
from vp_xent.planner import MIB


def check_sharded(shard, hidden, weight, target, grad_output=None, *, slack=1, **options):
    loss, dx, dw = fused(
        hidden, own_rows(weight, shard), target, grad_output, shard=shard, **options
    )
    for replicated in (loss,) if dx is None else (loss, dx):
        assert (collectives.all_gather(replicated, shard.group) == replicated).all()
    if dw is not None:
        dw = all_rows(dw, shard)
    want = exact(hidden, weight, target, grad_output, **options)
    assert_matches((loss, dx, dw), want, hidden.dtype, slack)
    return loss


def uneven(world, classes):
    """Give rank 0 most rows, rank 1 of three or more none, and the last rank 7 padding rows too."""
    rows = {1: [classes], 2: [classes - 5, 5]}.get(world.size) or [classes - 135, 0, 135, 0]
    rows = rows[: world.size]
    rows[-1] += 7
    return VocabShard.gather(rows[world.rank], world.group, classes)


def test_split_shards_as_dtensor_does(world):
    shard = VocabShard.split(9, world.group)
    rows = {1: [9], 2: [5, 4], 3: [3, 3, 3], 4: [3, 3, 3, 0]}[world.size]
    assert (shard.start, shard.stop) == (sum(rows[: world.rank]), sum(rows[: world.rank + 1]))
    assert shard == VocabShard.gather(rows[world.rank], world.group)
    assert copy.deepcopy(shard).group is world.group
    with pytest.raises(AttributeError):
        shard.start = 1


@pytest.mark.parametrize(("dtype", "reduction"), [(BF16, "mean"), (FP16, "sum"), (FP32, "none")])
@cannot_take("in_forward", reduction=["none"])
def test_uneven_empty_and_padded_shards(world, backend, schedule, dtype, reduction):
    grad_output = torch.linspace(-1, 2, 180).view(2, 90) if reduction == "none" else 23.7
    inputs = draw((2, 90), 64, 700, dtype)
    check_sharded(uneven(world, 700), *inputs, grad_output, backend=backend, reduction=reduction)


def test_float64(world, schedule):
    check_sharded(VocabShard.split(1301, world.group), *draw(180, 33, 1301, FP64))


@each("classes", 2, 9)
def test_fewer_classes_than_the_ranks_could_hold(world, backend, schedule, classes):
    check_sharded(VocabShard.split(classes, world.group), *draw(12, 64, classes), backend=backend)


@each("padded", False, True)
@cannot_take("chunked")
def test_padding_is_outside_the_softmax(world, backend, schedule, padded):
    shard = VocabShard.split(5, world.group)
    if padded:
        shard = VocabShard.gather(math.ceil(6 / world.size), world.group, vocab_size=5)
    hidden, weight, target = with_logits([0.0] * 5, [4], width=64)
    loss = check_sharded(shard, hidden, weight, target, backend=backend)
    assert loss.item() == pytest.approx(math.log(5), rel=1e-6)


@each("dtype", FP32, BF16)
def test_huge_logits_with_the_largest_on_another_rank(world, backend, schedule, dtype):
    inputs = with_logits([1000.0, -2000.0, 0.0, 500.0, 2992.0, 3008.0], [0, 1, 4], 64, dtype)
    check_sharded(VocabShard.split(6, world.group), *inputs, backend=backend, slack=2)


@cannot_take("chunked")
def test_whole_shards_that_are_masked(world, backend, schedule):
    shard = VocabShard.split(8, world.group)
    hidden, weight, target = with_logits([-math.inf] * 7 + [3.0], [7], width=64)
    loss, _, dw = fused(hidden, own_rows(weight, shard), target, shard=shard, backend=backend)
    assert loss == 0
    assert not dw.any()


@each("requires_grad", (True, False), (False, True), (False, False))
@cannot_take("saved", "in_forward", requires_grad=[(False, False)])
@cannot_take("in_forward", requires_grad=[(False, True)])
def test_frozen_inputs(world, schedule, requires_grad):
    hidden, weight, target = draw(180, 64, 700, BF16)
    inputs = leaf(hidden, requires_grad[0]), leaf(weight, requires_grad[1]), target
    check_sharded(uneven(world, 700), *inputs, torch.linspace(1, 2, 180), reduction="none")


def test_without_the_wait(world, backend, schedule):
    inputs = draw(180, 64, 700, BF16, ignored=0.5)
    check_sharded(uneven(world, 700), *inputs, backend=backend, host_sync=False)


@each("tokens", 0, 5)
@cannot_take("chunked", tokens=[0])
def test_no_valid_token(world, backend, schedule, tokens):
    check_sharded(uneven(world, 700), *draw(tokens, 64, 700, ignored=1.1), backend=backend)


@each("reduction", "mean", "none")
@each("budget", 0, 3 * MIB, 6 * MIB)
def test_small_shards_follow_the_plan_of_the_largest(world, budget, reduction):
    inputs = draw(900, 256, 2100)
    check_sharded(uneven(world, 2100), *inputs, memory_budget=budget, reduction=reduction)


def test_the_sum_of_dx_is_float32_and_under_way_during_dw(world, schedule, monkeypatch):
    events, all_reduce_async = [], collectives.all_reduce_async

    def watched_sum(term, group):
        events.append(term.dtype)
        work = all_reduce_async(term, group)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def watched(add):
        return lambda *a, **k: (events.append("dw"), add(*a, **k))

    monkeypatch.setattr(collectives, "all_reduce_async", watched_sum)
    for kind in DenseAccumulator, BlockScaledAccumulator:
        monkeypatch.setattr(kind, "add", watched(kind.add))
    check_sharded(uneven(world, 700), *draw(100, 64, 700, BF16))
    assert events[-3:] == [FP32, "dw", "wait"]


def test_a_group_of_some_of_the_ranks(world):
    groups = [
        dist.new_group(list(range(first, world.size, 2))) for first in range(min(2, world.size))
    ]
    shard = VocabShard.split(50, groups[world.rank % 2])
    check_sharded(shard, *draw(20 + world.rank % 2, 64, 50, seed=world.rank % 2))


def test_no_shard_is_one_device_even_among_ranks(world):
    check(*draw(10 + world.rank, 64, 50, seed=world.rank))


def test_ranks_that_save_unalike_do_not_share_a_compiled_graph(several):
    """The shards are equal, but the last is mostly padding. The caches are keyed by arguments."""
    shard = VocabShard.gather(200, several.group, vocab_size=200 * several.size - 150)
    hidden, weight, target = draw(9, 64, shard.vocab_size)
    with mock.patch.object(functional, "linear_ce", wraps=functional.linear_ce) as spy:
        check_sharded(shard, hidden, weight, target)
    calls = collectives.all_gather_text(str(spy.call_args.args[3]), several.group, several.device)
    assert calls[0] != calls[-1]


def test_compiles_to_one_graph(world):
    shard = uneven(world, 700)
    hidden, weight, target = draw(180, 64, 700, BF16)
    inputs = hidden, own_rows(weight, shard), target
    compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    assert_same_bits(run(compiled, *inputs, shard=shard), fused(*inputs, shard=shard))
