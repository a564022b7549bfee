"""The loss among PyTorch's machinery: retained graphs, checkpointing and the compiler."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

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
from vp_xent.schedules import operators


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


@each("reentrant", True, False)
def test_activation_checkpointing(schedule, reentrant):
    def checkpointed(*inputs):
        return checkpoint(vp_xent.linear_cross_entropy, *inputs, use_reentrant=reentrant)

    inputs = draw(150, 64, 600, BF16)
    assert_same_bits(run(checkpointed, *inputs)[1:], fused(*inputs)[1:])


@each("host_sync", True, False)
def test_compiles_to_one_graph(schedule, host_sync):
    torch.compiler.reset()
    compiled = torch.compile(vp_xent.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    for ignored in 0.1, 0.7:
        inputs = draw(150, 64, 600, BF16, ignored=ignored)
        want = fused(*inputs, host_sync=host_sync)
        assert_same_bits(run(compiled, *inputs, host_sync=host_sync), want)


def test_the_operator_keeps_its_schema_and_its_static_shapes(schedule, monkeypatch):
    calls = []
    monkeypatch.setattr(vp_xent.schedules, "loss", lambda *arguments: calls.append(arguments))
    vp_xent.linear_cross_entropy(*draw((3, 50), 64, 600, BF16))
    *tensors, call = calls[0]
    checks = ("test_schema", "test_faketensor", "test_autograd_registration")
    outcome = torch.library.opcheck(operators._forward, (*tensors, *call), test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}
