"""Test the functions on existing logits, and the adapters that take a group, sharded."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.harness import BF16, FP32, assert_same_bits, draw, each, error, leaf
from tests.logit_cases import check_softmax, compare_loss, draw_logits, own_classes
from tests.ranks.test_errors import raises_everywhere
from tests.test_compat import smoothed_over_the_others, verls
from tests.test_logits import step
from vp_xent import VocabShard, cross_entropy, log_softmax, softmax
from vp_xent.compat import megatron, verl


def shardings(world, classes):
    """Return three shardings: equal, all on the last rank, and only padding after the first."""
    others = world.size - 1
    return (
        [-(-classes // world.size)] * world.size,
        [0] * others + [classes],
        [classes] + [3] * others,
    )


@each("log", False, True)
def test_softmax_on_uneven_shards(world, backend, log):
    for rows in shardings(world, 41):
        check_softmax(log, (3, 41, 2), 1, BF16, rows, backend, world.group)
    check_softmax(log, (3, 2101), -1, FP32, shardings(world, 2101)[0], backend, world.group)


def test_smoothing_is_over_all_ranks_classes(world, backend):
    logits, target = (
        torch.arange(4.0, device=world.device)[None],
        torch.tensor([3]).to(world.device),
    )
    for rows in shardings(world, 4):
        loss, _ = compare_loss(
            logits, target, rows, world.group, label_smoothing=0.1, backend=backend
        )
        assert loss.item() == pytest.approx(0.5902, abs=1e-4)


def test_a_whole_shard_is_masked(world, backend):
    logits, target = draw_logits((5, 40), ignored=0)
    logits = logits.detach().index_fill(1, torch.arange(30, device=world.device), -torch.inf)
    compare_loss(
        logits, target.clamp(min=30), shardings(world, 40)[0], world.group, backend=backend
    )


def test_compiled(world):
    def function(logits, target):
        return cross_entropy(log_softmax(logits, shard=shard), target, shard=shard, z_loss=0.1)

    torch.compiler.reset()
    shard, (logits, target) = VocabShard.split(9, world.group), draw_logits((5, 9))
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    own = own_classes(logits, shard)
    assert_same_bits(step(own, target, compiled), step(own, target, function))


def test_one_rank_is_wrong_or_differs(several, backend):
    last, shard = several.rank == several.size - 1, VocabShard.split(12, several.group)
    logits, target = draw_logits((5, 12), ignored=0)
    own, options = own_classes(logits, shard), {"shard": shard, "backend": backend}
    for message, theirs in {
        "logits has 12 classes": (logits, target),
        r"target's shape is \[5\] on .* but \[2\] on": (own[:2], target[:2]),
        "the dtype of logits.* is torch.float32 on .* but torch.bfloat16": (own.bfloat16(), target),
        "disagree on target": (own, target.roll(1)),
        "target holds 12 on rank": (own, target * 0 + 12),
    }.items():
        with raises_everywhere(several, ValueError, message):
            cross_entropy(*(theirs if last else (own, target)), **options)
    spoilt = step(own, target.roll(int(last)), host_sync=False, **options)
    assert all(each.isnan().all() for each in spoilt)

    for message, call in {
        "logits has 12 classes": lambda: softmax(logits, **options),
        r"logits is \[5, classes\] on .* but \[2, classes\] on": lambda: softmax(
            own[:2], **options
        ),
        "whether logits gets a gradient": lambda: softmax(leaf(own), **options),
        "softmax on .* but log_softmax on": lambda: log_softmax(own, **options),
        "ranks disagree": lambda: cross_entropy(own, target, **options),
    }.items():
        with raises_everywhere(several, ValueError, message):
            call() if last else softmax(own, **options)
    assert (log_softmax if last else softmax)(own, host_sync=False, **options).isnan().all()


@each("given", "as an argument", "by Megatron")
def test_megatrons_name(world, given, monkeypatch):
    shard, (logits, target) = VocabShard.split(24, world.group), draw_logits((5, 2, 24), ignored=0)
    options = {"label_smoothing": 0.2, "tp_group": world.group}
    if given == "by Megatron":
        group = options.pop("tp_group")
        state = SimpleNamespace(get_tensor_model_parallel_group=lambda check_initialized: group)
        monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    got = step(own_classes(logits, shard), target, megatron.vocab_parallel_cross_entropy, **options)
    want = step(logits.double(), target, smoothed_over_the_others, share=0.2)
    assert error(got[0], want[0]) < 1e-6
    assert error(got[1], own_classes(want[1], shard)) < 1e-6


def test_verls_name(world):
    shard, (hidden, weight, target) = (
        VocabShard.split(24, world.group),
        draw((2, 5), 8, 24, ignored=0),
    )
    rows, fp64 = slice(shard.start, shard.stop), [leaf(hidden.double()), leaf(weight.double())]
    own = [hidden, leaf(weight[rows])]
    got = verl.linear_cross_entropy(*own, target, 0.7, "none", world.group)
    want = verls(F.linear(*fp64) / 0.7, target)
    for logprobs, entropy in got, want:
        (logprobs + 0.3 * entropy).sum().backward()
    dist.all_reduce(hidden.grad, group=world.group)  # which verl leaves to its caller
    pairs = (
        *zip(got, want, strict=True),
        (hidden.grad, fp64[0].grad),
        (own[1].grad, fp64[1].grad[rows]),
    )
    assert all(error(*pair) < 1e-5 for pair in pairs)


def test_the_adapters_raise_on_every_rank(several):
    last, group = several.rank == several.size - 1, several.group
    logits, target = draw_logits((5, 8), ignored=0)
    with raises_everywhere(several, ValueError, "where shard splits the vocabulary"):
        megatron.vocab_parallel_cross_entropy(logits[:, int(last) :], target, tp_group=group)
    with raises_everywhere(several, ValueError, "label_smoothing must be"):
        megatron.vocab_parallel_cross_entropy(logits, target, float(last), group)
    with raises_everywhere(several, TypeError, "weight must be a tensor"):
        verl.linear_cross_entropy(logits, None if last else logits, target, 1.0, "none", group)
    with raises_everywhere(several, ValueError, "reduction must be"):
        verl.linear_cross_entropy(logits, logits, target, 1.0, "avg" if last else "sum", group)
