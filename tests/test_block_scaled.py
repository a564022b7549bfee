"""Gradient-in-forward sums a bfloat16 dW in float16, which must cost no range or precision."""

import pytest
import torch

from tests.harness import (
    BF16,
    DEVICE,
    HOPPER,
    check,
    draw,
    each,
    error,
    exact,
    fused,
    leaf,
    scheduled,
)
from vp_xent import linear_cross_entropy
from vp_xent.core.accumulators import BlockScaledAccumulator
from vp_xent.planner import MAX_BLOCK_SCALED_CHUNKS


@pytest.fixture(params=["torch", "triton"] if HOPPER else ["torch"])
def backend(request, monkeypatch):
    """Give each backend with a block-scaled accumulator, and fail a test that did not use it."""
    added, add = [], BlockScaledAccumulator.add
    monkeypatch.setattr(BlockScaledAccumulator, "add", lambda *a, **k: added.append(add(*a, **k)))
    yield request.param
    assert added


def row_errors(got, want):
    return (got.double() - want).norm(dim=1) / want.norm(dim=1)


@each("width", 8, 256, 520)
def test_the_most_chunks_add_little_error(backend, width):
    inputs = draw(128 * MAX_BLOCK_SCALED_CHUNKS, width, 701, BF16, ignored=0)
    want = exact(*inputs)[2]
    with scheduled("saved"):
        at_once = fused(*inputs, backend=backend)[2]
    with scheduled("in_forward"):
        block_scaled = fused(*inputs, backend=backend)[2]
    assert error(block_scaled, want) < 1.06 * error(at_once, want)


@each("transposed", False, True)
def test_a_buffer_gets_the_sums_without_a_rounding_to_bfloat16(backend, transposed):
    inputs = draw(128 * MAX_BLOCK_SCALED_CHUNKS, 264, 701, BF16, ignored=0)
    want, errors = exact(*inputs, 1.0)[2], []
    for schedule in "saved", "in_forward":  # The first adds each wgrad to the buffer in float32.
        buffer = torch.full_like(inputs[1], 2**-12, dtype=torch.float32)
        buffer = buffer.T.contiguous().T if transposed else buffer
        with scheduled(schedule):
            loss = linear_cross_entropy(*inputs, weight_grad_buffer=buffer, backend=backend)
            for grad_output in 2.0, -1.0:  # The second pass reads the same sums.
                (grad_output * loss).backward(retain_graph=True)
        errors.append(error(buffer - 2**-12, want))
    assert errors[1] < 1.12 * errors[0] < 3.5e-3


def test_each_class_keeps_its_own_range(backend):
    hidden, weight, target = draw(512, 264, 600, BF16, spread=1)
    bias = -torch.linspace(0, 50, 600, device=DEVICE).to(BF16)
    inputs = hidden, weight, target.clamp(max=9)
    with scheduled("in_forward"):
        got = fused(*inputs, bias=bias, backend=backend)[2]
    want = exact(*inputs, bias=bias)[2]
    assert want[-1].norm() < 1e-19 * want[0].norm()
    assert row_errors(got, want).max() < 5e-3


def test_a_feature_a_million_times_larger_leaves_the_others_their_precision(backend):
    hidden, weight, target = draw(512, 64, 600, BF16)
    sizes = torch.ones(64, device=DEVICE, dtype=BF16).index_fill(0, target.new_tensor(3), 2**20)
    inputs = leaf(hidden * sizes), leaf(weight / sizes), target
    with scheduled("in_forward"):
        got = fused(*inputs, backend=backend)[2]
    assert row_errors(got.T, exact(*inputs)[2].T).max() < 4.5e-3


@each("first", 2.0**-40, 2.0**40)
def test_chunks_of_very_different_sizes(backend, first):
    hidden, weight, target = draw(384, 64, 600, BF16, ignored=0)
    target.clamp_(min=1)[:128] = 0
    inputs, class_weight = (hidden, weight, target), torch.ones(600, device=DEVICE)
    class_weight[0] = first
    with scheduled("in_forward"):
        check(*inputs, reduction="sum", class_weight=class_weight, backend=backend)


@each("grad_output", 2.0**-60, 2.0**60)
def test_any_grad_output(backend, grad_output):
    with scheduled("in_forward"):
        check(*draw(300, 64, 600, BF16), grad_output, backend=backend)


@each("value", torch.nan, torch.inf)
@each("token", 0, 299)
def test_a_state_that_is_not_finite_shows(backend, token, value):
    hidden, weight, target = draw(300, 64, 600, BF16, ignored=0)
    hidden.data[token, 5] = value
    with scheduled("in_forward"):
        grad_weight = fused(hidden, weight, target, backend=backend)[2]
    assert not grad_weight.isfinite().all(1).any()
