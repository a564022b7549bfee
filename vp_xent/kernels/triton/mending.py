"""The last touch to E. For nearly every row it is one store, at the label's column."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.interface import Tiles, headroom
from vp_xent.kernels.triton.common import (
    ENTRY,
    LIFT,
    LOG2E,
    OFFSET,
    SCALE,
    load_reference,
    narrow,
    own_slots,
    per_program,
)
from vp_xent.kernels.triton.tiling import tiling_for
from vp_xent.sizes import ceil_div, pitch


@triton.jit(do_not_specialize=["offsets_down", "start", "n", "V"])
def _mend(
    e_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    e_down: tl.tensor,
    e_width: tl.tensor,
    offsets_down: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    HEADROOM: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    slots = own_slots(SLOTS)
    inside = slots < n
    label = tl.load(labels_ptr + slots, inside, -1)
    row_ptr, scale_ptr = e_ptr + slots * e_down, scales_ptr + slots * SCALE
    dirty = inside & (label < 0)
    if offsets_ptr is not None:
        offset, lift = tl.load(scale_ptr + OFFSET, inside), tl.load(scale_ptr + LIFT, inside)
        stays = (offset == load_reference(reference_ptr, slots, inside)) & (lift == HEADROOM)
        moved = (label >= 0) & ~stays
        dirty |= moved

    if tl.max(dirty.to(tl.int32), 0) > 0:
        for first in range(0, tl.cdiv(V, COLUMNS), TILES):
            tile = (first + tl.arange(0, TILES))[None, :]
            columns = tile[:, :, None] * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
            address, within = row_ptr[:, None, None] + columns, columns < e_width
            values = tl.zeros((SLOTS, TILES, COLUMNS), tl.float32)
            if offsets_ptr is not None:
                wanted = moved[:, None] & (tile * COLUMNS < V)
                at = tile.to(tl.int64) * offsets_down + slots[:, None]
                drop = tl.load(offsets_ptr + at, wanted, 0.0) - offset[:, None]
                change = tl.where(wanted, tl.exp2(drop * LOG2E + (lift - HEADROOM)[:, None]), 0.0)
                stored = tl.load(address, moved[:, None, None] & within, 0.0)
                values = stored.to(tl.float32) * change[:, :, None]
            tl.store(address, narrow(values, e_ptr.dtype.element_ty), dirty[:, None, None] & within)
        tl.debug_barrier()  # another thread may have just written the label's column

    column = label - start
    entry = narrow(tl.load(scale_ptr + ENTRY, inside), e_ptr.dtype.element_ty)
    tl.store(row_ptr + column, entry, (column >= 0) & (column < V))


def mend(
    e: Tensor,
    labels: Tensor,
    start: int,
    scales: Tensor,
    tiles: Tiles | None = None,
    reference: Tensor | None = None,
) -> None:
    slots = per_program(8)
    _mend[(ceil_div(len(e), slots),)](
        e,
        labels,
        scales,
        None if tiles is None else tiles.offsets,
        reference,
        e.stride(0),
        pitch(e.shape[1]),
        0 if tiles is None else tiles.offsets.stride(0),
        start,
        *e.shape,
        HEADROOM=headroom(e.dtype),
        COLUMNS=tiling_for(e.device, e.dtype).columns,
        SLOTS=slots,
        TILES=4,
        num_warps=8,
    )
