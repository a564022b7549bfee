"""The kernels that prepare the backward GEMMs' operands, and put their results in place."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vp_xent.config import FP16_SHIFT, ROW_ALIGNMENT, SCALE_BLOCK, ceil_div, round_up
from vp_xent.kernels import cublas
from vp_xent.kernels.api import DlogitsCoefs, RowGather, StoredLogits, Tokens, VocabBlock
from vp_xent.kernels.triton.common import (
    LOG2_SCALE,
    LOG2E,
    LOWEST,
    NUM_ROW_STATS,
    OFFSET,
    TARGET_GRAD,
    downcast,
    fast_log2,
    load_or,
    program_rows,
    rows_per_program,
)
from vp_xent.kernels.triton.epilogue import above_offset, dlogits_of, entropy_factor, softcap_grad
from vp_xent.kernels.triton.launcher import gemm_config, gpu_of, launch

FIX_DLOGITS_BLOCK_M = rows_per_program(8)
_COPY_M, _COPY_N = tl.constexpr(rows_per_program(16)), tl.constexpr(SCALE_BLOCK)


@triton.jit(
    do_not_specialize=["stride_tiles", "stride_id_grads", "vocab_start", "n", "V"],
    do_not_specialize_on_alignment=["tile_max_ptr"],
)
def _fix_dlogits_kernel(
    dlogits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    logit_scale_ptr: tl.tensor,
    class_weight_ptr: tl.tensor,
    row_stats_ptr: tl.tensor,
    abc_ptr: tl.tensor,
    center_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    id_grads_ptr: tl.tensor,
    tile_max_ptr: tl.tensor,
    max_estimate_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    stride_m: tl.tensor,
    padded_V: tl.tensor,
    stride_tiles: tl.tensor,
    stride_id_grads: tl.tensor,
    num_ids: tl.tensor,
    vocab_start: tl.tensor,
    n: tl.tensor,
    V: tl.tensor,
    STORES_SHIFTED: tl.constexpr,
    FP16_SHIFT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Turn `exp_logits`, [n, V], into `dlogits` in place. For most rows that is a single store.

    `_finalize_lse_kernel` calls this too. A whole row is rewritten only if it is ignored, if its
    tiles used different offsets, or if its gradient is not proportional to what was stored.
    `BLOCK_N` is the forward GEMM's.
    """
    rows = program_rows(BLOCK_M)[:, None, None]  # The other two axes are tiles and their columns.
    in_rows = rows < n
    label = tl.load(labels_ptr + rows, in_rows, -1)
    row_ptr, rewrite = dlogits_ptr + rows * stride_m, in_rows & (label < 0)
    if tile_max_ptr is not None:
        rescale = label >= 0
        if not STORES_SHIFTED:
            stats_ptr = row_stats_ptr + rows * NUM_ROW_STATS
            offset = tl.load(stats_ptr + OFFSET, in_rows)
            log2_scale = tl.load(stats_ptr + LOG2_SCALE, in_rows) - FP16_SHIFT
            a = load_or(abc_ptr, rows * 3, in_rows, 1.0)
            max_estimate = load_or(max_estimate_ptr, rows, in_rows, LOWEST)
            b = load_or(abc_ptr, rows * 3 + 1, in_rows, 0.0)
            rescale &= ~((offset == max_estimate) & (log2_scale == 0) & (a == 1) & (b == 0))
        rewrite |= rescale

    if tl.max(rewrite.to(tl.int32)) > 0:
        for first in range(0, tl.cdiv(V, BLOCK_N), TILES):
            tile = (first + tl.arange(0, TILES))[None, :, None]
            cols = tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, None, :]
            grad = tl.zeros((BLOCK_M, TILES, BLOCK_N), tl.float32)
            if tile_max_ptr is not None:
                mask = rescale & (tile * BLOCK_N < V)
                tile_max = tl.load(tile_max_ptr + tile.to(tl.int64) * stride_tiles + rows, mask)
                stored = tl.load(row_ptr + cols, rescale & (cols < padded_V))
                if STORES_SHIFTED:
                    if stored.dtype == tl.bfloat16:  # See `as_shifted_logits`.
                        stored = stored.to(tl.float16, bitcast=True)
                    z = stored.to(tl.float32) + tile_max
                    weights = load_or(class_weight_ptr, cols, cols < V, 1.0)
                    grad = dlogits_of(z, weights, row_stats_ptr, abc_ptr, center_ptr, rows, n)
                    logit_scale = load_or(logit_scale_ptr, rows, in_rows, 1.0)
                    grad = softcap_grad(grad, z, logit_scale, softcap_scale)
                else:
                    exps, above = stored.to(tl.float32), above_offset(tile_max, max_estimate)
                    grad = exps * tl.exp2(((tile_max - offset) - above) * LOG2E + log2_scale)
                    if center_ptr is None:
                        grad *= a
                    else:
                        z = (fast_log2(exps) - FP16_SHIFT) * (1 / LOG2E) + (tile_max - above)
                        grad *= entropy_factor(z, abc_ptr, center_ptr, rows, n)
                grad = tl.where(mask, grad, 0.0)
            grad = downcast(grad, dlogits_ptr.dtype.element_ty)
            tl.store(row_ptr + cols, grad, rewrite & (cols < padded_V))
        tl.debug_barrier()  # Another thread may just have written the target's column.

    if ids_ptr is None:
        ids_ptr, id_grads_ptr = labels_ptr, row_stats_ptr + TARGET_GRAD
    for k in range(num_ids):
        col = tl.load(ids_ptr + rows * num_ids + k, in_rows, -1) - vocab_start
        id_grad = tl.load(id_grads_ptr + rows * stride_id_grads + k, in_rows)
        id_grad = downcast(id_grad, dlogits_ptr.dtype.element_ty)
        tl.store(row_ptr + col, id_grad, (col >= 0) & (col < V))


