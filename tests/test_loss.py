"""Compare the loss and its gradients on one device with float64."""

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
    HOPPER,
    assert_matches,
    assert_same_bits,
    cannot_take,
    check,
    draw,
    each,
    error,
    exact,
    fused,
    interpreted,
    leaf,
)
from vp_xent.core import accumulators
from vp_xent.kernels import cublas


@each("reduction", "mean", "sum", "none")
def test_reference_is_pytorchs_cross_entropy(reduction):
    hidden, weight, target = draw((3, 7), 5, 11, FP64)
    want = F.cross_entropy((hidden @ weight.T).transpose(1, 2), target, reduction=reduction)
    got = vp_xent.reference.linear_cross_entropy(hidden, weight, target, reduction=reduction)
    torch.testing.assert_close(got, want)


@each("dtype", BF16, FP16, FP32)
@each("reduction", "mean", "sum", "none")
@cannot_take("in_forward", reduction=["none"])
def test_matches_float64(backend, schedule, dtype, reduction):
    if interpreted(backend) and reduction == "sum":
        pytest.skip("the kernels see no difference from the mean")
    hidden, weight, target = draw((2, 101), 72, 1101, dtype)
    grad_output = torch.randn(2, 101) if reduction == "none" else 23.7
    check(hidden, weight, target, grad_output, backend=backend, reduction=reduction)


@each("reduction", "mean", "none")
@cannot_take("in_forward", reduction=["none"])
def test_float64(schedule, reduction):
    check(*draw(201, 33, 1101, FP64), reduction=reduction)


@each("reduction", "mean", "none")
@cannot_take("in_forward", reduction=["none"])
def test_gradcheck(schedule, reduction):
    hidden, weight, target = draw(6, 3, 5, FP64)
    assert torch.autograd.gradcheck(
        lambda h, w: vp_xent.linear_cross_entropy(h, w, target, reduction=reduction),
        (hidden, weight),
    )


@each("dtype", BF16, FP32)
@each("shape", (1, 1, 2), (1, 64, 129), (3, 7, 127), (128, 64, 256), (129, 65, 257), (17, 520, 513))
@cannot_take("chunked", shape=[(1, 1, 2), (1, 64, 129)])
def test_sizes_that_end_anywhere_in_a_tile(backend, schedule, shape, dtype):
    check(*draw(*shape, dtype, ignored=0, spread=1), backend=backend, slack=2)


def test_a_single_token_needs_no_dimension(backend):
    hidden, weight, target = draw(1, 16, 40, ignored=0)
    loss, *_ = check(leaf(hidden[0]), weight, target[0], backend=backend, reduction="none")
    assert loss.shape == ()


def test_a_single_class_has_no_loss(backend, schedule):
    for result in fused(*draw(5, 8, 1), backend=backend):
        assert not result.any()


@each("dtype", BF16, FP16, FP32)
@each("spread", 30, 1000)
def test_logits_that_pass_the_rescale_threshold(backend, schedule, dtype, spread):
    hidden, weight, target = draw(140, 64, 1101, dtype, spread=spread)
    # Float32 itself rounds logits of this size by more than the usual bound.
    check(hidden, weight, target, 512.0, backend=backend, slack=20 if dtype == FP32 else 1)


def spaced(tensor, dimension):
    """Return the same values, with a NaN between any two along `dimension`."""
    padded = torch.stack([tensor, torch.full_like(tensor, torch.nan)], dimension + 1)
    return padded.select(dimension + 1, 0)


def shifted(tensor):
    """Return the same values, at an address that is no multiple of 16."""
    return F.pad(tensor.flatten(), (1, 0))[1:].view(tensor.shape)


LAYOUTS = {
    "batch and sequence swapped": lambda h, w: (h.transpose(0, 1).contiguous().transpose(0, 1), w),
    "last position cut off": lambda h, w: (F.pad(h, (0, 0, 0, 1), value=torch.nan)[:, :-1], w),
    "columns first": lambda h, w: (h.movedim(2, 0).contiguous().movedim(0, 2), w.T.contiguous().T),
    "rows spaced": lambda h, w: (spaced(h, 1), spaced(w, 0)),
    "columns spaced": lambda h, w: (spaced(h, 2), spaced(w, 1)),
    "unaligned": lambda h, w: (shifted(h), shifted(w)),
    "batch repeated": lambda h, w: (h[:1].expand_as(h), w),
}


@each("layout", *LAYOUTS)
def test_any_strides(backend, schedule, layout):
    hidden, weight, target = draw((3, 47), 64, 600, BF16)
    hidden, weight = map(leaf, LAYOUTS[layout](hidden, weight))
    check(hidden, weight, target.T.contiguous().T, backend=backend)


