"""Test inputs on which fused losses are known to go wrong, each against its right value."""

import math

import pytest
import torch

import vp_xent
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_matches,
    cannot_take,
    check,
    draw,
    each,
    error,
    exact,
    exact_in_strips,
    fused,
    interpreted,
    leaf,
    scheduled,
    slow,
    with_logits,
)


@cannot_take("chunked")
def test_columns_that_fill_a_tile_are_not_classes(backend, schedule, given):
    loss, *_ = fused(*given([-30.0] * 3, [1]), backend=backend)
    assert loss.item() == pytest.approx(math.log(3), rel=1e-6)


@each("size", 32904.0, 2.0**60, -(2.0**100))
@cannot_take("chunked")
def test_huge_equal_logits(backend, schedule, given, size):
    inputs = given([size] * 256, [5])
    loss, _, grad_weight = fused(*inputs, backend=backend)
    assert loss.item() == pytest.approx(math.log(256), rel=1e-6)
    want = 0.37 * (1 / 256 - torch.eye(256, device=DEVICE)[5].double())
    assert error(grad_weight[:, 0], want) < (8e-3 if grad_weight.dtype == BF16 else 2e-6)


@cannot_take("chunked")
def test_huge_equal_logits_in_float16(backend, schedule):
    hidden, weight, target = with_logits([32768.0] * 600, [5], 64, FP16)
    loss, _, grad_weight = fused(leaf(hidden * 32768), weight, target, 1.0, backend=backend)
    assert loss.item() == pytest.approx(math.log(600), rel=1e-6)
    assert error(grad_weight[:, 0], 32768 * (1 / 600 - torch.eye(600, device=DEVICE)[5])) < 1e-3


@cannot_take("chunked")
def test_label_far_below_the_rest(backend, schedule, given):
    check(*given([0.0, 1.0, -1e9, 2.0], [2]), backend=backend, slack=2)


@cannot_take("chunked")
def test_label_of_minus_infinity_has_an_infinite_loss(backend, schedule, given):
    inputs = given([0.0, 1.0, -math.inf], [2])
    loss, _, grad_weight = fused(*inputs, backend=backend)
    assert loss == math.inf
    assert error(grad_weight, exact(*inputs)[2]) < (8e-3 if grad_weight.dtype == BF16 else 2e-6)


@each("margin", 18.0, 60.0)
@cannot_take("chunked")
def test_a_tiny_loss_keeps_its_relative_accuracy(backend, schedule, given, margin):
    loss, _, grad_weight = fused(*given([margin, 0.0], [0]), 1.0, backend=backend)
    miss = math.exp(-margin)  # 1.523e-8 for a margin of 18
    assert loss.item() == pytest.approx(miss, rel=1e-5, abs=0)
    tolerance = 8e-3 if grad_weight.dtype == BF16 else 1e-5
    assert grad_weight[:, 0].tolist() == pytest.approx([-miss, miss], rel=tolerance, abs=0)


@each("masked", -math.inf, -1e30)
@cannot_take("chunked")
def test_only_the_label_is_not_masked(backend, schedule, given, masked):
    loss, grad_hidden, grad_weight = fused(*given([masked] * 600 + [3.0], [600]), backend=backend)
    assert loss == 0
    assert not grad_weight.any()
    assert masked == -math.inf or not grad_hidden.any()  # 0 times an infinite weight is NaN


@each("step", 20.0, 33.5, 34.5, 35.5, 200.0, -200.0)
def test_later_classes_far_from_the_sampled_ones(backend, schedule, step):
    logits = torch.randn(1200, generator=torch.Generator().manual_seed(0)) / 4
    logits[300] += step
    logits[700:] += step - 8
    check(*with_logits(logits, [0, 300, 1199], 64), backend=backend)


@each("value", math.nan, math.inf)
@each("label", 0, 550)
@cannot_take("chunked")
def test_a_logit_that_is_nan_or_infinite_shows(backend, schedule, given, value, label):
    logits = [0.0] * 600
    logits[550] = value
    assert all(result.isnan().any() for result in fused(*given(logits, [label]), backend=backend))


@each("host_sync", True, False)
@each("reduction", "mean", "sum", "none")
@each("tokens", 0, 5)
@cannot_take("in_forward", reduction=["none"])
@cannot_take("chunked", tokens=[0])
def test_no_valid_token(backend, schedule, tokens, reduction, host_sync):
    hidden, weight, target = draw(tokens, 64, 600, FP16, ignored=1.1)
    options = {"backend": backend, "reduction": reduction, "host_sync": host_sync}
    loss, grad_hidden, grad_weight = fused(hidden, weight, target, **options)
    assert loss.shape == (target.shape if reduction == "none" else ())
    assert (grad_hidden.shape, grad_weight.shape) == (hidden.shape, weight.shape)
    assert not (loss.any() or grad_hidden.any() or grad_weight.any())


