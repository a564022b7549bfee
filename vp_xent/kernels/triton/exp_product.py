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

from vp_xent.kernels.interface import Classes, Rows, Tiles, Tokens, drop_type, headroom
from vp_xent.kernels.triton.algebra import activate, final, sloped
from vp_xent.kernels.triton.common import (
    FLOOR,
    INF,
    INTERPRETED,
    LOG2E,
    LOWEST,
    WINDOW,
    load_or,
    narrow,
    triton_type,
)
from vp_xent.kernels.triton.launching import launch
from vp_xent.kernels.triton.tiling import Card, card_of, tiling_for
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


@triton.jit
def _rank(
    z: tl.tensor,
    real: tl.tensor,
    first_id: tl.tensor,
    logits_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    inside: tl.tensor,
    top_k: tl.tensor,
    n: tl.tensor,
) -> None:
    """Write the tile's list of `Leaders`, by taking each row's best `top_k` times over."""
    columns = tl.arange(0, z.shape[1])[None, :]
    z = tl.where(real, tl.where(z == z, tl.maximum(z, LOWEST), INF), -INF)
    for _ in range(top_k):
        best = tl.max(z, 1)
        column = tl.min(tl.where(z == best[:, None], columns, z.shape[1]), 1)
        tl.store(logits_ptr, best, inside)
        tl.store(ids_ptr, first_id + column, inside)
        z = tl.where(columns == column[:, None], -INF, z)
        logits_ptr, ids_ptr = logits_ptr + n, ids_ptr + n


@triton.jit(do_not_specialize=["first_slot", "start", "n", "V"])
def _exp_product(
    x: tl.tensor,
    w: tl.tensor,
    e: tl.tensor,
    bias_ptr: tl.tensor,
    class_weight_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    count_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    squash: tl.tensor,
    top_k: tl.tensor,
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
    KIND: tl.constexpr,
    STORED: tl.constexpr,
    HEADROOM: tl.constexpr,
    PRECISION: tl.constexpr,
    TMA: tl.constexpr,
    FLATTEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    # To exponentiate:
    reference_ptr: tl.tensor = None,
    offsets_ptr: tl.tensor = None,
    sums_ptr: tl.tensor = None,
    moments_ptr: tl.tensor = None,
    top_logits_ptr: tl.tensor = None,
    top_ids_ptr: tl.tensor = None,
    # To recompute:
    scales_ptr: tl.tensor = None,
    mix_ptr: tl.tensor = None,
) -> None:
    live = tl.minimum(tl.maximum(tl.load(count_ptr) - first_slot, 0), n).to(tl.int32)
    row_tiles, column_tiles = tl.cdiv(live, ROWS), tl.cdiv(V, COLUMNS)
    programs = tl.num_programs(0)
    # The epilogue counts tiles for itself. Sharing the loop's index would tie it to the loads.
    finished = tl.program_id(0) - programs
    for index in tl.range(tl.program_id(0), row_tiles * column_tiles, programs, flatten=FLATTEN):
        i, j = _tile_at(index, row_tiles, column_tiles)
        u = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(tl.cdiv(H, DEPTH)):
            a = _load(x, x_down, 1, n, H, i * ROWS, k * DEPTH, ROWS, DEPTH, TMA)
            b = _load(w, w_down, w_across, V, H, j * COLUMNS, k * DEPTH, COLUMNS, DEPTH, TMA)
            if PRECISION == "tf32":
                a, b = _nearest_tf32(a), _nearest_tf32(b)
            u = tl.dot(a, b.T, u, input_precision=PRECISION)

        finished += programs
        i, j = _tile_at(finished, row_tiles, column_tiles)
        slots, columns, first = i * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS), j * COLUMNS
        inside, real = slots < n, columns < V - first
        if bias_ptr is not None:
            u += tl.load(bias_ptr + first + columns, real, 0.0)[None, :]
        gain = load_or(gain_ptr, slots, inside, 1.0)[:, None]
        class_weight = load_or(class_weight_ptr, first + columns, real, 1.0)[None, :]
        z, columns, real = activate(u, gain, squash), columns[None, :], real[None, :]

        if scales_ptr is None:
            label = (tl.load(labels_ptr + slots, inside, -1) - start).to(tl.int32) - first
            other = columns != label[:, None]
            if KIND == "weighted":
                moment = tl.sum(tl.where(real, z * class_weight, 0.0), 1)
            if top_ids_ptr is not None:  # set aside: registers cannot hold the tile twice
                picked = tl.sum(tl.where(other, 0.0, z), 1)[:, None]
            z = tl.where(other & real, z, -INF)
            top, reference = tl.max(z, 1), load_or(reference_ptr, slots, inside, LOWEST)
            offset = tl.where(top - reference > WINDOW, top, reference)
            drop = z - offset[:, None]
            powers = tl.exp2(drop * LOG2E + HEADROOM)
            if KIND == "":
                values = narrow(sloped(powers, z, gain, squash), STORED)
            else:
                values = narrow(drop, STORED)
            total = tl.sum(powers, 1) * 0.5**HEADROOM
            if KIND == "entropy":
                moment = tl.sum(powers * tl.maximum(drop, FLOOR), 1) * 0.5**HEADROOM
        else:
            rows = slots.to(tl.int64)[:, None]
            values = final(z, class_weight, scales_ptr, mix_ptr, rows, rows < n, KIND)
            values = narrow(sloped(values, z, gain, squash), STORED)

        if e is not None:
            if TMA:
                e.store([i * ROWS, first], values)
            else:  # stores run on into the rows' padding, which lets them be vectors
                address = e + slots.to(tl.int64)[:, None] * e_down + first + columns
                within = inside[:, None] & (first + columns < e_width)
                tl.store(address, values, within)
        if scales_ptr is None:
            at = j.to(tl.int64) * n + slots
            tl.store(offsets_ptr + at, offset, inside)
            tl.store(sums_ptr + at, total, inside)
            if moments_ptr is not None:
                tl.store(moments_ptr + at, moment, inside)
        if top_ids_ptr is not None:
            at = j.to(tl.int64) * top_k * n + slots
            z = tl.where(other, z, picked)
            _rank(z, real, start + first, top_logits_ptr + at, top_ids_ptr + at, inside, top_k, n)


