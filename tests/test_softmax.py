"""Test `softmax` and `log_softmax` on one device. `ranks/test_logits.py` tests them sharded."""

import math

import pytest
import torch

from tests.harness import BF16, DEVICE, FP16, FP32, FP64, assert_same_bits, each, error, leaf
from tests.logit_cases import check_softmax, draw_logits
from tests.test_logits import VIEWS
from tests.test_memory import peak_of
from vp_xent import VocabShard, log_softmax, softmax

both = pytest.mark.parametrize("function", [softmax, log_softmax])


def step(function, logits, *arguments, **options):
    logits = leaf(logits)
    result = function(logits, *arguments, **options)
    grad_output = draw_logits(result.shape, result.dtype, seed=1)[0]
    return result.detach(), torch.autograd.grad(result, logits, grad_output)[0]


@each("log", False, True)
@pytest.mark.parametrize(
    ("shape", "dim", "padding", "dtype"),
    [
        ((5, 2100), -1, 0, FP32),
        ((2, 3, 8200), 2, 9, BF16),
        ((3, 70, 4), 1, 2, FP16),
        ((70, 5), -2, 0, BF16),
        ((9,), 0, 1100, FP32),
        ((140, 1), 1, 0, FP32),
    ],
)
def test_matches_float64(backend, log, shape, dim, padding, dtype):
    check_softmax(log, shape, dim, dtype, [shape[dim] + padding], backend)


@both
def test_gradcheck(function):
    assert torch.autograd.gradcheck(lambda x: function(x, 1), draw_logits((2, 4, 3), FP64)[0])


@both
def test_values_that_are_not_finite_do_as_in_pytorch(backend, function):
    inf, nan = math.inf, math.nan
    rows = [[0, -inf, 1], [-inf, -inf, -inf], [0, inf, 1], [0, nan, 1], [3e38, -3e37, 3e38]]
    logits = torch.tensor(rows, device=DEVICE)
    want = step(getattr(torch, function.__name__), logits.double(), -1)
    got = step(function, logits, backend=backend)
    torch.testing.assert_close(got[0], want[0].float(), equal_nan=True)
    assert torch.equal(got[1].isfinite(), want[1].isfinite())


@both
@each("view", "shifted", "classes first")
def test_any_strides(backend, function, view):
    logits = VIEWS[view](draw_logits((6, 5, 40), BF16)[0])
    got, want = (step(function, x, backend=backend) for x in (logits, logits.contiguous()))
    assert_same_bits(got, want)


def test_a_grad_output_without_strides(backend):
    logits = draw_logits((3, 4, 40))[0]
    log_softmax(logits, backend=backend).sum().backward()
    assert error(logits.grad, 1 - 40 * logits.double().softmax(-1)) < 1e-6


@both
def test_no_rows(backend, function):
    assert all(
        x.shape == (0, 7) for x in step(function, torch.zeros(0, 7, device=DEVICE), backend=backend)
    )


@both
def test_no_float32_copy(function):
    logits = draw_logits((1024, 16384), BF16)[0]
    _, peak = peak_of(lambda: torch.autograd.grad(y := function(logits), logits, y), DEVICE)
    assert 2 <= peak / logits.nbytes < 2.25  # the result and the gradient


@both
def test_compiles_whole_and_once_for_any_length(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for length, stance in (5, "default"), (7, "default"), (11, "fail_on_recompile"):
        logits = draw_logits((3, 40, length))[0]
        with torch.compiler.set_stance(stance):
            assert_same_bits(step(compiled, logits, 1), step(function, logits, 1))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"dim": 2}, ValueError, "dim must be from -2 to 1, got 2"),
        ({"dim": None}, TypeError, "dim must be an integer"),
        ({"logits": torch.zeros(4, 6).long()}, TypeError, "logits must be bfloat16"),
        ({"dim": 0, "shard": VocabShard.split(6, None)}, ValueError, "logits has 4 classes"),
    ],
)
def test_a_bad_argument_is_named(change, kind, message):
    with pytest.raises(kind, match=message):
        softmax(**{"logits": torch.zeros(4, 6)} | change)
