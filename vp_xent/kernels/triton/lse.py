"""The kernels on each token's few numbers: from the tiles' sums to the loss, and back."""

import triton
import triton.language as tl
from torch import Tensor

from vp_xent.config import ROW_ALIGNMENT, ceil_div, round_up
from vp_xent.kernels.api import Epilogue, StoredLogits, TileStats, Tokens
from vp_xent.kernels.triton.common import (
    AUX_SUM,
    GATHERED,
    INF,
    LOG2_SCALE,
    LOG2E,
    LOSS,
    LOWEST,
    MIN_LOGPROB,
    NUM_ROW_STATS,
    OFFSET,
    RESCALE_THRESHOLD,
    ROW_MAX,
    ROW_SCALE,
    SUM_EXP,
    TARGET_GRAD,
    load_or,
    program_rows,
    rows_per_program,
)
from vp_xent.kernels.triton.epilogue import softcap_grad
from vp_xent.kernels.triton.launcher import gemm_config, gpu_of, launch
from vp_xent.kernels.triton.rows import FIXED_ROWS, _fix_dlogits_kernel

_REDUCED_ROWS = rows_per_program(32)


@triton.jit
def _merge_sum_exp(
    row_max: tl.tensor, sum_exp: tl.tensor, maxima: tl.tensor, sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Merge more pairs, [pairs, rows], into a running (row_max, sum_exp)."""
    new_max = tl.maximum(row_max, tl.max(maxima, 0))
    more = tl.sum(sums * tl.exp(maxima - new_max[None, :]), 0)
    return new_max, sum_exp * tl.exp(row_max - new_max) + more


@triton.jit
def _shift_aux_sum(
    aux_sum: tl.tensor, sum_exp: tl.tensor, shift: tl.tensor, AUX: tl.constexpr
) -> tl.tensor:
    """Restate an `aux_sum` against a new maximum. `shift` is the old maximum less the new."""
    if AUX == "entropy":
        aux_sum = (aux_sum + sum_exp * tl.maximum(shift, MIN_LOGPROB)) * tl.exp(shift)
    return aux_sum


@triton.jit(do_not_specialize=["stride_tiles", "num_tiles", "n"])
def _reduce_tiles_kernel(
    offsets_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    aux_sums_ptr: tl.tensor,
    partial_stats_ptr: tl.tensor,
    stride_stats: tl.tensor,
    stride_tiles: tl.tensor,
    num_tiles: tl.tensor,
    n: tl.tensor,
    AUX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Merge the tiles' sums, [num_tiles, n], into this rank's `partial_stats`, [n, 4 or more]."""
    rows = program_rows(BLOCK_M)
    stats_ptr = partial_stats_ptr + rows * stride_stats
    row_max = tl.load(stats_ptr + ROW_MAX, rows < n, 0.0)
    sum_exp = tl.load(stats_ptr + SUM_EXP, rows < n, 0.0)
    aux_sum = tl.load(stats_ptr + AUX_SUM, rows < n, 0.0)
    for first in range(0, num_tiles, TILES):
        tile = (first + tl.arange(0, TILES)).to(tl.int64)[:, None]
        at, mask = tile * stride_tiles + rows[None, :], (tile < num_tiles) & (rows < n)[None, :]
        offsets, sums = tl.load(offsets_ptr + at, mask, LOWEST), tl.load(sums_ptr + at, mask, 0.0)
        new_max, new_sum = _merge_sum_exp(row_max, sum_exp, offsets, sums)
        if aux_sums_ptr is not None:
            more = tl.load(aux_sums_ptr + at, mask, 0.0)
            more = _shift_aux_sum(more, sums, offsets - new_max[None, :], AUX)
            aux_sum = _shift_aux_sum(aux_sum, sum_exp, row_max - new_max, AUX) + tl.sum(more, 0)
        row_max, sum_exp = new_max, new_sum
    tl.store(stats_ptr + ROW_MAX, row_max, rows < n)
    tl.store(stats_ptr + SUM_EXP, sum_exp, rows < n)
    tl.store(stats_ptr + AUX_SUM, aux_sum, rows < n)


def reduce_tiles(tiles: TileStats, epilogue: Epilogue, partial_stats: Tensor) -> None:
    num_tiles, n = tiles.sum_exp.shape
    launch(
        _reduce_tiles_kernel,
        ceil_div(n, _REDUCED_ROWS),
        *(tiles.offsets, tiles.sum_exp, tiles.aux_sums, partial_stats),
        *(partial_stats.stride(0), n, num_tiles, n),
        AUX=epilogue.aux_sum,
        BLOCK_M=_REDUCED_ROWS,
        TILES=128,
        num_warps=8,
    )


@triton.jit(
    do_not_specialize=["num_ranks", "n", "stride_tiles", "num_tiles", "vocab_start", "V"],
)
def _finalize_lse_kernel(
    labels_ptr: tl.tensor,
    logit_scale_ptr: tl.tensor,
    max_estimate_ptr: tl.tensor,
    row_stats_ptr: tl.tensor,
    softcap_scale: tl.tensor,
    all_stats_ptr: tl.tensor,
    num_ranks: tl.tensor,
    n: tl.tensor,
    stride_stats: tl.tensor,
    offsets_ptr: tl.tensor,
    num_tiles: tl.tensor,
    stride_tiles: tl.tensor,
    sums_ptr: tl.tensor,
    aux_sums_ptr: tl.tensor,
    exp_logits_ptr: tl.tensor,
    stride_m: tl.tensor,
    padded_V: tl.tensor,
    vocab_start: tl.tensor,
    V: tl.tensor,
    AUX: tl.constexpr,
    FP16_SHIFT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Merge all ranks' `partial_stats`, [num_ranks, n, 4 or more], into `row_stats`, [n, 5].

    With `sums_ptr` the tiles are reduced first, and with `exp_logits_ptr` those are fixed up after.
    Each of the three steps needs only this program's rows.
    """
    if sums_ptr is not None:
        _reduce_tiles_kernel(
            offsets_ptr, sums_ptr, aux_sums_ptr, all_stats_ptr, stride_stats, stride_tiles,
            num_tiles, n, AUX, BLOCK_M, 128,
        )  # fmt: skip
        tl.debug_barrier()

    rows = program_rows(BLOCK_M)
    in_rows = rows < n
    row_max = tl.full((BLOCK_M,), LOWEST, tl.float32)
    sum_exp, z_target = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for first in range(0, num_ranks, 8):
        rank = (first + tl.arange(0, 8)).to(tl.int64)[:, None]
        ptrs = all_stats_ptr + (rank * n + rows[None, :]) * stride_stats
        mask = (rank < num_ranks) & in_rows[None, :]
        maxima, sums = tl.load(ptrs + ROW_MAX, mask, LOWEST), tl.load(ptrs + SUM_EXP, mask, 0.0)
        row_max, sum_exp = _merge_sum_exp(row_max, sum_exp, maxima, sums)
        z_target += tl.sum(tl.load(ptrs + GATHERED, mask, 0.0), 0)

    # loss = softplus(gap) and miss = sigmoid(gap), where gap = log(sum over the others) - z_target.
    log_sum = tl.log(sum_exp)
    gap = (row_max - z_target) + log_sum
    gap = tl.where(z_target == INF, z_target - z_target, gap)  # The softmax is NaN there, not 1.
    small = tl.exp(-tl.abs(gap))
    grown = 1.0 + small  # In Kahan's log1p, the quotient undoes the rounding of this sum.
    log1p = tl.where(grown == 1.0, small, tl.log(grown) * (small / (grown - 1.0)))
    loss, miss = tl.maximum(gap, 0.0) + log1p, tl.where(gap > 0, 1.0, small) / grown

    # This test is stricter than a tile's, so a row that passes has one offset in all its tiles.
    estimate = load_or(max_estimate_ptr, rows, in_rows, LOWEST)
    in_range = (row_max - estimate) + log_sum < RESCALE_THRESHOLD - 1
    stored_sum = tl.where(in_range, sum_exp * tl.exp(row_max - estimate), 2.0**FP16_SHIFT)
    logit_scale = load_or(logit_scale_ptr, rows, in_rows, 1.0)
    target_grad = softcap_grad(-stored_sum, z_target, logit_scale, softcap_scale)
    row_scale = tl.where(sum_exp == 0, miss, miss / stored_sum)

    valid = tl.load(labels_ptr + rows, in_rows, -1) >= 0
    out_ptr = row_stats_ptr + rows * NUM_ROW_STATS
    tl.store(out_ptr + OFFSET, tl.where(in_range, estimate, row_max), in_rows)
    tl.store(out_ptr + LOG2_SCALE, tl.where(in_range, 0.0, FP16_SHIFT - log_sum * LOG2E), in_rows)
    tl.store(out_ptr + TARGET_GRAD, target_grad, in_rows)
    tl.store(out_ptr + ROW_SCALE, tl.where(valid, row_scale, 0.0), in_rows)
    tl.store(out_ptr + LOSS, tl.where(valid, loss, 0.0), in_rows)

    if exp_logits_ptr is not None:
        tl.debug_barrier()
        _fix_dlogits_kernel(
            exp_logits_ptr, labels_ptr, None, None, row_stats_ptr, None, None, None, offsets_ptr,
            max_estimate_ptr, None, stride_m, padded_V, stride_tiles, NUM_ROW_STATS, 1, vocab_start,
            n, V, "", FP16_SHIFT, BLOCK_N, BLOCK_M, 4,
        )  # fmt: skip


def finalize_lse(
    all_stats: Tensor,
    tokens: Tokens,
    epilogue: Epilogue,
    row_stats: Tensor,
    stored: StoredLogits | None = None,
    tiles: TileStats | None = None,
) -> None:
    stored = stored or StoredLogits(fp16_shift=0)
    exp_logits, block_m, block_n = stored.exp_logits, 128 if tiles is None else _REDUCED_ROWS, 0
    offsets = stored.tile_offsets if tiles is None else tiles.offsets
    width = 0 if exp_logits is None else exp_logits.shape[1]
    if exp_logits is not None:
        block_m = FIXED_ROWS
        block_n = gemm_config(gpu_of(exp_logits.device).major, exp_logits.dtype).block_n
    launch(
        _finalize_lse_kernel,
        ceil_div(tokens.size, block_m),
        *(
            tokens.labels,
            tokens.logit_scale,
            stored.max_estimate,
            row_stats,
            epilogue.softcap_scale,
        ),
        *(all_stats, *all_stats.shape),
        *((None, 0, 0) if offsets is None else (offsets, *offsets.shape)),
        *((None, None) if tiles is None else (tiles.sum_exp, tiles.aux_sums)),
        *(exp_logits, 0 if exp_logits is None else exp_logits.stride(0)),
        *(round_up(width, ROW_ALIGNMENT), stored.vocab_start, width),
        AUX=epilogue.aux_sum,
        FP16_SHIFT=stored.fp16_shift,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["n"])
def _sum_losses_kernel(
    row_stats_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Write the sum of the `n` losses over the divisor. One program adds them all, in float64."""
    sums = tl.zeros((BLOCK_M,), tl.float64)
    for first in range(0, n, BLOCK_M):
        rows = first + program_rows(BLOCK_M)
        sums += tl.load(row_stats_ptr + rows * NUM_ROW_STATS + LOSS, rows < n, 0.0).to(tl.float64)
    tl.store(out_ptr, (tl.sum(sums, 0) / tl.load(divisor_ptr).to(tl.float64)).to(tl.float32))


def sum_losses(row_stats: Tensor, divisor: Tensor) -> Tensor:
    out, n = row_stats.new_empty(()), row_stats.shape[0]
    launch(_sum_losses_kernel, 1, row_stats, divisor, out, n, BLOCK_M=8192, num_warps=16)
    return out


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["grad_output_ptr"])
def _row_scales_kernel(
    row_stats_ptr: tl.tensor,
    grad_output_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    out_ptr: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> None:
    """Write each row's ROW_SCALE times `grad_output / divisor` to `out`, [n]."""
    rows = program_rows(BLOCK_M)
    grad = tl.div_rn(tl.load(grad_output_ptr), tl.load(divisor_ptr))
    row_scale = tl.load(row_stats_ptr + rows * NUM_ROW_STATS + ROW_SCALE, rows < n)
    tl.store(out_ptr + rows, row_scale * grad, rows < n)


def row_scales(row_stats: Tensor, grad_output: Tensor, divisor: Tensor) -> Tensor:
    n = row_stats.shape[0]
    out = row_stats.new_empty(n)
    launch(
        _row_scales_kernel, ceil_div(n, 512), row_stats, grad_output, divisor, out, n, BLOCK_M=512
    )
    return out
