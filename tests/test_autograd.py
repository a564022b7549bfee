"""The loss among PyTorch's machinery: retained graphs and checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import vp_xent
from tests.harness import (
    BF16,
    FP16,
    assert_matches,
    assert_same_bits,
    draw,
    each,
    exact,
    fused,
    run,
)


@each("dtype", BF16, FP16)
def test_a_retained_graph_runs_again(backend, schedule, dtype):
    hidden, weight, target = draw(150, 64, 600, dtype)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target, backend=backend)
    first, other, again = (
        torch.autograd.grad(loss * upstream, (hidden, weight), retain_graph=True)
        for upstream in (37.0, -500.0, 37.0)
    )
    assert_matches((loss, *first), exact(hidden, weight, target, 37.0), dtype)
    assert_matches((loss, *other), exact(hidden, weight, target, -500.0), dtype)
    assert_same_bits(first, again)


def test_two_losses_before_one_backward(backend, schedule):
    hidden, weight, target = draw(150, 64, 600)
    labels = target, target.roll(1)
    sum(vp_xent.linear_cross_entropy(hidden, weight, y, backend=backend) for y in labels).backward()
    want = [a + b for a, b in zip(*(exact(hidden, weight, y, 1.0) for y in labels), strict=True)]
    assert_matches((want[0].float(), hidden.grad, weight.grad), want, hidden.dtype)


def test_a_second_derivative_raises(schedule):
    hidden, weight, target = draw(6, 8, 4)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_a_weight_changed_before_backward_raises(schedule):
    hidden, weight, target = draw(6, 8, 4)
    loss = vp_xent.linear_cross_entropy(hidden, weight, target)
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_selective_checkpointing_does_not_replay_the_products_inside(schedule):
    def contexts():
        return create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.out, torch.ops.aten.mm.out]
        )

    def checkpointed(*inputs):
        function = vp_xent.linear_cross_entropy
        return checkpoint(function, *inputs, use_reentrant=False, context_fn=contexts)

    inputs = draw(150, 64, 600, BF16)
    assert_same_bits(run(checkpointed, *inputs), fused(*inputs))