@each("name", "chunked", "in_forward")
def test_running_sums_are_not_16_bit(backend, name):
    if interpreted(backend) and name == "chunked":
        pytest.skip("slow in the interpreter; runs on a GPU")
    tokens = 8192 if interpreted(backend) else 32768
    inputs = draw(tokens, 16, 256, BF16, ignored=0)
    bias = leaf(inputs[1][:, 0])
    with scheduled("saved"):
        at_once = fused(*inputs, bias=bias, backend="torch")
    with scheduled(name, chunk=tokens // 64):
        in_64_chunks = fused(*inputs, bias=bias, backend=backend)
    for got, best, want in zip(
        in_64_chunks[2:], at_once[2:], exact(*inputs, bias=bias)[2:], strict=True
    ):
        assert error(got, want) < min(1.05 * error(best, want), 3.5e-3)


@each("schedule", slow("saved"), slow("recomputed"), slow("chunked"), "in_forward")
def test_float16_does_not_underflow_before_the_loss_scale(backend, schedule):
    tokens, classes = (512, 2048) if interpreted(backend) else (4096, 32768)
    hidden, weight, target = draw(tokens, 16, classes, FP16, spread=1, ignored=0)
    weight = leaf(weight * 0.01)
    want = exact_in_strips(hidden, weight, target, 65536 / tokens)
    with scheduled(schedule, chunk=tokens // 4):
        got = fused(hidden, weight, target, 65536.0, backend=backend)
    assert_matches(got, (want[0].mean(), *want[1:]), FP16)
    unlabelled = target.bincount(minlength=classes) == 0
    assert error(got[2][unlabelled], want[2][unlabelled]) < 7e-4


@each("grad_output", 2.0**-20, 2.0**20)
def test_float16_follows_the_size_of_its_inputs(backend, schedule, grad_output):
    hidden, weight, target = draw(150, 64, 600, FP16)
    hidden, weight = leaf(hidden * grad_output**-0.5), leaf(weight * grad_output**0.5)
    got = fused(hidden, weight, target, grad_output**0.5 * 100, backend=backend)
    assert error(got[2], exact(hidden, weight, target, grad_output**0.5 * 100)[2]) < 7e-4


@each("labels", [0, 1], [-100, 1])
@cannot_take("in_forward")
def test_a_grad_output_for_each_token(backend, schedule, given, labels):
    inputs = given([1.0, 0.0, 2.0], labels)
    check(*inputs, torch.tensor([1.0, 3.0]), backend=backend, reduction="none", slack=3)

    hidden, weight, _ = inputs
    losses = vp_xent.linear_cross_entropy(*inputs, backend=backend, reduction="none")
    losses.sum().backward()  # This grad_output has stride 0.
    got = losses.detach(), hidden.grad, weight.grad
    assert_matches(got, exact(*inputs, 1.0, reduction="none"), hidden.dtype, slack=3)


@each("classes", 2, 3, 70)
@each("dtype", BF16, FP32, "autocast")
def test_rounding_cannot_raise_the_max_estimate_above_huge_logits(backend, dtype, classes):
    """`max_estimate` has its own GEMM. Were it 90 too high, all `exp_logits` would underflow."""
    hidden, weight, target = draw(200, 520, classes, BF16 if dtype == BF16 else FP32, ignored=0)
    options = {"logit_scale": 1e9, "reduction": "none"}
    with torch.autocast(target.device.type, BF16, enabled=dtype == "autocast"):
        got = fused(hidden, weight, target, backend=backend, **options)[0]
    operand = FP32 if dtype == FP32 else BF16
    want = exact(hidden.to(operand), weight.to(operand), target, **options)[0]
    assert (got - want).abs().max() < 1e-4 * want.max()


def test_chunks_whose_signed_weights_cancel_lose_nothing_to_gradient_in_forward(backend):
    hidden, weight, target = draw(256, 64, 600, BF16, ignored=0)
    inputs = leaf(hidden.repeat(2, 1)), weight, target.repeat(2)
    signs = torch.tensor([1, -1 + 2**-8], device=target.device).repeat_interleave(256)
    options, gradients = {"token_weight": signs, "reduction": "sum"}, []
    for name in "saved", "in_forward":
        with scheduled(name):
            gradients.append(fused(*inputs, 1.0, backend=backend, **options)[2].double())
    assert error(*gradients) < 1e-3