def fix_dlogits(
    dlogits: Tensor,
    block: VocabBlock,
    tokens: Tokens,
    coefs: DlogitsCoefs,
    stored: StoredLogits | None = None,
) -> None:
    (n, width), dtype = dlogits.shape, dlogits.dtype
    tile_maxima = None if stored is None else stored.tile_maxima
    launch(
        _fix_dlogits_kernel,
        ceil_div(n, FIX_DLOGITS_BLOCK_M),
        *(dlogits, tokens.labels, tokens.logit_scale, block.class_weight),
        *(coefs.row_stats, coefs.abc, coefs.center, coefs.ids, coefs.id_grads),
        tile_maxima,
        None if stored is None else stored.max_estimate,
        block.epilogue.softcap_scale,
        dlogits.stride(0),
        round_up(width, ROW_ALIGNMENT),
        0 if tile_maxima is None else tile_maxima.stride(0),
        (coefs.row_stats if coefs.id_grads is None else coefs.id_grads).stride(0),
        1 if coefs.ids is None else coefs.ids.shape[1],
        *(block.start, n, width),
        STORES_SHIFTED=block.epilogue.stores_shifted,
        FP16_SHIFT=FP16_SHIFT * (dtype == torch.float16),
        BLOCK_N=gemm_config(gpu_of(dlogits.device).major, dtype).block_n,
        BLOCK_M=FIX_DLOGITS_BLOCK_M,
        TILES=4,
        num_warps=8,
    )


