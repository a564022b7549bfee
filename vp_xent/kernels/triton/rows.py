"""Rows on their way into and out of the products: moved, scaled and cast in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.api import RowGather, Tokens
from vp_xent.kernels.triton.common import as_operand, narrow, per_program
from vp_xent.kernels.triton.launcher import launch
from vp_xent.sizes import SCALE_BLOCK, ceil_div

_ROWS, _COLUMNS = tl.constexpr(per_program(16)), tl.constexpr(SCALE_BLOCK)


@triton.jit
def _own_block(H: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, [_ROWS, 1], and columns, [1, _COLUMNS]. Neighbours share rows."""
    across = tl.cdiv(H, _COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    columns = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)
    return rows[:, None], columns[None, :]


def _programs(matrix: Tensor) -> int:
    return ceil_div(matrix.shape[0], _ROWS.value) * ceil_div(matrix.shape[1], _COLUMNS.value)


@triton.jit
def gather_block(
    slots: tl.tensor, h: tl.tensor, job: tl.tuple, strides: tl.tuple, n: tl.tensor, H: tl.tensor
) -> None:
    """Of a `RowGather`, the rows `slots` and the columns `h`."""
    scored = tl.load(job.labels + slots, slots < n, -1) >= 0
    rows = tl.load(job.rows + slots, scored, 0)
    address = job.table + rows * strides[0] + h.to(tl.int64) * strides[1]
    values = as_operand(tl.load(address, scored & (h < H), 0.0), job.out.dtype.element_ty)
    if job.factor is not None:
        values *= tl.load(job.factor + slots, scored, 0.0)
    values = narrow(values, job.out.dtype.element_ty)
    tl.store(job.out + slots * strides[2] + h, values, (slots < n) & (h < H))


def strides_of(job: RowGather) -> tuple[int, ...]:
    return *job.table.stride(), job.out.stride(0)


@triton.jit(do_not_specialize=["n"])
def _gather(job: RowGather, strides: tl.tuple, n: tl.tensor, H: tl.tensor) -> None:
    gather_block(*_own_block(H), job, strides, n, H)


def gather(job: RowGather) -> None:
    launch(_gather, _programs(job.out), job, strides_of(job), *job.out.shape)


@triton.jit(do_not_specialize=["factor_step", "n"])
def _scale(
    source_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    factor_step: tl.tensor,
    n: tl.tensor,
    H: tl.tensor,
    BY_RUN: tl.constexpr,
) -> None:
    slots, h = _own_block(H)
    scored, rows = slots < n, slots
    if positions_ptr is not None:
        scored = tl.load(labels_ptr + slots, slots < n, -1) >= 0
        rows = tl.load(positions_ptr + slots, slots < n, 0)
    values = tl.load(source_ptr + slots * H + h, scored & (h < H), 0.0).to(tl.float32)
    if factor_ptr is not None:
        if BY_RUN:
            factor_ptr += tl.program_id(0) % tl.cdiv(H, _COLUMNS)
        values *= tl.load(factor_ptr + slots * factor_step, scored, 0.0)
    values = narrow(values, out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * H + h, values, (slots < n) & (h < H))


def scale(source: Tensor, factor: Tensor | None, out: Tensor, tokens: Tokens | None = None) -> None:
    positions, labels = (None, None) if tokens is None else (tokens.positions, tokens.labels)
    step, by_run = (0, False) if factor is None else (factor.stride(0), factor.dim() == 2)
    tensors = source, factor, out, positions, labels
    launch(_scale, _programs(source), *tensors, step, *source.shape, BY_RUN=by_run)
