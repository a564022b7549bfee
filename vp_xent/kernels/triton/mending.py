"""The last touch to E. For nearly every row of a plain loss it is one store, at the label."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.kernels.api import (
    Rows,
    StoredOffsets,
    Tokens,
    VocabBlock,
    fp16_shift,
    shifted_logits_dtype,
)
from vp_xent.kernels.triton.algebra import final, sloped
from vp_xent.kernels.triton.common import (
    LOG2_SCALE,
    LOG2E,
    LOWEST,
    NUM_ROW_STATS,
    OFFSET,
    TARGET_GRAD,
    load_or,
    narrow,
    per_program,
    program_rows,
    triton_type,
)
from vp_xent.kernels.triton.launcher import launch
from vp_xent.kernels.triton.tiling import tiling_for
from vp_xent.sizes import ceil_div, pitch


@triton.jit(
    do_not_specialize=["offsets_down", "entries_down", "start", "n", "V"],
    do_not_specialize_on_alignment=["offsets_ptr"],
)
def _fix_dlogits_kernel(
    e_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    class_weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    reference_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    e_down: tl.tensor,
    e_width: tl.tensor,
    offsets_down: tl.tensor,
    entries_down: tl.tensor,
    picks: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    KIND: tl.constexpr,
    DROP: tl.constexpr,
    FP16_SHIFT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    slots = program_rows(SLOTS)[:, None, None]  # then a dimension for tiles, and one within a tile
    inside = slots < n
    label = tl.load(labels_ptr + slots, inside, -1)
    row_ptr, dirty = e_ptr + slots * e_down, inside & (label < 0)
    if offsets_ptr is not None:
        moved = label >= 0
        if KIND == "":
            scale_ptr = scales_ptr + slots * NUM_ROW_STATS
            offset = tl.load(scale_ptr + OFFSET, inside)
            lift = tl.load(scale_ptr + LOG2_SCALE, inside) - FP16_SHIFT
            a = load_or(mix_ptr, slots * 3, inside, 1.0)
            reference = load_or(reference_ptr, slots, inside, LOWEST)
            moved &= ~((offset == reference) & (lift == 0) & (a == 1))
        dirty |= moved

    if tl.max(dirty.to(tl.int32)) > 0:
        for first in range(0, tl.cdiv(V, BLOCK_N), TILES):
            tile = (first + tl.arange(0, TILES))[None, :, None]
            columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, None, :]
            values = tl.zeros((SLOTS, TILES, BLOCK_N), tl.float32)
            if offsets_ptr is not None:
                wanted = moved & (tile * BLOCK_N < V)
                origin = tl.load(offsets_ptr + tile.to(tl.int64) * offsets_down + slots, wanted)
                stored = tl.load(row_ptr + columns, moved & (columns < e_width))
                if KIND == "":
                    values = stored.to(tl.float32) * (tl.exp2((origin - offset) * LOG2E + lift) * a)
                else:
                    z = stored.to(DROP, bitcast=True).to(tl.float32) + origin
                    class_weight = load_or(class_weight_ptr, columns, columns < V, 1.0)
                    values = final(z, class_weight, scales_ptr, mix_ptr, slots, inside, KIND)
                    values = sloped(values, z, load_or(gain_ptr, slots, inside, 1.0), softcap_scale)
                values = tl.where(wanted, values, 0.0)
            values = narrow(values, e_ptr.dtype.element_ty)
            tl.store(row_ptr + columns, values, dirty & (columns < e_width))
        tl.debug_barrier()  # another thread may have just written a pick's column

    if ids_ptr is None:
        ids_ptr, entries_ptr = labels_ptr, scales_ptr + TARGET_GRAD
    for pick in range(picks):
        column = tl.load(ids_ptr + slots * picks + pick, inside, -1) - start
        entry = tl.load(entries_ptr + slots * entries_down + pick, inside)
        entry = narrow(entry, e_ptr.dtype.element_ty)
        tl.store(row_ptr + column, entry, (column >= 0) & (column < V))


def fix_dlogits(
    e: Tensor, classes: VocabBlock, tokens: Tokens, rows: Rows, stored: StoredOffsets | None = None
) -> None:
    (n, width), slots = e.shape, per_program(8)
    ids, entries = rows.overrides or (None, None)
    launch(
        _fix_dlogits_kernel,
        ceil_div(n, slots),
        e,
        tokens.labels,
        tokens.gain,
        classes.class_weight,
        rows.scales,
        rows.mix,
        *(stored or (None, None)),
        ids,
        entries,
        classes.form.softcap_scale,
        e.stride(0),
        pitch(width),
        0 if stored is None else stored.offsets.stride(0),
        (rows.scales if entries is None else entries).stride(0),
        1 if ids is None else ids.shape[1],
        classes.start,
        n,
        width,
        KIND=classes.form.moment,
        DROP=triton_type(shifted_logits_dtype(e.dtype)),
        FP16_SHIFT=fp16_shift(e.dtype),
        BLOCK_N=tiling_for(e.device, e.dtype).columns,
        SLOTS=slots,
        TILES=4,
        num_warps=8,
    )