@triton.jit
def _program_tile(H: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's rows, [_COPY_M, 1], and columns, [1, _COPY_N]."""
    num_pid_n = tl.cdiv(H, _COPY_N)
    rows = (tl.program_id(0) // num_pid_n).to(tl.int64) * _COPY_M + tl.arange(0, _COPY_M)
    cols = tl.program_id(0) % num_pid_n * _COPY_N + tl.arange(0, _COPY_N)
    return rows[:, None], cols[None, :]


@triton.jit
def gather_tile(
    rows: tl.tensor, h: tl.tensor, gather: tl.tuple, strides: tl.tuple, n: tl.tensor, H: tl.tensor
) -> None:
    """Do the part of a `RowGather` in these rows and the columns `h`."""
    stride_m, stride_k, stride_out = strides
    dtype: tl.constexpr = gather.out.dtype.element_ty
    valid = tl.load(gather.labels + rows, rows < n, -1) >= 0
    ptrs = (
        gather.source + tl.load(gather.rows + rows, valid, 0) * stride_m + h.to(tl.int64) * stride_k
    )
    x = downcast(tl.load(ptrs, valid & (h < H), 0.0).to(tl.float32), dtype).to(tl.float32)
    if gather.row_scale is not None:
        x *= tl.load(gather.row_scale + rows, valid, 0.0)
    tl.store(gather.out + rows * stride_out + h, downcast(x, dtype), (rows < n) & (h < H))


@triton.jit(do_not_specialize=["n"])
def _gather_rows_kernel(gather: RowGather, strides: tl.tuple, n: tl.tensor, H: tl.tensor) -> None:
    """Copy hidden states into a GEMM's operand, [n, H]: compacted, cast and scaled."""
    rows, h = _program_tile(H)
    gather_tile(rows, h, gather, strides, n, H)


def gather_rows(gather: RowGather) -> None:
    (n, width), strides = gather.out.shape, (*gather.source.stride(), gather.out.stride(0))
    programs = ceil_div(n, _COPY_M.value) * ceil_div(width, _COPY_N.value)
    launch(_gather_rows_kernel, programs, gather, strides, n, width)


@triton.jit(do_not_specialize=["stride_scale", "n"])
def _scale_rows_kernel(
    source_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    out_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    gather: RowGather,
    strides: tl.tuple,
    stride_scale: tl.tensor,
    n: tl.tensor,
    H: tl.tensor,
    BLOCK_SCALED: tl.constexpr,
) -> None:
    """Scale and cast `source`, [n, H], and scatter its rows to their positions, if given.

    A `gather` of the same shape, for wgrad's operand, rides along to save a launch.
    """
    rows, h = _program_tile(H)
    if gather is not None:
        gather_tile(rows, h, gather, strides, n, H)
    valid, out_rows = rows < n, rows
    if positions_ptr is not None:
        valid = tl.load(labels_ptr + rows, rows < n, -1) >= 0
        out_rows = tl.load(positions_ptr + rows, rows < n, 0)
    values = tl.load(source_ptr + rows * H + h, valid & (h < H), 0.0).to(tl.float32)
    if scale_ptr is not None:
        if BLOCK_SCALED:
            scale_ptr += tl.program_id(0) % tl.cdiv(H, _COPY_N)
        values *= tl.load(scale_ptr + rows * stride_scale, valid, 0.0)
    values = downcast(values, out_ptr.dtype.element_ty)
    tl.store(out_ptr + out_rows * H + h, values, (rows < n) & (h < H))


def scale_rows(
    source: Tensor,
    scale: Tensor | None,
    out: Tensor,
    tokens: Tokens | None = None,
    gather: RowGather | None = None,
) -> None:
    n, width = source.shape
    launch(
        _scale_rows_kernel,
        ceil_div(n, _COPY_M.value) * ceil_div(width, _COPY_N.value),
        *(source, scale, out),
        *((None, None) if tokens is None else (tokens.positions, tokens.labels)),
        gather,
        None if gather is None else (*gather.source.stride(), gather.out.stride(0)),
        *(0 if scale is None else scale.stride(0), n, width),
        BLOCK_SCALED=scale is not None and scale.dim() == 2,
    )


def dgrad(
    dlogits: Tensor,
    weight: Tensor,
    row_scale: Tensor,
    gather: RowGather | None,
    scratch: int,
    out: Tensor,
    tokens: Tokens | None,
) -> None:
    """Run dgrad in cuBLAS, and then one pass that scales and places its rows."""
    dx = out if tokens is None else row_scale.new_empty(dlogits.shape[0], weight.shape[1])
    cublas.dgrad(dlogits, weight, dx, scratch)
    scale_rows(dx, row_scale, out, tokens, gather)
