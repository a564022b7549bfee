"""Rows on their way into and out of the products: moved, scaled and cast in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.interface import Tokens
from vp_xent.kernels.triton.common import as_operand, narrow, per_program
from vp_xent.kernels.triton.launching import launch
from vp_xent.sizes import ceil_div

_ROWS, _COLUMNS = tl.constexpr(per_program(16)), tl.constexpr(256)


@triton.jit
def _own_block(H: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, [_ROWS, 1], and columns, [1, _COLUMNS]. Neighbours share rows."""
    across = tl.cdiv(H, _COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    columns = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)
    return rows[:, None], columns[None, :]


def _programs(matrix: Tensor) -> int:
    return ceil_div(matrix.shape[0], _ROWS.value) * ceil_div(matrix.shape[1], _COLUMNS.value)


@triton.jit(do_not_specialize=["n"])
def _gather(
    table_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    table_down: tl.tensor,
    table_across: tl.tensor,
    out_down: tl.tensor,
    n: tl.tensor,
    H: tl.tensor,
) -> None:
    slots, h = _own_block(H)
    scored = tl.load(labels_ptr + slots, slots < n, -1) >= 0
    rows = tl.load(rows_ptr + slots, scored, 0)
    address = table_ptr + rows * table_down + h.to(tl.int64) * table_across
    values = as_operand(tl.load(address, scored & (h < H), 0.0), out_ptr.dtype.element_ty)
    if factor_ptr is not None:
        values *= tl.load(factor_ptr + slots, scored, 0.0)
    values = narrow(values, out_ptr.dtype.element_ty)
    tl.store(out_ptr + slots * out_down + h, values, (slots < n) & (h < H))


def gather(table: Tensor, rows: Tensor, labels: Tensor, out: Tensor, factor: Tensor | None) -> None:
    launch(
        _gather,
        _programs(out),
        table,
        rows,
        labels,
        out,
        factor,
        *table.stride(),
        out.stride(0),
        *out.shape,
    )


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
) -> None:
    slots, h = _own_block(H)
    scored, rows = slots < n, slots
    if positions_ptr is not None:
        scored = tl.load(labels_ptr + slots, slots < n, -1) >= 0
        rows = tl.load(positions_ptr + slots, slots < n, 0)
    values = tl.load(source_ptr + slots * H + h, scored & (h < H), 0.0).to(tl.float32)
    if factor_ptr is not None:
        values *= tl.load(factor_ptr + slots * factor_step, scored, 0.0)
    values = narrow(values, out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * H + h, values, (slots < n) & (h < H))


def scale(source: Tensor, factor: Tensor | None, out: Tensor, tokens: Tokens | None = None) -> None:
    positions, labels = (None, None) if tokens is None else (tokens.positions, tokens.labels)
    step = 0 if factor is None else factor.stride(0)
    launch(_scale, _programs(source), source, factor, out, positions, labels, step, *source.shape)
