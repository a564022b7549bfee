"""Test `clip_grad_norm_` on one device. `ranks/test_clipping.py` tests it sharded."""

import math

import pytest
import torch

from tests.harness import BF16, DEVICE, FP16, FP32, FP64, each
from vp_xent import clip_grad_norm_


def holding(*gradient, dtype=FP32):
    parameter = torch.zeros(len(gradient), dtype=dtype, device=DEVICE, requires_grad=True)
    parameter.grad = torch.tensor(gradient, dtype=dtype, device=DEVICE)
    return parameter


@pytest.mark.parametrize(("max_norm", "factor"), [(6.5, 0.5), (14, 1), (math.inf, 1), (0, 0)])
def test_a_tied_parameter_counts_once_and_one_without_a_gradient_not_at_all(max_norm, factor):
    tied, other, frozen = holding(3, 4), holding(12), torch.ones(2, device=DEVICE)
    assert clip_grad_norm_(iter([tied, frozen, other, tied]), max_norm, sharded=iter([tied])) == 13
    gradients = tied.grad.tolist() + other.grad.tolist()
    assert gradients == pytest.approx([3 * factor, 4 * factor, 12 * factor])
    assert frozen.grad is None


@each("dtype", BF16, FP16, FP64)
def test_the_norm_is_not_rounded_to_16_bits_and_does_not_overflow(dtype):
    parameter = holding(49152, 49152, dtype=dtype)
    norm = clip_grad_norm_(parameter, 49152)
    assert norm.dtype == (FP64 if dtype == FP64 else FP32)
    assert norm.item() == pytest.approx(49152 * 2**0.5, rel=1e-6)
    assert parameter.grad.tolist() == pytest.approx([49152 / 2**0.5] * 2, rel=4e-3)


def test_nothing_to_clip():
    assert clip_grad_norm_([], 1) == clip_grad_norm_([torch.ones(2)], 1) == 0


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"max_norm": -1}, ValueError, "max_norm must be a number from 0"),
        ({"max_norm": math.nan}, ValueError, "max_norm must be a number from 0"),
        ({"sharded": [torch.ones(7)]}, ValueError, r"sharded holds a \[7\] tensor that parameters"),
        ({"sharded": ["head.weight"]}, TypeError, "sharded must be a tensor or tensors, got str"),
        ({"sharded": torch.nn.Linear(1, 1)}, TypeError, "got Linear"),
        ({"group": "world"}, TypeError, "group must be a ProcessGroup"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(change, kind, message):
    parameter = holding(3, 4)
    with pytest.raises(kind, match=message):
        clip_grad_norm_([parameter], **{"max_norm": 1} | change)
    assert parameter.grad.tolist() == [3, 4]


def test_an_iterator_that_is_used_up_gets_a_warning():
    with pytest.warns(UserWarning, match="used-up iterator"):
        assert clip_grad_norm_(iter([]), 1) == 0


def test_the_norm_of_millions_of_unequal_terms():
    parameter = torch.zeros(5000, 1000, device=DEVICE)
    parameter.grad = torch.full_like(parameter, 1e-3)
    parameter.grad[:10] = 1
    norm = clip_grad_norm_(parameter, torch.inf)
    assert norm.item() == pytest.approx((1e4 + 4.99) ** 0.5, rel=1e-6)
