"""Test sequence mode in several chunks, each of which takes a window of every rank's tokens."""

import pytest
import torch

import vp_xent
from tests.cases import own_rows
from tests.harness import (
    BF16,
    FP16,
    FP32,
    assert_matches,
    cannot_take,
    draw,
    each,
    exact,
    fused,
    leaf,
)
from tests.test_memory import measure
from vp_xent import VocabShard
from vp_xent.planner import MIB

N, H, V = 480, 64, 700  # 1 to 4 ranks divide N


def own_part(world, hidden, weight):
    shard = VocabShard.split(len(weight), world.group)
    own = leaf(hidden.chunk(world.size)[world.rank], hidden.requires_grad)
    return own, own_rows(weight, shard), shard


@each("ignored", "the first windows", "the middle", "the last windows", "the first rank")
@pytest.mark.parametrize(("dtype", "host_sync"), [(BF16, True), (FP16, True), (FP32, False)])
@cannot_take("saved", "recomputed")
def test_whole_windows_of_ignored_tokens(world, schedule, ignored, dtype, host_sync):
    hidden, weight, target = draw(N, H, V, dtype, ignored=0.1)
    by_rank, local = target.view(world.size, -1), N // world.size
    starts = {"the first windows": 0, "the middle": local // 5, "the last windows": 2 * local // 5}
    if ignored in starts:
        by_rank[:, starts[ignored] :][:, : 3 * local // 5] = -100
    else:
        by_rank[0, 1:] = -100
    want = exact(hidden, weight, target, 100)
    hidden = leaf(hidden.masked_fill(target[:, None] < 0, torch.nan))
    *inputs, shard = own_part(world, hidden, weight)
    options = {"shard": shard, "hidden_mode": "sequence", "host_sync": host_sync}
    got = fused(*inputs, target, 100, **options)
    own = want[1].chunk(world.size)[world.rank], want[2][shard.start : shard.stop]
    assert_matches(got, (want[0], *own), dtype)


@cannot_take("saved", "recomputed", "in_forward")
def test_backward_counts_the_valid_tokens_again_if_a_hook_has_copied_them(world, schedule):
    hidden, weight, target = draw(N, H, V, ignored=0.5)
    *inputs, shard = own_part(world, hidden, weight)
    want = fused(*inputs, target, shard=shard, hidden_mode="sequence")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        got = fused(*inputs, target, shard=shard, hidden_mode="sequence")
    assert all(map(torch.equal, got, want))


@each("with_dx", False, True)
@cannot_take("saved", "recomputed", "in_forward")
def test_ranks_that_gather_for_different_calls_get_no_weight_gradient(several, schedule, with_dx):
    hidden, weight, target = draw(N, H, V, ignored=0)
    own, weight, shard = own_part(several, leaf(hidden, with_dx), weight)
    options = {"shard": shard, "hidden_mode": "sequence"}
    losses = [vp_xent.linear_cross_entropy(k * own, weight, target, **options) for k in (1, 2)]
    for loss in losses[:: 1 if several.rank else -1]:
        assert torch.autograd.grad(loss, [weight] + [own] * with_dx)[0].isnan().all()
    with pytest.raises(RuntimeError, match="an earlier backward gave NaN"):
        vp_xent.linear_cross_entropy(own, weight, target, **options)


@pytest.mark.gpu  # gloo's own threads free the messages, where the profiler does not see that.
@each("reduction", "mean", "none")
@pytest.mark.parametrize(("shape", "mib"), [((6144, 512, 96), 6), ((1536, 256, 4200), 8)])
def test_the_budget_holds(world, reduction, shape, mib):
    """In the first shape, all tokens' hidden states and dX would take three times the budget."""
    hidden, weight, target = draw(*shape, BF16, ignored=0.02)
    *inputs, shard = own_part(world, hidden, weight)
    options = {"shard": shard, "hidden_mode": "sequence", "memory_budget": mib * MIB}
    assert measure(*inputs, target, reduction=reduction, **options)[1] <= mib * MIB
