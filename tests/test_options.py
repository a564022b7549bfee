"""Test each option of the loss, on inputs whose right value is known."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import vp_xent
from tests.harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    FP64,
    GRADIENT_ERROR,
    assert_matches,
    assert_same_bits,
    cannot_take,
    check,
    draw,
    each,
    error,
    exact,
    fused,
    leaf,
    with_logits,
)
from vp_xent.kernels.torch_backend import TorchBackend


def tensor(values, dtype=FP32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def test_the_reference_is_pytorchs_cross_entropy_of_the_documented_logits():
    hidden, weight, target = draw((3, 7), 5, 11, FP64)
    bias, per_class, temperature = weight[:, 0], weight[:, 1].detach().abs(), 1 + target.abs() / 9
    z = 4 * torch.tanh(0.5 * F.linear(hidden, weight, bias) / 4) / temperature[..., None]
    want = F.cross_entropy(z[:, :-1].mT, target[:, 1:], per_class, label_smoothing=0.1)
    options = {"bias": bias, "logit_scale": 0.5, "softcap": 4, "temperature": temperature}
    options |= {"shift": True, "class_weight": per_class, "label_smoothing": 0.1}
    got = vp_xent.reference.linear_cross_entropy(hidden, weight, target, **options)
    torch.testing.assert_close(got, want)


KNOWN = {
    "scale": ([8.0, 0.0], 1, {"logit_scale": 1 / 8}, 1.3133),
    "temperature": ([8.0, 0.0], 1, {"temperature": 8}, 1.3133),
    "cap": ([100.0, 0.0], 1, {"softcap": 30}, 29.924),
    "cap, then temperature": ([100.0, 0.0], 1, {"softcap": 30, "temperature": 2}, 14.962),
    "scale, then cap": ([200.0, 0.0], 1, {"softcap": 30, "logit_scale": 0.5}, 29.924),
    "a cap beside filler columns": ([0.0] * 3, 1, {"softcap": 1}, math.log(3)),
    "a cap far above the logits": ([1.0, 0.0], 1, {"softcap": 1e6}, 1.3133),
    "smoothing": ([0.0, 1.0, 2.0, 3.0], 3, {"label_smoothing": 0.1}, 0.5902),
    "z-loss": ([0.0] * 4, 1, {"z_loss": 0.1}, 1.5785),
}


@each("name", *KNOWN)
@cannot_take("chunked")
def test_known_values(backend, schedule, given, name):
    logits, label, options, want = KNOWN[name]
    loss, *_ = check(*given(logits, [label]), backend=backend, slack=2, **options)
    assert loss.item() == pytest.approx(want, rel=5e-5)


@each("option", "label_smoothing", "z_loss")
@each("margin", 18.0, 100.0)
@cannot_take("chunked")
def test_label_far_above_the_rest(backend, schedule, given, margin, option):
    check(*given([0.0, margin, 1.0], [1]), backend=backend, slack=2, **{option: 0.1})


@cannot_take("chunked")
def test_a_z_loss_that_cancels_the_gradient_of_every_other_class(backend, schedule, given):
    inputs = given([-2.0, -200.0, -200.0], [1])  # 1 + 2 * z_loss * lse is 0
    check(*inputs, backend=backend, slack=2, z_loss=0.25)


@each("dtype", BF16, FP16, FP32)
def test_a_bias_masks_whole_tiles(backend, schedule, dtype):
    hidden, weight, target = draw(20, 64, 700, dtype, ignored=0)
    bias = leaf(tensor([-math.inf] * 600 + [0.0] * 100, dtype))
    *_, grad_weight, grad_bias = check(
        hidden, weight, 600 + target % 100, bias=bias, backend=backend
    )
    assert not (grad_weight[:600].any() or grad_bias[:600].any())

    bias = leaf(tensor([-math.inf] * 699 + [0.0], dtype))
    for result in fused(hidden, weight, target * 0 + 699, bias=bias, backend=backend):
        assert not result.any()


@each("options", {}, {"label_smoothing": 0.1})
@cannot_take("chunked")
def test_a_masked_label_or_smoothed_class_has_an_infinite_loss(backend, schedule, given, options):
    inputs = given([0.0, 1.0, 2.0], [0 if options else 2])
    options = options | {"bias": leaf(tensor([0, 0, -math.inf], inputs[0].dtype))}
    loss, *gradients = fused(*inputs, backend=backend, **options)
    assert loss == math.inf
    for got, want in zip(gradients, exact(*inputs, **options)[1:], strict=True):
        assert error(got, want) < 2 * GRADIENT_ERROR[got.dtype]


@each("smoothing", 0.0, 0.5)
@cannot_take("chunked")
@cannot_take("saved", "in_forward", given=["h64-bfloat16"], smoothing=[0.5])
def test_under_a_cap_a_masked_class_has_the_lowest_logit(backend, schedule, given, smoothing):
    inputs = given([0.0, 0.5, 0.0], [2])
    bias = leaf(tensor([0, 0, -math.inf], inputs[0].dtype))
    options = {"bias": bias, "softcap": 1.3, "label_smoothing": smoothing}
    *_, grad_bias = check(*inputs, backend=backend, slack=2, **options)
    assert grad_bias[2] == 0


@pytest.mark.parametrize(
    ("softcap", "temperature", "allowed"), [(50, 1, 2e-5), (1e4, 1, 2e-6), (50, 0.01, 2e-6)]
)
def test_logits_near_zero_keep_their_accuracy_under_any_cap(backend, softcap, temperature, allowed):
    """Only a small cap takes the faster tanh, whose error grows with the cap."""
    inputs = draw(64, 64, 5, BF16, spread=0.1 * temperature, ignored=0)
    options = {"softcap": softcap, "temperature": temperature, "reduction": "none"}
    got, want = fused(*inputs, backend=backend, **options)[0], exact(*inputs, **options)[0]
    assert (got - want).abs().max() < allowed


@cannot_take("saved", "in_forward")
def test_smoothing_over_logits_that_are_mostly_at_the_cap(backend, schedule):
    inputs = draw(64, 64, 600, FP16, spread=30)
    check(*inputs, 1e4, backend=backend, softcap=2, label_smoothing=1.0)


@cannot_take("chunked")
def test_huge_logits_round_alike_in_both_passes(backend, schedule):
    inputs = with_logits([2.0**40 + 2.0**17] * 600, [5], 64)
    loss, _, grad_weight = fused(*inputs, 1.0, backend=backend, temperature=0.7)
    assert loss.item() == pytest.approx(math.log(600), rel=1e-6)
    assert error(0.7 * grad_weight[:, 0], 1 / 600 - torch.eye(600, device=DEVICE)[5]) < 2e-6


@pytest.mark.parametrize("kind", [int, tensor, torch.tensor], ids=["number", "tensor", "cpu"])
def test_micro_batches_add_up_under_one_normalizer(backend, schedule, kind):
    def loss(logits, tokens):
        inputs = with_logits(logits, [0] * tokens, 64)
        return check(*inputs, backend=backend, normalizer=kind(4))[0].item()

    assert loss([0.0, math.log(math.e**4 - 1)], 1) + loss([20.0, 0.0], 3) == pytest.approx(1)


@each("sign", 1, -1)
def test_token_weights_divide_by_their_size(backend, schedule, sign):
    hidden, weight, target = with_logits([0.0, 1.0], [0, 1], 64)
    hidden = leaf(hidden * tensor([[math.log(math.e**4 - 1)], [200.0]]))  # losses of 4 and 0
    loss, *_ = check(hidden, weight, target, backend=backend, token_weight=tensor([1, 3 * sign]))
    assert loss.item() == pytest.approx(1)


@each("dtype", torch.bool, torch.int64, BF16, FP64)
def test_weights_of_any_real_dtype(dtype):
    hidden, weight, target = draw(9, 16, 12)
    weights = {"token_weight": (target % 2).to(dtype), "class_weight": (weight[:, 0] > 0).to(dtype)}
    check(hidden, weight, target, **weights)


@each("name", "normalizer", "token_weight", "class_weight")
def test_a_zero_divisor_gives_zeros(backend, schedule, name):
    hidden, weight, target = draw(5, 64, 9, FP16, ignored=0)
    zero = {"normalizer": 0, "token_weight": 0 * target, "class_weight": tensor([0] * 9)}[name]
    for result in fused(hidden, weight, target, backend=backend, z_loss=0.1, **{name: zero}):
        assert not result.any()


@each("dim", 0, 1, -1)
def test_shift_moves_labels_and_their_weights_but_not_temperatures(backend, dim):
    hidden, weight, target = draw((5, 6), 16, 40)
    per_token, temperature = 1 + target % 5, 1 + target % 3
    common = {"backend": backend, "reduction": "none"}
    got = fused(
        *(hidden, weight, target),
        **{"token_weight": per_token, "temperature": temperature},
        **common | {"shift": True, "sequence_dim": dim},
    )
    length = target.shape[dim] - 1
    want = exact(
        *(hidden.narrow(dim % 2, 0, length), weight, target.narrow(dim, 1, length)),
        token_weight=per_token.narrow(dim, 1, length),
        temperature=temperature.narrow(dim, 0, length),
        **common,
    )
    loss, grad_hidden = (each.split([length, 1], dim % 2) for each in got[:2])
    assert_matches((loss[0], grad_hidden[0], got[2]), want, FP32)
    assert not (loss[1].any() or grad_hidden[1].any())


def test_a_shifted_uint8_sequence_still_ignores_its_last_position():
    hidden, weight, target = draw(6, 16, 200, ignored=0)
    check(hidden, weight, target.to(torch.uint8), shift=True)


@each("shape", (0, 3), (3, 0), (3, 1))
@cannot_take("chunked")
def test_no_valid_token_with_every_option(backend, schedule, shape):
    hidden, weight, target = draw(shape, 64, 40, FP16)
    options = {
        "bias": leaf(weight[:, 0]),
        "class_weight": weight[:, 1].detach().abs(),
        "shift": True,
    }
    options |= {
        "token_weight": target,
        "temperature": target.abs() + 1,
        "softcap": 5,
        "z_loss": 0.1,
    }
    for result in fused(hidden, weight, target, backend=backend, **options):
        assert not result.any()


@each("cast", BF16, FP16)
def test_autocast_casts_the_bias_too(backend, schedule, cast):
    hidden, weight, target = draw(150, 64, 600)
    hidden, bias = leaf(hidden.to(BF16)), leaf(8 * weight[:, 0])
    with torch.autocast(DEVICE, cast):
        got = fused(hidden, weight, target, 100.0, bias=bias, backend=backend)
    want = exact(hidden.to(cast), weight.to(cast), target, 100.0, bias=bias.to(cast))
    assert_matches(got, want, BF16)
    assert [each.dtype for each in got[1:]] == [BF16, FP32, FP32]


@each("reduction", "mean", "none")
@cannot_take("in_forward", reduction=["none"])
def test_only_the_bias_requires_grad(backend, schedule, reduction):
    hidden, weight, target = draw(150, 64, 600, BF16)
    inputs = (
        leaf(hidden, False),
        leaf(weight, False),
        target,
        1 + target % 3 if reduction == "none" else 1,
    )
    check(*inputs, bias=leaf(weight[:, 0]), backend=backend, reduction=reduction)


@each("dtype", BF16, FP16, FP64)
@each("layout", "rows first", "columns first")
def test_the_buffer_collects_micro_batches_in_float32(backend, schedule, layout, dtype):
    hidden, weight, target = draw((3, 150), 64, 603, dtype)
    buffer = (
        torch.zeros(603, 64, device=DEVICE)
        if layout == "rows first"
        else torch.zeros(64, 603, device=DEVICE).T
    )
    options = {"weight_grad_buffer": buffer, "normalizer": 1e6}  # a float16 gradient would vanish
    options["backend"] = "torch" if dtype == FP64 else backend
    losses = [
        vp_xent.linear_cross_entropy(states, weight, labels, **options)
        for states, labels in zip(hidden, target, strict=True)
    ]
    assert not buffer.any()
    for loss in losses:
        loss.backward()
    assert weight.grad is None
    want = exact(hidden, weight, target, 1.0, normalizer=1e6)[2]
    assert error(buffer, want) < max(GRADIENT_ERROR[dtype], 1e-7)


def test_a_frozen_weight_leaves_its_buffer_alone(schedule):
    hidden, weight, target = draw(9, 16, 40)
    buffer = torch.ones_like(weight)
    check(hidden, leaf(weight, False), target, weight_grad_buffer=buffer)
    assert (buffer == 1).all()


@each("size", 2.0**-20, 2.0**12)
def test_float16_follows_the_size_of_weights_and_scales(backend, schedule, size):
    hidden, weight, target = draw(150, 64, 600, FP16)
    options = {"token_weight": size * (1 + target % 3), "z_loss": 1.0, "normalizer": 1}
    check(hidden, weight, target, 1 / size, backend=backend, temperature=0.5, **options)


def test_same_bits_twice_and_inputs_untouched(backend, schedule):
    hidden, weight, target = draw(150, 64, 600, BF16, spread=20)
    tensors = {"bias": leaf(weight[:, 0]), "class_weight": weight[:, 1].detach().abs().float()}
    tensors |= {"token_weight": target.float(), "temperature": 1 + target.abs() / 600}
    inputs = [hidden, weight, target, *tensors.values()]
    before = [each.clone() for each in inputs]
    options = tensors | {"backend": backend, "label_smoothing": 0.1, "z_loss": 0.01}
    assert_same_bits(*(fused(hidden, weight, target, **options) for _ in range(2)))
    assert_same_bits(inputs, before)


@pytest.mark.parametrize(
    ("dtype", "options", "recomputes"),
    [
        (BF16, {"label_smoothing": 0.1, "z_loss": 0.1, "temperature": 2}, False),
        (BF16, {"softcap": 5, "z_loss": 0.1}, False),
        (FP32, {"softcap": 5, "label_smoothing": 0.1}, False),
        (BF16, {"softcap": 5, "label_smoothing": 0.1}, True),
    ],
)
def test_which_mix_costs_a_fourth_gemm(dtype, options, recomputes):
    with mock.patch.object(
        TorchBackend, "recompute_dlogits", autospec=True, side_effect=TorchBackend.recompute_dlogits
    ) as spy:
        check(*draw(100, 64, 600, dtype), backend="torch", **options)
    assert spy.called == recomputes