def exponentiate(
    x: Tensor,
    classes: Classes,
    tokens: Tokens,
    reference: Tensor | None = None,
    e: Tensor | None = None,
) -> Tiles:
    count = ceil_div(classes.weight.shape[0], tiling_for(x.device, x.dtype).columns)
    tiles = Tiles.allocate(x, count, classes.form)
    top_logits, top_ids = tiles.leaders or (None, None)
    _start(
        x,
        classes,
        tokens,
        e.view(drop_type(e.dtype)) if e is not None and classes.form.moment else e,
        reference_ptr=reference,
        offsets_ptr=tiles.offsets,
        sums_ptr=tiles.sums,
        moments_ptr=tiles.moments,
        top_logits_ptr=top_logits,
        top_ids_ptr=top_ids,
        FLATTEN=classes.form.top_k <= 1,  # else the epilogue has a loop of its own
    )
    return tiles


def recompute(x: Tensor, classes: Classes, tokens: Tokens, rows: Rows, e: Tensor) -> None:
    # Fused into `u * gain - offset`, a huge logit would not round as the offset did, and overflow.
    options = {"FLATTEN": True, "enable_fp_fusion": False}
    _start(x, classes, tokens, e, scales_ptr=rows.scales, mix_ptr=rows.mix, **options)


def _start(x: Tensor, classes: Classes, tokens: Tokens, e: Tensor | None, **task: object) -> None:
    weight, form = classes.weight, classes.form
    (width, depth), n = weight.shape, tokens.size
    card, tiling = card_of(x.device), tiling_for(x.device, x.dtype)
    tma = card.has_tma and _suits_tma(weight)  # x and e are laid out to suit

    def tiled(matrix: Tensor | None, *shape: int) -> object:
        if tma and matrix is not None:
            return TensorDescriptor.from_tensor(matrix, list(shape))
        return matrix

    tiles = ceil_div(n, tiling.rows) * ceil_div(width, tiling.columns)
    launch(
        _exp_product,
        min(tiles, card.multiprocessors),
        tiled(x, tiling.rows, tiling.depth),
        tiled(weight, tiling.columns, tiling.depth),
        tiled(e, tiling.rows, tiling.columns),
        classes.bias,
        classes.class_weight,
        tokens.labels,
        tokens.scored,
        tokens.gain,
        form.squash,
        form.top_k,
        x.stride(0),
        *weight.stride(),
        0 if e is None else e.stride(0),
        pitch(width),
        tokens.first,
        classes.start,
        n,
        width,
        depth,
        KIND=form.moment,
        STORED=triton_type((x if e is None else e).dtype),
        HEADROOM=headroom(x.dtype),
        PRECISION=_precision(x.dtype, card),
        TMA=tma,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **task,
    )


def _precision(dtype: torch.dtype, card: Card) -> str:
    """How to multiply. Six products of bfloat16 parts keep all of float32's bits.

    On tensor cores they are six times as fast as Triton's own float32 product. Three of TF32 parts
    come as close to float64.
    """
    if dtype != torch.float32 or INTERPRETED:
        return "ieee"
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return "tf32x3" if card.has_tensor_memory else "bf16x6"  # that memory cannot hold six sums


def _suits_tma(matrix: Tensor) -> bool:
    """TMA wants contiguous rows that each start on a multiple of 16 bytes."""
    down, across = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and down * matrix.itemsize % 16 == 0
    return aligned and across == 1 and down >= matrix.shape[1]