@each("dtype", torch.uint8, torch.int8, torch.int16, torch.int32, torch.uint32)
def test_labels_of_any_integer_dtype(backend, dtype):
    hidden, weight, target = draw(9, 16, 120, ignored=0)
    want = fused(hidden, weight, target, backend=backend)
    assert_same_bits(fused(hidden, weight, target.to(dtype), backend=backend), want)


def test_uint8_label_156_is_not_minus_100(backend):
    hidden, weight, _ = draw(1, 16, 200)
    target = torch.tensor([156], dtype=torch.uint8, device=DEVICE)
    assert check(hidden, weight, target, backend=backend)[0] > 0


@each("ignore_index", 0, 7, -1, 2**40)
def test_another_ignore_index(backend, ignore_index):
    hidden, weight, target = draw(40, 16, 9)
    target[target == -100] = ignore_index
    check(hidden, weight, target, backend=backend, ignore_index=ignore_index)


@each("host_sync", True, False)
@each("dtype", BF16, FP16)
@each("reduction", "mean", "none")
@cannot_take("in_forward", reduction=["none"])
def test_ignored_tokens_may_hold_nan(backend, schedule, reduction, dtype, host_sync):
    hidden, weight, target = draw(300, 64, 600, dtype, ignored=0.6)
    ignored = target == -100
    hidden = leaf(hidden.masked_fill(ignored[:, None], torch.nan))
    grad_output = torch.where(ignored, torch.nan, 3.0) if reduction == "none" else 100.0
    options = {"backend": backend, "reduction": reduction, "host_sync": host_sync}
    _, grad_hidden, _ = check(hidden, weight, target, grad_output, **options)
    assert not grad_hidden[ignored].any()


@pytest.fixture
def gemm_sizes(monkeypatch):
    """Count the multiply-adds in dgrad and in wgrad."""
    counts = {"dx": 0, "dw": 0}

    def count(owner, name, gemm, first=0):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[gemm] += args[first].numel() * args[first + 1].shape[1]
            original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count(cublas, "dgrad", "dx")
    if HOPPER:
        from vp_xent.kernels.gluon import dgrad

        monkeypatch.setattr(dgrad, "_warmed_up", mock.MagicMock(__contains__=lambda *_: True))
        count(dgrad, "with_gluon", "dx")
    for kind in accumulators.WgradAccumulator.__subclasses__():
        count(kind, "add", "dw", first=2)
    return counts


@each("requires_grad", (True, True), (True, False), (False, True), (False, False))
@each("reduction", "mean", "none")
@cannot_take("saved", "in_forward", requires_grad=[(False, False)])
@cannot_take("in_forward", reduction=["none"], requires_grad=[(True, True), (False, True)])
def test_gemms_cover_only_valid_tokens_and_inputs_that_require_grad(
    backend, schedule, reduction, requires_grad, gemm_sizes
):
    hidden, weight, target = draw(300, 64, 600, BF16, ignored=0.5)
    grad_output = torch.randn(300) if reduction == "none" else None
    inputs = leaf(hidden, requires_grad[0]), leaf(weight, requires_grad[1]), target
    check(*inputs, grad_output, backend=backend, reduction=reduction)
    terms = int((target != -100).sum()) * 64 * 600
    assert gemm_sizes == {"dx": terms * requires_grad[0], "dw": terms * requires_grad[1]}


@each("mode", torch.no_grad, torch.inference_mode)
@cannot_take("saved", "in_forward")
def test_no_gradients_means_one_gemm(backend, schedule, mode, gemm_sizes):
    inputs = draw(150, 64, 600, BF16)
    with mode():
        loss = vp_xent.linear_cross_entropy(*inputs, backend=backend)
    assert error(loss, exact(*inputs)[0]) < 2e-5
    assert not loss.requires_grad
    assert gemm_sizes == {"dx": 0, "dw": 0}


@each("dtypes", (BF16, FP32, BF16), (FP32, FP32, FP16), (FP32, BF16, BF16), (FP16, FP32, BF16))
def test_autocast_casts_as_linear_does(backend, schedule, dtypes):
    hidden, weight, target = draw(150, 64, 600)
    hidden, weight, cast = leaf(hidden.to(dtypes[0])), leaf(weight.to(dtypes[1])), dtypes[2]
    with torch.autocast(DEVICE, cast):
        got = fused(hidden, weight, target, 100.0, backend=backend)
    assert_matches(got, exact(hidden.to(cast), weight.to(cast), target, 100.0), cast)
    assert (got[1].dtype, got[2].dtype) == dtypes[:2]


def test_autocast_leaves_float64_alone():
    with torch.autocast(DEVICE, BF16):
        check(*draw(20, 16, 50, FP64))


def test_same_bits_twice_and_inputs_untouched(backend, schedule):
    inputs = draw(150, 64, 600, BF16, spread=20)
    before = [tensor.clone() for tensor in inputs]
    assert_same_bits(fused(*inputs, backend=backend), fused(*inputs, backend=backend))
    assert_same_bits(inputs, before)
