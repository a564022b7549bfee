"""Test the options whose meaning sharding could change, on inputs whose result is known."""

import math

import pytest
import torch

import vp_xent
from tests.cases import LOGGED, Case, check_case, own_rows
from tests.harness import BF16, FP16, draw, each, error, exact, fused, leaf, scheduled, with_logits
from tests.ranks.test_loss import check_sharded, uneven
from tests.recipes import RECIPES, check_recipe
from vp_xent import VocabShard, reference


def test_smoothing_is_over_the_whole_vocabulary(world, backend):
    shard = VocabShard.gather(5 // world.size + 1, world.group, vocab_size=4)
    inputs = with_logits([0.0, 1.0, 2.0, 3.0], [3], 64)
    loss = check_sharded(shard, *inputs, backend=backend, label_smoothing=0.1)
    assert loss.item() == pytest.approx(0.5902, rel=5e-5)


def test_a_bias_that_masks_whole_shards(world, backend):
    shard = VocabShard.split(8, world.group)
    hidden, weight, target = with_logits([1.0] * 8, [7], 64)
    bias = own_rows(leaf(torch.tensor([-math.inf] * 7 + [0.0]).to(weight)), shard)
    for result in fused(
        hidden, own_rows(weight, shard), target, bias=bias, shard=shard, backend=backend
    ):
        assert not result.any()


@each("mode", "replicated", "sequence", "partial")
def test_the_hidden_gradient_is_summed_once(world, schedule, mode):
    """With float16 and a frozen head, each row of dX has its own fp16 scale and grad_output."""
    options = {"hidden_mode": mode, "sequence_dim": 1, "shift": True, "reduction": "none"}
    rows = [100, 0, 40, 20][: world.size]
    case = Case((3, 72), 64, rows, sum(rows), FP16, options, requires_grad=(True, False, False))
    check_case(case, world.group)


@each("options", {}, {"z_loss": 0.01})
def test_a_second_backward_beside_an_empty_shard(world, schedule, options):
    shard = VocabShard.gather(600 * (world.rank == 0), world.group)
    hidden, weight, target = draw(20, 64, 600)
    loss = vp_xent.linear_cross_entropy(
        hidden, own_rows(weight, shard), target, shard=shard, **options
    )
    for grad_output in 1.0, -3.0:
        (got,) = torch.autograd.grad(grad_output * loss, hidden, retain_graph=True)
        assert error(got, exact(hidden, weight, target, grad_output, **options)[1]) < 2e-5


def test_ties_in_the_top_k_go_to_the_lower_rank(world, backend):
    shard = uneven(world, 700)
    hidden, weight, target = with_logits([float(v % 233 == 0) for v in range(700)], [699], 64)
    options = {"top_k": 6, "shard": shard, "backend": backend}
    stats = vp_xent.linear_token_stats(hidden, own_rows(weight, shard), target, **options)
    assert stats.top_ids.tolist() == [[0, 233, 466, 699, 1, 2]]
    want = reference.linear_token_stats(hidden, weight, target, top_k=6)
    torch.testing.assert_close(stats.top_logprobs, want.top_logprobs)


@each("mode", "replicated", "sequence")
@each("names", ("logprob",), ("logprob", "entropy"))
def test_a_frozen_heads_statistics_with_the_gradient_in_forward(world, names, mode):
    options = {"hidden_mode": mode, "sequence_dim": 1, "entropy": True, "top_k": 64} | LOGGED
    rows, frozen = [600, 40, 0, 20][: world.size], (True, False, False)
    with scheduled("in_forward"):
        check_case(Case((3, 72), 64, rows, sum(rows), BF16, options, names, frozen), world.group)


def test_sequence_mode_compiles_to_one_graph(world):
    shard, (hidden, weight, target) = uneven(world, 700), draw((2, 24), 64, 700, BF16)
    hidden, weight = leaf(hidden.chunk(world.size, 1)[world.rank]), own_rows(weight, shard)

    def step(hidden, weight):
        options = {"shard": shard, "hidden_mode": "sequence", "entropy": True}
        stats = vp_xent.linear_token_stats(hidden, weight, target, **options)
        return (stats.logprob * stats.entropy).sum()

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    got, want = (
        torch.autograd.grad(each(hidden, weight), (hidden, weight)) for each in (compiled, step)
    )
    assert all(map(torch.equal, got, want))


@each("name", *RECIPES)
def test_recipe(world, name):
    check_recipe(name, world.group, "auto")
