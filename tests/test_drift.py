"""Test that the sketch and the stamp raise no false alarms, and that the backends agree on them."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import BF16, DEVICE, FP16, FP32, draw, each, error
from vp_xent.kernels import drift
from vp_xent.kernels.api import IndexedRows
from vp_xent.kernels.selection import load_backend


def sketch(hidden, weight=None, backend="torch", num_valid=None):
    rows, out = torch.arange(len(hidden), device=DEVICE), torch.zeros(drift.SKETCH_SIZE).to(DEVICE)
    count = rows.new_tensor([len(hidden) if num_valid is None else num_valid])
    load_backend(backend, 0).write_sketch(IndexedRows(hidden.detach(), rows), count, weight, out)
    return out


def distance(first, second):
    return drift.hidden_drift(torch.stack([sketch(first), sketch(second)]))[1].item()


@pytest.mark.parametrize(
    ("tokens", "width", "dtype"), [(1, 3, FP32), (300, 1100, BF16), (7, 64, FP16)]
)
def test_the_backends_sketch_alike(tokens, width, dtype):
    pytest.importorskip("triton")
    hidden, weight, _ = draw(tokens, width, 21, dtype)
    for num_valid in 0, (tokens + 1) // 2:
        inputs = hidden.detach().clone(), weight.detach().T.contiguous().T
        inputs[0][num_valid:] = torch.nan
        got, want = (sketch(*inputs, backend, num_valid) for backend in ("triton", "torch"))
        assert error(got, want) < 1e-5


@each("outlier", 1, 1000)
@each("tokens", 1, 5, 500)
def test_rounding_stays_far_below_the_tolerance(tokens, outlier):
    for seed in range(20):
        hidden = draw(tokens, 256, 2, seed=seed)[0].detach()
        hidden[:, 7] *= outlier
        other = hidden * (1 + 2**-8 * torch.randn_like(hidden))  # as another kernel might give
        assert distance(hidden.to(BF16), other.to(BF16)) < drift.HIDDEN_TOLERANCE / 3


@each("tokens", 1, 5, 500)
def test_other_dropout_masks_lie_far_above_it(tokens):
    torch.manual_seed(0)
    for seed in range(20):
        hidden = draw(tokens, 256, 2, seed=seed)[0]
        assert distance(F.dropout(hidden, 0.1), F.dropout(hidden, 0.1)) > 2 * drift.HIDDEN_TOLERANCE


def test_a_few_other_tokens_zeros_and_infinities_are_no_drift():
    hidden = draw(64, 256, 2)[0].detach()
    rerouted = torch.cat([-hidden[:16], hidden[16:]])
    assert distance(hidden, rerouted) == distance(0 * hidden, 0 * hidden) == 0
    assert distance(hidden, hidden / 0) == 0


def test_only_equal_rows_that_are_not_constant_are_duplicates():
    hidden, weight, _ = draw(1, 64, 40)
    weight = weight.detach()
    shards = weight, weight, -weight, 0 * weight, 0 * weight, *[weight[:1].expand(40, 64)] * 2
    sketches = torch.stack([sketch(hidden, each) for each in shards])
    assert drift.duplicate_shards(sketches).tolist() == [True] + [False] * 5


@each("ranks", 2, 8, 64)
@pytest.mark.parametrize(
    ("last", "fault"),
    [
        ({}, drift.SOUND),
        ({"grad": 1.01}, drift.SOUND),
        ({"grad": torch.inf}, drift.SOUND),  # It shows in the gradients by itself.
        ({"grad": 0.5}, drift.OTHER_SCALE),
        ({"grad": -1}, drift.OTHER_SCALE),
        ({"roll": 1}, drift.OTHER_SCALE),  # The sums and the norms are equal.
        ({"call": 59}, drift.OUT_OF_ORDER),
        ({"weight": 0}, drift.ABORTED),
        ({"weight": torch.nan}, drift.ABORTED),
    ],
)
def test_a_stamp(backend, ranks, last, fault):
    kernels = load_backend(backend, 0)

    def stamp(call=60, grad=1, weight=1, roll=0):
        out = torch.zeros(2, drift.STAMP_SIZE, device=DEVICE)
        grad_output = 65536 * grad * torch.arange(1500, device=DEVICE).sin().roll(roll)
        kernels.write_stamp(torch.tensor(call, device=DEVICE), grad_output, out)
        return weight * out[1]

    factor, found = kernels.judge_stamp((ranks - 1) * stamp() + stamp(**last), ranks)
    assert found == fault
    assert factor == 1 if fault == drift.SOUND else factor.isnan()


def test_equal_gradients_whose_squares_are_subnormal_are_sound(backend):
    kernels, out = load_backend(backend, 0), torch.zeros(1, drift.STAMP_SIZE, device=DEVICE)
    for size in torch.logspace(-24, -17, 30, device=DEVICE):
        kernels.write_stamp(torch.tensor(5, device=DEVICE), size, out)
        assert kernels.judge_stamp(3 * out[0], 3)[1] == drift.SOUND
