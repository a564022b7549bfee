"""One launch each for the sketch, the stamp and its verdict. `kernels.drift` defines them."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels import drift
from vp_xent.kernels.api import IndexedRows
from vp_xent.kernels.triton.common import mix
from vp_xent.kernels.triton.launcher import launch

_TOKENS, _ROWS = tl.constexpr(drift.SAMPLED_TOKENS), tl.constexpr(drift.SAMPLED_ROWS)
_GRAD_TOLERANCE = tl.constexpr(drift.GRAD_TOLERANCE)
_SOUND, _ABORTED = tl.constexpr(drift.SOUND), tl.constexpr(drift.ABORTED)
_OUT_OF_ORDER, _OTHER_SCALE = tl.constexpr(drift.OUT_OF_ORDER), tl.constexpr(drift.OTHER_SCALE)
_TINY_VARIANCE, _CALL_NUMBERS = tl.constexpr(drift.TINY_VARIANCE), tl.constexpr(drift.CALL_NUMBERS)
_BLOCK = tl.constexpr(1024)


@triton.jit
def _project(
    row_ptrs: tl.tensor, stride: tl.tensor, seeds: tl.tensor, H: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sum of each of `_ROWS` rows with pseudo-random signs, and the row's 2-norm."""
    signed, squares = tl.zeros((_ROWS,), tl.float32), tl.zeros((_ROWS,), tl.float32)
    for first in range(0, H, _BLOCK):
        h = (first + tl.arange(0, _BLOCK)).to(tl.int64)[None, :]
        x = tl.load(row_ptrs[:, None] + h * stride, h < H, 0.0).to(tl.float32)
        signed += tl.sum(tl.where(mix(h, seeds[:, None]) < 0, -x, x), 1)
        squares += tl.sum(x * x, 1)
    return signed, tl.sqrt(squares)


@triton.jit(do_not_specialize=["V"])
def _sketch_kernel(
    hidden_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    count_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_hm: tl.tensor,
    stride_hk: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
) -> None:
    """Project `_ROWS` sampled tokens in each program, and the weight's sampled rows in the last."""
    lanes = tl.arange(0, _ROWS).to(tl.int64)
    samples = tl.program_id(0) * _ROWS + lanes
    if tl.program_id(0) < _TOKENS // _ROWS:
        if hidden_ptr is not None:
            count = tl.load(count_ptr)
            rows = tl.load(rows_ptr + samples * count // _TOKENS)
            signed, norm = _project(hidden_ptr + rows * stride_hm, stride_hk, samples, H)
            tl.store(out_ptr + samples, tl.where(count > 0, signed, 0.0))
            tl.store(out_ptr + _TOKENS + samples, tl.where(count > 0, norm, 0.0))
    elif w_ptr is not None:
        signed, norm = _project(w_ptr + lanes * V // _ROWS * stride_wn, stride_wk, 0 * lanes, H)
        tl.store(out_ptr + 2 * _TOKENS + lanes, signed)


def write_sketch(
    hidden: IndexedRows | None, count: Tensor, weight: Tensor | None, out: Tensor
) -> None:
    matrix, rows = hidden or (None, None)
    last = weight if matrix is None else matrix
    assert last is not None
    launch(
        _sketch_kernel,
        _TOKENS.value // _ROWS.value + 1,
        *(matrix, rows, count, weight, out),
        *((0, 0) if matrix is None else matrix.stride()),
        *((0, 0, 0) if weight is None else (*weight.stride(), weight.shape[0])),
        last.shape[1],
    )


@triton.jit(
    do_not_specialize=["stride_out", "n"],
    do_not_specialize_on_alignment=["call_number_ptr", "grad_ptr", "out_ptr"],
)
def _stamp_kernel(
    call_number_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_out: tl.tensor,
    n: tl.tensor,
) -> None:
    """Write one copy of the stamp in each program, for the `n` values of `grad_output`."""
    sums, squares = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    if grad_ptr is not None:
        for first in range(0, n, _BLOCK):
            at = first + tl.arange(0, _BLOCK)
            grad = tl.load(grad_ptr + at, at < n, 0.0)
            weights = (mix(at.to(tl.int64), at + 1) >> 40).to(tl.float32) * 2**-22.25
            sums, squares = sums + grad * weights, squares + grad * grad
    field, number = tl.arange(0, 8), (tl.load(call_number_ptr) % _CALL_NUMBERS).to(tl.float32)
    norm = tl.sqrt(tl.sum(squares))
    x = tl.where(field % 3 == 1, number, tl.where(field % 3 == 2, tl.sum(sums), norm))
    stamp = tl.where(field == 0, 1.0, tl.where(field < 4, x, x * x))
    tl.store(out_ptr + tl.program_id(0).to(tl.int64) * stride_out + field, stamp)


def write_stamp(call_number: Tensor, grad_output: Tensor | None, out: Tensor) -> None:
    n = 0 if grad_output is None else grad_output.numel()
    launch(_stamp_kernel, out.shape[0], call_number, grad_output, out, out.stride(0), n)


@triton.jit
def _variance(summed_ptr: tl.tensor, field: tl.constexpr, ranks: tl.tensor) -> tl.tensor:
    """Return the sum over the ranks of the squared deviations of a stamp's `field`."""
    total = tl.load(summed_ptr + field).to(tl.float64)
    return tl.load(summed_ptr + field + 3).to(tl.float64) - total * total / ranks.to(tl.float64)


@triton.jit(do_not_specialize=["ranks"], do_not_specialize_on_alignment=["summed_ptr"])
def _judge_kernel(summed_ptr: tl.tensor, out_ptr: tl.tensor, ranks: tl.tensor) -> None:
    """Write the factor for the summed gradient, 1 or NaN, and the fault that was found."""
    allowed = _GRAD_TOLERANCE * _GRAD_TOLERANCE * tl.load(summed_ptr + 6) + _TINY_VARIANCE
    differs = (_variance(summed_ptr, 2, ranks) > allowed) | (
        _variance(summed_ptr, 3, ranks) > allowed
    )
    fault = tl.where(differs, _OTHER_SCALE, _SOUND)
    fault = tl.where(_variance(summed_ptr, 1, ranks) == 0, fault, _OUT_OF_ORDER)
    fault = tl.where(tl.load(summed_ptr) == ranks, fault, _ABORTED)
    tl.store(out_ptr, tl.where(fault == _SOUND, 1.0, float("nan")))
    tl.store(out_ptr + 1, fault.to(tl.float32))


def judge_stamp(summed: Tensor, ranks: int) -> Tensor:
    out = summed.new_empty(2)
    launch(_judge_kernel, 1, summed, out, ranks, num_warps=1)
    return out
