"""The first product, fused with the exponential: logits exist only in float32 registers.

The kernel is persistent. One program on each multiprocessor walks the tiles, and its loads run
ahead into the next tile while it finishes the last. It reads the number of scored tokens from
device memory, so it can be queued before the host knows that number.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vp_xent.kernels.interface import Tiles, Tokens, headroom
from vp_xent.kernels.triton.common import (
    INF,
    INTERPRETED,
    LIFT,
    LOG2E,
    OFFSET,
    SCALE,
    WINDOW,
    load_reference,
    narrow,
)
from vp_xent.kernels.triton.tiling import card_of, tiling_for
from vp_xent.sizes import ceil_div, pitch

_BAND = tl.constexpr(16)  # row tiles walked side by side, whose part of x then stays in L2


@triton.jit
def _tile_at(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    per_band = _BAND * column_tiles
    first = index // per_band * _BAND
    height = tl.minimum(row_tiles - first, _BAND)
    return first + index % per_band % height, index % per_band // height


@triton.jit
def _load(
    matrix: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A tile of an operand, with zeros beyond its edges."""
    if TMA:
        tile = matrix.load([row, column])
    else:
        rows = (row + tl.arange(0, ROWS))[:, None]
        columns = (column + tl.arange(0, COLUMNS))[None, :]
        address = matrix + rows.to(tl.int64) * down + columns.to(tl.int64) * across
        tile = tl.load(address, (rows < height) & (columns < width), 0.0)
    if INTERPRETED:  # it has no bfloat16 arithmetic
        tile = tile.to(tl.float32)
    return tile


@triton.jit
def _nearest_tf32(tile: tl.tensor) -> tl.tensor:
    """Tensor cores truncate float32, which would shrink every logit but the label's."""
    rounded = (tile.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(tile) < 3e38, rounded, tile)


@triton.jit(do_not_specialize=["first_slot", "start", "n", "V"])
def _exp_product(
    x: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    labels_ptr: tl.tensor,
    count_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_down: tl.tensor,
    w_down: tl.tensor,
    w_across: tl.tensor,
    e_down: tl.tensor,
    e_width: tl.tensor,
    first_slot: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    H: tl.tensor,
    DTYPE: tl.constexpr,
    HEADROOM: tl.constexpr,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    live = tl.minimum(tl.maximum(tl.load(count_ptr) - first_slot, 0), n).to(tl.int32)
    row_tiles, column_tiles = tl.cdiv(live, ROWS), tl.cdiv(V, COLUMNS)
    programs = tl.num_programs(0)
    # The epilogue counts tiles for itself. Sharing the loop's index would tie it to the loads.
    finished = tl.program_id(0) - programs
    for index in tl.range(tl.program_id(0), row_tiles * column_tiles, programs, flatten=True):
        i, j = _tile_at(index, row_tiles, column_tiles)
        z = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(H, DEPTH)):
            a = _load(x, x_down, 1, n, H, i * ROWS, k * DEPTH, ROWS, DEPTH, TMA)
            b = _load(w, w_down, w_across, V, H, j * COLUMNS, k * DEPTH, COLUMNS, DEPTH, TMA)
            if PRECISION == "tf32":
                a, b = _nearest_tf32(a), _nearest_tf32(b)
            z = tl.dot(a, b.T, z, input_precision=PRECISION)

        finished += programs
        i, j = _tile_at(finished, row_tiles, column_tiles)
        slots, columns = i * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
        inside = slots < n
        if scales_ptr is None:
            label = (tl.load(labels_ptr + slots, inside, -1) - start).to(tl.int32) - j * COLUMNS
            z = tl.where((columns != label[:, None]) & (columns < V - j * COLUMNS), z, -INF)
            top, reference = tl.max(z, 1), load_reference(reference_ptr, slots, inside)
            offset = tl.where(top - reference > WINDOW, top, reference)
            values = tl.exp2((z - offset[:, None]) * LOG2E + HEADROOM)
            at = j.to(tl.int64) * n + slots
            tl.store(offsets_ptr + at, offset, inside)
            tl.store(sums_ptr + at, tl.sum(values, 1) * 0.5**HEADROOM, inside)
        else:
            scale_ptr = scales_ptr + slots.to(tl.int64) * SCALE
            offset = tl.load(scale_ptr + OFFSET, inside, 0.0)
            lift = tl.load(scale_ptr + LIFT, inside, 0.0)
            values = tl.exp2((z - offset[:, None]) * LOG2E + lift[:, None])

        if e is not None:
            if TMA:
                e.store([i * ROWS, j * COLUMNS], narrow(values, DTYPE))
            else:  # stores run on into the rows' padding, which lets them be vectors
                address = e + slots.to(tl.int64)[:, None] * e_down + j * COLUMNS + columns
                within = inside[:, None] & (j * COLUMNS + columns < e_width)
                tl.store(address, narrow(values, DTYPE), within)


def exponentiate(
    x: Tensor,
    weight: Tensor,
    tokens: Tokens,
    start: int,
    reference: Tensor | None = None,
    e: Tensor | None = None,
) -> Tiles:
    shape = ceil_div(len(weight), tiling_for(x.device, x.dtype).columns), len(x)
    tiles = Tiles(x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.float32))
    _launch(x, weight, e, tokens, start, (reference, *tiles, None))
    return tiles


def recompute(x: Tensor, weight: Tensor, tokens: Tokens, scales: Tensor, e: Tensor) -> None:
    _launch(x, weight, e, tokens, 0, (None, None, None, scales))


def _launch(
    x: Tensor,
    weight: Tensor,
    e: Tensor | None,
    tokens: Tokens,
    start: int,
    per_token: tuple[Tensor | None, ...],
) -> None:
    card, tiling = card_of(x.device), tiling_for(x.device, x.dtype)
    tma = card.has_tma and _suits_tma(weight)  # x and e are laid out to suit

    def tiled(matrix: Tensor | None, *shape: int) -> object:
        if tma and matrix is not None:
            return TensorDescriptor.from_tensor(matrix, list(shape))
        return matrix

    tiles = ceil_div(len(x), tiling.rows) * ceil_div(len(weight), tiling.columns)
    _exp_product[(min(tiles, card.multiprocessors),)](
        tiled(x, tiling.rows, tiling.depth),
        tiled(weight, tiling.columns, tiling.depth),
        tiled(e, tiling.rows, tiling.columns),
        tokens.labels,
        tokens.scored,
        *per_token,
        x.stride(0),
        *weight.stride(),
        0 if e is None else e.stride(0),
        pitch(len(weight)),
        tokens.first,
        start,
        len(x),
        *weight.shape,
        DTYPE=getattr(tl, str(x.dtype).removeprefix("torch.")),
        HEADROOM=headroom(x.dtype),
        PRECISION=_precision(x.dtype),
        TMA=tma,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


def _precision(dtype: torch.dtype) -> str:
    """How to multiply. Six products of bfloat16 parts keep all of float32's bits.

    On tensor cores they are six times as fast as Triton's own float32 product.
    """
    if dtype != torch.float32 or INTERPRETED:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "bf16x6"


def _suits_tma(matrix: Tensor) -> bool:
    """TMA wants contiguous rows that each start on a multiple of 16 bytes."""
    down, across = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and down * matrix.itemsize % 16 == 0
    return aligned and across == 1 and down >= matrix.shape[1]
